"""From windows of token ids to the model's input: the encoder, decoder and cross graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mtgraph.data.windows import Window
from mtgraph.graphs.batching import BatchedGraph, pack
from mtgraph.graphs.edges import Blocks, bounds, ranges
from mtgraph.graphs.topology import Topology
from mtgraph.tokenizers.protocol import Framing

Sentences = Sequence[np.ndarray] | Sequence[list[int]]
OUR_FRAMING = Framing()


@dataclass(frozen=True)
class Side:
    """The source half or the target half of a batch, with no padding.

    ids, positions: [tokens]. sentence_bounds: [sentences + 1], the rows of each sentence.
    longest: one more than the highest position.
    """

    ids: Tensor
    positions: Tensor
    graph: BatchedGraph
    sentence_bounds: np.ndarray
    longest: int

    def to(self, device: torch.device) -> "Side":
        return replace(
            self,
            ids=self.ids.to(device, non_blocking=True),
            positions=self.positions.to(device, non_blocking=True),
            graph=self.graph.to(device),
        )


@dataclass(frozen=True)
class Batch:
    """The model's input for some sentence pairs, and the tokens that it should predict.

    labels: each target sentence's tokens and its end token. A forced prefix is not among them.
    labelled_rows: [labels], the decoder token that predicts each. None if all tokens have a label.
    """

    source: Side
    target: Side
    cross: Blocks
    labels: Tensor
    labelled_rows: Tensor | None = None

    @property
    def target_tokens(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Batch":
        rows = self.labelled_rows
        return Batch(
            self.source.to(device),
            self.target.to(device),
            self.cross.to(device),
            self.labels.to(device, non_blocking=True),
            None if rows is None else rows.to(device, non_blocking=True),
        )


def make_batch(
    windows: Sequence[Window], topology: Topology, framing: Framing = OUR_FRAMING
) -> Batch:
    source = make_side([window.source for window in windows], topology, False, framing)
    target = make_side([window.target for window in windows], topology, True, framing)
    sentences = target.sentence_bounds
    labels, rows = target.ids.roll(-1), None
    labels[sentences[1:] - 1] = framing.end
    if forced := len(framing.target_prefix):
        rows = torch.from_numpy(ranges(sentences[:-1] + forced, np.diff(sentences) - forced))
        labels = labels[rows]
    # A target token reads the source of its own sentence only, also within a document window.
    return Batch(source, target, Blocks(sentences, source.sentence_bounds), labels, rows)


def make_side(
    windows: Sequence[Sentences], topology: Topology, causal: bool, framing: Framing = OUR_FRAMING
) -> Side:
    """The encoder's input, or the decoder's if `causal`. Each sentence gets its special tokens."""
    prefix, suffix = framing.source_prefix, framing.source_suffix
    if causal:
        prefix, suffix = (framing.start, *framing.target_prefix), ()
    extra = len(prefix) + len(suffix)
    lengths = [[len(sentence) + extra for sentence in window] for window in windows]
    sentence_bounds = bounds([length for window in lengths for length in window])
    starts, stops = sentence_bounds[:-1], sentence_bounds[1:]
    ids = np.empty(stops[-1], dtype=np.int64)
    ids[starts[:, None] + np.arange(len(prefix))] = prefix
    ids[stops[:, None] + np.arange(-len(suffix), 0)] = suffix
    words = ranges(starts + len(prefix), stops - starts - extra)
    ids[words] = np.concatenate([sentence for window in windows for sentence in window])
    window_lengths = np.array([sum(window) for window in lengths])
    positions = torch.from_numpy(ranges(np.zeros_like(window_lengths), window_lengths))
    graph = pack(topology, lengths, causal)
    return Side(torch.from_numpy(ids), positions, graph, sentence_bounds, int(window_lengths.max()))
