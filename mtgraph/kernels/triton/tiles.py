"""Attention on a GPU's tensor cores, over a list of edges or within complete blocks."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import ROWS, plan_of
from mtgraph.kernels.torch_settings import allows_tf32
from mtgraph.kernels.triton import tiles_kernel
from mtgraph.kernels.triton.attention import with_packed_heads

TYPE_STEP = tiles_kernel.STEP.value
SPREAD_EDGES, BIAS_EDGES = 1024, 2048  # What one program of each of two small kernels takes.


class Tiles(NamedTuple):
    """A `Tiling` as the kernel reads it. Blocks have `reach`, and a list of edges has the rest.

    types, edges: [tiles, ROWS, COLUMNS], the type and the number of each cell's edge. The type is
        -1 where there is none.
    """

    rows: Tensor
    runs: Tensor
    reach: Tensor | None = None
    columns: Tensor | None = None
    types: Tensor | None = None
    edges: Tensor | None = None


class Inputs(NamedTuple):
    """q: [Q, H, D] and k, v: [K, H / G, D], each with a stride for rows.

    bias: float32 [types, H]. log_sizes: [E].
    table: [Q * H, slots], q . relative. `slots` is the number of types, up to a multiple of 32.
    """

    q: Tensor
    q_stride: int
    k: Tensor
    k_stride: int
    v: Tensor
    v_stride: int
    table: Tensor | None
    slots: int
    bias: Tensor | None
    log_sizes: Tensor | None
    cap: float | None


# The layers of a stack share their edges.
_tiles: WeakKeyDictionary[Edges, dict[bool, Tiles]] = WeakKeyDictionary()


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges | Blocks,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout_mask: DropoutMask,
    cap: float = 0.0,
) -> Tensor:
    q, k, v = (with_packed_heads(x.to(queries.dtype)) for x in (queries, keys, values))
    q = q if relative is None else q.contiguous()  # Both passes multiply it as one matrix.
    bias = None if bias is None else bias.float().contiguous()
    return TileAttention.apply(q, k, v, relative, bias, edges, dropout_mask, cap)


def tiles_of(edges: Edges | Blocks, by_key: bool) -> Tiles:
    """The cells are many more than the edges, so they are written on the device, not uploaded."""
    plan = plan_of(edges)
    assert plan is not None
    tiling = plan.by_key if by_key else plan.by_query
    if isinstance(edges, Blocks):
        return Tiles(tiling.rows, tiling.runs, plan.reach)
    made = _tiles.setdefault(edges, {})
    if by_key not in made:
        assert tiling.columns is not None
        size, count = len(tiling.columns) * ROWS, len(edges.sources)
        cells = tiling.rows.new_full([size], -1, dtype=torch.int16), tiling.rows.new_empty(size)
        types = None if edges.types is None else edges.types.contiguous()
        tiles_kernel.spread[(cdiv(count, SPREAD_EDGES),)](
            tiling.cells, types, count, *cells, BLOCK=SPREAD_EDGES
        )
        made[by_key] = Tiles(tiling.rows, tiling.runs, None, tiling.columns, *cells)
    return made[by_key]


def precision(x: Tensor) -> str:
    """Three matmuls in TF32 are nearly as exact as one in float32, and use tensor cores."""
    return "tf32x3" if x.dtype == torch.float32 and not allows_tf32() else "tf32"


def launch(kernel: Any, ctx: Any, inputs: Inputs, *args: Tensor | None) -> None:
    """One program for each group of rows and each head."""
    edges, (_, heads, size) = ctx.edges, inputs.q.shape
    by_key, key_heads = kernel is tiles_kernel.backward_by_key, inputs.k.shape[1]
    tiles = tiles_of(edges, by_key)
    if isinstance(edges, Edges):
        counts = 0, len(edges.sources)
    else:
        counts = edges.max_distance or 0, block_edges(edges) % 2**31 if ctx.mask.threshold else 0
    # Two stages of float32 or of wide heads would not fit a small GPU's shared memory.
    stages = 1 if inputs.q.dtype == torch.float32 or size > 128 else 2
    warps = 8 if size > 128 else 4  # So that the sums fit in registers.
    kernel[(len(tiles.rows) * (key_heads if by_key else heads),)](
        tiles, inputs, *counts, *ctx.mask, *args,
        HEADS=heads, GROUP=heads // key_heads, SIZE=size, LANES=max(16, next_power_of_2(size)),
        DROPS=ctx.mask.threshold > 0, PRECISION=precision(inputs.q),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


def block_edges(blocks: Blocks) -> int:
    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    return int(heights @ (heights + 1) // 2 if blocks.causal else heights @ widths)


def sum_by_type(dscores: Tensor, edges: Edges, offsets: Tensor, out: Tensor) -> Tensor:
    """[H, E] -> out [segments, H, slots]"""
    segments, heads, slots = out.shape
    assert edges.types is not None
    tiles_kernel.sum_by_type[segments, slots // TYPE_STEP](
        dscores, edges.types.contiguous(), offsets.contiguous(), len(edges.sources), out, slots,
        HEADS=heads, HEAD_LANES=max(16, next_power_of_2(heads)), PRECISION=precision(dscores),
        num_warps=1, num_stages=1,
    )  # fmt: skip
    return out


def gathered(
    ctx: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, bias: Tensor | None
) -> Inputs:
    edges, types, log_sizes = ctx.edges, ctx.types, None
    if isinstance(edges, Edges):
        log_sizes = None if edges.log_sizes is None else edges.log_sizes.contiguous()
    elif types:  # Backward writes the farthest types, even where no block is that long.
        types = max(types, 2 * edges.max_distance + 1)
    rows = q, q.stride(0), k, k.stride(0), v, v.stride(0)
    return Inputs(*rows, table, TYPE_STEP * cdiv(types, TYPE_STEP), bias, log_sizes, ctx.cap)


class TileAttention(torch.autograd.Function):
    """The autograd function of the kernel on tensor cores. It keeps nothing for each edge."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        relative: Tensor | None,
        bias: Tensor | None,
        edges: Edges | Blocks,
        dropout_mask: DropoutMask,
        cap: float,
    ) -> Tensor:
        ctx.edges, ctx.mask, ctx.cap = edges, dropout_mask, float(cap) or None
        ctx.types = max((len(x) for x in (relative, bias) if x is not None), default=0)
        inputs, vectors = gathered(ctx, q, k, v, None, bias), None
        if relative is not None:
            vectors = q.new_zeros(inputs.slots, q.shape[2])
            vectors[: ctx.types] = relative
            inputs = inputs._replace(table=q.flatten(0, 1) @ vectors.T)
        out, log_mass = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        with torch.cuda.device_of(q):
            launch(tiles_kernel.forward, ctx, inputs, out, log_mass)
        ctx.save_for_backward(q, k, v, inputs.table, bias, vectors, out, log_mass)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, table, bias, vectors, out, log_mass = ctx.saved_tensors
        inputs, edges = gathered(ctx, q, k, v, table, bias), ctx.edges
        dq, dk, dv, means = (x.new_empty(x.shape) for x in (q, k, v, log_mass))
        (rows, heads, size), slots = q.shape, inputs.slots
        dscores = dtable = drelative = dbias = None
        if slots and isinstance(edges, Edges):
            dscores = q.new_empty(heads, len(edges.sources))
        elif slots:
            dtable = q.new_zeros(rows, heads, slots)
        with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
            shared = log_mass, grad.contiguous(), means
            launch(tiles_kernel.backward_by_query, ctx, inputs, out, *shared, dq, dscores, dtable)
            launch(tiles_kernel.backward_by_key, ctx, inputs, *shared, dk, dv)
            if dscores is not None and vectors is not None:
                dtable = sum_by_type(dscores, edges, edges.offsets, q.new_empty(rows, heads, slots))
            elif dscores is not None:
                # A bias may have thousands of types, and needs no sum for each query.
                count, step = len(edges.sources), max(BIAS_EDGES, 4 * slots)
                cuts = torch.arange(0, count + step, step, dtype=torch.int32, device=q.device)
                dtable = means.new_empty(len(cuts) - 1, heads, slots)
                sum_by_type(dscores, edges, cuts.clamp_(max=count), dtable)
            if dtable is not None and vectors is not None:
                dq.view(-1, size).addmm_(dtable.view(-1, slots), vectors)
                drelative = (dtable.view(-1, slots).T @ q.flatten(0, 1))[: ctx.types]
            if dtable is not None and bias is not None:
                dbias = dtable.sum(0, dtype=torch.float32).T[: ctx.types] * size**0.5
        return dq, dk, dv, drelative, dbias, None, None, None
