"""Routed attention and its choice of spans, by the fused CPU kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.graphs.routes import PLACE, SEEN_STOP, SPAN, Routes
from mtgraph.kernels.cpu import routed_kernel
from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.routed_kernel import RUN
from mtgraph.kernels.dropout_mask import DropoutMask


def best(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """The `count` best allowed spans of each row, or -1 for those that it lacks."""
    chosen = np.empty((*scores.shape[:2], count), np.int32)
    threads = cpu.thread_count(8 * scores.numel())
    bits = np.empty((threads, scores.shape[2] + 32), np.int32)
    given = cpu.array(scores.contiguous()).view(np.int32)
    arrays = given[None], allowed.contiguous().numpy(), bits, chosen[None]
    cpu.run(routed_kernel.select, threads, 1, *arrays)
    return torch.from_numpy(chosen)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    terms: Tensor,
    routes: Routes,
    chosen: Tensor,
    dropout_mask: DropoutMask,
    cap: float,
) -> Tensor:
    types = 2 * routes.routing.max_distance + 1
    if routes.key_count > len(keys) or terms.shape[2] not in (0, types):
        raise IndexError("An edge has a source or a type for which there is no row.")
    return NumbaRouted.apply(queries, keys, values, terms, routes, chosen, dropout_mask, cap)


def common_arguments(
    routes: Routes, chosen: Tensor, tensors: Sequence[Tensor], mask: DropoutMask, cap: float
) -> tuple[int, np.ndarray, tuple]:
    """The number of threads, the first run of each text, and the arguments of both kernels."""
    reads, (count, heads, size) = routes.reads.numpy(), tensors[0].shape
    texts = np.append(np.flatnonzero(np.diff(reads[:, PLACE], prepend=-1)), count)
    runs = np.union1d(texts, np.arange(0, count, RUN))
    width = chosen.shape[2] + routes.near_width
    threads = cpu.thread_count(count * heads * size * width * SPAN)
    numbers = cpu.scratch(threads * 4 * RUN * (size + SPAN))
    rows = numbers[: threads * 4 * RUN * size].reshape(threads, 4, RUN, size)
    lanes = numbers[rows.size :].reshape(threads, 4, RUN, SPAN)
    ends = np.empty((threads, reads[:, SEEN_STOP].max() // SPAN + 32), np.int32)
    readers = np.empty((threads, min(count, RUN) * width), np.int32)
    moves = routes.routing.chunk, routes.turns.numpy()[None]
    scratch = np.zeros(1, np.int64), rows, lanes, lanes.reshape(threads, 4, 1, -1), ends, readers
    graph = runs, reads, routes.slots.numpy(), chosen.int().numpy(), *moves
    dropout = mask.seed, mask.threshold, np.float32(mask.scale)
    arguments = *scratch, *graph, *map(cpu.array, tensors), np.float32(cap), dropout
    return threads, np.searchsorted(runs, texts), arguments


class NumbaRouted(torch.autograd.Function):
    """Keeps no weights: the backward pass computes the scores again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        terms: Tensor,
        routes: Routes,
        chosen: Tensor,
        mask: DropoutMask,
        cap: float,
    ) -> Tensor:
        threads, _, common = common_arguments(routes, chosen, (q, k, v, terms), mask, cap)
        results = np.empty((q.shape[1], len(q)), np.float32), cpu.empty(*q.shape)
        cpu.run(routed_kernel.forward, threads, q.shape[2], *common, *results)
        log_sums, out = map(torch.from_numpy, results)
        ctx.save_for_backward(chosen, log_sums, out, q, k, v, terms)
        ctx.routes, ctx.settings = routes, (mask, cap)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chosen, log_sums, out, q, k, v, terms = ctx.saved_tensors
        threads, texts, common = common_arguments(
            ctx.routes, chosen, (q, k, v, terms), *ctx.settings
        )
        by_head = (torch.zeros(q.shape[1], len(k), q.shape[2]).transpose(0, 1) for _ in "kv")
        grads = [torch.empty(q.shape), *by_head, torch.zeros(terms.shape)]
        given = log_sums.numpy(), cpu.array(out), texts, cpu.array(grad), *map(cpu.array, grads)
        cpu.run(routed_kernel.backward, threads, q.shape[2], *common, *given)
        grads[1:3] = [x.unflatten(1, (k.shape[1], -1)).sum(2) for x in grads[1:3]]
        return *grads, None, None, None, None
