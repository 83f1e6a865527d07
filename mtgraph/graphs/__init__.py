"""Topologies, and the batcher that packs them. The names here are for users' own programs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mtgraph.graphs import builtin
from mtgraph.graphs.dgl_import import HAS_DGL
from mtgraph.graphs.edge_list import EdgeList
from mtgraph.graphs.linked import dependency, repeats

__all__ = ["bpt", "dense", "dependency", "recall", "repeats", "routed", "strided", "window"]


def _public(function: Callable[..., EdgeList]) -> Callable[..., Any]:
    """The same graph as a DGL graph, wherever DGL is installed."""

    @wraps(function)
    def public(*arguments: Any, **settings: Any) -> Any:
        graph = function(*arguments, **settings)
        return graph.to_dgl() if HAS_DGL else graph

    return public


bpt, dense, recall = _public(builtin.bpt), _public(builtin.dense), _public(builtin.recall)
routed, window, strided = _public(builtin.routed), _public(builtin.window), _public(builtin.strided)
