"""Attention in plain torch, for any device. It keeps a few numbers for each edge and head."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import Pooling

# Rows are gathered for this many numbers at a time: a CPU's cache, or enough to fill a GPU.
CPU_CHUNK, DEVICE_CHUNK = 2**19, 2**25


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout_mask: DropoutMask,
    cap: float = 0.0,
) -> Tensor:
    weights = dropout_mask.apply(edge_weights(queries, keys, edges, relative, bias, None, cap))
    ends, shape = (edges.sources.long(), _destinations(edges)), grouped(queries, keys).shape
    return EdgeSum.apply(grouped(weights, keys), grouped(values, keys), *ends, shape).flatten(1, 2)


def edge_weights(
    queries: Tensor,
    keys: Tensor,
    edges: Edges,
    relative: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    cap: float = 0.0,
) -> Tensor:
    """The attention probability of each edge, [E, H]."""
    keys, targets = with_spans(keys, edges), _destinations(edges)
    queries = widened(rescaled(queries, scale)) * queries.shape[-1] ** -0.5
    ends = targets, edges.sources.long()
    scores = EdgeDot.apply(grouped(queries, keys), grouped(keys, keys), *ends).flatten(1)
    if relative is not None and edges.types is not None:
        table = (queries @ relative.to(queries.dtype).T).transpose(1, 2).flatten(0, 1)
        scores = scores + table.index_select(0, targets * len(relative) + edges.types)
    if cap:
        scores = cap * (scores / cap).tanh()
    if bias is not None and edges.types is not None:
        scores = scores + bias.index_select(0, edges.types)
    if edges.log_sizes is not None:
        scores = scores + edges.log_sizes[:, None]
    if edges.key_bounds is None:
        is_spare = torch.arange(len(scores), device=scores.device) >= edges.offsets[-1]
        scores = scores.masked_fill(is_spare[:, None], -torch.inf)
    zeros = scores.new_zeros(queries.shape[:2])
    index = targets[:, None].expand_as(scores)
    peaks = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.index_select(0, targets)).exp()
    return weights / zeros.index_add(0, targets, weights).index_select(0, targets)


def _destinations(edges: Edges) -> Tensor:
    """The room after the last edge of a replayed decoding step goes to the last query."""
    if edges.key_bounds is not None:
        return edges.destinations()
    numbers = torch.arange(len(edges.sources), dtype=torch.int32, device=edges.sources.device)
    return torch.searchsorted(edges.offsets[1:-1].contiguous(), numbers, right=True)


def with_spans(rows: Tensor, edges: Edges | Blocks) -> Tensor:
    """Keys or values, followed by those of the pooled spans unless they are there already."""
    if isinstance(edges, Blocks) or edges.pools is None or edges.key_bounds is None:
        return rows
    if len(rows) == edges.key_bounds.flat[-1]:
        return rows
    if edges.plan:
        return WithSpans.apply(rows, edges.plan.pooling)
    return torch.cat([rows, means(rows, edges.pools)])


class WithSpans(torch.autograd.Function):
    """One launch each way. torch's own gradient of a bag would sort the members in every layer."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, pooling: Pooling) -> Tensor:
        ctx.pooling = pooling
        return _bags(rows, pooling.members, "mean")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shares = ctx.pooling.shares
        if grad.dtype not in shares:
            shares[grad.dtype] = shares[torch.float32].to(grad.dtype)
        return _bags(grad, ctx.pooling.readers, "sum", shares[grad.dtype]), None


def grouped(x: Tensor, keys: Tensor) -> Tensor:
    """[rows, heads, ...] -> [rows, heads of the keys, group, ...], over which keys broadcast."""
    return x.unflatten(1, (keys.shape[1], -1))


def means(rows: Tensor, pools: Edges) -> Tensor:
    """[tokens, ...] -> [spans, ...]"""
    members = pools.sources
    if len(members) < len(rows):  # A decoding step reads a few rows of a large cache.
        numbers = torch.arange(len(members), dtype=members.dtype, device=members.device)
        rows, pools = rows[members], Edges(pools.offsets, numbers)
    return _bags(rows, pools, "mean")


def _bags(rows: Tensor, bags: Edges, mode: str, weights: Tensor | None = None) -> Tensor:
    options: dict[str, Any] = {"per_sample_weights": weights, "include_last_offset": True}
    return functional.embedding_bag(
        bags.sources, rows.flatten(1), bags.offsets, mode=mode, **options
    ).unflatten(1, rows.shape[1:])


def rescaled(queries: Tensor, scale: float | None) -> Tensor:
    """Queries whose scores have this scale after the 1 / sqrt(D) that every back end applies."""
    return queries if scale is None else queries * (scale * queries.shape[-1] ** 0.5)


def widened(x: Tensor) -> Tensor:
    """Sums over many edges need at least single precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def chunks(size: int, by_head: Tensor, *ends: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """by_head: a number for each edge and head, where a head has this size."""
    numbers = CPU_CHUNK if by_head.is_cpu else DEVICE_CHUNK
    step = max(1, numbers // (by_head.shape[1:].numel() * size))
    return zip(*(tensor.split(step) for tensor in (by_head, *ends)), strict=True)


class EdgeDot(torch.autograd.Function):
    """The dot product along each edge: result[e] = a[i[e]] . b[j[e]], for each head.

    a, b: [rows, heads of the keys, group or 1, D].
    Plain autograd would keep both gathered tensors, each of edges times the model's width.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, i, j)
        result = widened(a.new_empty(len(i), a.shape[1], max(a.shape[2], b.shape[2])))
        for part, left, right in chunks(a.shape[3], result, i, j):
            part.copy_((widened(a.index_select(0, left)) * b.index_select(0, right)).sum(-1))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, i, j = ctx.saved_tensors
        return (
            EdgeSum.apply(grad, b, j, i, a.shape),
            EdgeSum.apply(grad, a, i, j, b.shape),
            None,
            None,
        )


class EdgeSum(torch.autograd.Function):
    """The weighted sum over edges: result[j[e]] += weights[e] * x[i[e]], summed to `shape`."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, x: Tensor, i: Tensor, j: Tensor, shape: torch.Size
    ) -> Tensor:
        ctx.save_for_backward(weights, x, i, j)
        result = weights.new_zeros(shape)
        for part, read, write in chunks(x.shape[3], weights, i, j):
            rows = x.index_select(0, read).to(weights.dtype) * part[..., None]
            result.index_add_(0, write, rows.sum_to_size(len(rows), *shape[1:]))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, x, i, j = ctx.saved_tensors
        grad_x = EdgeSum.apply(weights, grad, j, i, x.shape)
        return EdgeDot.apply(grad, x, j, i), grad_x, None, None, None
