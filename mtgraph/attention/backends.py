"""Which back end takes a call. Each is imported on first use, as some take seconds."""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from mtgraph.errors import UserError, suggest
from mtgraph.graphs.edges import Blocks, Edges

BACKENDS = ("auto", "dgl", "torch", "sdpa", "numba", "triton")
# Up to this many keys a query, the CPU kernel beats matmuls on complete blocks. It holds out
# longer where those need padding, and longer still where torch has no fused form of them.
EVEN_DEGREE, RAGGED_DEGREE, UNFUSED_DEGREE = 24, 48, 128

logger = logging.getLogger(__name__)


@cache
def load(name: str) -> Callable[..., Tensor]:
    return import_module(f"mtgraph.attention.{name}_backend").attend


def choose(wish: str, queries: Tensor, edges: Edges | Blocks, unfused: bool) -> str:
    """The back end wished for if it can take the call, or else the fastest that can.

    unfused: the call has relative positions or dropout.
    """
    if wish not in BACKENDS:
        raise UserError(f"There is no attention back end {wish!r}. {suggest(wish, BACKENDS)}")
    if wish != "auto" and is_able(wish, queries, edges):
        return wish
    if is_able("numba", queries, edges):
        return "numba" if isinstance(edges, Edges) or is_short(edges, unfused) else "sdpa"
    if isinstance(edges, Blocks):
        return "sdpa"
    if queries.is_cuda and is_able("triton", queries, edges):
        return "triton"
    return "torch"


def is_able(name: str, queries: Tensor, edges: Edges | Blocks) -> bool:
    if name == "sdpa":
        return isinstance(edges, Blocks)
    if name == "numba":
        return queries.is_cpu and queries.dtype != torch.float64
    if name == "triton":
        return False
    return name == "torch" or queries.is_cpu  # The DGL on PyPI has no GPU code.


def is_short(blocks: Blocks, unfused: bool) -> bool:
    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    degree = heights @ widths / heights.sum() / (2 if blocks.causal else 1)
    is_even = np.ptp(heights) == np.ptp(widths) == 0
    return degree <= (UNFUSED_DEGREE if unfused else EVEN_DEGREE if is_even else RAGGED_DEGREE)
