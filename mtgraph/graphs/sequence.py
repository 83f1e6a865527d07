"""One sequence's graph, checked and sorted into the form that batching and decoding read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mtgraph.errors import UserError
from mtgraph.graphs.edge_list import EdgeList, InvalidGraphError
from mtgraph.graphs.edges import bounds


@dataclass(frozen=True)
class DecodingOrder:
    """A decoder graph in the order of decoding: each token, then the spans it is first to read.

    Decoding position p adds the nodes node_bounds[p] : node_bounds[p + 1]. Node n has the edges
    offsets[n] : offsets[n + 1]. A slice made by `between` numbers its positions and nodes from 0,
    but its `sources` keep the numbers of the whole graph, where `earlier_nodes` come before it.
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
    """One sequence's graph without the spans that no token reads.

    Its first `tokens` nodes are the tokens.
    sources, destinations, types: int32 [edges], sorted by destination.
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

    def pooled(self) -> "Graph":
        """The same, but each span reads just the tokens whose mean it is.

        They are the tokens that it has edges from. A span that reads only spans takes theirs.
        """
        return self._flattened or self

    @cached_property
    def _flattened(self) -> "Graph | None":
        into_span, from_span = self.destinations >= self.tokens, self.sources >= self.tokens
        if not (into_span & from_span).any():
            return None
        from scipy.sparse import csr_array

        ends = self.destinations[into_span], self.sources[into_span]
        reads = csr_array((np.ones(len(ends[0]), bool), ends), (self.nodes, self.nodes))
        members = reads[:, : self.tokens]
        has_none, count = members.sum(1)[:, None] == 0, 0
        while count < (count := members.count_nonzero()):
            members = csr_array(members + (reads @ members).multiply(has_none))
        spans, tokens = members.nonzero()
        edges = EdgeList(
            np.append(self.sources[~into_span], tokens),
            np.append(self.destinations[~into_span], spans),
            np.append(self.types[~into_span], np.zeros_like(spans)),
            self.nodes,
        )
        try:
            return live_graph(edges, self.tokens, causal=False)
        except InvalidGraphError:
            raise UserError(
                "The graph has a span that reads no token, so it cannot be the mean of its tokens. "
                "Give it edges from tokens, or set model.spans=learned."
            ) from None

    @cached_property
    def dgl_graph(self) -> Any:
        return EdgeList(self.sources, self.destinations, self.types, self.nodes).to_dgl()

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


def live_graph(graph: EdgeList, length: int, causal: bool) -> Graph:
    """Check that attention over the graph is defined and causal, and leave out its dead spans."""
    sources, destinations, types = (x.numpy() for x in (*graph.edges(), graph.edata["type"]))
    first_reader = _first_readers(sources, destinations, graph.num_nodes(), length)
    is_live = first_reader < length

    degrees = np.bincount(destinations, minlength=len(is_live))
    isolated = np.flatnonzero(is_live & (degrees == 0))
    if len(isolated):
        raise InvalidGraphError(
            f"node {isolated[0]} has no incoming edge. Give it one, from itself if need be."
        )
    if causal:
        leaks = np.flatnonzero((sources < length) & (sources > first_reader[destinations]))
        if len(leaks):
            source, destination = sources[leaks[0]], destinations[leaks[0]]
            raise InvalidGraphError(
                f"the edge {source} -> {destination} lets token {first_reader[destination]} see "
                f"token {source}, which is in its future. Leave it out when `causal` is true."
            )

    kept = np.argsort(destinations, kind="stable")[np.repeat(is_live, degrees)].astype(np.int32)
    renumbered = np.cumsum(is_live, dtype=np.int32) - 1
    return Graph(
        length,
        first_reader[is_live],
        renumbered[sources[kept]],
        np.repeat(renumbered[is_live], degrees[is_live]),
        types[kept],
    )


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
