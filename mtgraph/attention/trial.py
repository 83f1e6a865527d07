"""The trials of a GPU kernel before its first use: is it right here, and is it the faster one?

A process holds its own trials and talks to no other, so none can wait for one that chose otherwise.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mtgraph.attention import scatter
from mtgraph.graphs.batching import pack
from mtgraph.graphs.edges import Blocks, Edges, bounds
from mtgraph.graphs.routes import Routes
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import planned
from mtgraph.kernels.torch_settings import allows_tf32
from mtgraph.kernels.triton.trial import TOLERANCE, compare

TF32_TOLERANCE = 2e-2
TYPES = 27  # As many as `bpt` has.
CAP = 1.5  # Low enough to bend random scores. Its value is not compiled in.
# The race has sequences of this many tokens, and about this many numbers in its tokens' queries.
RACE_LENGTH, RACE_NUMBERS = 256, 2**22

Backend = Callable[..., Tensor]


class Call(NamedTuple):
    """All that Triton compiles a kernel for, so that a trial runs the very code that will be used.

    complete: the edges are `Blocks`. sized: they have `log_sizes`.
    group: the heads that share a key. types: the rows of `relative`.
    key_value_dtypes: autocast can leave them unlike that of the queries. None is the same.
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
    group: int = 1
    types: int = TYPES
    key_value_dtypes: tuple[torch.dtype, torch.dtype] | None = None

    @staticmethod
    def of(
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        edges: Edges | Blocks | Routes,
        relative: Tensor | None,
        bias: Tensor | None,
        dropout: float,
        cap: float,
    ) -> "Call":
        _, heads, size = queries.shape
        return Call(
            queries.device,
            queries.dtype,
            heads,
            size,
            complete=isinstance(edges, Blocks),
            relative=relative is not None,
            bias=bias is not None,
            sized=isinstance(edges, Edges) and edges.log_sizes is not None,
            dropout=dropout > 0,
            gradients=torch.is_grad_enabled(),
            tf32=queries.is_cuda and queries.dtype == torch.float32 and allows_tf32(),
            capped=cap > 0,
            group=heads // keys.shape[1],
            types=TYPES if relative is None else len(relative),
            key_value_dtypes=(keys.dtype, values.dtype),
        )

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Of the output's gradient, q, k, v, `relative` and `bias`."""
        own = [self.dtype] * 2
        return [*own, *(self.key_value_dtypes or own), *own]

    @property
    def tolerance(self) -> float:
        return max(TF32_TOLERANCE * self.tf32, *(TOLERANCE[dtype] for dtype in self.dtypes))


def check(backend: Backend, call: Call, tiled: bool) -> None:
    """Raises unless the output and gradients on a small graph match those of a CPU in float64."""
    heights, widths = ([3, 64], [3, 64]) if tiled else ([2, 3], [3, 37])
    if call.complete and (call.relative or call.bias):
        heights = widths = [3, 130]  # Tiles far from the diagonal take another branch.
    blocks = Blocks(bounds(heights), bounds(widths), False, min(2, (call.types - 1) // 2))
    listed = _with_sizes(blocks.listed, call)
    inputs = random_inputs(listed, call)
    edges = blocks if call.complete else listed
    ours = runner(backend, planned(edges) if tiled else edges, call, inputs)()
    exact = call._replace(device=torch.device("cpu"), dtype=torch.float64, key_value_dtypes=None)
    compare(ours, runner(scatter.attend, listed, exact, inputs)(), call.tolerance)


def race(backends: list[Backend], call: Call) -> list[float]:
    """The seconds that each takes on a batch of `bpt`."""
    count = max(1, RACE_NUMBERS // (RACE_LENGTH * call.heads * call.size))
    graph = pack(Topology({"_target_": BUILT_IN["bpt"]}), [[RACE_LENGTH]] * min(64, count), False)
    assert isinstance(graph.edges, Edges)
    edges = planned(_with_sizes(graph.edges, call))
    inputs = random_inputs(edges, call._replace(types=max(call.types, TYPES)))
    return [seconds_of(runner(backend, edges, call, inputs), call.device) for backend in backends]


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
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
    shapes: list[tuple[int, ...] | None] = [
        *[(queries, call.heads, call.size)] * 2,
        *[(keys, call.heads // call.group, call.size)] * 2,
        (call.types, call.size) if call.relative else None,
        (call.types, call.heads) if call.bias else None,
    ]
    generator = torch.Generator().manual_seed(0)
    return [
        None if shape is None else torch.randn(shape, generator=generator).to(dtype)
        for shape, dtype in zip(shapes, call.dtypes, strict=True)
    ]


def runner(
    backend: Backend, edges: Edges | Blocks, call: Call, inputs: list[Tensor | None]
) -> Callable[[], list[Tensor]]:
    """Moves everything to the call's device. The function gives the output and its gradients."""
    grad, q, k, v, *tables = (
        None if x is None else x.to(call.device, dtype, copy=True).requires_grad_()
        for x, dtype in zip(inputs, call.dtypes, strict=True)
    )
    leaves, edges = [x for x in (q, k, v, *tables) if x is not None], edges.to(call.device)
    mask = DropoutMask(seed=12345, threshold=2**29, scale=4 / 3) if call.dropout else DropoutMask()

    def run() -> list[Tensor]:
        out = backend(q, k, v, edges, *tables, mask, CAP * call.capped).to(call.dtype)
        return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if call.gradients else ())]

    return run
