"""Which back end takes a call. Each is imported on first use, as some take seconds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from mtgraph.attention import trial
from mtgraph.attention.trial import Call
from mtgraph.config.training import BACKENDS
from mtgraph.errors import UserError, suggest
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.kernels.plans import plan_of
from mtgraph.kernels.triton.trial import apart, error_of, is_interpreted

MODULES = {
    "dgl": "mtgraph.attention.reference",
    "torch": "mtgraph.attention.scatter",
    "sdpa": "mtgraph.attention.sdpa",
    "numba": "mtgraph.kernels.cpu.attention",
    "triton": "mtgraph.kernels.triton.attention",
    "tiles": "mtgraph.kernels.triton.tiles",
}
# Up to this many keys a query, our kernels beat padded matmuls on complete blocks. The CPU's holds
# out longer where torch has no fused form of them.
SHORT_DEGREE, UNFUSED_SHORT_DEGREE = 80, 192
MAX_TILE_HEAD_BYTES = 512  # Beyond it, a program's tiles no longer fit in shared memory.
# `tiles` loses the race only if it takes this many times as long, so that noise does not decide.
RACE_MARGIN = 1.25

logger = logging.getLogger(__name__)
# For each kernel that has failed a trial in this process, the first error.
failures: dict[str, str] = {}
_records: list[set[str]] = []


@cache
def load(name: str) -> Callable[..., Tensor]:
    return import_module(MODULES[name]).attend


@contextmanager
def backends_used() -> Iterator[set[str]]:
    """Collects the names of the back ends that really take the calls made meanwhile."""
    _records.append(set())
    try:
        yield _records[-1]
    finally:
        _records.pop()


def choose(wish: str, edges: Edges | Blocks, call: Call) -> str:
    """The back end wished for if it can take the call, or else the fastest that can."""
    if wish not in BACKENDS:
        raise UserError(f"There is no attention back end {wish!r}. {suggest(wish, BACKENDS)}")
    return used(wish if wish != "auto" and is_able(wish, edges, call) else fastest(edges, call))


def used(name: str) -> str:
    for record in _records:
        record.add(name)
    return name


def fastest(edges: Edges | Blocks, call: Call) -> str:
    typed, is_cuda = call.relative or call.bias, call.device.type == "cuda"
    if is_able("numba", edges, call):
        is_light = isinstance(edges, Edges) or is_short(edges, typed or call.dropout)
        is_light = is_light or call.capped
        return "numba" if is_light else "sdpa"
    if isinstance(edges, Blocks) and not call.capped:
        # No race decides here, because the two draw different dropout masks.
        wants_tiles = is_cuda and (typed or is_short(edges, unfused=False))
        return "tiles" if wants_tiles and is_able("tiles", edges, call) else "sdpa"
    if is_cuda and is_able("tiles", edges, call) and (isinstance(edges, Blocks) or tiles_win(call)):
        return "tiles"
    return "triton" if is_cuda and is_able("triton", edges, call) else "torch"


def is_able(name: str, edges: Edges | Blocks, call: Call) -> bool:
    if name == "sdpa":
        return isinstance(edges, Blocks) and not call.capped
    if name == "numba":
        return call.device.type == "cpu" and call.dtype != torch.float64
    if name in ("triton", "tiles"):
        if not (call.device.type == "cuda" or is_interpreted()) or call.dtype == torch.float64:
            return False
        if name == "triton":
            return passes(name, call._replace(complete=False))
        return suits_tiles(edges, call) and passes(name, call)
    return name == "torch" or call.device.type == "cpu"  # The DGL on PyPI has no GPU code.


def is_short(blocks: Blocks, unfused: bool) -> bool:
    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    degree = heights @ widths / heights.sum() / (2 if blocks.causal else 1)
    return degree <= (UNFUSED_SHORT_DEGREE if unfused else SHORT_DEGREE)


def suits_tiles(edges: Edges | Blocks, call: Call) -> bool:
    if call.size * call.dtype.itemsize > MAX_TILE_HEAD_BYTES:
        return False
    if isinstance(edges, Edges):
        return plan_of(edges) is not None
    # In a block, the kernel takes the distance between two rows for that of their tokens.
    return not (call.relative or call.bias) or np.array_equal(edges.query_bounds, edges.key_bounds)


@cache
def passes(name: str, call: Call) -> bool:
    """Whether a Triton kernel is there, compiles and is right."""
    error = error_of(lambda: trial.check(load(name), call, tiled=name == "tiles"))
    if error and name not in failures:
        failures[name] = error
        logger.warning(
            f"The attention kernel `{name}` failed its trial on {call.device} in {call.dtype} "
            f"({error}). A slower back end takes its place."
        )
    return not error


def tiles_win(call: Call) -> bool:
    # The two kernels round differently, so a run that must repeat exactly cannot ask a clock.
    return torch.are_deterministic_algorithms_enabled() or is_interpreted() or wins_race(call)


@cache
def wins_race(call: Call) -> bool:
    if not passes("triton", call):
        return True
    with apart():
        tiles, rows = trial.race([load("tiles"), load("triton")], call)
    if tiles > RACE_MARGIN * rows:
        logger.info(f"Attention uses `triton`: `tiles` took {tiles / rows:.1f} times as long here.")
    return tiles <= RACE_MARGIN * rows
