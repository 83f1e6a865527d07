"""Which back end takes a call. Each is imported on first use, as some take seconds."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from torch import Tensor

from mtgraph.errors import UserError, suggest
from mtgraph.graphs.edges import Blocks, Edges

BACKENDS = ("auto", "dgl", "torch", "sdpa", "numba", "triton")


@cache
def load(name: str) -> Callable[..., Tensor]:
    return import_module(f"mtgraph.attention.{name}_backend").attend


def choose(wish: str, queries: Tensor, edges: Edges | Blocks, typed: bool, dropout: bool) -> str:
    if wish not in BACKENDS:
        raise UserError(f"There is no attention back end {wish!r}. {suggest(wish, BACKENDS)}")
    if wish in ("dgl", "torch", "numba"):
        return wish
    return "sdpa" if isinstance(edges, Blocks) else "numba" if queries.is_cpu else "torch"
