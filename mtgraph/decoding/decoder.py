"""The decoder, run a position at a time on any causal graph.

Keys and values stay in their slots of the cache. A hypothesis is a row of slots, one for each node
of its graph, so reordering a beam copies only those numbers, and a prompt or a context is stored
once for all who read it. The hypotheses of a sentence have the same graph. So the host can lay out
a step's edges without knowing what the search has chosen, and need not wait for a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mtgraph.accelerate import FastCache
from mtgraph.data.annotations import Annotation
from mtgraph.decoding.steps import Steps
from mtgraph.graphs.batching import BatchedGraph, with_token_edges
from mtgraph.graphs.edges import Edges, bounds, int32, ranges
from mtgraph.graphs.routes import SPAN, Routes, Text
from mtgraph.graphs.upload import upload
from mtgraph.kernels.cpu.replay import Replay
from mtgraph.kernels.cuda_graphs import GRAPH_ROWS, GraphReplay
from mtgraph.model.batch import OUR_FRAMING, Sentences, Side, cross_edges, make_side
from mtgraph.model.pooling import Extents, empty_extents
from mtgraph.model.positions import routing_of
from mtgraph.model.prompts import first_in_reach, prompt_of
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing

UNUSED, KEPT = -1, -2  # A KEPT slot is part of a history.
NO_TOKEN = -1  # That of a span.
REPLAY_ROWS = 16  # With more, a step's Python no longer counts.


@dataclass
class History:
    """How far the translation of one window has come.

    first: the earliest sentence that is still read. targets: the translations so far.
    starts: the position of each of those that are read, and of the next.
    slots: where the cache holds them, by column. extents: of those columns, if spans are pooled.
    ahead: the tokens of the next sentence that `slots` holds too.
    """

    targets: list[list[int]]
    slots: np.ndarray
    extents: Extents | None
    first: int = 0
    starts: tuple[int, ...] = (0,)
    ahead: int = 0


class Decoder:
    """A network with its cache, for many source windows, each translated in sentence order.

    For every sentence: `begin` and `admit`, then `select` and `step` in turn, then `commit` the
    chosen translation if the window goes on.
    """

    steps: Steps
    # For each sentence in hand: its window, the tokens that it starts from, and its next step.
    in_hand: np.ndarray
    given: list[list[int]]
    cursors: np.ndarray
    # For each hypothesis: which of those it translates, and the slot of each of its columns.
    owners: np.ndarray
    slot_table: Tensor

    def __init__(
        self,
        network: Transformer,
        windows: Sequence[Sentences],
        beam: int = 1,
        framing: Framing = OUR_FRAMING,
        annotations: Sequence[Sequence[Annotation]] | None = None,
    ) -> None:
        self.network, self.windows, self.framing, self.beam = network, windows, framing, beam
        self.config = config = network.config
        self.is_pooled = config.spans == "pooled" and not network.topology.is_complete
        extents = empty_extents(0) if self.is_pooled else None
        self.routing, self.slides = routing_of(config, network.topology), network.slides
        # With `routed`, each window's pooled keys, which last as long as their layer's cache.
        self.pooled = [WeakIdKeyDictionary() for _ in windows if self.routing]
        self.histories = [History([], np.zeros(0, np.int32), extents) for _ in windows]
        # holders: for each slot of the cache, the window whose search holds it, UNUSED or KEPT.
        self.cache, self.holders = FastCache(0), np.zeros(0, int)
        # A trie of all that was fed for windows that go on, in which `commit` finds the winner's
        # slots. For each node: (window, column, slot), and (the previous node's slot, token).
        self.fed_nodes: list[tuple[np.ndarray, Tensor]] = []
        self.prompt = np.zeros(0, np.int32)  # The slots that all histories share.
        self.replay = GraphReplay(network) if network.device.type == "cuda" else Replay()
        self.source = self.encoded = None
        if config.encoder_layers:
            self.source = make_side(windows, network.topology, False, framing, config, annotations)
            self.encoded = network.encode(self.source.to(network.device))
        elif len(windows) > 1:
            self._share_prompt()

    def begin(self, windows: Sequence[int], limits: Sequence[int]) -> np.ndarray:
        """Take each window's next sentence in hand. Returns the tokens to give its first step."""
        prefixes = [self._prefix(window) for window in windows]
        self._lay_out(windows, [prefix[:-1] for prefix in prefixes], limits)
        return np.array([prefix[-1] for prefix in prefixes])

    def admit(self, sentences: np.ndarray) -> None:
        """Add a hypothesis for each of these sentences in hand, after those that there are."""
        slots, counts = np.zeros((len(sentences), self.slot_table.shape[1]), np.int32), []
        fed = self._fed()
        for row, sentence in zip(slots, sentences.tolist(), strict=True):
            known = self._recall(sentence, row, fed)
            self.cursors[sentence] += known
            counts.append(len(self.given[sentence]) - known)
        before = self.owners, self.slot_table
        self.owners, self.slot_table = (
            sentences,
            upload(torch.from_numpy(slots), self.network.device),
        )
        if any(counts):
            rests = (
                self.given[s][len(self.given[s]) - n :]
                for s, n in zip(sentences, counts, strict=True)
            )
            tokens = torch.tensor([token for rest in rests for token in rest])
            self._feed(upload(tokens, self.network.device), np.array(counts))
        self.owners, self.slot_table = (
            np.append(before[0], sentences),
            torch.cat([before[1], self.slot_table]),
        )

    def select(self, rows: Tensor, owners: np.ndarray) -> None:
        """Go on with these hypotheses, which may repeat. owners: the sentence of each."""
        self.slot_table, self.owners = self.slot_table.index_select(0, rows), owners

    def step(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis a token: [hypotheses] -> logits [hypotheses, vocabulary]."""
        states = self._feed(tokens, np.ones_like(self.owners))
        if not torch.is_autocast_enabled("cuda"):
            return self.network.logits(states)
        # bf16 would round a logit of 40 to quarters. Normalised states cannot overflow fp16.
        with torch.autocast("cuda", torch.float16):
            return self.network.logits(states)

    def release(self, sentences: np.ndarray) -> None:
        """Only these sentences are still searched. Free the others' slots, unless they go on."""
        self._free(np.setdiff1d(self.in_hand[~self.goes_on], self.in_hand[sentences]))

    def commit(self, windows: Sequence[int], translations: Sequence[Sequence[int]]) -> None:
        """Make these translations the context of what follows. What was searched is kept."""
        if self.config.target_context:
            pairs = zip(windows, (self.framing.closed(ids)[0] for ids in translations), strict=True)
            self._keep(windows, [[*self._prefix(window), *ids] for window, ids in pairs])
        for window, ids in zip(windows, translations, strict=True):
            self.histories[window].targets.append(list(ids))
            if self.slides:
                self._slide(window)

    def _prefix(self, window: int) -> list[int]:
        """The tokens that the window's next translation starts from."""
        history, framing = self.histories[window], self.framing
        if self.source is None:
            done, earlier = len(history.targets), history.targets[-1:]
            return prompt_of(self.windows[window][done], done == history.first, framing, *earlier)
        prefix = [framing.start, *framing.target_prefix]
        if self.config.running_text and self.config.target_context and history.targets:
            return next((ids for ids in reversed(history.targets) if ids), prefix)[-1:]
        return prefix

    def _lay_out(self, windows: Sequence[int], given: list[list[int]], more: Sequence[int]) -> None:
        """Work out the steps of the `given` tokens and of as many `more`."""
        histories, network = [self.histories[window] for window in windows], self.network
        # Windows that have come equally far share their steps. At first that is all of them.
        counts: dict[tuple[int, ...], int] = {}
        for history, tokens, count in zip(histories, given, more, strict=True):
            counts[history.starts] = max(len(tokens) + count, counts.get(history.starts, 0))
        extents = {history.starts: history.extents for history in histories}
        self.is_routed = self.routing and not all(
            self.routing.reads_all(starts[-1] + n, len(starts)) for starts, n in counts.items()
        )
        parts = {
            starts: (Steps.without_edges(starts[-1], count), None)
            if self.is_routed
            else Steps.of(network.topology, self.config, starts, count, extents[starts])
            for starts, count in counts.items()
        }
        firsts = dict(zip(counts, bounds(list(counts.values())), strict=False))
        for history in histories:
            history.extents = parts[history.starts][1]
        self.steps = Steps.join([steps for steps, _ in parts.values()])
        attending = self.steps.token_nodes if self.is_pooled else slice(None)
        self.most_edges = int(self.steps.degrees[attending].max())
        self.in_hand, self.given = np.array(windows), given
        self.cursors = np.array([firsts[history.starts] for history in histories])
        done = np.array([len(history.targets) for history in histories])
        self.goes_on = (
            done + 1 < [len(self.windows[w]) for w in windows]
        ) & self.config.target_context
        if self.source:
            self.cross = cross_edges(
                self.source, self.source.window_bounds[self.in_hand] + done, self.config
            )
        self.owners, shape = np.zeros(0, int), (0, self.steps.columns.max() + 1)
        self.slot_table = torch.zeros(shape, dtype=torch.int32, device=network.device)

    def _feed(self, tokens: Tensor, counts: np.ndarray) -> Tensor:
        """Feed hypothesis h the next counts[h] of `tokens`. Returns their states, [tokens, dim]."""
        steps, total = self.steps, int(counts.sum())
        # The new nodes, tokens first, and the hypothesis that each belongs to.
        now = ranges(self.cursors[self.owners], counts)
        self.cursors[self.owners] += counts  # Once for each sentence, though owners repeat.
        rows, spans = np.repeat(np.arange(len(counts)), counts), steps.span_counts[now]
        nodes = np.append(steps.token_nodes[now], ranges(steps.first_spans[now], spans))
        rows = np.append(rows, np.repeat(rows, spans))
        sentences, columns = self.owners[rows], steps.columns[nodes]
        new = self._take(self.in_hand[sentences])

        # Their edges, which come from places in the flattened table of slots.
        most = GRAPH_ROWS if tokens.is_cuda else REPLAY_ROWS
        is_replayed = (
            total == len(counts) <= most and self.network.can_replay and not self.is_routed
        )
        shifts, room = rows * self.slot_table.shape[1], len(nodes) * self.most_edges * is_replayed
        reaches = {0, *self.config.layer_windows}
        if self.is_routed:
            routed = self._routed(self.in_hand[sentences], columns, shifts)
            graphs = {n: routed.within(n, columns, columns) for n in reaches}
        else:
            graphs = {n: self._graph(nodes, shifts, total, n, room) for n in reaches}
        cross = _of_queries(self.cross, sentences[:total], is_replayed) if self.source else None
        tensors = [torch.from_numpy(x) for x in (steps.positions[now], shifts + columns, new)]
        graphs, cross, (positions, places, slots) = upload(
            (graphs, cross, tensors), self.network.device
        )

        # Only the device knows which slots each hypothesis has inherited.
        table = self.slot_table.view(-1).index_put_((places,), slots.int())
        graphs = {n: _in_slots(graph, table) for n, graph in graphs.items()}
        if self.goes_on.any():
            ids = torch.nn.functional.pad(tokens, (0, len(nodes) - total), value=NO_TOKEN)
            known = np.stack([self.in_hand[sentences], columns, new])
            self.fed_nodes.append((known, torch.stack([table[places - 1].long(), ids])))
        inputs = Side(tokens, positions, graphs, bounds(counts)), cross, slots
        return (
            self.replay(self._run, inputs, self.cache.capacity)
            if is_replayed
            else self._run(inputs)
        )

    def _run(self, inputs: tuple[Side, Edges | None, Tensor]) -> Tensor:
        target, cross, self.cache.new = inputs
        return self.network.run_decoder(target, self.encoded, cross, self.cache)

    def _graph(
        self, nodes: np.ndarray, shifts: np.ndarray, tokens: int, reach: int, room: int
    ) -> BatchedGraph:
        """The edges into the new nodes, of which `tokens` come first, from places in the table."""
        if not self.is_pooled:
            edges = self.steps.edges_into(nodes, shifts, reach, room)
            return with_token_edges(edges, tokens, room or int(edges.offsets[tokens]))
        # Pooled spans do not attend. The edges into them tell the cache whose means they are.
        edges, pools = self.steps.edges_into(nodes[:tokens], shifts[:tokens], reach, room), None
        if len(nodes) > tokens:
            pools = self.steps.edges_into(nodes[tokens:], shifts[tokens:], 0, 0)
        return BatchedGraph(tokens, tokens, edges, edges, pools)

    def _routed(
        self, windows: np.ndarray, positions: np.ndarray, places: np.ndarray
    ) -> BatchedGraph:
        """Far spans lie before the sentence in hand, so its hypotheses all have the same."""
        assert self.routing
        cuts, texts = np.flatnonzero(np.diff(windows, prepend=-1, append=-1)), []
        starts = np.array([self.histories[window].starts[-1] for window in windows[cuts[:-1]]])
        for (first, stop), start in zip(pairwise(cuts.tolist()), starts.tolist(), strict=True):
            pooled = self.pooled[windows[first]]
            texts.append(Text(slice(first, stop), int(places[first]), start // SPAN, pooled))
        sentences, slots = (starts.repeat(np.diff(cuts)), positions), torch.empty(0)
        routes = Routes.of(self.routing, texts, positions, places, sentences, positions + 1, slots)
        return BatchedGraph(len(positions), len(positions), routes, routes)

    def _take(self, windows: np.ndarray) -> np.ndarray:
        """A free slot for each of these windows."""
        free = np.flatnonzero(self.holders == UNUSED)
        if len(free) < len(windows):
            # Room for the translations to come, which nearly always spares the cache a copy.
            sources = sum(max(map(len, self.windows[n])) + 1 for n in set(windows.tolist()))
            more = max(len(self.holders), len(windows) + 2 * sources * self.beam)
            self.holders = np.append(self.holders, np.full(more, UNUSED))
            self.cache.capacity = len(self.holders)
            return self._take(windows)
        self.holders[free[: len(windows)]] = windows
        return free[: len(windows)]

    def _free(self, windows: np.ndarray) -> None:
        self.holders[np.isin(self.holders, windows)] = UNUSED

    def _fed(self) -> dict[tuple[int, ...], int]:
        """Each trie node's slot, by its window, column, previous node's slot and token."""
        if not self.fed_nodes:
            return {}
        windows, columns, slots = np.hstack([known for known, _ in self.fed_nodes])
        previous, tokens = torch.cat([chosen for _, chosen in self.fed_nodes], 1).cpu().numpy()
        keys = np.stack([windows, columns, previous * (columns > 0), tokens], 1)
        return dict(zip(map(tuple, keys.tolist()), slots.tolist(), strict=True))

    def _recall(self, sentence: int, row: np.ndarray, fed: dict[tuple[int, ...], int]) -> int:
        """Fill a row of slots as far as the cache has the given tokens, and return their number."""
        window, given = self.in_hand[sentence], self.given[sentence]
        history = self.histories[window]
        row[: len(history.slots)] = history.slots
        column = len(history.slots)
        for count in range(history.ahead, len(given)):
            spans = self.steps.span_counts[self.cursors[sentence] + count]
            for token in given[count], *[NO_TOKEN] * spans:
                key = window, column, row[column - 1] * (column > 0), token
                if not self.goes_on[sentence] or key not in fed:
                    return count
                row[column], column = fed[key], column + 1
        return len(given)

    def _keep(self, windows: Sequence[int], given: list[list[int]], ends: bool = True) -> None:
        """Add the `given` tokens to the windows' histories. ends: they are a whole sentence."""
        self._lay_out(windows, given, [0] * len(given))
        self.admit(np.arange(len(windows)))
        slots, stops = self.slot_table.cpu().numpy(), self.steps.column_stops(self.cursors - 1)
        for window, tokens, row, stop in zip(windows, given, slots, stops, strict=True):
            history = self.histories[window]
            history.slots, history.ahead = row[:stop], 0 if ends else len(tokens)
            history.starts += (history.starts[-1] + len(tokens),) * ends
            self.holders[history.slots] = KEPT
        self._free(self.in_hand)
        self.fed_nodes = []

    def _share_prompt(self) -> None:
        """Compute once what all windows start with."""
        prefixes = [self._prefix(window)[:-1] for window in range(len(self.windows))]
        same = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prefixes, strict=False))
        if shared := [tokens[0] for tokens in same]:
            self._keep([0], [shared], ends=False)
            self.histories = [replace(self.histories[0], targets=[]) for _ in self.windows]
            self.prompt = self.histories[0].slots

    def _slide(self, window: int) -> None:
        """Start the window again from later pairs, if the next would pass the trained length."""
        old, sources = self.histories[window], self.windows[window]
        if len(old.targets) == len(sources):
            return
        first = first_in_reach(sources, old.targets, old.first, self.framing, self.config)
        if first > old.first:
            self.histories[window] = History(old.targets[:first], old.slots[:0], old.extents, first)
            self.holders[np.setdiff1d(old.slots, self.prompt)] = UNUSED
            for pooled in self.pooled[window : window + 1]:
                pooled.clear()
            for ids in old.targets[first:]:
                self.commit([window], [ids])


def _of_queries(edges: Edges, queries: np.ndarray, is_padded: bool) -> Edges:
    """The edges into these queries, which may repeat."""
    offsets = edges.offsets.numpy()
    degrees = np.diff(offsets)
    incoming = ranges(offsets[queries], degrees[queries])
    if is_padded:
        incoming = np.append(incoming, np.zeros(len(queries) * degrees.max() - len(incoming), int))
    sources, types = (
        x if x is None else torch.from_numpy(x.numpy()[incoming])
        for x in (edges.sources, edges.types)
    )
    assert sources is not None
    return Edges(int32(bounds(degrees[queries])), sources, types)


def _in_slots(graph: BatchedGraph, table: Tensor) -> BatchedGraph:
    """From sources that are places in the table to the slots that it holds there."""

    def looked_up(edges: Edges) -> Edges:
        return Edges(
            edges.offsets, table.take(edges.sources), edges.types, log_sizes=edges.log_sizes
        )

    if isinstance(graph.edges, Routes):
        routes = replace(graph.edges, slots=table)
        return replace(graph, edges=routes, token_edges=routes)
    assert isinstance(graph.edges, Edges) and isinstance(graph.token_edges, Edges)
    found = with_token_edges(looked_up(graph.edges), graph.tokens, len(graph.token_edges.sources))
    return replace(found, pools=looked_up(graph.pools)) if graph.pools else found
