"""The trials of a GPU kernel before its first use: is it right here, and is it the faster one?

A process holds its own trials and talks to no other, so none can wait for one that chose otherwise.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mtgraph.attention import scatter
from mtgraph.graphs.batching import pack
from mtgraph.graphs.edges import Blocks, Edges, bounds
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import planned
from mtgraph.kernels.tf32 import allows_tf32

# The error allowed, as a share of the largest value compared.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TF32_TOLERANCE = 2e-2
TYPES = 27  # As many as `bpt` has.
# The race has sequences of this many tokens, and about this many numbers in its tokens' queries.
RACE_LENGTH, RACE_NUMBERS = 256, 2**22

Backend = Callable[..., Tensor]


class Call(NamedTuple):
    """All that Triton compiles a kernel for, so that a trial runs the very code that will be used.

    complete: the edges are `Blocks`. sized: they have `log_sizes`.
    """

    device: torch.device
    dtype: torch.dtype
    heads: int
    size: int
    complete: bool = False
    relative: bool = False
    bias: bool = False
    sized: bool = False
    dropout: bool = False
    gradients: bool = True
    tf32: bool = False
    capped: bool = False

    @staticmethod
    def of(
        queries: Tensor,
        edges: Edges | Blocks,
        relative: bool,
        bias: bool,
        dropout: bool,
        capped: bool = False,
    ) -> "Call":
        sized = isinstance(edges, Edges) and edges.log_sizes is not None
        tf32 = queries.is_cuda and queries.dtype == torch.float32 and allows_tf32()
        kind = queries.device, queries.dtype, queries.shape[1], queries.shape[2]
        terms = relative, bias, sized, dropout
        return Call(*kind, isinstance(edges, Blocks), *terms, torch.is_grad_enabled(), tf32, capped)


@contextmanager
def apart() -> Iterator[None]:
    """Sets the caller's modes aside. Activation checkpointing would count what a trial saves."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def check(backend: Backend, call: Call, tiled: bool) -> None:
    """Raises unless the output and gradients on a small graph match those of a CPU in float64."""
    heights, widths = ([3, 64], [3, 64]) if tiled else ([2, 3], [3, 37])
    if call.complete and (call.relative or call.bias):
        heights = widths = [3, 130]  # Tiles far from the diagonal take another branch.
    blocks = Blocks(bounds(heights), bounds(widths), False, 2)
    listed = _with_sizes(blocks.listed, call)
    inputs = random_inputs(listed, call)
    edges = blocks if call.complete else listed
    ours = runner(backend, planned(edges) if tiled else edges, call, inputs)()
    exact = call._replace(device=torch.device("cpu"), dtype=torch.float64)
    tolerance = TF32_TOLERANCE if call.tf32 else TOLERANCE[call.dtype]
    for one, other in zip(ours, runner(scatter.attend, listed, exact, inputs)(), strict=True):
        margin = tolerance * max(1.0, float(other.abs().max()))
        torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=margin)


def race(backends: list[Backend], call: Call) -> list[float]:
    """The seconds that each takes on a batch of `bpt`."""
    count = max(1, RACE_NUMBERS // (RACE_LENGTH * call.heads * call.size))
    graph = pack(Topology({"_target_": BUILT_IN["bpt"]}), [[RACE_LENGTH]] * min(64, count), False)
    assert isinstance(graph.edges, Edges)
    edges = planned(_with_sizes(graph.edges, call))
    inputs = random_inputs(edges, call)
    return [_seconds(runner(backend, edges, call, inputs), call.device) for backend in backends]


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """The best of a few rounds, the first of which may compile."""
    times = []
    for _ in range(4):
        torch.cuda.synchronize(device)
        started = time.perf_counter()
        for _ in range(3):
            run()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times) / 3


def _with_sizes(edges: Edges, call: Call) -> Edges:
    return replace(edges, log_sizes=(edges.sources % 3).float()) if call.sized else edges


def random_inputs(edges: Edges, call: Call) -> list[Tensor | None]:
    """The output's gradient, q, k, v, `relative` and `bias`. No generator of the caller's moves."""
    assert edges.key_bounds is not None
    queries, keys = len(edges.offsets) - 1, int(edges.key_bounds.flat[-1])
    shapes = [(rows, call.heads, call.size) for rows in (queries, queries, keys, keys)]
    tables = [((TYPES, call.size), call.relative), ((TYPES, call.heads), call.bias)]
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(call.dtype) if is_used else None
        for shape, is_used in [*((shape, True) for shape in shapes), *tables]
    ]


def runner(
    backend: Backend, edges: Edges | Blocks, call: Call, inputs: list[Tensor | None]
) -> Callable[[], list[Tensor]]:
    """Moves everything to the call's device. The function gives the output and its gradients."""
    grad, q, k, v, *tables = (
        None if x is None else x.to(call.device, call.dtype, copy=True).requires_grad_()
        for x in inputs
    )
    leaves, edges = [x for x in (q, k, v, *tables) if x is not None], edges.to(call.device)
    mask = DropoutMask(seed=12345, threshold=2**29, scale=4 / 3) if call.dropout else DropoutMask()

    def run() -> list[Tensor]:
        out = backend(q, k, v, edges, *tables, mask).to(call.dtype)
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if call.gradients else ())]

    return run
