"""From windows of token ids to the model's input: the encoder, decoder and cross graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mtgraph.attention import planned
from mtgraph.config.model import ModelConfig
from mtgraph.data.annotations import Annotation
from mtgraph.data.windows import Window
from mtgraph.graphs.batching import BatchedGraph, pack
from mtgraph.graphs.edges import Blocks, Edges, bounds, int32, ranges
from mtgraph.graphs.limits import check_batch_edges
from mtgraph.graphs.routes import Routes
from mtgraph.graphs.text import SourceText
from mtgraph.graphs.topology import Topology
from mtgraph.graphs.upload import Movable
from mtgraph.model.pooling import Anchors, empty_extents, pool
from mtgraph.model.positions import routing_of
from mtgraph.model.prompts import prompt_of
from mtgraph.tokenizers.protocol import Framing

Sentences = Sequence[np.ndarray] | Sequence[list[int]]
OUR_FRAMING, DEFAULT_MODEL = Framing(), ModelConfig()
MIN_SHARED = 0.1


@dataclass(frozen=True)
class Side(Movable):
    """The source half or the target half of a batch, with no padding.

    ids, positions: [tokens]. sentence_bounds: [sentences + 1], the rows of each sentence.
    words: [sentences, 2], the first and the stop row of each without its special tokens.
    window_bounds: [windows + 1], the sentences of each window. A decoding step has neither.
    graphs: what the layers read, by their `layer_windows`. The whole graph is that of 0.
    masked: bool [tokens], those whose embedding the model does not get. None for none.
    """

    ids: Tensor
    positions: Tensor
    graphs: dict[int, BatchedGraph]
    sentence_bounds: np.ndarray
    words: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))
    window_bounds: np.ndarray = field(default_factory=lambda: np.zeros(1, int))
    masked: Tensor | None = None

    @property
    def graph(self) -> BatchedGraph:
        return self.graphs[0]

    def planned(self) -> "Side":
        graphs = {}
        for reach, graph in self.graphs.items():
            if isinstance(graph.edges, Routes) or isinstance(graph.token_edges, Routes):
                return self  # Its plan follows from each layer's choice.
            edges = planned(graph.edges)
            into_tokens = edges if graph.token_edges is graph.edges else planned(graph.token_edges)
            graphs[reach] = replace(graph, edges=edges, token_edges=into_tokens)
        return replace(self, graphs=graphs)


@dataclass(frozen=True)
class Batch(Movable):
    """The model's input for some windows, and the tokens that it should predict.

    source, cross: None for a model without an encoder.
    labels: each target sentence's tokens and its end token. A forced prefix is not among them.
        The first `target_tokens` are those of the windows' own sentences. Any others are context.
    label_counts: [labelled sentences], the number of each one's labels.
    labelled_rows: [labels], the decoder token that predicts each. None if all do, in order.
    """

    source: Side | None
    target: Side
    cross: Blocks | Edges | None
    labels: Tensor
    label_counts: np.ndarray
    target_tokens: int
    labelled_rows: Tensor | None = None

    def planned(self) -> "Batch":
        """With the plans by which a GPU walks its graphs, so that no layer has to make one."""
        source, target = self.source and self.source.planned(), self.target.planned()
        return replace(self, source=source, target=target, cross=self.cross and planned(self.cross))


def make_batch(
    windows: Sequence[Window],
    topology: Topology,
    framing: Framing = OUR_FRAMING,
    config: ModelConfig = DEFAULT_MODEL,
    label_context: bool = False,
) -> Batch:
    """label_context: the sentences that are only context get labels too."""
    framings = [window.framing or framing for window in windows]
    sources, annotations = [w.source for w in windows], [w.annotations for w in windows]
    is_own = np.array([n >= w.context for w in windows for n in range(len(w.source))])
    # For each target sentence, the source sentence that it translates.
    sentences, targets = np.arange(len(is_own)), [window.target for window in windows]
    if not config.encoder_layers:
        source, target = None, _prompted_side(windows, topology, framings, config)
    else:
        source = make_side(sources, topology, False, framings, config, annotations)
        if not config.target_context:
            sentences = sentences[is_own]
            targets = [[ids] for window in windows for ids in window.target[window.context :]]
            framings = [w.framing or framing for w in windows for _ in w.target[w.context :]]
        target = make_side(targets, topology, True, framings, config)

    labels, is_own = target.ids.roll(-1), is_own[sentences]
    labels[target.sentence_bounds[1:] - 1] = framing.end
    if framing.merges:
        ends = [framing.closed(ids)[1] for window in targets for ids in window]
        labels[target.sentence_bounds[1:] - 1] = torch.tensor(ends)
    labelled = np.append(np.flatnonzero(is_own), np.flatnonzero(~is_own & label_context))
    firsts, stops = target.words.T
    counts, rows = (stops - firsts + 1)[labelled], None
    if not is_own.all() or counts.sum() < len(labels) or source is None:
        rows = torch.from_numpy(ranges(firsts[labelled] - 1, counts))
        labels = labels[rows]
    cross = _cross_graph(source, target, sentences, config) if source else None
    if source is None and rows is not None and isinstance(target.graph.edges, Blocks):
        target, rows = _share_prompt(target, rows)
    return Batch(source, target, cross, labels, counts, int(counts[: is_own.sum()].sum()), rows)


def make_side(
    windows: Sequence[Sentences],
    topology: Topology,
    causal: bool,
    framing: Framing | Sequence[Framing] = OUR_FRAMING,
    config: ModelConfig = DEFAULT_MODEL,
    annotations: Sequence[Sequence[Annotation] | None] | None = None,
) -> Side:
    """The encoder's input, or the decoder's if `causal`. `framing` may be one for each window.

    Each sentence gets the special tokens, or with running text each window does. A later target
    sentence then starts from a copy of the token before it, since that token predicts the end.
    """
    framings = [framing] * len(windows) if isinstance(framing, Framing) else framing
    prefixes = [(f.start, *f.target_prefix) if causal else f.source_prefix for f in framings]
    suffixes = [() if causal else f.source_suffix for f in framings]
    sizes = np.array([len(sentence) for window in windows for sentence in window])
    window_bounds = bounds([len(window) for window in windows])
    owners = np.repeat(np.arange(len(windows)), np.diff(window_bounds))
    heads, tails = (np.array(list(map(len, part)))[owners] for part in (prefixes, suffixes))
    opens, closes = np.full((2, len(sizes)), not config.running_text)
    opens[window_bounds[:-1]] = closes[window_bounds[1:] - 1] = True
    before = np.where(opens, heads, int(causal))
    sentence_bounds = bounds(before + sizes + closes * tails)
    starts, stops = sentence_bounds[:-1], sentence_bounds[1:]

    ids = np.empty(stops[-1], dtype=np.int64)
    ids[ranges(starts, opens * heads)] = [i for w in owners[opens].tolist() for i in prefixes[w]]
    ends = ranges(stops - tails, closes * tails)
    ids[ends] = [i for w in owners[closes].tolist() for i in suffixes[w]]
    ids[ranges(starts + before, sizes)] = np.concatenate([s for window in windows for s in window])
    for row in starts[~opens] if causal else ():
        ids[row] = ids[row - 1]

    words = np.stack([starts + before, starts + before + sizes], axis=1)
    text = anchors = None
    if topology.reads_text and not causal:
        text = topology.read(ids, sentence_bounds[window_bounds], words, annotations)
    if config.is_anchored and not topology.is_complete:
        anchored = np.ones_like(heads) if causal else heads
        anchors = Anchors.of_windows(sentence_bounds, window_bounds, words, anchored, int(tails[0]))
    layout = ids, sentence_bounds, words, window_bounds
    return _with_graphs(*layout, topology, causal, config, text, anchors)


def _prompted_side(
    windows: Sequence[Window], topology: Topology, framings: Sequence[Framing], config: ModelConfig
) -> Side:
    """The input of a decoder that reads the sources too. Its sentences are whole pairs."""
    parts: list[Sequence[int] | np.ndarray] = []
    for window, framing in zip(windows, framings, strict=True):
        for n, (source, target) in enumerate(zip(window.source, window.target, strict=True)):
            parts += [prompt_of(source, n == 0, framing, window.target[n - 1])]
            parts += [framing.closed(target)[0]]
    cuts, ids = bounds(list(map(len, parts))), np.concatenate(parts).astype(np.int64)
    window_bounds = bounds([len(window.source) for window in windows])
    return _with_graphs(
        ids, cuts[::2], cuts[1:].reshape(-1, 2), window_bounds, topology, True, config
    )


def _share_prompt(side: Side, rows: Tensor) -> tuple[Side, Tensor]:
    """Compute once the tokens that all windows start with. `rows` are numbered anew.

    The edges must then be listed, which pays only where those tokens are a good part of all.
    """
    starts, positions = side.sentence_bounds[side.window_bounds[:-1]], side.positions.numpy()
    shortest = (side.words[side.window_bounds[:-1], 0] - starts).min() - 1
    heads = side.ids.numpy()[starts[:, None] + np.arange(shortest)]
    shared = int((heads == heads[0]).all(0).cumprod().sum())
    if shared * (len(starts) - 1) <= MIN_SHARED * len(positions):
        return side, rows
    is_kept = (positions >= shared) | (np.arange(len(positions)) < shared)
    numbers = np.where(is_kept, is_kept.cumsum() - 1, positions)
    assert isinstance(side.graph.edges, Blocks)
    listed, count = side.graph.edges.listed, int(is_kept.sum())
    edges = listed.only(np.repeat(is_kept, listed.offsets.diff()))
    offsets, whole = (
        edges.offsets[torch.from_numpy(np.append(is_kept, True))],
        np.array([[0, count]]),
    )
    edges = Edges(offsets, int32(numbers[edges.sources.numpy()]), edges.types, whole, whole)
    graph, positions = BatchedGraph(count, count, edges, edges), positions[is_kept]
    graphs = {n: graph.within(n, positions, positions) for n in side.graphs}
    side = Side(side.ids[torch.from_numpy(is_kept)], torch.from_numpy(positions), graphs, whole[0])
    return side, torch.from_numpy(numbers[rows.numpy()])


def _with_graphs(
    ids: np.ndarray,
    sentence_bounds: np.ndarray,
    words: np.ndarray,
    window_bounds: np.ndarray,
    topology: Topology,
    causal: bool,
    config: ModelConfig,
    text: SourceText | None = None,
    anchors: Anchors | None = None,
) -> Side:
    window_lengths = np.diff(sentence_bounds[window_bounds])
    positions = ranges(np.zeros_like(window_lengths), window_lengths)
    lengths = [part.tolist() for part in np.split(np.diff(sentence_bounds), window_bounds[1:-1])]
    is_pooled = config.spans == "pooled" and not topology.is_complete
    graph, centres = pack(topology, lengths, causal, is_pooled, text), positions
    routing = routing_of(config, topology)
    if routing and not all(routing.reads_all(sum(own), len(own)) for own in lengths):
        routes = Routes.of_windows(routing, lengths, causal)
        graph = replace(graph, edges=routes, token_edges=routes)
    if is_pooled:
        extents = empty_extents(graph.nodes)
        graph, centres = pool(graph, positions, config, causal, extents, anchors), extents.centres
    graphs = {n: graph.within(n, positions, centres) for n in {0, *config.layer_windows}}
    return Side(
        torch.from_numpy(ids),
        torch.from_numpy(positions),
        graphs,
        sentence_bounds,
        words,
        window_bounds,
    )


def cross_edges(source: Side, sentences: np.ndarray, config: ModelConfig) -> Edges:
    """What each target token reads of the source. sentences: [tokens], the one it translates.

    It reads that sentence with its special tokens, which in running text are the window's. Edges
    from the `cross_context` sentences before it have type 1.
    """
    rows, (firsts, stops) = source.sentence_bounds, source.words.T
    windows = np.searchsorted(source.window_bounds, sentences, side="right") - 1
    opening, closing = source.window_bounds[windows], source.window_bounds[windows + 1] - 1
    earliest = np.maximum(opening, sentences - config.cross_context)
    if config.running_text:
        runs = [
            (firsts[earliest], firsts[sentences]),
            (rows[opening], firsts[opening]),
            (firsts[sentences], stops[sentences]),
            (stops[closing], rows[closing + 1]),
        ]
    else:
        runs = [(rows[earliest], rows[sentences]), (rows[sentences], rows[sentences + 1])]
    run_starts, run_stops = np.array(runs).transpose(1, 2, 0)  # Each is [tokens, runs].
    sizes = run_stops - run_starts
    check_batch_edges(sizes.sum())
    types = None
    if config.cross_context:
        is_context = np.tile(np.arange(len(runs)) == 0, len(sentences))
        types = int32(np.repeat(is_context, sizes.ravel()))
    sources = ranges(run_starts.ravel(), sizes.ravel())
    return Edges(int32(bounds(sizes.sum(1))), int32(sources), types)


def mask_words(batch: Batch, rate: float, random: np.random.Generator) -> Batch:
    """Hide this share of the source's tokens, so that the model learns to look at their context."""
    assert batch.source, "Only an encoder's words are masked."
    firsts, stops = batch.source.words.T
    rows, masked = ranges(firsts, stops - firsts), np.zeros(len(batch.source.ids), dtype=bool)
    masked[rows] = random.random(len(rows)) < rate
    return replace(batch, source=replace(batch.source, masked=torch.from_numpy(masked)))


def _cross_graph(
    source: Side, target: Side, sentences: np.ndarray, config: ModelConfig
) -> Blocks | Edges:
    count, is_alone = len(source.words), len(source.words) == len(source.window_bounds) - 1
    if len(sentences) == count and (is_alone or not (config.running_text or config.cross_context)):
        return Blocks(target.sentence_bounds, source.sentence_bounds)
    edges = cross_edges(source, np.repeat(sentences, np.diff(target.sentence_bounds)), config)
    queries = target.sentence_bounds[np.searchsorted(sentences, source.window_bounds)]
    keys = source.sentence_bounds[source.window_bounds]
    return replace(edges, query_bounds=queries[None], key_bounds=keys[None])
