"""The topologies that ship with mtgraph.

Each maps a sequence to a DGL graph whose first `length` nodes are the tokens. Further nodes are
spans. An edge u -> v lets v attend to u, and carries a "type".
"""

from itertools import count

import numpy as np

from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import dgl
from mtgraph.graphs.edges import bounds, distance_types, int32, ranges


def bpt(length: int, causal: bool, k: int = 4, clip: int = 2) -> dgl.DGLGraph:
    """The binary-partition graph of Ye et al. (2019).

    A token reads k single tokens on each side, then k spans of two, k of four, and so on. Levels
    above `clip` share their edge types.
    """
    _require_whole(1, k=k)
    _require_whole(0, clip=clip)
    level_sizes = [-(-length >> level) for level in range((length - 1).bit_length() + 1)]
    level_starts = bounds(level_sizes)
    tokens = np.arange(length)
    edges = []

    def connect(sources: np.ndarray, readers: np.ndarray, level: int, rank: int) -> None:
        edge_type = (2 * k + 1) * min(level, clip) + rank
        edges.append(np.stack([sources, readers, np.full(len(sources), edge_type)]))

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
            height = np.where(border % (1 << level) == 0, level, level - 1)
            start = border if rightwards else border - (1 << height)
            spans = level_starts[height] + (start >> height)
            connect(spans, readers, level, 2 * rank + 1 + rightwards)
            border = start + (1 << height) if rightwards else start

    sources, destinations, types = np.concatenate(edges, axis=1)
    return typed_graph(sources, destinations, types, level_starts[-1], (2 * k + 1) * (clip + 1))


def dense(length: int, causal: bool, max_distance: int = 16) -> dgl.DGLGraph:
    """Every pair of tokens: the ordinary Transformer."""
    return _by_distance(length, causal, np.arange(length), max_distance)


def window(length: int, causal: bool, size: int = 8, max_distance: int = 16) -> dgl.DGLGraph:
    """Tokens at most `size` apart."""
    _require_whole(1, size=size)
    return _by_distance(length, causal, np.arange(min(length, size + 1)), max_distance)


def strided(
    length: int, causal: bool, size: int = 8, stride: int = 8, max_distance: int = 16
) -> dgl.DGLGraph:
    """A window and every `stride`-th token beyond it, as in the Sparse Transformer."""
    _require_whole(1, size=size, stride=stride)
    distances = np.arange(length)
    is_read = (distances <= size) | (distances % stride == 0)
    return _by_distance(length, causal, distances[is_read], max_distance)


def typed_graph(
    sources: np.ndarray, destinations: np.ndarray, types: np.ndarray, nodes: int, type_count: int
) -> dgl.DGLGraph:
    graph = dgl.graph((int32(sources), int32(destinations)), num_nodes=int(nodes))
    graph.edata["type"] = int32(types)
    graph.type_count = type_count
    return graph


def _by_distance(
    length: int, causal: bool, distances: np.ndarray, max_distance: int
) -> dgl.DGLGraph:
    _require_whole(0, max_distance=max_distance)
    shifts = distances if causal else np.concatenate([distances, -distances[1:]])
    pairs = length - np.abs(shifts)
    readers = ranges(np.maximum(shifts, 0), pairs)
    leftwards = np.repeat(shifts, pairs)
    types = distance_types(leftwards, max_distance)
    return typed_graph(readers - leftwards, readers, types, length, 2 * max_distance + 1)


def _require_whole(minimum: int, **settings: int) -> None:
    for key, value in settings.items():
        if type(value) is not int or value < minimum:
            raise UserError(
                f"graph.{key}={value} is not possible. Use a whole number, {minimum} or more."
            )
