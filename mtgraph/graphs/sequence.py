"""One sequence's graph, validated and brought into the form that batching and decoding read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mtgraph.graphs.builtin import typed_graph
from mtgraph.graphs.dgl_import import dgl
from mtgraph.graphs.edges import bounds


class InvalidGraphError(Exception):
    """What is wrong with a graph. `Topology` adds which graph it was."""


@dataclass(frozen=True)
class DecodingOrder:
    """A decoder graph in the order of decoding: each token, then the spans it is first to need.

    Position p brings the nodes node_bounds[p] : node_bounds[p + 1]. Node n has the edges
    offsets[n] : offsets[n + 1]. A later part of a graph counts positions and nodes from its own
    start, but its `sources` still count from the start of the whole, `earlier_nodes` before.
    """

    node_bounds: np.ndarray
    offsets: np.ndarray
    sources: np.ndarray
    types: np.ndarray
    earlier_nodes: int = 0

    def between(self, start: int, stop: int) -> "DecodingOrder":
        node_bounds = self.node_bounds[start : stop + 1]
        offsets = self.offsets[node_bounds[0] : node_bounds[-1] + 1]
        edges = slice(offsets[0], offsets[-1])
        return DecodingOrder(
            node_bounds - node_bounds[0],
            offsets - offsets[0],
            self.sources[edges],
            self.types[edges],
            int(node_bounds[0]),
        )


@dataclass(frozen=True)
class Graph:
    """Live nodes only, tokens first, with the edges sorted by destination.

    first_reader: [nodes], the earliest token whose output depends on each node.
    """

    tokens: int
    first_reader: np.ndarray
    sources: np.ndarray
    destinations: np.ndarray
    types: np.ndarray

    @property
    def nodes(self) -> int:
        return len(self.first_reader)

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last token that each node stands for."""
        nodes = np.arange(self.nodes)
        first, last = np.minimum(nodes, self.tokens - 1), np.where(nodes < self.tokens, nodes, 0)
        into_span = self.destinations >= self.tokens
        sources, spans = self.sources[into_span], self.destinations[into_span]
        while (first[sources] < first[spans]).any() or (last[sources] > last[spans]).any():
            np.minimum.at(first, spans, first[sources])
            np.maximum.at(last, spans, last[sources])
        return np.minimum(first, last), last

    @cached_property
    def dgl_graph(self) -> dgl.DGLGraph:
        type_count = int(self.types.max()) + 1
        return typed_graph(self.sources, self.destinations, self.types, self.nodes, type_count)

    @cached_property
    def decoding_order(self) -> DecodingOrder:
        rank = np.argsort(np.argsort(self.first_reader, kind="stable"))
        sources, destinations = rank[self.sources], rank[self.destinations]
        order = np.lexsort((self.types, sources, destinations))
        return DecodingOrder(
            bounds(np.bincount(self.first_reader)),
            bounds(np.bincount(destinations)),
            sources[order],
            self.types[order],
        )


def canonical(graph: dgl.DGLGraph, length: int, causal: bool) -> Graph:
    """Validate a topology's result, and leave out the spans that no token reads."""
    sources, destinations, types = _edge_arrays(graph, length)
    first_reader = _first_readers(sources, destinations, graph.num_nodes(), length)
    is_live = first_reader < length

    unfed = np.flatnonzero(is_live & (np.bincount(destinations, minlength=len(is_live)) == 0))
    if len(unfed):
        raise InvalidGraphError(
            f"node {unfed[0]} has no incoming edge. Give it one, from itself if need be."
        )
    if causal:
        leaks = np.flatnonzero((sources < length) & (sources > first_reader[destinations]))
        if len(leaks):
            source, destination = sources[leaks[0]], destinations[leaks[0]]
            raise InvalidGraphError(
                f"the edge {source} -> {destination} lets token {first_reader[destination]} see "
                f"token {source}, which is in its future. Leave it out when `causal` is true."
            )

    kept = np.flatnonzero(is_live[destinations])
    kept = kept[np.argsort(destinations[kept], kind="stable")]
    renumbered = np.cumsum(is_live, dtype=np.int32) - 1
    return Graph(
        length,
        first_reader[is_live],
        renumbered[sources[kept]],
        renumbered[destinations[kept]],
        types[kept].astype(np.int32),
    )


def _edge_arrays(graph: dgl.DGLGraph, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not isinstance(graph, dgl.DGLGraph) or not graph.is_homogeneous:
        raise InvalidGraphError(f"got a {type(graph).__name__}. Return a `dgl.graph(...)`.")
    if graph.num_nodes() < length:
        raise InvalidGraphError(
            f"it has {graph.num_nodes()} nodes. Its first {length} must be the tokens."
        )
    types = graph.edata["type"].numpy() if "type" in graph.edata else None
    if types is None or types.ndim != 1 or types.dtype.kind not in "iu" or (types < 0).any():
        raise InvalidGraphError('edata["type"] must hold one whole number, 0 or more, an edge.')
    sources, destinations = graph.edges()
    return sources.numpy(), destinations.numpy(), types


def _first_readers(
    sources: np.ndarray, destinations: np.ndarray, nodes: int, length: int
) -> np.ndarray:
    """[nodes]: a token itself, for a span the first token it reaches, `length` if none."""
    first_reader = np.minimum(np.arange(nodes), length)
    from_span = sources >= length
    spans, readers = sources[from_span], destinations[from_span]
    while (first_reader[readers] < first_reader[spans]).any():
        np.minimum.at(first_reader, spans, first_reader[readers])
    return first_reader
