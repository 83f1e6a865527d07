"""The GPU kernel on tensor cores. A program computes one head of one group of `plans.Tiling`.

Matmuls take the inputs' dtype and sum in float32. Nothing is atomic, so results repeat exactly.
`tiles` and `inputs` are the tuples that tiles.py describes.
out, grad, dq: [Q, H, SIZE]. dk, dv: [K, H / GROUP, SIZE]. log_mass, means: [Q, H]. dscores: [H, E].
LANES is SIZE, up to a power of two and at least 16.
"""

# mypy: allow-untyped-defs
import os

import triton
import triton.language as tl

from mtgraph.kernels import plans
from mtgraph.kernels.triton.attention_kernel import capped, mask

ROWS, COLUMNS = tl.constexpr(plans.ROWS), tl.constexpr(plans.COLUMNS)
STEP = tl.constexpr(32)  # Edges, and types, that `sum_by_type` takes at a time.
INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
# Triton would compile again whenever one of these became, or ceased to be, a multiple of 16.
VARYING = ["max_distance", "edge_count", "seed", "threshold"]


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    a = a.to(b.dtype)
    if INTERPRETED:  # The interpreter would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def read(x, stride, rows, head, SIZE: tl.constexpr, LANES: tl.constexpr):
    """x[rows, head], with zeros for padding."""
    lane = tl.arange(0, LANES)[None, :]
    at = x + rows.to(tl.int64)[:, None] * stride + head * SIZE + lane
    return tl.load(at, (rows[:, None] >= 0) & (lane < SIZE), 0.0)


@triton.jit
def write(x, rows, head, block, HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)[None, :]
    at = x + (rows.to(tl.int64)[:, None] * HEADS + head) * SIZE + lane
    tl.store(at, block, (rows[:, None] >= 0) & (lane < SIZE))


@triton.jit
def task(tiles, HEADS: tl.constexpr):
    """This program's head, its rows, the first of them, and where its columns start and stop."""
    group, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    rows, run = tiles.rows + group * ROWS, tiles.runs + 2 * group
    return head, tl.load(rows + tl.arange(0, ROWS)), tl.load(rows), tl.load(run), tl.load(run + 1)


@triton.jit
def columns_at(tiles, start, stop):
    columns = start + tl.arange(0, COLUMNS)
    if tiles.columns is None:
        columns = tl.where(columns < stop, columns, -1)
    else:
        columns = tl.load(tiles.columns + columns)
    return columns


@triton.jit
def distance_type(leftwards, max_distance):
    """This is `edges.distance_types`."""
    distance = tl.minimum(tl.abs(leftwards), max_distance)
    return tl.maximum(2 * distance - (leftwards > 0).to(tl.int32), 0)


@triton.jit
def is_near(gap, max_distance):
    """Whether a tile of a complete block can have more than one type."""
    return tl.abs(gap) < max_distance + ROWS


@triton.jit
def type_terms(inputs, queries, head, types, real, HEADS: tl.constexpr, SIZE: tl.constexpr):
    terms = tl.zeros(types.shape, tl.float32)
    if inputs.table is not None:
        row = inputs.table + (queries.to(tl.int64) * HEADS + head) * inputs.slots
        terms += tl.load(row + types, real, 0.0).to(tl.float32) * SIZE**-0.5
    if inputs.bias is not None:
        terms += tl.load(inputs.bias + head + types * HEADS, real, 0.0)
    return terms


@triton.jit
def score(
    dots, tiles, inputs, start, queries, keys, gap, head, max_distance,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """A tile's scores, the cap's slope, which cells hold an edge, and those edges' numbers.

    queries, keys: one is a column and the other a row. gap: the first query less the first key.
    """
    scores, slope = capped(dots * SIZE**-0.5, inputs.cap)
    if tiles.columns is None:
        reach = tiles.reach + 3 * queries
        first, stop = tl.load(reach, queries >= 0, 0), tl.load(reach + 1, queries >= 0, 0)
        real, edges = (keys >= first) & (keys < stop), tl.load(reach + 2, queries >= 0, 0) + keys
        if inputs.table is not None or inputs.bias is not None:
            if is_near(gap, max_distance):
                types = distance_type(queries - keys, max_distance)
                scores += type_terms(inputs, queries, head, types, real, HEADS, SIZE)
            else:
                shared = distance_type(gap, max_distance) + tl.zeros_like(queries)
                scores += type_terms(inputs, queries, head, shared, queries >= 0, HEADS, SIZE)
        scores = tl.where(real, scores, float("-inf"))
    else:
        cells = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        types = tl.load(tiles.types + start * ROWS + cells).to(tl.int32)
        real, edges = types >= 0, tl.load(tiles.edges + start * ROWS + cells)
        terms = type_terms(inputs, queries, head, types, real, HEADS, SIZE)
        if inputs.log_sizes is not None:
            terms += tl.load(inputs.log_sizes + edges, real, 0.0)
        scores += tl.where(real, terms, float("-inf"))
    return scores, slope, real, edges


@triton.jit(do_not_specialize=VARYING)
def forward(
    tiles, inputs, max_distance, edge_count, seed, threshold, boost, out, log_mass,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    DROPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head, rows, top, first, stop = task(tiles, HEADS)
    queries = read(inputs.q, inputs.q_stride, rows, head, SIZE, LANES)
    # Finite, because a row may have no edge in its first tiles.
    best, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, LANES], tl.float32)
    for start in range(first, stop, COLUMNS):
        columns = columns_at(tiles, start, stop)
        keys = read(inputs.k, inputs.k_stride, columns, head // GROUP, SIZE, LANES)
        values = read(inputs.v, inputs.v_stride, columns, head // GROUP, SIZE, LANES)
        scores, _slope, _real, edges = score(
            dot(queries, tl.trans(keys), None, PRECISION), tiles, inputs, start,
            rows[:, None], columns[None, :], top - start, head, max_distance, HEADS, SIZE,
        )  # fmt: skip
        better = tl.maximum(best, tl.max(scores, 1))
        shrink, weights = tl.exp(best - better), tl.exp(scores - better[:, None])
        best, mass = better, mass * shrink + tl.sum(weights, 1)
        if DROPS:
            weights *= mask(head * edge_count + edges, seed, threshold, boost)
        mixed = dot(weights, values, mixed * shrink[:, None], PRECISION)
    mass = tl.where(rows >= 0, mass, 1.0)
    write(out, rows, head, mixed / mass[:, None], HEADS, SIZE, LANES)
    tl.store(log_mass + rows * HEADS + head, best + tl.log(mass), rows >= 0)


@triton.jit(do_not_specialize=VARYING)
def backward_by_query(
    tiles, inputs, max_distance, edge_count, seed, threshold, boost, out, log_mass, grad, means,
    dq, dscores, dtable,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    DROPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Fills dq and `means`. For types, a list of edges fills `dscores` and blocks fill `dtable`.

    Both are gradients of q . k, which is to say that they include the scale.
    """
    head, rows, top, first, stop = task(tiles, HEADS)
    queries = read(inputs.q, inputs.q_stride, rows, head, SIZE, LANES)
    dmixed = read(grad, HEADS * SIZE, rows, head, SIZE, LANES)
    mixed = read(out, HEADS * SIZE, rows, head, SIZE, LANES)
    mean = tl.sum(dmixed.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(means + rows * HEADS + head, mean, rows >= 0)
    normaliser = tl.load(log_mass + rows * HEADS + head, rows >= 0, 0.0)
    dqueries = tl.zeros([ROWS, LANES], tl.float32)
    far_left, far_right = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    table_rows = (rows.to(tl.int64) * HEADS + head) * inputs.slots
    for start in range(first, stop, COLUMNS):
        columns = columns_at(tiles, start, stop)
        keys = read(inputs.k, inputs.k_stride, columns, head // GROUP, SIZE, LANES)
        values = read(inputs.v, inputs.v_stride, columns, head // GROUP, SIZE, LANES)
        scores, slope, real, edges = score(
            dot(queries, tl.trans(keys), None, PRECISION), tiles, inputs, start,
            rows[:, None], columns[None, :], top - start, head, max_distance, HEADS, SIZE,
        )  # fmt: skip
        dweights = dot(dmixed, tl.trans(values), None, PRECISION)
        if DROPS:
            dweights *= mask(head * edge_count + edges, seed, threshold, boost)
        ddots = tl.exp(scores - normaliser[:, None]) * (dweights - mean[:, None])
        ddots *= slope * SIZE**-0.5
        dqueries = dot(ddots, keys, dqueries, PRECISION)
        if dscores is not None:
            tl.store(dscores + head.to(tl.int64) * edge_count + edges, ddots, real)
        if dtable is not None:
            if is_near(top - start, max_distance):
                # A query has just one edge of each type but the two farthest.
                leftwards = rows[:, None] - columns[None, :]
                at = dtable + table_rows[:, None] + distance_type(leftwards, max_distance)
                tl.store(at, ddots, real & (tl.abs(leftwards) < max_distance))
                far_left += tl.sum(tl.where(leftwards >= max_distance, ddots, 0.0), 1)
                far_right += tl.sum(tl.where(leftwards <= -max_distance, ddots, 0.0), 1)
            else:
                total = tl.sum(ddots, 1)
                far_left += tl.where(top > start, total, 0.0)
                far_right += tl.where(top > start, 0.0, total)
    write(dq, rows, head, dqueries, HEADS, SIZE, LANES)
    if dtable is not None:
        # A single type cancels in the softmax, and keeps its gradient of zero.
        has_far = tl.where(max_distance > 0, rows, -1) >= 0
        tl.store(dtable + table_rows + 2 * max_distance - 1, far_left, has_far)
        tl.store(dtable + table_rows + 2 * max_distance, far_right, has_far)


@triton.jit(do_not_specialize=VARYING)
def backward_by_key(
    tiles, inputs, max_distance, edge_count, seed, threshold, boost, log_mass, grad, means, dk, dv,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    DROPS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Here the rows are keys and the columns are queries, and a program takes one head of keys."""
    key_head, rows, top, first, stop = task(tiles, HEADS // GROUP)
    keys = read(inputs.k, inputs.k_stride, rows, key_head, SIZE, LANES)
    values = read(inputs.v, inputs.v_stride, rows, key_head, SIZE, LANES)
    dkeys, dvalues = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        for start in range(first, stop, COLUMNS):
            columns = columns_at(tiles, start, stop)
            queries = read(inputs.q, inputs.q_stride, columns, head, SIZE, LANES)
            dmixed = read(grad, HEADS * SIZE, columns, head, SIZE, LANES)
            normaliser = tl.load(log_mass + columns * HEADS + head, columns >= 0, 0.0)
            mean = tl.load(means + columns * HEADS + head, columns >= 0, 0.0)
            scores, slope, _real, edges = score(
                dot(keys, tl.trans(queries), None, PRECISION), tiles, inputs, start,
                columns[None, :], rows[:, None], start - top, head, max_distance, HEADS, SIZE,
            )  # fmt: skip
            shares = tl.exp(scores - normaliser[None, :])
            weights = shares
            if DROPS:
                weights *= mask(head * edge_count + edges, seed, threshold, boost)
            dweights = dot(values, tl.trans(dmixed), None, PRECISION)
            dvalues = dot(weights, dmixed, dvalues, PRECISION)
            ddots = (weights * dweights - shares * mean[None, :]) * slope
            dkeys = dot(ddots, queries, dkeys, PRECISION)
    write(dk, rows, key_head, dkeys * SIZE**-0.5, HEADS // GROUP, SIZE, LANES)
    write(dv, rows, key_head, dvalues, HEADS // GROUP, SIZE, LANES)


@triton.jit(do_not_specialize=["edge_count"])
def sum_by_type(
    dscores, types, offsets, edge_count, out, slots,
    HEADS: tl.constexpr, HEAD_LANES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """out[s, head, type] = the sum of dscores over the type's edges in offsets[s] : offsets[s + 1].

    The heads share the types, so this is a matmul with a matrix of zeros and ones.
    """
    segment, slot = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    heads = tl.arange(0, HEAD_LANES).to(tl.int64)[:, None]
    total = tl.zeros([HEAD_LANES, STEP], tl.float32)
    stop = tl.load(offsets + segment + 1)
    for start in range(tl.load(offsets + segment), stop, STEP):
        e = start + tl.arange(0, STEP)
        at = dscores + heads * edge_count + e[None, :]
        terms = tl.load(at, (heads < HEADS) & (e[None, :] < stop), 0.0)
        matches = tl.where(tl.load(types + e, e < stop, -1)[:, None] == slot, 1.0, 0.0)
        total = dot(terms, matches.to(terms.dtype), total, PRECISION)
    tl.store(out + (segment.to(tl.int64) * HEADS + heads) * slots + slot, total, heads < HEADS)


@triton.jit(do_not_specialize=["edge_count"])
def spread(cells, types, edge_count, cell_types, cell_edges, BLOCK: tl.constexpr):
    """Writes each edge's type and number into its cell."""
    e = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(cells + e, e < edge_count, 0)
    own = tl.zeros_like(e) if types is None else tl.load(types + e, e < edge_count, 0)
    tl.store(cell_types + cell, own, e < edge_count)
    tl.store(cell_edges + cell, e, e < edge_count)
