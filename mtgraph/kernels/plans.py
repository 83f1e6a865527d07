"""How a GPU walks a batch's edges. The host works that out once, for all layers.

Tensor cores multiply dense tiles. So the queries are taken `ROWS` at a time, and the keys that any
of them reads become the columns of their tiles, `COLUMNS` at a time. A cell of a tile holds one
edge or none. The gradients of the keys need the same with queries and keys exchanged.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.edges import Blocks, Edges, bounds, int32, ranges
from mtgraph.graphs.upload import Movable

ROWS, COLUMNS = 64, 32
# Beyond this many cells an edge, tiles waste more time and memory than they save. A small batch
# has spare cells, so that it need not compile another kernel.
MAX_CELLS_AN_EDGE, SPARE_CELLS = 32, 2**20
MAX_TYPES = 2**15  # A cell holds its type in int16.

E = TypeVar("E", bound=Edges | Blocks)


@dataclass(frozen=True, eq=False)
class Tiling:
    """The tiles of one direction, in int32. The number -1 pads `rows` and `columns`.

    rows: [groups, ROWS], with the groups that have most tiles first.
    runs: [groups, 2], where each group's columns start and stop in `columns`.
    columns: [tiles * COLUMNS]. Complete blocks list none, and `runs` holds the columns themselves.
    cells: [edges], where each edge lies in an array of [tiles, ROWS, COLUMNS]. None for blocks.
    """

    rows: Tensor
    runs: Tensor
    columns: Tensor | None = None
    cells: Tensor | None = None


class Padding(NamedTuple):
    """Where each row lies once every block is padded to the longest, as `sdpa` needs them.

    query_slots, key_slots: int64 [rows]. real_keys: bool [blocks, longest], the slots in use.
    """

    query_slots: Tensor
    key_slots: Tensor
    real_keys: Tensor


class Pooling(NamedTuple):
    """The keys of tokens and pooled spans as a sparse matrix times those of the tokens.

    members: the tokens of each key. readers: the keys of each token.
    shares: by dtype, the token's share in each of those.
    """

    members: Edges
    readers: Edges
    shares: dict[torch.dtype, Tensor]


@dataclass(frozen=True, eq=False)
class Plan(Movable):
    """The tiles whose rows are queries, and those whose rows are keys.

    reach: for blocks, int32 [queries, 3]: a query's first key, its stop key, and what to add to a
        key to get the number of their edge.
    """

    by_query: Tiling
    by_key: Tiling
    reach: Tensor | None = None
    padding: Padding | None = None
    pooling: Pooling | None = None


_late_plans: WeakKeyDictionary[Edges | Blocks, Plan | None] = WeakKeyDictionary()


def planned(edges: E) -> E:
    """Edges on the host, with their plan, which then goes to the device with them."""
    plan = _plan_blocks(edges) if isinstance(edges, Blocks) else _plan_edges(edges)
    vars(edges := copy(edges))["plan"] = plan
    return edges


def plan_of(edges: Edges | Blocks) -> Plan | None:
    """Edges that came without a plan get one now, unless the device would have to be waited for."""
    if edges.plan is not None:
        return edges.plan
    if edges not in _late_plans:
        if isinstance(edges, Blocks):
            _late_plans[edges] = _plan_blocks(edges).to(edges.device)
        else:
            _late_plans[edges] = _plan_edges(edges) if edges.offsets.is_cpu else None
    return _late_plans[edges]


def _plan_blocks(blocks: Blocks) -> Plan:
    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    positions = ranges(np.zeros_like(heights), heights)
    first = np.repeat(blocks.key_bounds[:-1], heights)
    stop = first + (positions + 1 if blocks.causal else np.repeat(widths, heights))
    queries, keys = np.arange(len(first)), np.arange(blocks.key_bounds[-1])
    # Both `first` and `stop` only rise, so a run of rows has one run of columns.
    top, bottom = _ends(queries)
    by_query = _tiling(queries, first[top], stop[bottom])
    top, bottom = _ends(keys)
    by_key = _tiling(keys, stop.searchsorted(top, "right"), first.searchsorted(bottom, "right"))
    reach = int32(np.stack([first, stop, bounds(stop - first)[:-1] - first], axis=1))
    slots = [ranges(np.arange(len(sizes)) * sizes.max(), sizes) for sizes in (heights, widths)]
    real_keys = np.arange(widths.max()) < widths[:, None]
    return Plan(by_query, by_key, reach, Padding(*map(torch.from_numpy, (*slots, real_keys))))


def _ends(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows[::ROWS], np.minimum(rows[::ROWS] + ROWS, len(rows)) - 1


def _plan_edges(edges: Edges) -> Plan | None:
    """None while decoding, and for a graph that does not suit tiles."""
    if edges.query_bounds is None or edges.key_bounds is None:
        return None
    if edges.types is not None and edges.types.numpy().max(initial=0) >= MAX_TYPES:
        return None
    from scipy.sparse import csr_array  # For its counting sort.

    numbers = np.arange(len(edges.sources), dtype=np.int32)
    shape = len(edges.offsets) - 1, int(edges.key_bounds.flat[-1])
    matrix = csr_array((numbers, edges.sources.numpy(), edges.offsets.numpy()), shape)
    tilings = []
    for lists, tokens, width, levels in [
        (matrix, edges.query_bounds[0, -1], shape[1], 6),
        (matrix.tocsc(), edges.key_bounds[0, -1], shape[0], 3),
    ]:
        offsets, ends, numbers = (
            np.ascontiguousarray(x, np.int32) for x in (lists.indptr, lists.indices, lists.data)
        )
        rows = _row_order(offsets, ends, tokens, levels)
        starts, columns, cells = _compiled_fill()(rows, offsets, ends, numbers, width)
        if len(columns) * ROWS > min(2**31, MAX_CELLS_AN_EDGE * len(ends) + SPARE_CELLS):
            return None
        tilings.append(_tiling(rows, starts[:-1], starts[1:], int32(columns), int32(cells)))
    pooling = _plan_pooling(edges.pools, shape[1]) if edges.pools else None
    return Plan(tilings[0], tilings[1], pooling=pooling)


def _plan_pooling(pools: Edges, keys: int) -> Pooling:
    from scipy.sparse import csr_array

    tokens = keys - (len(pools.offsets) - 1)
    sizes = np.append(np.ones(tokens, int), np.diff(pools.offsets.numpy()))
    shares = np.repeat(1 / sizes, sizes).astype(np.float32)
    members = np.append(np.arange(tokens), pools.sources.numpy())
    by_key = csr_array((shares, members, bounds(sizes)), (keys, tokens))
    by_token = by_key.tocsc()
    first, second = (Edges(int32(x.indptr), int32(x.indices)) for x in (by_key, by_token))
    return Pooling(first, second, {torch.float32: torch.from_numpy(by_token.data)})


def _row_order(offsets: np.ndarray, ends: np.ndarray, tokens: int, levels: int) -> np.ndarray:
    """Rows that share columns side by side: the tokens as they are, then the spans by place.

    A wide span would bring all its columns into a group of narrow ones. So spans are first sorted
    by their number of edges, in classes of `levels` doublings.
    """
    doublings = np.frexp(np.diff(offsets[tokens:]))[1]
    places = ends.take(offsets[tokens:-1], mode="clip")
    spans = np.lexsort((places, np.maximum(0, doublings - 8 + levels) // levels))
    return np.append(np.arange(tokens), tokens + spans).astype(np.int32)


def _tiling(rows: np.ndarray, starts: np.ndarray, stops: np.ndarray, *listed: Tensor) -> Tiling:
    groups = np.append(rows, np.full(-len(rows) % ROWS, -1)).reshape(-1, ROWS)
    # A long group that started last would keep the whole GPU waiting.
    order = np.argsort(starts - stops, kind="stable")
    return Tiling(int32(groups[order]), int32(np.stack([starts, stops], axis=1)[order]), *listed)


def _fill(
    rows: np.ndarray, offsets: np.ndarray, ends: np.ndarray, numbers: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives each edge a cell. Returns where each group's columns start, `columns` and `cells`.

    Row r has the edges numbers[offsets[r] : offsets[r + 1]], whose other `ends` are below `width`.
    """
    groups = -(-len(rows) // ROWS)
    starts, cells = np.zeros(groups + 1, np.int64), np.empty(len(ends), np.int32)
    columns = np.empty(len(ends) + groups * COLUMNS, np.int32)
    # Two edges between the same nodes need two columns, so each column links to its next twin.
    twins = np.empty(len(columns), np.int32)
    first_column, last_column, last_row = np.full((3, width), -1, np.int32)
    count = 0
    for group in range(groups):
        for place, row in enumerate(rows[group * ROWS : (group + 1) * ROWS]):
            for edge in range(offsets[row], offsets[row + 1]):
                end = ends[edge]
                is_repeat = last_row[end] == row
                column = twins[last_column[end]] if is_repeat else first_column[end]
                if column < starts[group]:
                    column, count = count, count + 1
                    columns[column], twins[column] = end, -1
                    if is_repeat:
                        twins[last_column[end]] = column
                    else:
                        first_column[end] = column
                last_row[end], last_column[end] = row, column
                tile, lane = divmod(column, COLUMNS)
                cells[numbers[edge]] = (tile * ROWS + place) * COLUMNS + lane
        starts[group + 1] = count + -count % COLUMNS
        columns[count : starts[group + 1]] = -1
        count = starts[group + 1]
    return starts, columns[:count].copy(), cells


@cache
def _compiled_fill() -> Callable[..., tuple[np.ndarray, np.ndarray, np.ndarray]]:
    import numba

    from mtgraph.kernels.cpu.threads import compiled

    signature = (*[numba.int32[::1]] * 4, numba.intp)
    return compiled(_fill, "tiles", __file__, numba.njit, signature, nogil=True)
