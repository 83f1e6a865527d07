"""Attention by the fused CPU kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.graphs.edges import Edges, bounds, ranges
from mtgraph.kernels.cpu import attention_kernel
from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.dropout_mask import DropoutMask

NO_POOLS = np.zeros(1, np.int32)
TASK_QUERIES = 64  # Short blocks are merged until they have about this many queries.


class EdgeBlocks:
    """The edges of a batch as arrays, cut into blocks that threads compute independently.

    Block b reads the keys key_rows[key_bounds[b] : key_bounds[b + 1]].

    sources: [E], counted within those. Decoding has no key_rows, and counts from row 0.
    type_counts: [Q], one more than a query's highest type. It is 0 if all its edges share one
        type, since that cancels in the softmax, and -1 if it is not known.
    pools, members: pooled span s is the mean of members[pools[s] : pools[s + 1]], counted likewise.
    longest: the most queries or keys that the kernel copies for one block.
    """

    def __init__(self, edges: Edges) -> None:
        self.offsets = np.ascontiguousarray(cpu.shared(edges.offsets), np.int32)
        self.rows = self.sources = np.ascontiguousarray(cpu.shared(edges.sources), np.int32)
        self.key_count = rows_needed(self.rows)
        log_sizes = () if edges.log_sizes is None else cpu.shared(edges.log_sizes)
        self.log_sizes = np.ascontiguousarray(log_sizes, np.float32)
        starts, self.pools, self.members = self.offsets[:-1], self.offsets[:1], self.rows[:0]
        self.types, self.type_count = self.rows[:0], 0
        self.type_counts = np.zeros(len(starts), np.int32)
        if edges.types is not None:
            self.types = np.ascontiguousarray(cpu.shared(edges.types), np.int32)
            self.type_count = rows_needed(self.types)
        if edges.query_bounds is None or edges.key_bounds is None:
            # A decoding step. Nothing here may depend on its numbers, as it may be replayed.
            self.query_bounds = np.array([[*range(0, len(starts), TASK_QUERIES), len(starts)]])
            self.type_counts[:] = -1
            self.key_rows, self.key_bounds, self.longest = np.arange(0), np.arange(0), 0
            return
        if edges.types is not None:
            highest = np.maximum.reduceat(self.types, starts)
            self.type_counts = (highest + 1) * (np.minimum.reduceat(self.types, starts) < highest)
        tasks = edges.query_bounds.sum(0) // TASK_QUERIES
        cuts = np.append(np.flatnonzero(np.diff(tasks[:-1], prepend=-1)), len(tasks) - 1)
        self.query_bounds = edges.query_bounds.take(cuts, 1).astype(np.int64)
        self.key_rows, self.key_bounds, places = by_block(edges.key_bounds.take(cuts, 1))
        self.sources = places.take(self.rows)
        if edges.pools:
            self.pools = np.ascontiguousarray(edges.pools.offsets.numpy(), np.int32)
            self.members = places.take(edges.pools.sources.numpy())
            self.key_count -= len(self.pools) - 1
        self.longest = max(np.diff(self.key_bounds).max(), np.diff(self.query_bounds).sum(0).max())

    @cached_property
    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """offsets [K + 1] and readers [2, E]: key r has readers[:, offsets[r] : offsets[r + 1]].

        Each is the number of an edge, and the query it leads to, counted within their block.
        """
        from scipy.sparse import csr_array  # For its counting sort, which decoding does not need.

        numbers = np.arange(len(self.rows), dtype=np.int32)
        shape = len(self.offsets) - 1, len(self.key_rows)
        matrix = csr_array((numbers, self.rows, self.offsets), shape).tocsc()
        queries = by_block(self.query_bounds)[2].take(matrix.indices)
        return matrix.indptr.astype(np.int32), np.stack([matrix.data, queries]).view(np.uint32)


def rows_needed(indices: np.ndarray) -> int:
    """One more than the largest index, a negative one counting as too large for any tensor."""
    return int(indices.view(np.uint32).max(initial=0)) + 1


def by_block(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows block by block, where each block starts among them, and each row's place in it."""
    sizes = np.diff(runs).T
    rows, totals = ranges(runs[:, :-1].T.ravel(), sizes.ravel()), sizes.sum(1)
    places = np.empty(len(rows), np.int32)
    places[rows] = ranges(np.zeros_like(totals), totals)
    return rows, bounds(totals), places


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


def write_rows(
    both: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor, pools: Edges | None
) -> None:
    """As `Cache.write`. The caller vouches for the slots."""
    graph = (
        (cpu.shared(pools.offsets), cpu.shared(pools.sources)) if pools else (NO_POOLS, NO_POOLS)
    )
    arrays = [*map(cpu.array, new), *map(cpu.shared, both)]
    threads, size = cpu.thread_count(4 * arrays[0].size), arrays[0].shape[2]
    cpu.run(attention_kernel.write, threads, size, cpu.shared(slots), *graph, *arrays)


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
