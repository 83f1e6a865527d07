"""Attention as DGL message passing: the reference that every other back end must equal."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from mtgraph.attention.scatter import grouped, widened
from mtgraph.graphs.dgl_import import import_dgl
from mtgraph.graphs.edges import Edges
from mtgraph.kernels.dropout_mask import DropoutMask

dgl = import_dgl()

# The layers of a stack share their edges, and so their DGL graph.
_graphs: WeakKeyDictionary[Edges, Any] = WeakKeyDictionary()


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout_mask: DropoutMask,
    cap: float = 0.0,
) -> Tensor:
    if edges not in _graphs or _graphs[edges].num_nodes("key") != len(keys):
        _graphs[edges] = dgl.heterograph(
            {("key", "to", "query"): (edges.sources.long(), edges.destinations())},
            {"key": len(keys), "query": len(queries)},
        )
    graph = _graphs[edges]
    queries, keys, values = (widened(x).contiguous() for x in (queries, keys, values))
    scores = dgl.ops.u_dot_v(graph, grouped(keys, keys), grouped(queries, keys)).flatten(1, 2)
    if relative is not None:
        table = queries @ relative.to(queries.dtype).T
        scores = scores + table[graph.edges()[1], :, edges.types][..., None]
    scores = scores * queries.shape[-1] ** -0.5
    if cap:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias[edges.types][..., None]
    if edges.log_sizes is not None:
        scores = scores + edges.log_sizes[:, None, None]
    weights = grouped(dropout_mask.apply(dgl.ops.edge_softmax(graph, scores)[..., 0]), keys)
    return dgl.ops.u_mul_e_sum(graph, grouped(values, keys), weights[..., None]).flatten(1, 2)
