"""Attention by the fused GPU kernel."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import next_power_of_2

from mtgraph.graphs.edges import Edges
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.triton import attention_kernel

# The layers of a stack share their edges.
_reversed: WeakKeyDictionary[Edges, tuple[Tensor, ...]] = WeakKeyDictionary()


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout_mask: DropoutMask,
) -> Tensor:
    if relative is None:
        table = queries.new_empty(*queries.shape[:2], 0, dtype=torch.float32)
    else:
        table = queries.float() @ (relative.float().T * queries.shape[2] ** -0.5)
    if bias is not None:
        by_head = bias.float().T.expand(len(queries), -1, -1)
        table = by_head if relative is None else table + by_head
    return TritonAttention.apply(
        *map(with_packed_heads, (queries, keys, values)), table, edges, dropout_mask
    )


def with_packed_heads(x: Tensor) -> Tensor:
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def reverse(edges: Edges, keys: int) -> tuple[Tensor, ...]:
    """Sorted by key: the offsets, the edges' numbers, and the queries that they lead to."""
    if edges not in _reversed or len(_reversed[edges][0]) != keys + 1:
        sources, order = edges.sources.sort(stable=True)
        rows = torch.arange(keys + 1, dtype=sources.dtype, device=sources.device)
        offsets = torch.searchsorted(sources, rows, out_int32=True)
        _reversed[edges] = offsets, order.int(), edges.destinations()[order].int()
    return _reversed[edges]


def launch(kernel: Any, result: Tensor, *args: Any, **constants: int) -> None:
    """One program for each row and head of the result."""
    rows, heads, size = result.shape
    lanes = next_power_of_2(size)
    shape = {"HEADS": heads, "SIZE": size, "LANES": lanes, "num_warps": min(8, max(1, lanes // 64))}
    with torch.cuda.device_of(result):
        kernel[(rows * heads,)](*args, **shape, **constants)


def common_arguments(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, edges: Edges, dropout_mask: DropoutMask
) -> tuple:
    types = edges.sources if edges.types is None else edges.types
    graph = edges.offsets.contiguous(), edges.sources.contiguous(), types.contiguous(), len(types)
    return q, q.stride(0), k, k.stride(0), v, v.stride(0), table, *graph, *dropout_mask


class TritonAttention(torch.autograd.Function):
    """The autograd function of the GPU kernel. `table` adds to a score by query, head and type."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        edges: Edges,
        dropout_mask: DropoutMask,
    ) -> Tensor:
        table = table.contiguous()
        out, log_mass = q.new_empty(q.shape), table.new_empty(q.shape[:2])
        common = common_arguments(q, k, v, table, edges, dropout_mask)
        launch(attention_kernel.forward, out, *common, out, log_mass, TYPES=table.shape[2])
        ctx.save_for_backward(q, k, v, table, out, log_mass)
        ctx.edges, ctx.dropout_mask = edges, dropout_mask
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, table, out, log_mass = ctx.saved_tensors
        grad, count, types = grad.contiguous(), len(ctx.edges.sources), table.shape[2]
        dq, dk, dv, dtable = (x.new_empty(x.shape) for x in (q, k, v, table))
        weights, dscores = table.new_empty(2, q.shape[1], count)
        common = common_arguments(q, k, v, table, ctx.edges, ctx.dropout_mask)
        args = *common, out, log_mass, grad, dq, dtable, weights, dscores
        slots = next_power_of_2(max(1, types))
        launch(attention_kernel.differentiate, dq, *args, TYPES=types, SLOTS=slots)
        readers = reverse(ctx.edges, len(k))
        for x, factors, result in (q, dscores, dk), (grad, weights, dv):
            launch(
                attention_kernel.collect, result, x, x.stride(0), factors, *readers, count, result
            )
        return dq, dk, dv, dtable, None, None
