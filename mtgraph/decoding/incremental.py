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

from mtgraph.data.annotations import Annotation
from mtgraph.decoding import cpu_step
from mtgraph.decoding.cache import KVCache, empty_by_head
from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.sequence import DecodingOrder
from mtgraph.model.batch import OUR_FRAMING, Sentences, Side, cross_edges, make_side
from mtgraph.model.layers import SelfAttention
from mtgraph.model.pooling import Extents, Frame, empty_extents, pool
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.tokenizers.protocol import Framing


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

    # For each hypothesis: its next position in the step table, its source sentence, the position at
    # which its sentence starts, and the cache slot of each node of its graph.
    cursors: np.ndarray
    sentences: np.ndarray
    starts: np.ndarray
    slots: np.ndarray

    def __init__(
        self,
        network: Transformer,
        windows: Sequence[Sentences],
        beam: int = 1,
        framing: Framing = OUR_FRAMING,
        annotations: Sequence[Sequence[Annotation]] | None = None,
    ) -> None:
        self.network, self.framing, self.config = network, framing, network.config
        self.prefix = [framing.start, *framing.target_prefix]
        self.source = source = make_side(
            windows, network.topology, False, framing, self.config, annotations
        )
        self.encoded = network.encode(source.to(network.device))
        for own in self.encoded:
            own[:] = [empty_by_head(tensor, len(tensor)).copy_(tensor) for tensor in own]
        # For each window: its next source sentence, the tokens that its translation starts from,
        # where the translations so far start, and their nodes' slots.
        self.next_sentences = source.window_bounds[:-1].copy()
        self.prefixes = [self.prefix] * len(windows)
        self.sentence_starts: list[tuple[int, ...]] = [(0,)] * len(windows)
        self.contexts = [np.zeros(0, dtype=np.int32)] * len(windows)
        self.used_slots = self.committed_slots = 0
        self.is_pooled = self.config.spans == "pooled" and not network.topology.is_complete
        self.extents = empty_extents(0)
        # Room for twice the source's length, which nearly always spares the caches a copy.
        longest = sum(max(map(len, window)) + 1 for window in windows)
        capacity = 2 * (longest * beam + len(source.ids) * self.config.target_context)
        self.caches = [
            [KVCache(capacity) for _ in sublayers(layer, SelfAttention)]
            for layer in network.decoder_layers
        ]
        self.cpu_step = None
        if cpu_step.suits(network):
            self.cpu_step = cpu_step.CpuStep(network, self.encoded, self.caches)

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> np.ndarray:
        """Start one hypothesis, of at most `limits` steps, for each window's next sentence.

        Returns the tokens to give the first step. Any that must come before them are fed here.
        """
        prefixes = [self.prefixes[window] for window in windows]
        forced = np.array([len(prefix) - 1 for prefix in prefixes])
        self._start(windows, (forced + limits).tolist())
        if forced.any():
            self._advance(np.array([token for prefix in prefixes for token in prefix[:-1]]), forced)
        return np.array([prefix[-1] for prefix in prefixes])

    def step(self, tokens: np.ndarray) -> Tensor:
        """Feed each hypothesis a token: [hypotheses] -> logits [hypotheses, vocabulary]."""
        return self.network.logits(self._advance(tokens, np.ones_like(tokens)))

    def select(self, rows: np.ndarray) -> None:
        """Go on with these hypotheses, in this order. They may repeat."""
        self.cursors, self.sentences = self.cursors[rows], self.sentences[rows]
        self.starts, self.slots = self.starts[rows], self.slots[rows]

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        """Make these translations the context of what follows, and free the losers' slots."""
        if self.config.target_context:
            inputs = [
                [*self.prefixes[w], *ids] for w, ids in zip(windows, translations, strict=True)
            ]
            self._keep(windows, inputs)
        self.next_sentences[list(windows)] += 1

    def next_input(self, tokens: np.ndarray, counts: np.ndarray) -> Side:
        """Move hypothesis h on by counts[h] of `tokens`. The caller must then run the decoder."""
        positions = self.table.positions[ranges(self.cursors, counts)]
        graph, longest = self._add_nodes(counts), int(positions.max()) + 1
        if self.is_pooled:
            frame = self._frame(positions, counts) if self.config.is_anchored else None
            graph = pool(graph, positions, self.config, True, self._used_extents(), frame)
        self.cursors = self.cursors + counts
        return Side(int32(tokens), int32(positions), graph, bounds(counts), longest)

    def _keep(self, windows: Sequence[int], inputs: list[list[int]]) -> None:
        lengths = [len(tokens) for tokens in inputs]
        self._start(windows, lengths)
        self._advance(np.concatenate(inputs), np.array(lengths))
        self.committed_slots = self.used_slots
        node_counts = self.table.columns[self.table.node_bounds[self.cursors] - 1] + 1
        for row, window in enumerate(windows):
            self.contexts[window] = self.slots[row, : node_counts[row]]
            starts = self.sentence_starts[window]
            self.sentence_starts[window] = (*starts, starts[-1] + lengths[row])
            if self.config.running_text:
                self.prefixes[window] = inputs[row][-1:]

    def _start(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        starts = [self.sentence_starts[window] for window in windows]
        steps: dict[tuple[int, ...], int] = {}
        for key, limit in zip(starts, limits, strict=True):
            steps[key] = max(limit, steps.get(key, 0))
        parts = [
            self.network.topology.decoding_order(key, key[-1] + steps[key], self.is_pooled)
            for key in steps
        ]
        self.table = StepTable.join(parts, [key[-1] for key in steps])

        first_cursors = dict(zip(steps, bounds(list(steps.values())), strict=False))
        self.cursors = np.array([first_cursors[key] for key in starts])
        self.starts = np.array([key[-1] for key in starts])
        self.sentences = self.next_sentences[list(windows)]
        self.slots = np.zeros((len(windows), self.table.columns.max() + 1), dtype=np.int32)
        for row, window in enumerate(windows):
            self.slots[row, : len(self.contexts[window])] = self.contexts[window]
        self.used_slots = self.committed_slots
        for cache in chain(*self.caches):
            cache.used = self.committed_slots

    def _advance(self, tokens: np.ndarray, counts: np.ndarray) -> Tensor:
        """Feed hypothesis h the next counts[h] of `tokens`. Returns their states, [tokens, dim]."""
        target, device = self.next_input(tokens, counts), self.network.device
        cross = cross_edges(self.source, np.repeat(self.sentences, counts), self.config)
        if self.cpu_step:
            return self.cpu_step(target, cross)
        return self.network.run_decoder(
            target.to(device), self.encoded, cross.to(device), self.caches
        )

    def _frame(self, positions: np.ndarray, counts: np.ndarray) -> Frame:
        """The anchor is the window's start token, which is node 0 of its graph."""
        starts = np.repeat(self.starts, counts)
        anchors = np.repeat(self.slots[:, :1], counts, axis=0)
        leftwards = positions - starts + (starts > 0)
        return Frame(np.stack([starts, positions], axis=1), anchors, leftwards[:, None])

    def _used_extents(self) -> Extents:
        """A row for each slot in use."""
        if self.used_slots > len(self.extents.centres):
            self.extents = Extents(*(np.pad(x, (0, self.used_slots)) for x in self.extents))
        return Extents(*(column[: self.used_slots] for column in self.extents))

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
        self.end_token = members[0].framing.end

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> None:
        for member in self.members:
            self.first_tokens = member.begin(windows, limits)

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
