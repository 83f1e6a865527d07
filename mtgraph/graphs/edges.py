"""Who attends to whom in a batch, as plain tensors. This is all that attention sees of a graph.

A batch falls into blocks (sequences, or sentence pairs) with no edge between two of them.

`Edges`, `Blocks` and `Routes` each tell whether they have types, and their `shape`: the number of
queries, and of the keys that attention is given, which is None if they are rows of a cache.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.limits import check_batch_edges, check_edges
from mtgraph.graphs.upload import Movable


@dataclass(frozen=True, eq=False)
class Edges(Movable):
    """A list of typed edges from keys to queries, sorted by query. Every query has one or more.

    offsets: int32 [queries + 1]. Query q has the edges offsets[q] : offsets[q + 1].
    sources: int32 [edges], the key that each edge comes from. A decoding step that is replayed
        has room after its last edge, so that shapes repeat.
    types: int32 [edges], or None where edges have no type.
    query_bounds, key_bounds: int64 [1 or 2, blocks + 1], on the host. Block b's tokens are the
        rows bounds[0, b] : bounds[0, b + 1], and its spans bounds[1, b] : bounds[1, b + 1]. None
        while decoding, where queries read scattered rows of a cache and need no gradient.
    log_sizes: float32 [edges], added to the scores. A key that stands for n tokens weighs n times.
    pools: the tokens of each pooled span. Attention then gets the keys and values of the tokens
        alone, and takes those of a span to be their means.
    plan: how a GPU walks these very edges, if `attention.planned` has worked that out.
        `replace` drops it, since it would not fit other edges.
    """

    offsets: Tensor
    sources: Tensor
    types: Tensor | None = None
    query_bounds: np.ndarray | None = None
    key_bounds: np.ndarray | None = None
    log_sizes: Tensor | None = None
    pools: "Edges | None" = None
    plan: Any = field(default=None, init=False)

    @property
    def shape(self) -> tuple[int, int | None]:
        spans = len(self.pools.offsets) - 1 if self.pools else 0
        keys = None if self.key_bounds is None else self.key_bounds.flat[-1] - spans
        return len(self.offsets) - 1, keys

    @property
    def has_types(self) -> bool:
        return self.types is not None

    def destinations(self) -> Tensor:
        """The query that each edge leads to, int64 [edges]."""
        return torch.repeat_interleave(self.offsets.diff().long(), output_size=len(self.sources))

    def only(self, is_kept: np.ndarray) -> "Edges":
        """Some of the edges, on the host. is_kept: bool [edges]."""
        kept, offsets = torch.from_numpy(is_kept), bounds(is_kept)[self.offsets.numpy()]
        types, sizes = (x if x is None else x[kept] for x in (self.types, self.log_sizes))
        return replace(
            self, offsets=int32(offsets), sources=self.sources[kept], types=types, log_sizes=sizes
        )


@dataclass(frozen=True, eq=False)
class Blocks(Movable):
    """Block-diagonal attention: each query reads every key of its block.

    The quadratically many edges are listed only for a back end that needs them.

    query_bounds, key_bounds: int64 [blocks + 1], on the host. Block b joins the queries
        query_bounds[b] : query_bounds[b + 1] to the keys key_bounds[b] : key_bounds[b + 1].
    causal: the i-th query of a block reads only its keys 0 to i.
    max_distance: edges have the type `distance_types` gives them, or none if this is None.
    plan: as for `Edges`.
    """

    query_bounds: np.ndarray
    key_bounds: np.ndarray
    causal: bool = False
    max_distance: int | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    plan: Any = field(default=None, init=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.query_bounds[-1], self.key_bounds[-1]

    @property
    def has_types(self) -> bool:
        return self.max_distance is not None

    @cached_property
    def listed(self) -> Edges:
        return self.within(2**31)

    def within(self, reach: int) -> Edges:
        """The edges between tokens that are fewer than `reach` places apart."""
        queries = np.diff(self.query_bounds)
        position = ranges(np.zeros_like(queries), queries)
        first_key = np.repeat(self.key_bounds[:-1], queries)
        stop = position + 1 if self.causal else np.repeat(np.diff(self.key_bounds), queries)
        first = np.maximum(0, position + 1 - reach)
        degrees = np.minimum(stop, position + reach) - first
        offsets = bounds(degrees)
        block_edges = np.diff(offsets[self.query_bounds - self.query_bounds[0]])
        if len(queries):
            check_edges(block_edges.max(), queries[block_edges.argmax()])
        check_batch_edges(offsets[-1])
        sources = ranges(first_key + first, degrees).astype(np.int32)
        types = None
        if self.max_distance is not None:
            leftwards = np.repeat((first_key + position).astype(np.int32), degrees) - sources
            types = int32(distance_types(leftwards, self.max_distance))
        return Edges(
            int32(offsets),
            int32(sources),
            types,
            self.query_bounds[None],
            self.key_bounds[None],
        ).to(self.device)


def distance_types(leftwards: np.ndarray, max_distance: int) -> np.ndarray:
    """Type 0 is self, 2d - 1 is d tokens to the left and 2d is d to the right, with d clipped."""
    clipped = np.clip(leftwards, -max_distance, max_distance)
    return 2 * np.abs(clipped) - (clipped > 0)


def bounds(sizes: np.ndarray | list[int]) -> np.ndarray:
    """Where each of consecutive pieces starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The concatenation of range(start, start + size) for each start and size."""
    ends = bounds(sizes)
    return np.arange(ends[-1]) + np.repeat(starts - ends[:-1], sizes)


def int32(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.int32))
