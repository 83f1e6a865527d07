"""Attention as DGL message passing: the reference that every other back end must equal."""

from torch import Tensor

from mtgraph.attention.noise import Noise
from mtgraph.attention.torch_backend import destinations, widened
from mtgraph.graphs.dgl_import import dgl
from mtgraph.graphs.edges import Edges


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges,
    relative: Tensor | None,
    noise: Noise,
) -> Tensor:
    targets = destinations(edges)
    graph = dgl.heterograph(
        {("key", "to", "query"): (edges.sources.long(), targets)},
        {"key": len(keys), "query": len(queries)},
    )
    queries, keys, values = (widened(x).contiguous() for x in (queries, keys, values))
    scores = dgl.ops.u_dot_v(graph, keys, queries)
    if relative is not None:
        table = queries @ relative.to(queries.dtype).T
        scores = scores + table[targets, :, edges.types][..., None]
    weights = dgl.ops.edge_softmax(graph, scores * queries.shape[-1] ** -0.5)
    return dgl.ops.u_mul_e_sum(graph, values, noise.apply(weights[..., 0])[..., None])
