"""What each decoding step adds to a window's graph, worked out on the host for a whole sentence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.limits import check_batch_edges
from mtgraph.graphs.topology import Topology
from mtgraph.model.pooling import Anchors, Extents, pool


class Steps(NamedTuple):
    """A step adds a token, and the spans that this token is the first to read.

    A node's column is its number in its window's graph, in the order of decoding.

    For each step: its position, its token's node, and the first and the number of its spans' nodes.
    For each node: its column, its first edge and the number of its edges.
    For each edge: the column that it comes from, and its type. With pooled spans also its log
        size, and with `layer_windows` its length. Else those two are empty.
    """

    positions: np.ndarray
    token_nodes: np.ndarray
    first_spans: np.ndarray
    span_counts: np.ndarray
    columns: np.ndarray
    first_edges: np.ndarray
    degrees: np.ndarray
    sources: np.ndarray
    types: np.ndarray
    log_sizes: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def of(
        topology: Topology,
        config: ModelConfig,
        starts: Sequence[int],
        count: int,
        earlier: Extents | None,
    ) -> tuple["Steps", Extents | None]:
        """`count` steps from the last of the sentences' `starts`.

        earlier: where spans are pooled, the extents of the window's columns. They come back grown.
        """
        order = topology.decoding_order(starts, starts[-1] + count, earlier is not None)
        positions, tokens = starts[-1] + np.arange(count), order.node_bounds[:-1]
        nodes = np.append(tokens, np.delete(np.arange(order.node_bounds[-1]), tokens))
        columns, degrees = order.earlier_nodes + nodes, np.diff(order.offsets)[nodes]
        incoming, offsets = ranges(order.offsets[nodes], degrees), bounds(degrees)
        sources, types = order.sources[incoming], order.types[incoming]
        extents, log_sizes, lengths = None, np.zeros(0, np.float32), np.zeros(0)
        if earlier is not None:
            extents = Extents(*(np.pad(x[: order.earlier_nodes], (0, len(nodes))) for x in earlier))
            anchors = (
                Anchors.of_last_sentence(starts[-1], positions) if config.is_anchored else None
            )
            graph = with_token_edges(
                Edges(int32(offsets), int32(sources), int32(types)), count, offsets[count]
            )
            read = pool(graph, positions, config, True, extents, anchors, columns).edges
            assert isinstance(read, Edges) and read.types is not None and read.log_sizes is not None
            members = sources[offsets[count] :]  # Of the spans, which keep their edges.
            degrees = np.append(np.diff(read.offsets.numpy()), degrees[count:])
            sources = np.append(read.sources.numpy(), members)
            types, log_sizes = (np.pad(x, (0, len(members))) for x in (read.types, read.log_sizes))
        if any(config.layer_windows):
            centres = sources if extents is None else extents.centres[sources]
            lengths = np.repeat(np.pad(positions, (0, len(nodes) - count)), degrees) - centres
        spans = np.diff(order.node_bounds) - 1
        of_steps = positions, np.arange(count), count + bounds(spans)[:-1], spans
        of_edges = sources.astype(np.int32), types.astype(np.int32), log_sizes, lengths
        return Steps(*of_steps, columns, bounds(degrees)[:-1], degrees, *of_edges), extents

    @staticmethod
    def without_edges(start: int, count: int) -> "Steps":
        """For `routed`, whose edges each layer chooses."""
        nodes, none = np.arange(count), np.zeros(count, int)
        return Steps(start + nodes, nodes, none, none, start + nodes, none, none, *[none[:0]] * 4)

    @staticmethod
    def join(parts: Sequence["Steps"]) -> "Steps":
        shifted, nodes, edges = [], 0, 0
        for part in parts:
            moved = {
                "token_nodes": part.token_nodes + nodes,
                "first_spans": part.first_spans + nodes,
            }
            shifted.append(part._replace(**moved, first_edges=part.first_edges + edges))
            nodes, edges = nodes + len(part.columns), edges + len(part.sources)
        return Steps(*map(np.concatenate, zip(*shifted, strict=True)))

    def column_stops(self, steps: np.ndarray) -> np.ndarray:
        """The number of columns after each of these steps."""
        return self.columns[self.token_nodes[steps]] + 1 + self.span_counts[steps]

    def edges_into(self, nodes: np.ndarray, shifts: np.ndarray, reach: int, room: int) -> Edges:
        """Those shorter than `reach`, from columns plus each node's shift, padded to `room`."""
        degrees = self.degrees[nodes]
        offsets = bounds(degrees)
        check_batch_edges(offsets[-1])
        incoming, shifts = ranges(self.first_edges[nodes], degrees), np.repeat(shifts, degrees)
        if reach:
            is_near = self.lengths[incoming] < reach
            incoming, shifts, offsets = incoming[is_near], shifts[is_near], bounds(is_near)[offsets]
        if room:
            spare = np.zeros(room - len(incoming), int)
            incoming, shifts = np.append(incoming, spare), np.append(shifts, spare)
        sizes = torch.from_numpy(self.log_sizes[incoming]) if self.log_sizes.size else None
        sources, types = map(
            torch.from_numpy, (shifts + self.sources[incoming], self.types[incoming])
        )
        return Edges(int32(offsets), sources, types, log_sizes=sizes)
