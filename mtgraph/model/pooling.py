"""Pooled spans: a span's key and value are the means of its tokens', in every layer.

Such a span has no state and no weights, so a model that learnt on tokens alone can read it. Its
score gains log(size), as if each of its tokens had that key, and it lies at their centre.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.graphs.edges import Edges, bounds, int32
from mtgraph.model.positions import edge_buckets


class Extents(NamedTuple):
    """For each key, the mean position of its tokens and the log of their number: [keys]."""

    centres: np.ndarray
    log_sizes: np.ndarray


class Anchors(NamedTuple):
    """Where each token of running text would stand if its sentence were alone.

    With buckets, a token finds its place by its distance from the special tokens, and much of its
    attention rests on them. So every token reads those of its window, at the distances it knows.

    sentence: [tokens, 2], the first and the last position of the token's own sentence.
    keys, leftwards: [tokens, special tokens], the key of each and its distance. Where windows
        have prefixes of different lengths, the key is -1 for those that one lacks.
    """

    sentence: np.ndarray
    keys: np.ndarray
    leftwards: np.ndarray

    @staticmethod
    def of_windows(
        sentence_bounds: np.ndarray,
        window_bounds: np.ndarray,
        words: np.ndarray,
        heads: np.ndarray,
        tail: int,
    ) -> "Anchors":
        """The anchors are the first `heads[sentence]` and the last `tail` tokens of each window."""
        sentences = np.repeat(np.arange(len(words)), np.diff(sentence_bounds))
        windows = np.searchsorted(window_bounds, sentences, side="right") - 1
        opening, closing = (sentence_bounds[window_bounds[windows + n], None] for n in (0, 1))
        own = np.stack([sentence_bounds[sentences], sentence_bounds[sentences + 1] - 1], axis=1)
        starts, stops = own[:, :1], words[sentences, 1:]
        head, before, after = heads[sentences, None], np.arange(heads.max()), np.arange(tail)
        # Where they would lie around this sentence. The first sentence begins with them.
        places = np.hstack([starts - head * (starts > opening) + before, stops + after])
        anchors = np.hstack([np.where(before < head, opening + before, -1), closing - tail + after])
        return Anchors(own - opening, anchors, np.arange(len(sentences))[:, None] - places)

    @staticmethod
    def of_last_sentence(start: int, positions: np.ndarray) -> "Anchors":
        """In a decoder, whose anchor is the window's start token."""
        sentence = np.stack([np.full_like(positions, start), positions], axis=1)
        leftwards = positions[:, None] - start + (start > 0)
        return Anchors(sentence, np.zeros_like(leftwards), leftwards)


def pool(
    graph: BatchedGraph,
    positions: np.ndarray,
    config: ModelConfig,
    causal: bool,
    keys: Extents,
    anchors: Anchors | None = None,
    columns: np.ndarray | None = None,
) -> BatchedGraph:
    """Turn the edges into spans into `pools`, and give each other edge its size and distance.

    positions: [tokens]. keys: the rows of the nodes of `graph` are filled here.
    columns: [nodes], those rows, if `keys` also has the earlier nodes of incremental decoding.
    """
    edges, into_tokens = graph.edges, graph.token_edges
    assert isinstance(edges, Edges)
    assert isinstance(into_tokens, Edges)
    count, tokens = len(into_tokens.sources), graph.tokens
    columns = np.arange(graph.nodes) if columns is None else columns
    keys.centres[columns[:tokens]], keys.log_sizes[columns[:tokens]] = positions, 0

    pools = None
    if graph.nodes > tokens:
        # A copy, which lets the other edges' memory go.
        pools = Edges(edges.offsets[tokens:] - count, edges.sources[count:].clone())
        offsets = pools.offsets.numpy()
        sums = np.add.reduceat(keys.centres[pools.sources.numpy()], offsets[:-1], dtype=np.float64)
        spans, members = columns[tokens:], np.diff(offsets)
        keys.centres[spans], keys.log_sizes[spans] = sums / members, np.log(members)

    if config.types_by_distance:
        into_tokens = _by_distance(into_tokens, positions, config, causal, keys, anchors)
    sizes = torch.from_numpy(keys.log_sizes[into_tokens.sources.numpy()])
    into_tokens = replace(into_tokens, log_sizes=sizes, pools=pools)
    return BatchedGraph(tokens, tokens, into_tokens, into_tokens)


def _by_distance(
    edges: Edges,
    positions: np.ndarray,
    config: ModelConfig,
    causal: bool,
    keys: Extents,
    anchors: Anchors | None,
) -> Edges:
    """Make one number of each edge's type and bucket, so that one table holds both their biases.

    In running text, the spans of other sentences have a second set of buckets.
    """
    assert edges.types is not None
    offsets, sources = edges.offsets.numpy(), edges.sources.numpy()
    degrees, centres = np.diff(offsets), keys.centres[sources]
    leftwards = np.repeat(positions.astype(np.float32), degrees) - centres
    types = edge_buckets(config, leftwards.astype(np.int32), causal)
    types += edges.types.numpy() * (config.buckets * (1 if anchors is None else 2))
    if anchors is None:
        return replace(edges, types=int32(types))

    first, last = (np.repeat(end.astype(np.float32), degrees) for end in anchors.sentence.T)
    types[((centres < first) | (centres > last)) & (keys.log_sizes[sources] > 0)] += config.buckets

    # The anchors take the place of the graph's own edges from the special tokens.
    is_anchor = np.zeros(len(keys.centres), dtype=bool)
    is_there = anchors.keys >= 0
    special, counts = anchors.keys[is_there], is_there.sum(1)
    is_anchor[special] = True
    replaced = np.flatnonzero(is_anchor[sources])
    offsets = offsets - np.searchsorted(replaced, offsets)
    places = np.repeat(offsets[:-1], counts)
    anchor_types = edge_buckets(config, anchors.leftwards[is_there], causal)
    return replace(
        edges,
        offsets=int32(offsets + bounds(counts)),
        sources=int32(np.insert(np.delete(sources, replaced), places, special)),
        types=int32(np.insert(np.delete(types, replaced), places, anchor_types)),
    )


def empty_extents(keys: int) -> Extents:
    return Extents(np.empty(keys, np.float32), np.empty(keys, np.float32))
