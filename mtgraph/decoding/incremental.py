"""The decoder, run a position at a time on any causal graph.

Keys and values are appended to one pool a layer and never moved. A hypothesis is a row of pool
slots, one for each node of its graph, so reordering a beam copies only those numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.sequence import DecodingOrder
from mtgraph.model.batch import Sentences, make_side
from mtgraph.model.layers import Source
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import BOS


class KVCache:
    """One layer's keys and values. Slots from `used` on are free."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.slots = torch.empty(0)

    def __call__(self, keys_values: Tensor) -> Tensor:
        """Append [nodes, 2, heads, head size], and return all that is stored."""
        start, stop = self.used, self.used + len(keys_values)
        if stop > len(self.slots):
            grown = keys_values.new_empty(max(self.capacity, 2 * stop), *keys_values.shape[1:])
            if start:
                grown[:start] = self.slots[:start]
            self.slots = grown
        self.slots[start:stop] = keys_values
        self.used = stop
        return self.slots[:stop]


@dataclass(frozen=True)
class Timetable:
    """The `DecodingOrder` of several sentences, end to end.

    node_bounds, positions: for each position, its nodes and its place in its window.
    is_token, columns, offsets: for each node. A column is its number in its window's graph.
    """

    node_bounds: np.ndarray
    positions: np.ndarray
    is_token: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray
    sources: np.ndarray
    types: np.ndarray

    @staticmethod
    def join(parts: Sequence[DecodingOrder], first_positions: Sequence[int]) -> "Timetable":
        node_bounds = bounds(np.concatenate([np.diff(part.node_bounds) for part in parts]))
        is_token = np.zeros(node_bounds[-1], dtype=bool)
        is_token[node_bounds[:-1]] = True
        return Timetable(
            node_bounds,
            ranges(np.array(first_positions), np.array([len(p.node_bounds) - 1 for p in parts])),
            is_token,
            np.concatenate([p.earlier_nodes + np.arange(p.node_bounds[-1]) for p in parts]),
            bounds(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.sources for part in parts]),
            np.concatenate([part.types for part in parts]),
        )


class IncrementalDecoder:
    """Decodes the sentences of many source windows, each window's in order.

    For every sentence: `begin`, then `step` and `select` in turn, then `commit` the chosen
    translation if the window goes on.
    """

    def __init__(self, network: Transformer, windows: Sequence[Sentences], beam: int = 1) -> None:
        self.network = network
        source = make_side(windows, network.topology, causal=False)
        self.encoded = network.encode(source.to(network.device))
        self.source_bounds = source.sentence_bounds
        self.first_sentences = bounds([len(window) for window in windows])
        self.sentence_starts: list[tuple[int, ...]] = [(0,)] * len(windows)
        self.contexts = [np.zeros(0, dtype=np.int32)] * len(windows)
        self.committed_slots = 0
        # Room for twice the source's length, which nearly always spares the pools a copy.
        longest = sum(max(map(len, window)) + 1 for window in windows)
        self.pools = [KVCache(2 * (longest * beam + len(source.ids))) for _ in self.encoded]

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        """Start one hypothesis, of at most `limits` steps, for each window's next sentence."""
        starts = [self.sentence_starts[window] for window in windows]
        steps: dict[tuple[int, ...], int] = {}
        for key, limit in zip(starts, limits, strict=True):
            steps[key] = max(limit, steps.get(key, 0))
        parts = [self.network.topology.decoding_order(key, key[-1] + steps[key]) for key in steps]
        self.timetable = Timetable.join(parts, [key[-1] for key in steps])

        first_cursors = dict(zip(steps, bounds(list(steps.values())), strict=False))
        self.cursors = np.array([first_cursors[key] for key in starts])
        self.sentences = self.first_sentences[list(windows)] + [len(key) - 1 for key in starts]
        self.slots = np.zeros((len(windows), self.timetable.columns.max() + 1), dtype=np.int32)
        for row, window in enumerate(windows):
            self.slots[row, : len(self.contexts[window])] = self.contexts[window]
        for pool in self.pools:
            pool.used = self.committed_slots

    def step(self, tokens: np.ndarray) -> Tensor:
        """Feed each hypothesis a token: [hypotheses] -> logits [hypotheses, vocabulary]."""
        return self.network.logits(self._advance(tokens, np.ones_like(tokens)))

    def select(self, rows: np.ndarray) -> None:
        """Go on with these hypotheses, in this order. They may repeat."""
        self.cursors, self.sentences = self.cursors[rows], self.sentences[rows]
        self.slots = self.slots[rows]

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        """Make these translations the context of what follows, and free the losers' slots."""
        lengths = [len(translation) + 1 for translation in translations]
        self.begin(windows, lengths)
        self._advance(np.concatenate([[BOS, *ids] for ids in translations]), np.array(lengths))
        self.committed_slots = self.pools[0].used
        node_counts = self.timetable.columns[self.timetable.node_bounds[self.cursors] - 1] + 1
        for row, window in enumerate(windows):
            self.contexts[window] = self.slots[row, : node_counts[row]]
            starts = self.sentence_starts[window]
            self.sentence_starts[window] = (*starts, starts[-1] + lengths[row])

    def _advance(self, tokens: np.ndarray, counts: np.ndarray) -> Tensor:
        """Feed hypothesis h the next counts[h] of `tokens`. Returns their states, [tokens, dim]."""
        network, device = self.network, self.network.device
        positions = self.timetable.positions[ranges(self.cursors, counts)]
        graph = self._add_nodes(counts).to(device)
        sentences = np.repeat(self.sentences, counts)
        sizes = np.diff(self.source_bounds)[sentences]
        sources = ranges(self.source_bounds[sentences], sizes)
        cross = Edges(int32(bounds(sizes)), int32(sources)).to(device)

        states = network.embed_target(int32(tokens).to(device), int32(positions).to(device))
        for layer, encoded, pool in zip(
            network.decoder_layers, self.encoded, self.pools, strict=True
        ):
            states = layer(states, graph, Source(encoded, cross), pool)
        self.cursors = self.cursors + counts
        return network.decoder_norm(states)

    def _add_nodes(self, counts: np.ndarray) -> BatchedGraph:
        """Give the next positions' nodes their slots, and return the edges into them."""
        table = self.timetable
        first = table.node_bounds[self.cursors]
        sizes = table.node_bounds[self.cursors + counts] - first
        nodes, rows = ranges(first, sizes), np.repeat(np.arange(len(sizes)), sizes)
        tokens_first = np.argsort(~table.is_token[nodes], kind="stable")
        nodes, rows = nodes[tokens_first], rows[tokens_first]
        self.slots[rows, table.columns[nodes]] = self.pools[0].used + np.arange(len(nodes))

        degrees = table.offsets[nodes + 1] - table.offsets[nodes]
        incoming, offsets = ranges(table.offsets[nodes], degrees), bounds(degrees)
        sources = self.slots[np.repeat(rows, degrees), table.sources[incoming]]
        edges = Edges(int32(offsets), int32(sources), int32(table.types[incoming]))
        tokens = int(counts.sum())
        return with_token_edges(edges, tokens, int(offsets[tokens]))


class Ensemble:
    """One decoder or several as one. Several average their probabilities."""

    def __init__(self, members: Sequence[IncrementalDecoder]) -> None:
        self.members = members

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        for member in self.members:
            member.begin(windows, limits)

    def step(self, tokens: np.ndarray) -> Tensor:
        return mix([member.step(tokens) for member in self.members])

    def select(self, rows: np.ndarray) -> None:
        for member in self.members:
            member.select(rows)

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        for member in self.members:
            member.commit(windows, translations)


def mix(logits: Sequence[Tensor]) -> Tensor:
    """Logits of the mean of several distributions, each [rows, vocabulary]."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(list(logits)).log_softmax(2, dtype=torch.float32).logsumexp(0)
