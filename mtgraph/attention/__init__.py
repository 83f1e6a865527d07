"""Attention over a graph: one function, and several back ends that give the same result."""

import torch
from torch import Tensor

from mtgraph.attention.backends import BACKENDS, choose, load
from mtgraph.attention.noise import Noise
from mtgraph.attention.torch_backend import edge_weights
from mtgraph.graphs.edges import Blocks, Edges

__all__ = ["BACKENDS", "attend", "edge_weights"]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges | Blocks,
    relative: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Each query's mean of the values it has edges from, weighted by a softmax of their scores.

    The score of the edge u -> v is queries[v] . (keys[u] + relative[type]) / sqrt(D).

    queries: [Q, H, D]. keys, values: [K, H, D]. The result is [Q, H, D], of the queries' dtype.
    relative: [types, D], shared by the heads. Without it, the edges' types are ignored.
    dropout: the share of the weights to drop.
    """
    if torch.compiler.is_compiling():
        # Not a decorator, which would cost every start the import of torch's compiler.
        eager = torch.compiler.disable(attend)
        return eager(queries, keys, values, edges, relative, dropout, backend)
    if (edges.types if isinstance(edges, Edges) else edges.max_distance) is None:
        relative = None
    name = choose(backend, queries, edges, relative is not None, dropout > 0)
    if name != "sdpa" and isinstance(edges, Blocks):
        edges = edges.listed
    with torch.autocast(queries.device.type, enabled=False):
        result = load(name)(queries, keys, values, edges, relative, Noise.draw(dropout))
    return result.to(queries.dtype)
