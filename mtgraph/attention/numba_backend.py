"""Attention by the fused CPU kernel: its division of the work, and its place in autograd."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.attention import cpu, numba_kernel
from mtgraph.attention.noise import Noise
from mtgraph.attention.simd import lanes
from mtgraph.graphs.edges import Edges, bounds, ranges

TASK_QUERIES = 64  # Short blocks are merged until a task has about this many queries.


class Plan(NamedTuple):
    """Edges cut into blocks. Block b reads the keys key_rows[key_bounds[b] : key_bounds[b + 1]].

    `sources` count within those. With no key_rows, they are rows of the keys as given.
    """

    offsets: np.ndarray
    sources: np.ndarray
    types: np.ndarray
    query_bounds: np.ndarray
    key_rows: np.ndarray
    key_bounds: np.ndarray


# The layers of a stack share their edges.
_plans: WeakKeyDictionary[Edges, Plan] = WeakKeyDictionary()


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges,
    relative: Tensor | None,
    noise: Noise,
) -> Tensor:
    if relative is None:
        relative = queries.new_empty(0, queries.shape[2])
    if edges not in _plans:
        _plans[edges] = make_plan(edges)
    return Fused.apply(queries, keys, values, relative.contiguous(), _plans[edges], noise)


def make_plan(edges: Edges) -> Plan:
    offsets, sources = edges.offsets.numpy(), edges.sources.numpy()
    types = sources[:0] if edges.types is None else edges.types.numpy()
    queries = len(offsets) - 1
    if edges.query_bounds is None or edges.key_bounds is None:
        query_bounds = np.append(np.arange(0, queries, TASK_QUERIES), queries)[None]
        return Plan(offsets, sources, types, query_bounds, np.arange(0), np.arange(0))
    tasks = edges.query_bounds.sum(0) // TASK_QUERIES
    cuts = np.append(np.flatnonzero(np.diff(tasks[:-1], prepend=-1)), len(tasks) - 1)
    query_bounds, key_runs = edges.query_bounds.take(cuts, 1), edges.key_bounds[:, cuts].T
    run_sizes = np.diff(key_runs, axis=0)
    key_rows, sizes = ranges(key_runs[:-1].ravel(), run_sizes.ravel()), run_sizes.sum(1)
    within = np.empty(len(key_rows), np.int32)
    within[key_rows] = ranges(np.zeros_like(sizes), sizes)
    return Plan(offsets, within.take(sources), types, query_bounds, key_rows, bounds(sizes))


def launch(kernel: Any, buffers: int, plan: Plan, queries: np.ndarray, *args: Any) -> None:
    _, heads, size = queries.shape
    threads = cpu.thread_count(len(plan.sources) * heads * size)
    scratch = cpu.empty(threads, buffers, np.diff(plan.key_bounds).max(initial=0), size)
    scratch[:, 2:] = 0
    cpu.run(kernel, lanes(size), scratch, *plan, queries, *args, threads=threads, variant=size)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, relative: Tensor, plan: Plan, noise: Noise
    ) -> Tensor:
        count, heads, _ = q.shape
        weights, norms = cpu.empty(heads, len(plan.sources)), cpu.empty(heads, count)
        out = cpu.empty(*q.shape)
        inputs = map(cpu.array, (q, k, v, relative))
        seed, threshold, boost = noise.seed, noise.threshold, np.float32(noise.scale)
        launch(numba_kernel.forward, 2, plan, *inputs, seed, threshold, boost, weights, norms, out)
        ctx.save_for_backward(q, k, v, relative, torch.from_numpy(weights), torch.from_numpy(norms))
        ctx.plan, ctx.boost = plan, boost
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, relative, weights, norms = map(cpu.array, ctx.saved_tensors)
        plan = ctx.plan
        grads = [cpu.empty(*x.shape) for x in (q, k, v)]
        drelative = cpu.empty(len(plan.key_bounds) - 1, q.shape[1], *relative.shape)
        drelative[:] = 0
        saved = q, k, v, relative, ctx.boost, weights, norms
        launch(numba_kernel.backward, 4, plan, *saved, cpu.array(grad), *grads, drelative)
        return *map(torch.from_numpy, (*grads, drelative.sum((0, 1)))), None, None
