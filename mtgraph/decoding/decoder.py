"""The decoder, run a position at a time on any causal graph.

Keys and values are appended to the cache and never moved. A hypothesis is a row of cache slots, one
for each node of its graph, so reordering a beam copies only those numbers. The hypotheses of a
sentence have the same graph. So the host can lay out a step's edges without knowing what the
search has chosen, and need not wait for a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph.data.annotations import Annotation
from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.limits import check_batch_edges
from mtgraph.graphs.upload import upload
from mtgraph.model.batch import OUR_FRAMING, Sentences, Side, cross_edges, make_side
from mtgraph.model.cache import Cache
from mtgraph.model.pooling import Anchors, Extents, empty_extents, pool
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing


@dataclass
class History:
    """How far the translation of one window has come.

    sentence: the next one to translate, as the source numbers it.
    prefix: the tokens that its translation starts from. starts: where each translation starts.
    slots: [nodes], where the cache holds the translations so far. extents: of those nodes.
    """

    sentence: int
    prefix: list[int]
    starts: tuple[int, ...] = (0,)
    slots: Tensor | None = None
    extents: Extents = field(default_factory=lambda: empty_extents(0))


class Steps(NamedTuple):
    """The nodes and edges that each step adds: a token, and the spans that it is first to read.

    For each step: its position, its token's node, and the first and the number of its spans' nodes.
    For each node: its column, which is its number in its window's graph, and its first edge.
    For each edge: the column that it comes from, its type, and for pooled spans its log size.
    Where layers have windows, also its length.
    """

    positions: np.ndarray
    tokens: np.ndarray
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
    def join(parts: Sequence["Steps"]) -> "Steps":
        shifted, nodes, edges = [], 0, 0
        for part in parts:
            moved = {"tokens": part.tokens + nodes, "first_spans": part.first_spans + nodes}
            shifted.append(part._replace(**moved, first_edges=part.first_edges + edges))
            nodes, edges = nodes + len(part.columns), edges + len(part.sources)
        return Steps(*map(np.concatenate, zip(*shifted, strict=True)))


class Decoder:
    """A network with its cache, for many source windows, each translated in sentence order.

    For every sentence: `begin`, then `select` and `step` in turn, then `commit` the chosen
    translation if the window goes on.
    """

    steps: Steps
    # For each sentence in hand: its number in the source, and its next step.
    sentences: np.ndarray
    cursors: np.ndarray
    # For each hypothesis: which of those it translates, and the cache slot of each of its columns.
    owners: np.ndarray
    slots: Tensor

    def __init__(
        self,
        network: Transformer,
        windows: Sequence[Sentences],
        beam: int = 1,
        framing: Framing = OUR_FRAMING,
        annotations: Sequence[Sequence[Annotation]] | None = None,
    ) -> None:
        self.network, self.framing, self.config = network, framing, network.config
        self.source = make_side(windows, network.topology, False, framing, self.config, annotations)
        self.encoded = network.encode(upload(self.source, network.device))
        prefix = [framing.start, *framing.target_prefix]
        self.histories = [History(first, prefix) for first in self.source.window_bounds[:-1]]
        self.is_pooled = self.config.spans == "pooled" and not network.topology.is_complete
        # Room for twice the source's length, which nearly always spares the cache a copy.
        longest = sum(max(map(len, window)) + 1 for window in windows)
        context = len(self.source.ids) * self.config.target_context
        self.cache, self.committed = Cache(2 * (longest * beam + context)), 0

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> np.ndarray:
        """Start one hypothesis, of at most `limits` steps, for each window's next sentence.

        Returns the tokens to give the first step. Any that must come before them are fed here.
        """
        prefixes = [self.histories[window].prefix for window in windows]
        self._start(windows, [prefix[:-1] for prefix in prefixes], limits)
        return np.array([prefix[-1] for prefix in prefixes])

    def select(self, rows: Tensor, owners: np.ndarray) -> None:
        """Go on with these hypotheses, which may repeat. owners: the sentence of each."""
        self.slots, self.owners = self.slots.index_select(0, rows), owners

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis a token: [hypotheses] -> logits [hypotheses, vocabulary]."""
        states = self._feed(tokens, np.ones_like(self.cursors))
        if not torch.is_autocast_enabled("cuda"):
            return self.network.logits(states)
        # bf16 would round a logit of 40 to quarters. Normalised states cannot overflow fp16.
        with torch.autocast("cuda", torch.float16):
            return self.network.logits(states)

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        """Make these translations the context of what follows, and free the losers' slots."""
        histories = [self.histories[window] for window in windows]
        if self.config.target_context:
            inputs = [[*h.prefix, *ids] for h, ids in zip(histories, translations, strict=True)]
            self._start(windows, inputs, [0] * len(inputs))
            self.committed, steps, last = self.cache.used, self.steps, self.cursors - 1
            counts = steps.columns[steps.tokens[last]] + 1 + steps.span_counts[last]
            for row, (history, ids) in enumerate(zip(histories, inputs, strict=True)):
                history.slots = self.slots[row, : counts[row]]
                history.starts += (history.starts[-1] + len(ids),)
                history.prefix = ids[-1:] if self.config.running_text else history.prefix
        for history in histories:
            history.sentence += 1

    def _start(
        self, windows: Sequence[int], given: Sequence[list[int]], limits: Sequence[int]
    ) -> None:
        """Feed each window's `given` tokens, and lay out as many more steps as its limit."""
        histories, counts = [self.histories[w] for w in windows], np.array(list(map(len, given)))
        # Windows that have come equally far share their steps. At first that is all of them.
        longest: dict[tuple[int, ...], int] = {}
        for history, count in zip(histories, (counts + limits).tolist(), strict=True):
            longest[history.starts] = max(count, longest.get(history.starts, 0))
        one_of = {history.starts: history for history in histories}
        self.steps = Steps.join([self._steps(one_of[key], n) for key, n in longest.items()])
        firsts = dict(zip(longest, bounds(list(longest.values())), strict=False))
        self.cursors = np.array([firsts[history.starts] for history in histories])
        self.sentences = np.array([history.sentence for history in histories])

        self.owners, device = np.arange(len(histories)), self.network.device
        shape = len(histories), self.steps.columns.max() + 1
        self.slots = torch.zeros(shape, dtype=torch.int32, device=device)
        for row, history in enumerate(histories):
            history.extents = one_of[history.starts].extents
            if history.slots is not None:
                self.slots[row, : len(history.slots)] = history.slots
        self.cache.used = self.committed
        if counts.any():
            tokens = torch.tensor([token for own in given for token in own])
            self._feed(upload(tokens, device), counts)

    def _steps(self, history: History, count: int) -> Steps:
        """The next `count` steps of a window. Their tokens come first, as in a batch."""
        start = history.starts[-1]
        order = self.network.topology.decoding_order(history.starts, start + count, self.is_pooled)
        positions, tokens = start + np.arange(count), order.node_bounds[:-1]
        nodes = np.append(tokens, np.delete(np.arange(order.node_bounds[-1]), tokens))
        columns, degrees = order.earlier_nodes + nodes, np.diff(order.offsets)[nodes]
        incoming, offsets = ranges(order.offsets[nodes], degrees), bounds(degrees)
        sources, types = order.sources[incoming], order.types[incoming]
        log_sizes = np.zeros(0, np.float32)
        if self.is_pooled:
            edges = Edges(int32(offsets), int32(sources), int32(types))
            earlier = (np.pad(x[: order.earlier_nodes], (0, len(nodes))) for x in history.extents)
            history.extents, anchors = Extents(*earlier), None
            if self.config.is_anchored:
                anchors = Anchors.of_last_sentence(start, positions)
            graph = with_token_edges(edges, count, offsets[count])
            read = pool(
                graph, positions, self.config, True, history.extents, anchors, columns
            ).edges
            assert isinstance(read, Edges) and read.types is not None and read.log_sizes is not None
            members, degrees = sources[offsets[count] :], degrees[count:]
            degrees = np.append(np.diff(read.offsets.numpy()), degrees)
            sources = np.append(read.sources.numpy(), members)
            types, log_sizes = (np.pad(x, (0, len(members))) for x in (read.types, read.log_sizes))
        lengths = np.zeros(0)
        if any(self.config.layer_windows):
            centres = history.extents.centres[sources] if self.is_pooled else sources
            lengths = np.repeat(np.pad(positions, (0, len(nodes) - count)), degrees) - centres
        span_counts = np.diff(order.node_bounds) - 1
        by_step = positions, np.arange(count), count + bounds(span_counts)[:-1], span_counts
        return Steps(
            *by_step, columns, bounds(degrees)[:-1], degrees, sources, types, log_sizes, lengths
        )

    def _feed(self, tokens: Tensor, counts: np.ndarray) -> Tensor:
        """Feed each hypothesis of sentence s counts[s] `tokens`. Returns states [tokens, dim]."""
        steps, sizes, width = self.steps, counts[self.owners], self.slots.shape[1]
        now = ranges(self.cursors[self.owners], sizes)
        self.cursors = self.cursors + counts

        # The new nodes, tokens first. `rows` is where each one's hypothesis starts in `slots`.
        rows, spans = np.repeat(np.arange(len(sizes)) * width, sizes), steps.span_counts[now]
        nodes = np.append(steps.tokens[now], ranges(steps.first_spans[now], spans))
        rows = np.append(rows, np.repeat(rows, spans))
        degrees = steps.degrees[nodes]
        offsets = bounds(degrees)
        check_batch_edges(offsets[-1])
        incoming = ranges(steps.first_edges[nodes], degrees)
        edges = Edges(
            int32(offsets),
            torch.from_numpy(np.repeat(rows, degrees) + steps.sources[incoming]),
            int32(steps.types[incoming]),
            log_sizes=torch.from_numpy(steps.log_sizes[incoming]) if self.is_pooled else None,
        )
        cross = cross_edges(self.source, np.repeat(self.sentences[self.owners], sizes), self.config)
        places, positions = rows + steps.columns[nodes], steps.positions[now]
        by_window = {0: edges}
        for window in set(self.config.layer_windows) - {0}:
            is_near = steps.lengths[incoming] < window
            by_window[window] = edges if is_near.all() else edges.only(is_near)
        into_tokens = [int(edges.offsets[len(now)]) for edges in by_window.values()]
        laid_out = by_window, cross, torch.from_numpy(places), torch.from_numpy(positions)
        by_window, cross, new, placed = upload(laid_out, self.network.device)

        # Only the device knows which slots each hypothesis has inherited.
        cache, slots, graphs = self.cache, self.slots.view(-1), {}
        cache.reserve(len(nodes))
        slots[new] = torch.arange(cache.start, cache.used, dtype=slots.dtype, device=slots.device)
        for (window, edges), count in zip(by_window.items(), into_tokens, strict=True):
            graph = with_token_edges(
                replace(edges, sources=slots.take(edges.sources)), len(now), count
            )
            graphs[window] = _with_pools(graph) if self.is_pooled else graph
        target = Side(tokens, placed, graphs, bounds(sizes), positions.max() + 1)
        return self.network.run_decoder(target, self.encoded, cross, cache)


def _with_pools(graph: BatchedGraph) -> BatchedGraph:
    """Pooled spans do not attend. The edges into them only tell the cache whose means they are."""
    every, read, tokens = graph.edges, graph.token_edges, graph.tokens
    assert isinstance(every, Edges) and isinstance(read, Edges) and every.log_sizes is not None
    if graph.nodes == tokens:
        return graph
    count = len(read.sources)
    read = replace(read, log_sizes=every.log_sizes[:count])
    pools = Edges(every.offsets[tokens:] - count, every.sources[count:])
    return BatchedGraph(tokens, tokens, read, read, pools)
