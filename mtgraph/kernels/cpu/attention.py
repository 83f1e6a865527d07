"""Attention by the fused CPU kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.graphs.edges import Edges
from mtgraph.kernels.cpu import attention_kernel
from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.attention_blocks import EdgeBlocks
from mtgraph.kernels.dropout_mask import DropoutMask

# The layers of a stack share their edges.
_plans: WeakKeyDictionary[Edges, EdgeBlocks] = WeakKeyDictionary()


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
    if edges.key_bounds is None and torch.is_grad_enabled():
        edges = replace(
            edges,
            query_bounds=np.array([[0, len(queries)]]),
            key_bounds=np.array([[0, len(keys)]]),
        )
    if (plan := _plans.get(edges)) is None:
        plan = _plans[edges] = EdgeBlocks(edges)
    check_rows(plan, len(keys), *(len(table) for table in (relative, bias) if table is not None))
    relative = queries.new_empty(0, queries.shape[2]) if relative is None else relative.contiguous()
    bias = queries.new_empty(queries.shape[1], 0) if bias is None else bias.T.contiguous()
    if torch.is_grad_enabled():
        return NumbaAttention.apply(queries, keys, values, relative, bias, plan, dropout_mask, cap)
    arrays = list(map(cpu.array, (queries, keys, values, relative)))
    return torch.from_numpy(run_forward(plan, arrays, cpu.array(bias), dropout_mask, cap)[0])


def check_rows(plan: EdgeBlocks, keys: int, *tables: int) -> None:
    """The kernel would read outside its arrays. A table of no rows is not used."""
    if plan.key_count > keys or any(0 < rows < plan.type_count for rows in tables):
        raise IndexError("An edge has a source or a type for which there is no row.")


def common_arguments(
    plan: EdgeBlocks, arrays: Sequence[np.ndarray], cap: float, buffers: int
) -> tuple[int, tuple]:
    """The number of threads, and the arguments with which both kernels begin."""
    q, k, v, relative = arrays
    _, heads, size = q.shape
    threads = cpu.thread_count(len(plan.sources) * heads * size)
    by_type = np.zeros((threads, len(relative) + 32), np.float32)  # Threads share no cache line.
    shared = np.zeros(1, np.int64), cpu.scratch(threads, buffers, plan.longest, size), by_type
    type_counts = plan.type_counts if len(relative) else np.zeros(len(q), np.int32)
    graph = plan.offsets, plan.sources, plan.types, type_counts
    blocks = plan.query_bounds, plan.key_rows, plan.key_bounds, plan.pools, plan.members
    return threads, (*shared, *graph, *blocks, q, k, v, relative, np.float32(cap))


def run_forward(
    plan: EdgeBlocks,
    arrays: Sequence[np.ndarray],
    bias: np.ndarray,
    dropout_mask: DropoutMask,
    cap: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """arrays: q, k, v and relative. Returns the kernel's out, weights and norms."""
    count, heads, size = arrays[0].shape
    threads, common = common_arguments(plan, arrays, cap, buffers=2)
    weights, norms = (np.empty((heads, n), np.float32) for n in (len(plan.sources), count))
    out, (seed, threshold, boost) = cpu.empty(count, heads, size), dropout_mask
    args = bias, plan.log_sizes, np.float32(boost), weights, norms, seed, threshold, out
    cpu.run(attention_kernel.forward, threads, size, *common, *args)
    return out, weights, norms


class NumbaAttention(torch.autograd.Function):
    """The autograd function of the CPU kernel. relative: [types, D]. bias: [H, types]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        relative: Tensor,
        bias: Tensor,
        plan: EdgeBlocks,
        dropout_mask: DropoutMask,
        cap: float,
    ) -> Tensor:
        arrays = list(map(cpu.array, (q, k, v, relative)))
        out, weights, norms = run_forward(plan, arrays, cpu.array(bias), dropout_mask, cap)
        ctx.cap = cap
        ctx.save_for_backward(q, k, v, relative, torch.from_numpy(weights), torch.from_numpy(norms))
        ctx.plan, ctx.boost, ctx.bias_shape = plan, np.float32(dropout_mask.scale), bias.shape
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, relative, weights, norms = ctx.saved_tensors
        plan, (_, heads, size) = ctx.plan, q.shape
        threads, common = common_arguments(
            plan, list(map(cpu.array, (q, k, v, relative))), ctx.cap, 4
        )
        inputs = ctx.boost, weights.numpy(), norms.numpy(), *plan.readers, cpu.array(grad)
        dscores = cpu.empty(threads, len(plan.sources))
        grads = [cpu.empty(len(x), heads, size) for x in (q, k, v)]
        # Each block sums the tables' gradients apart, so the threads have no say in the order.
        blocks = len(plan.key_bounds) - 1
        drelative = cpu.empty(blocks, heads, *relative.shape)
        drelative.fill(0)
        dbias = np.zeros((blocks, *ctx.bias_shape), np.float32)
        outputs = dscores, *grads, drelative, dbias
        cpu.run(attention_kernel.backward, threads, size, *common, *inputs, *outputs)
        if k.shape[1] < heads:
            grads[1:] = [x.reshape(*k.shape[:2], -1, size).sum(2) for x in grads[1:]]
        return (
            *map(torch.from_numpy, (*grads, drelative.sum((0, 1)), dbias.sum(0))),
            None,
            None,
            None,
        )
