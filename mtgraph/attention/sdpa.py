"""Attention within complete blocks, by torch's scaled_dot_product_attention and by matmuls."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from mtgraph.attention.scatter import widened
from mtgraph.graphs.edges import Blocks
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import plan_of
from mtgraph.kernels.torch_settings import without_cudnn_attention

# One more call costs about as much as this many more pairs of a query and a key.
CPU_CALL, DEVICE_CALL = 48**2, 512**2
# Scores are made for this many pairs at a time: a CPU's cache, or enough to fill a GPU.
CPU_CHUNK, DEVICE_CHUNK = 2**21, 2**27


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Blocks,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout_mask: DropoutMask,
) -> Tensor:
    """Ragged blocks are padded or taken one by one, whichever wastes less."""

    def run(q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None = None) -> Tensor:
        """q, k, v: [B, length, heads, D]. real_keys: bool [B, keys]. Gives [B * queries, H, D]."""
        q, k, v = (x.transpose(1, 2).to(q.dtype) for x in (q, k, v))
        mask = None if real_keys is None else real_keys[:, None, None]
        rate = 1 - 1 / dropout_mask.scale
        # Torch's own would keep every score for the gradient of a bias, or for dropout on a CPU.
        is_chunked = relative is not None or bias is not None or (rate and q.is_cpu)
        group = q.shape[1] // k.shape[1]
        if group > 1 and (is_chunked or not fuses_groups(q, k, v, mask, rate, blocks.causal)):
            k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        if is_chunked:
            q, k, v = widened(q), widened(k), widened(v)
            q = q * q.shape[-1] ** -0.5
            table = None if relative is None else q @ relative.to(q.dtype).T
            if bias is not None:
                by_head = bias.to(q.dtype).T[:, None].expand(*q.shape[:3], -1)
                table = by_head if table is None else table + by_head
            out = ChunkedAttention.apply(q, k, v, table, mask, blocks, DropoutMask.draw(rate))
        else:
            with without_cudnn_attention():
                out = scaled_dot_product_attention(
                    q, k, v, mask, rate, blocks.causal, enable_gqa=k.shape[1] < q.shape[1]
                )
        return out.transpose(1, 2).flatten(0, 1)

    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    if np.ptp(heights) == np.ptp(widths) == 0:
        return run(*(x.unflatten(0, (len(heights), -1)) for x in (queries, keys, values)))
    padding = heights.max() * widths.max() - (heights * widths).mean()
    if padding > (CPU_CALL if queries.is_cpu else DEVICE_CALL):
        sizes = widths.tolist()
        parts = queries.split(heights.tolist()), keys.split(sizes), values.split(sizes)
        return torch.cat([run(q[None], k[None], v[None]) for q, k, v in zip(*parts, strict=True)])
    plan = plan_of(blocks)
    assert plan is not None
    assert plan.padding is not None
    query_slots, key_slots, real_keys = plan.padding
    q = padded(queries, query_slots, heights)
    k, v = padded(keys, key_slots, widths), padded(values, key_slots, widths)
    # Where it is causal, padding comes after all that a query reads.
    return run(q, k, v, None if blocks.causal else real_keys).index_select(0, query_slots)


def fuses_groups(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool
) -> bool:
    """On a GPU, grouped keys that FlashAttention cannot take would make torch keep every score."""
    return not q.is_cuda or can_use_flash_attention(SDPAParams(q, k, v, mask, rate, causal, True))


def padded(x: Tensor, rows: Tensor, sizes: np.ndarray) -> Tensor:
    result = x.new_zeros(len(sizes) * int(sizes.max()), *x.shape[1:])
    return result.index_copy_(0, rows, x).unflatten(0, (len(sizes), -1))


class ChunkedAttention(torch.autograd.Function):
    """Attention for a few queries at a time, with the weights computed again in backward.

    q (already scaled), k, v: [B, H, length, D]. table: q . relative + bias, [B, H, queries, types].
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor | None,
        mask: Tensor | None,
        blocks: Blocks,
        dropout_mask: DropoutMask,
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        for rows, seen, _, weights, _ in chunk_weights(q, k, table, mask, blocks, dropout_mask):
            out[rows] = weights @ v[seen]
        ctx.save_for_backward(q, k, v, table, mask, out)
        ctx.blocks, ctx.dropout_mask = blocks, dropout_mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, table, mask, out = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dtable = None if table is None else table.new_zeros(table.shape)
        means = (grad * out).sum(-1, keepdim=True)
        with torch.autocast(q.device.type, enabled=False):
            chunks = chunk_weights(q, k, table, mask, ctx.blocks, ctx.dropout_mask)
            for rows, seen, probabilities, weights, types in chunks:
                dv[seen] += weights.mT @ grad[rows]
                dscores = (grad[rows] @ v[seen].mT).mul_(weights)
                dscores.addcmul_(probabilities, means[rows], value=-1)
                dq[rows] = dscores @ k[seen]
                dk[seen] += dscores.mT @ q[rows]
                if dtable is not None:
                    for columns, index in types:
                        part = dscores[..., columns].sum_to_size(index.shape)
                        dtable[rows].scatter_add_(-1, index, part)
        return dq, dk, dv, dtable, None, None, None


Index = tuple[slice, ...]
Types = list[tuple[slice, Tensor]]


def chunk_weights(
    q: Tensor,
    k: Tensor,
    table: Tensor | None,
    mask: Tensor | None,
    blocks: Blocks,
    dropout_mask: DropoutMask,
) -> Iterator[tuple[Index, Index, Tensor, Tensor, Types]]:
    """For each chunk: its queries, its keys, the weights before and after dropout, the types."""
    batch, heads, height, _ = q.shape
    width = k.shape[2]
    pairs = CPU_CHUNK if q.is_cpu else DEVICE_CHUNK
    step = max(128, pairs // (batch * heads * width))
    generator = torch.Generator(q.device).manual_seed(dropout_mask.seed)
    for first in range(0, height, step):
        stop = min(height, first + step)
        reach = min(width, stop) if blocks.causal else width
        rows, seen = np.s_[:, :, first:stop], np.s_[:, :, :reach]
        scores = q[rows] @ k[seen].mT
        types = []
        if table is not None and blocks.max_distance is not None:
            types = column_types(scores, first, blocks.max_distance)
            for columns, index in types:
                scores[..., columns] += table[rows].gather(-1, index)
        if blocks.causal:
            square = scores[..., first:]
            square += square.new_full(square.shape[2:], -torch.inf).triu_(1)
        if mask is not None:
            scores.masked_fill_(~mask, -torch.inf)
        weights = probabilities = scores.softmax(-1)
        if dropout_mask.threshold:
            kept = scores.bernoulli_(1 / dropout_mask.scale, generator=generator)
            weights = kept.mul_(probabilities).mul_(dropout_mask.scale)
        yield rows, seen, probabilities, weights, types


def column_types(scores: Tensor, first: int, max_distance: int) -> Types:
    """The edge types of a chunk whose first query is `first`, in up to three bands of columns.

    Far to the left and far to the right all edges have one type, so one column stands for all.
    """
    height, width = scores.shape[2:]
    near = min(width, max(0, first - max_distance))
    far = min(width, first + height + max_distance)
    positions = torch.arange(first, first + height, device=scores.device)[:, None]
    bands = []
    for start, stop, count in (0, near, 1), (near, far, far - near), (far, width, 1):
        if start < stop:
            leftwards = positions - torch.arange(start, start + count, device=scores.device)
            leftwards = leftwards.clamp(-max_distance, max_distance)
            types = 2 * leftwards.abs() - (leftwards > 0).long()
            bands.append((slice(start, stop), types.expand(*scores.shape[:3], count)))
    return bands
