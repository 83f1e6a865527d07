"""From windows of token ids to the model's input: the encoder, decoder and cross graphs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mtgraph.data.windows import Window
from mtgraph.graphs.batching import BatchedGraph, pack
from mtgraph.graphs.edges import Blocks, bounds, ranges
from mtgraph.graphs.topology import Topology
from mtgraph.tokenizers.protocol import BOS, EOS

Sentences = Sequence[np.ndarray] | Sequence[list[int]]


@dataclass(frozen=True)
class Side:
    """ids, positions: [tokens]. sentence_bounds: [sentences + 1], the rows of each sentence."""

    ids: Tensor
    positions: Tensor
    graph: BatchedGraph
    sentence_bounds: np.ndarray

    def to(self, device: torch.device) -> "Side":
        return Side(
            self.ids.to(device, non_blocking=True),
            self.positions.to(device, non_blocking=True),
            self.graph.to(device),
            self.sentence_bounds,
        )


@dataclass(frozen=True)
class Batch:
    """labels: [target tokens], what each decoder token should predict."""

    source: Side
    target: Side
    cross: Blocks
    labels: Tensor

    @property
    def target_tokens(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Batch":
        labels = self.labels.to(device, non_blocking=True)
        return Batch(self.source.to(device), self.target.to(device), self.cross.to(device), labels)


def make_batch(windows: Sequence[Window], topology: Topology) -> Batch:
    source = make_side([window.source for window in windows], topology, causal=False)
    target = make_side([window.target for window in windows], topology, causal=True)
    labels = target.ids.roll(-1)
    labels[target.sentence_bounds[1:] - 1] = EOS
    # A target token reads the source of its own sentence only, also within a document window.
    cross = Blocks(target.sentence_bounds, source.sentence_bounds)
    return Batch(source, target, cross, labels)


def make_side(windows: Sequence[Sentences], topology: Topology, causal: bool) -> Side:
    """A source sentence ends with EOS, and a target sentence starts with BOS."""
    lengths = [[len(sentence) + 1 for sentence in window] for window in windows]
    sentence_bounds = bounds([length for window in lengths for length in window])
    is_word = np.ones(sentence_bounds[-1], dtype=bool)
    is_word[sentence_bounds[:-1] if causal else sentence_bounds[1:] - 1] = False
    ids = np.full(len(is_word), BOS if causal else EOS)
    ids[is_word] = np.concatenate([sentence for window in windows for sentence in window])
    window_lengths = np.array([sum(window) for window in lengths])
    positions = ranges(np.zeros_like(window_lengths), window_lengths)
    graph = pack(topology, lengths, causal)
    return Side(torch.from_numpy(ids), torch.from_numpy(positions), graph, sentence_bounds)
