"""Attention by the fused GPU kernel."""

from collections.abc import Sequence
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
    cap: float = 0.0,
) -> Tensor:
    if relative is None:
        table = queries.new_empty(*queries.shape[:2], 0, dtype=torch.float32)
    else:
        table = queries.float() @ (relative.float().T * queries.shape[2] ** -0.5)
    bias = table.new_empty(0, queries.shape[1]) if bias is None else bias.float()
    return TritonAttention.apply(
        *map(with_packed_heads, (queries, keys, values)), table, bias, edges, dropout_mask, cap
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
    tensors: Sequence[Tensor], edges: Edges, dropout_mask: DropoutMask, cap: float
) -> tuple[tuple, dict[str, int]]:
    """What both passes over the queries begin with, and their constants."""
    q, k, v, table, bias = tensors
    types = edges.sources if edges.types is None else edges.types
    log_sizes = bias if edges.log_sizes is None else edges.log_sizes.contiguous()
    graph = edges.offsets.contiguous(), edges.sources.contiguous(), types.contiguous(), len(types)
    rows = q, q.stride(0), k, k.stride(0), v, v.stride(0)
    constants = {"TYPES": table.shape[2], "BIASED": len(bias) > 0, "SIZED": log_sizes is not bias}
    constants["GROUP"] = q.shape[1] // k.shape[1]
    return (*rows, float(cap) or None, table, bias, log_sizes, *graph, *dropout_mask), constants


class TritonAttention(torch.autograd.Function):
    """The autograd function of the GPU kernel. `table` adds to a score by query, head and type."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor,
        bias: Tensor,
        edges: Edges,
        dropout_mask: DropoutMask,
        cap: float,
    ) -> Tensor:
        table, bias = table.contiguous(), bias.contiguous()
        out, log_mass = q.new_empty(q.shape), table.new_empty(q.shape[:2])
        common, constants = common_arguments((q, k, v, table, bias), edges, dropout_mask, cap)
        launch(attention_kernel.forward, out, *common, out, log_mass, **constants)
        ctx.save_for_backward(q, k, v, table, bias, out, log_mass)
        ctx.edges, ctx.dropout_mask, ctx.cap = edges, dropout_mask, cap
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, table, bias, out, log_mass = ctx.saved_tensors
        grad, count, types = grad.contiguous(), len(ctx.edges.sources), table.shape[2]
        dq, dk, dv, dtable = (x.new_empty(x.shape) for x in (q, k, v, table))
        weights, dscores = table.new_empty(2, q.shape[1], count)
        common, constants = common_arguments(
            (q, k, v, table, bias), ctx.edges, ctx.dropout_mask, ctx.cap
        )
        args = *common, out, log_mass, grad, dq, dtable, weights, dscores
        slots = next_power_of_2(max(1, types))
        launch(attention_kernel.differentiate, dq, *args, **constants, SLOTS=slots)
        dbias = torch.zeros_like(bias)
        if len(bias):  # `dscores` includes the scale, which the bias does not share.
            dbias.index_add_(0, ctx.edges.types, dscores.T, alpha=q.shape[2] ** 0.5)
        readers = reverse(ctx.edges, len(k))
        for x, by_edge, result in (q, dscores, dk), (grad, weights, dv):
            args = x, x.stride(0), by_edge, *readers, count, result
            launch(attention_kernel.collect, result, *args, GROUP=constants["GROUP"])
        return dq, dk, dv, dtable, dbias, None, None, None
