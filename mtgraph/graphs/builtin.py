"""The built-in graphs that depend on a sequence's length alone.

Each maps a sequence to a graph whose first `length` nodes are the tokens. Further nodes are
spans. An edge u -> v lets v attend to u, and has a type.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from mtgraph.config.model import BEFORE, MATCHES, THRESHOLD
from mtgraph.errors import UserError
from mtgraph.graphs.edge_list import EdgeList
from mtgraph.graphs.edges import bounds, distance_types, ranges
from mtgraph.graphs.limits import check_edges, check_settings, check_tokens


def bpt(length: int, causal: bool, k: int = 4, clip: int = 2) -> EdgeList:
    """The binary-partition graph of Ye et al. (2019).

    A token reads k single tokens on each side, then k spans of two, k of four, and so on. Levels
    above `clip` share their edge types.
    """
    check_settings(k=k, clip=clip)
    check_tokens(length)
    check_edges(_bpt_edge_count(length, causal, k), length)
    level_sizes = [-(-length >> level) for level in range((length - 1).bit_length() + 1)]
    level_starts = bounds(level_sizes)
    tokens = np.arange(length)
    edges = []

    def connect(sources: np.ndarray, readers: np.ndarray, level: int, rank: int) -> None:
        edge_type = (2 * k + 1) * min(level, clip) + rank
        edges.append(np.stack([sources, readers, np.full(len(sources), edge_type)], dtype="i4"))

    # A span reads its tokens. At level 0 that is each token's edge to itself.
    for level in range(len(level_sizes)):
        connect(tokens, level_starts[level] + (tokens >> level), level, 0)

    for rightwards in [False] if causal else [False, True]:
        # Each reader's border moves outwards, a span at a time, until it meets the end.
        readers, border = tokens, tokens + rightwards
        for step in count():
            is_inside = (border > 0) & (border < length)
            readers, border = readers[is_inside], border[is_inside]
            if not len(readers):
                break
            level, rank = divmod(step, k)
            # A border that lies inside a span of this level first passes one of half the size.
            height = np.where(border % (1 << level) == 0, level, level - 1)
            start = border if rightwards else border - (1 << height)
            spans = level_starts[height] + (start >> height)
            connect(spans, readers, level, 2 * rank + 1 + rightwards)
            border = start + (1 << height) if rightwards else start

    sources, destinations, types = np.concatenate(edges, axis=1)
    return EdgeList(sources, destinations, types, level_starts[-1], (2 * k + 1) * (clip + 1))


def dense(length: int, causal: bool, max_distance: int = 16) -> EdgeList:
    """Every pair of tokens: the ordinary Transformer."""
    return by_distance(length, causal, max_distance, lambda distance: distance >= 0)


def recall(
    length: int,
    causal: bool,
    matches: int = MATCHES,
    threshold: float = THRESHOLD,
    before: int = BEFORE,
    max_distance: int = 128,
) -> EdgeList:
    """`dense`, on the windows that `data/recall.py` chooses by these settings."""
    check_settings(matches=matches, before=before)
    if type(threshold) not in (int, float) or not 0 <= threshold <= 1:
        raise UserError(f"graph.threshold={threshold} is not possible. Use a number from 0 to 1.")
    return dense(length, causal, max_distance)


def routed(
    length: int,
    causal: bool,
    near: int = 128,
    budget: int = 768,
    router: dict[str, Any] | None = None,
    max_distance: int = 16,
) -> EdgeList:
    """The edges of `dense`, among which each layer chooses by these settings: see `routes.py`."""
    check_settings(near=near, budget=budget)
    return dense(length, causal, max_distance)


def window(length: int, causal: bool, size: int = 8, max_distance: int = 16) -> EdgeList:
    """Tokens at most `size` apart."""
    check_settings(size=size)
    return by_distance(length, causal, max_distance, lambda distance: distance <= size)


def strided(
    length: int, causal: bool, size: int = 8, stride: int = 8, max_distance: int = 16
) -> EdgeList:
    """A window and every `stride`-th token beyond it, as in the Sparse Transformer."""
    check_settings(size=size, stride=stride)
    return by_distance(
        length, causal, max_distance, lambda distance: (distance <= size) | (distance % stride == 0)
    )


def by_distance(
    length: int, causal: bool, max_distance: int, is_read: Callable[[np.ndarray], np.ndarray]
) -> EdgeList:
    """Each token reads those whose distance from it `is_read`."""
    check_settings(max_distance=max_distance)
    check_tokens(length)
    distances = np.flatnonzero(is_read(np.arange(length)))
    shifts = distances if causal else np.concatenate([distances, -distances[1:]])
    pairs = length - np.abs(shifts)
    check_edges(int(pairs.sum()), length)
    readers = ranges(np.maximum(shifts, 0), pairs).astype(np.int32)
    sources = readers - np.repeat(shifts.astype(np.int32), pairs)
    types = np.repeat(distance_types(shifts, max_distance).astype(np.int32), pairs)
    return EdgeList(sources, readers, types, length, 2 * max_distance + 1)


def _bpt_edge_count(length: int, causal: bool, k: int) -> int:
    """What `bpt` will list, found by taking a level's k moves at once."""
    levels = (length - 1).bit_length() + 1
    edges = length * levels
    # Each token's borders, counted in the nodes of the current level.
    left, right = np.arange(length), np.arange(length) + 1
    for level in range(levels + 1):
        nodes = -(-length >> level)
        right = right[right < (0 if causal else nodes)]
        edges += int(np.minimum(k, left).sum() + np.minimum(k, nodes - right).sum())
        left, right = (left[left > k] - k + 1) // 2, (right[right + k < nodes] + k) // 2
    return edges
