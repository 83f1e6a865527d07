"""A list of edges as the CPU kernel reads it: cut into blocks, and also in reverse."""

from functools import cached_property

import numpy as np

from mtgraph.graphs.edges import Edges, bounds, ranges
from mtgraph.kernels.cpu.threads import shared

TASK_QUERIES = 64  # Short blocks are merged until they have about this many queries.


class EdgeBlocks:
    """The edges of a batch as arrays, cut into blocks that threads compute independently.

    Block b reads the keys key_rows[key_bounds[b] : key_bounds[b + 1]].

    sources: [E], counted within those. Decoding has no key_rows, and counts from row 0.
    type_counts: [Q], one more than a query's highest type. It is 0 if all its edges share one
        type, since that cancels in the softmax, and -1 if it is not known.
    pools, members: pooled span s is the mean of members[pools[s] : pools[s + 1]], counted likewise.
    longest: the most queries or keys that the kernel copies for one block.
    """

    def __init__(self, edges: Edges) -> None:
        self.offsets = np.ascontiguousarray(shared(edges.offsets), np.int32)
        self.rows = self.sources = np.ascontiguousarray(shared(edges.sources), np.int32)
        self.key_count = rows_needed(self.rows)
        log_sizes = () if edges.log_sizes is None else shared(edges.log_sizes)
        self.log_sizes = np.ascontiguousarray(log_sizes, np.float32)
        starts, self.pools, self.members = self.offsets[:-1], self.offsets[:1], self.rows[:0]
        self.types, self.type_count = self.rows[:0], 0
        self.type_counts = np.zeros(len(starts), np.int32)
        if edges.types is not None:
            self.types = np.ascontiguousarray(shared(edges.types), np.int32)
            self.type_count = rows_needed(self.types)
        if edges.query_bounds is None or edges.key_bounds is None:
            # A decoding step. Nothing here may depend on its numbers, as it may be replayed.
            self.query_bounds = np.array([[*range(0, len(starts), TASK_QUERIES), len(starts)]])
            self.type_counts[:] = -1
            self.key_rows, self.key_bounds, self.longest = np.arange(0), np.arange(0), 0
            return
        if edges.types is not None:
            highest = np.maximum.reduceat(self.types, starts)
            self.type_counts = (highest + 1) * (np.minimum.reduceat(self.types, starts) < highest)
        tasks = edges.query_bounds.sum(0) // TASK_QUERIES
        cuts = np.append(np.flatnonzero(np.diff(tasks[:-1], prepend=-1)), len(tasks) - 1)
        self.query_bounds = edges.query_bounds.take(cuts, 1).astype(np.int64)
        self.key_rows, self.key_bounds, places = by_block(edges.key_bounds.take(cuts, 1))
        self.sources = places.take(self.rows)
        if edges.pools:
            self.pools = np.ascontiguousarray(edges.pools.offsets.numpy(), np.int32)
            self.members = places.take(edges.pools.sources.numpy())
            self.key_count -= len(self.pools) - 1
        self.longest = max(np.diff(self.key_bounds).max(), np.diff(self.query_bounds).sum(0).max())

    @cached_property
    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """offsets [K + 1] and readers [2, E]: key r has readers[:, offsets[r] : offsets[r + 1]].

        Each is the number of an edge, and the query it leads to, counted within their block.
        """
        from scipy.sparse import csr_array  # For its counting sort, which decoding does not need.

        numbers = np.arange(len(self.rows), dtype=np.int32)
        shape = len(self.offsets) - 1, len(self.key_rows)
        matrix = csr_array((numbers, self.rows, self.offsets), shape).tocsc()
        queries = by_block(self.query_bounds)[2].take(matrix.indices)
        return matrix.indptr.astype(np.int32), np.stack([matrix.data, queries]).view(np.uint32)


def rows_needed(indices: np.ndarray) -> int:
    """One more than the largest index, a negative one counting as too large for any tensor."""
    return int(indices.view(np.uint32).max(initial=0)) + 1


def by_block(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows block by block, where each block starts among them, and each row's place in it."""
    sizes = np.diff(runs).T
    rows, totals = ranges(runs[:, :-1].T.ravel(), sizes.ravel()), sizes.sum(1)
    places = np.empty(len(rows), np.int32)
    places[rows] = ranges(np.zeros_like(totals), totals)
    return rows, bounds(totals), places
