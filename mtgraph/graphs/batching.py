"""Joins the graphs of many sequences into one, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import HAS_DGL, import_dgl
from mtgraph.graphs.edges import Blocks, Edges, bounds, int32, ranges
from mtgraph.graphs.limits import check_batch_edges
from mtgraph.graphs.routes import Routes
from mtgraph.graphs.sequence import Graph
from mtgraph.graphs.text import SourceText
from mtgraph.graphs.topology import Topology
from mtgraph.graphs.upload import Movable


@dataclass(frozen=True)
class BatchedGraph(Movable):
    """The graphs of a batch as one. Its nodes are all sequences' tokens, then all their spans.

    token_edges: only the edges into tokens, which is all that the last layer needs.
    pools: in a decoding step, the tokens of each pooled span that the caches must gain. Pooled
        spans are only keys, and never among `nodes`.
    """

    tokens: int
    nodes: int
    edges: Edges | Blocks | Routes
    token_edges: Edges | Blocks | Routes
    pools: Edges | None = None

    def within(self, reach: int, positions: np.ndarray, centres: np.ndarray) -> "BatchedGraph":
        """The edges that are shorter than `reach`, or all if it is 0.

        positions: [tokens], of the queries. centres: [keys], of the tokens and pooled spans.
        """
        if not reach or (reach > positions.max() and not isinstance(self.edges, Routes)):
            return self
        if not isinstance(edges := self.edges, Edges):
            edges = edges.within(reach)
        else:
            leftwards = np.repeat(positions, edges.offsets.diff()) - centres[edges.sources.numpy()]
            edges = edges.only(np.abs(leftwards) < reach)
            if not edges.offsets.diff().all():
                raise UserError(
                    f"model.layer_windows leaves a token no edge within {reach} places. Raise it."
                )
        return replace(self, edges=edges, token_edges=edges)


def pack(
    topology: Topology,
    sentence_lengths: Sequence[Sequence[int]],
    causal: bool,
    pooled: bool = False,
    text: SourceText | None = None,
) -> BatchedGraph:
    """Batch one graph for each sequence, given as the lengths of its sentences.

    text: for an encoder whose topology reads it.
    """
    lengths = np.array([sum(sentences) for sentences in sentence_lengths])
    token_bounds = bounds(lengths)
    tokens = int(token_bounds[-1])
    if topology.is_complete:
        blocks = Blocks(token_bounds, token_bounds, causal, topology.settings["max_distance"])
        return BatchedGraph(tokens, tokens, blocks, blocks)

    graphs = topology.batch_graphs(sentence_lengths, causal, text)
    links = None if text is None else topology.links(text)
    if pooled:
        graphs = [graph.pooled() for graph in graphs]
    check_batch_edges(sum(len(g.types) for g in graphs) + (0 if links is None else len(links.T)))
    # A DGL graph takes long to make, which pays only if it is cached.
    is_cached = causal or not topology.varies_with_text
    sources, destinations, types = (_join_with_dgl if HAS_DGL and is_cached else _join)(graphs)
    sizes = np.array([graph.nodes for graph in graphs])
    runs = np.stack([token_bounds, tokens + bounds(sizes - lengths)])

    # With all tokens first, cross-attention, the last layer and the loss take a plain slice.
    row = ranges(runs[:, :-1].T.ravel(), np.diff(runs).T.ravel()).astype(np.int32)
    sources, destinations = row[sources], row[destinations]
    if links is not None:
        sources, destinations, types = np.hstack([[sources, destinations, types], links])
    order = np.argsort(destinations >= tokens if links is None else destinations, kind="stable")
    offsets = bounds(np.bincount(destinations, minlength=len(row)))
    edges = Edges(int32(offsets), int32(sources[order]), int32(types[order]), runs, runs)
    return with_token_edges(edges, tokens, int(offsets[tokens]))


def with_token_edges(edges: Edges, tokens: int, token_edge_count: int) -> BatchedGraph:
    """The first `tokens` queries are the tokens, and have the first `token_edge_count` edges."""
    nodes = len(edges.offsets) - 1
    if nodes == tokens:
        return BatchedGraph(tokens, nodes, edges, edges)
    token_edges = Edges(
        edges.offsets[: tokens + 1],
        edges.sources[:token_edge_count],
        None if edges.types is None else edges.types[:token_edge_count],
        None if edges.query_bounds is None else edges.query_bounds[:1],
        edges.key_bounds,
    )
    return BatchedGraph(tokens, nodes, edges, token_edges)


def _join_with_dgl(graphs: Sequence[Graph]) -> tuple[np.ndarray, ...]:
    """Sources, destinations and types, with each graph's nodes numbered after the last one's."""
    batched = import_dgl().batch([graph.dgl_graph for graph in graphs])
    return tuple(x.numpy() for x in (*batched.edges(), batched.edata["type"]))


def _join(graphs: Sequence[Graph]) -> tuple[np.ndarray, ...]:
    """The same without DGL."""
    first_nodes = accumulate((graph.nodes for graph in graphs), initial=0)
    parts = [
        (graph.sources + first, graph.destinations + first, graph.types)
        for graph, first in zip(graphs, first_nodes, strict=False)
    ]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))
