"""The decoder, run a position at a time on any causal graph.

Keys and values are appended to one cache a layer and never moved. A hypothesis is a row of cache
slots, one for each node of its graph, so reordering a beam copies only those numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.sequence import DecodingOrder
from mtgraph.model.batch import OUR_FRAMING, Sentences, Side, make_side
from mtgraph.model.layers import SelfAttention
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.tokenizers.protocol import Framing


class KVCache:
    """The keys and values of one self-attention. Slots from `used` on are free."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.slots = torch.empty(0)

    def __call__(self, keys_values: Tensor) -> Tensor:
        """Append [nodes, 2, heads, head size], and return all that is stored."""
        start, stop = self.used, self.used + len(keys_values)
        if stop > len(self.slots):
            grown = _empty_by_head(keys_values, max(self.capacity, 2 * stop))
            if start:
                grown[:start] = self.slots[:start]
            self.slots = grown
        self.slots[start:stop] = keys_values
        self.used = stop
        return self.slots[:stop]


def _empty_by_head(like: Tensor, rows: int) -> Tensor:
    """[rows, 2, heads, head size]. The CPU kernel reads a head at a time, so its rows adjoin."""
    order = (1, 2, 0, 3) if like.is_cpu else (0, 1, 2, 3)
    return torch.empty_permuted(
        (rows, *like.shape[1:]), order, dtype=like.dtype, device=like.device
    )


@dataclass(frozen=True)
class StepTable:
    """The nodes and edges that each decoding step adds: several `DecodingOrder`s, end to end.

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
    def join(parts: Sequence[DecodingOrder], first_positions: Sequence[int]) -> "StepTable":
        node_bounds = bounds(np.concatenate([np.diff(part.node_bounds) for part in parts]))
        is_token = np.zeros(node_bounds[-1], dtype=bool)
        is_token[node_bounds[:-1]] = True
        return StepTable(
            node_bounds,
            ranges(np.array(first_positions), np.array([len(p.node_bounds) - 1 for p in parts])),
            is_token,
            np.concatenate([p.earlier_nodes + np.arange(p.node_bounds[-1]) for p in parts]),
            bounds(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.sources for part in parts]),
            np.concatenate([part.types for part in parts]),
        )


class IncrementalDecoder:
    """A decoder with its key-value caches, for many source windows, each in sentence order.

    For every sentence: `begin`, then `step` and `select` in turn, then `commit` the chosen
    translation if the window goes on.
    """

    # For each hypothesis: its next position in the step table, its source sentence, and the cache
    # slot of each node of its graph.
    cursors: np.ndarray
    sentences: np.ndarray
    slots: np.ndarray

    def __init__(
        self,
        network: Transformer,
        windows: Sequence[Sentences],
        beam: int = 1,
        framing: Framing = OUR_FRAMING,
    ) -> None:
        self.network, self.framing = network, framing
        self.prefix = [framing.start, *framing.target_prefix]
        source = make_side(windows, network.topology, False, framing)
        self.encoded = network.encode(source.to(network.device))
        for own in self.encoded:
            own[:] = [_empty_by_head(tensor, len(tensor)).copy_(tensor) for tensor in own]
        self.source_bounds = source.sentence_bounds
        self.first_sentences = bounds([len(window) for window in windows])
        self.sentence_starts: list[tuple[int, ...]] = [(0,)] * len(windows)
        self.contexts = [np.zeros(0, dtype=np.int32)] * len(windows)
        self.used_slots = self.committed_slots = 0
        # Room for twice the source's length, which nearly always spares the caches a copy.
        longest = sum(max(map(len, window)) + 1 for window in windows)
        capacity = 2 * (longest * beam + len(source.ids))
        self.caches = [
            [KVCache(capacity) for _ in sublayers(layer, SelfAttention)]
            for layer in network.decoder_layers
        ]

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        """Start one hypothesis, of at most `limits` steps, for each window's next sentence.

        The first step is to be given the last token of `prefix`. The others are fed here.
        """
        forced = self.prefix[:-1]
        self._start(windows, [limit + len(forced) for limit in limits])
        if forced:
            self._advance(np.tile(forced, len(windows)), np.full(len(windows), len(forced)))

    def step(self, tokens: np.ndarray) -> Tensor:
        """Feed each hypothesis a token: [hypotheses] -> logits [hypotheses, vocabulary]."""
        return self.network.logits(self._advance(tokens, np.ones_like(tokens)))

    def select(self, rows: np.ndarray) -> None:
        """Go on with these hypotheses, in this order. They may repeat."""
        self.cursors, self.sentences = self.cursors[rows], self.sentences[rows]
        self.slots = self.slots[rows]

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        """Make these translations the context of what follows, and free the losers' slots."""
        lengths = [len(self.prefix) + len(translation) for translation in translations]
        self._start(windows, lengths)
        tokens = np.concatenate([[*self.prefix, *ids] for ids in translations])
        self._advance(tokens, np.array(lengths))
        self.committed_slots = self.used_slots
        node_counts = self.table.columns[self.table.node_bounds[self.cursors] - 1] + 1
        for row, window in enumerate(windows):
            self.contexts[window] = self.slots[row, : node_counts[row]]
            starts = self.sentence_starts[window]
            self.sentence_starts[window] = (*starts, starts[-1] + lengths[row])

    def _start(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        starts = [self.sentence_starts[window] for window in windows]
        steps: dict[tuple[int, ...], int] = {}
        for key, limit in zip(starts, limits, strict=True):
            steps[key] = max(limit, steps.get(key, 0))
        parts = [self.network.topology.decoding_order(key, key[-1] + steps[key]) for key in steps]
        self.table = StepTable.join(parts, [key[-1] for key in steps])

        first_cursors = dict(zip(steps, bounds(list(steps.values())), strict=False))
        self.cursors = np.array([first_cursors[key] for key in starts])
        self.sentences = self.first_sentences[list(windows)] + [len(key) - 1 for key in starts]
        self.slots = np.zeros((len(windows), self.table.columns.max() + 1), dtype=np.int32)
        for row, window in enumerate(windows):
            self.slots[row, : len(self.contexts[window])] = self.contexts[window]
        self.used_slots = self.committed_slots
        for cache in chain(*self.caches):
            cache.used = self.committed_slots

    def _advance(self, tokens: np.ndarray, counts: np.ndarray) -> Tensor:
        """Feed hypothesis h the next counts[h] of `tokens`. Returns their states, [tokens, dim]."""
        device = self.network.device
        positions = self.table.positions[ranges(self.cursors, counts)]
        graph, longest = self._add_nodes(counts), int(positions.max()) + 1
        target = Side(int32(tokens), int32(positions), graph, bounds(counts), longest).to(device)
        sentences = np.repeat(self.sentences, counts)
        sizes = np.diff(self.source_bounds)[sentences]
        sources = ranges(self.source_bounds[sentences], sizes)
        cross = Edges(int32(bounds(sizes)), int32(sources)).to(device)
        self.cursors = self.cursors + counts
        return self.network.run_decoder(target, self.encoded, cross, self.caches)

    def _add_nodes(self, counts: np.ndarray) -> BatchedGraph:
        """Give the next positions' nodes their slots, and return the edges into them."""
        table = self.table
        first = table.node_bounds[self.cursors]
        sizes = table.node_bounds[self.cursors + counts] - first
        nodes, rows = ranges(first, sizes), np.repeat(np.arange(len(sizes)), sizes)
        tokens_first = np.argsort(~table.is_token[nodes], kind="stable")
        nodes, rows = nodes[tokens_first], rows[tokens_first]
        self.slots[rows, table.columns[nodes]] = self.used_slots + np.arange(len(nodes))
        self.used_slots += len(nodes)

        degrees = table.offsets[nodes + 1] - table.offsets[nodes]
        incoming, offsets = ranges(table.offsets[nodes], degrees), bounds(degrees)
        sources = self.slots[np.repeat(rows, degrees), table.sources[incoming]]
        edges = Edges(int32(offsets), int32(sources), int32(table.types[incoming]))
        tokens = int(counts.sum())
        return with_token_edges(edges, tokens, int(offsets[tokens]))


class Ensemble:
    """One or more decoders that search together, by the mean of their probabilities."""

    def __init__(self, members: Sequence[IncrementalDecoder]) -> None:
        self.members = members
        self.first_token, self.end_token = members[0].prefix[-1], members[0].framing.end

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
