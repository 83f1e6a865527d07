"""The fused GPU kernel. A program computes one head of one row, in float32 and with no atomics.

q, x: [rows, H, SIZE] with a stride for rows. out, grad, dq: the same, but contiguous.
k, v: [rows, H / GROUP, SIZE] with a stride for rows. cap: a float, or None.
table, dtable: [Q, H, TYPES], what each edge type adds to a query's scores. log_mass: [Q, H].
bias: [types, H], read if BIASED. log_sizes: [E], read if SIZED.
weights, dscores: [H, E]. LANES and SLOTS are SIZE and TYPES, up to a power of two.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

STEP = tl.constexpr(16)  # Edges at a time.
# Triton would compile again whenever one of these became, or ceased to be, a multiple of 16.
VARYING = ["edge_count", "seed", "threshold"]


@triton.jit
def read(x, stride, rows, real, head, SIZE: tl.constexpr, LANES: tl.constexpr):
    """x[rows, head], as [STEP, LANES]."""
    lane = tl.arange(0, LANES)[None, :]
    at = x + rows.to(tl.int64)[:, None] * stride + head * SIZE + lane
    return tl.load(at, real[:, None] & (lane < SIZE), 0.0).to(tl.float32)


@triton.jit
def capped(scores, cap):
    """cap * tanh(scores / cap), and its slope."""
    slope = 1.0
    if cap is not None:
        x = scores / cap
        square, decay = x * x, tl.exp(-2 * tl.abs(x))
        tanh = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        # Near zero that difference cancels, and a large cap would magnify its error.
        tanh = tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), tanh)
        scores, slope = cap * tanh, 1 - tanh * tanh
    return scores, slope


@triton.jit
def score(
    query, keys, cap, table, bias, log_sizes, types, e, real,
    HEADS: tl.constexpr, TYPES: tl.constexpr, BIASED: tl.constexpr, SIZED: tl.constexpr,
):  # fmt: skip
    scores, slope = capped(tl.sum(keys * query[None, :], 1), cap)
    if TYPES > 0:
        scores += tl.load(table + tl.load(types + e, real, 0), real, 0.0)
    if BIASED:
        scores += tl.load(bias + tl.load(types + e, real, 0) * HEADS, real, 0.0)
    if SIZED:
        scores += tl.load(log_sizes + e, real, 0.0)
    return tl.where(real, scores, float("-inf")), slope


@triton.jit
def scramble(counter, seed):
    """`dropout_mask.scramble`, in 32 bits."""
    x = (counter + seed).to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD ^ seed.to(tl.uint32) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x735A2D97
    return ((x ^ (x >> 15)) >> 1).to(tl.int32)


@triton.jit
def mask(counter, seed, threshold, boost):
    """What dropout multiplies by."""
    return tl.where(scramble(counter, seed) >= threshold, boost, 0.0)


@triton.jit(do_not_specialize=VARYING)
def forward(
    q, q_stride, k, k_stride, v, v_stride, cap, table, bias, log_sizes, offsets, sources, types,
    edge_count, seed, threshold, boost, out, log_mass,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    TYPES: tl.constexpr, BIASED: tl.constexpr, SIZED: tl.constexpr,
):  # fmt: skip
    task, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row, head = task // HEADS, task % HEADS
    query = tl.load(q + row * q_stride + head * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    query *= SIZE**-0.5
    best, mass = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([LANES], tl.float32)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < stop:
        e = start + tl.arange(0, STEP)
        real = e < stop
        rows = tl.load(sources + e, real, 0)
        keys = read(k, k_stride, rows, real, head // GROUP, SIZE, LANES)
        scores, _ = score(
            query, keys, cap, table + task * TYPES, bias + head, log_sizes, types, e, real,
            HEADS, TYPES, BIASED, SIZED,
        )  # fmt: skip
        # An online softmax: what was summed so far shrinks when a better score turns up.
        better = tl.maximum(best, tl.max(scores, 0))
        shrink, weights = tl.exp(best - better), tl.exp(scores - better)
        mass = mass * shrink + tl.sum(weights, 0)
        weights *= mask(head * edge_count + e, seed, threshold, boost)
        values = read(v, v_stride, rows, real, head // GROUP, SIZE, LANES)
        mixed = mixed * shrink + tl.sum(values * weights[:, None], 0)
        best = better
        start += STEP
    tl.store(out + task * SIZE + lane, mixed / mass, lane < SIZE)
    tl.store(log_mass + task, best + tl.log(mass))


@triton.jit(do_not_specialize=VARYING)
def differentiate(
    q, q_stride, k, k_stride, v, v_stride, cap, table, bias, log_sizes, offsets, sources, types,
    edge_count, seed, threshold, boost, out, log_mass, grad, dq, dtable, weights, dscores,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    TYPES: tl.constexpr, BIASED: tl.constexpr, SIZED: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """The gradients that belong to a query, and for each edge the weights that `collect` needs."""
    task, lane, slot = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, SLOTS)
    row, head = task // HEADS, task % HEADS
    query = tl.load(q + row * q_stride + head * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    query *= SIZE**-0.5
    dmixed = tl.load(grad + task * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    mean = tl.sum(dmixed * tl.load(out + task * SIZE + lane, lane < SIZE, 0.0).to(tl.float32), 0)
    normaliser = tl.load(log_mass + task)
    dquery, dtypes = tl.zeros([LANES], tl.float32), tl.zeros([SLOTS], tl.float32)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < stop:
        e = start + tl.arange(0, STEP)
        real, at = e < stop, head * edge_count + e
        rows = tl.load(sources + e, real, 0)
        keys = read(k, k_stride, rows, real, head // GROUP, SIZE, LANES)
        values = read(v, v_stride, rows, real, head // GROUP, SIZE, LANES)
        scores, slope = score(
            query, keys, cap, table + task * TYPES, bias + head, log_sizes, types, e, real,
            HEADS, TYPES, BIASED, SIZED,
        )  # fmt: skip
        shares = tl.exp(scores - normaliser)
        weight = shares * mask(at, seed, threshold, boost)
        dscore = (weight * tl.sum(values * dmixed[None, :], 1) - shares * mean) * slope
        tl.store(weights + at, weight, real)
        tl.store(dscores + at, dscore * SIZE**-0.5, real)
        dquery += tl.sum(keys * dscore[:, None], 0)
        if TYPES > 0:
            matches = tl.load(types + e, real, -1)[:, None] == slot[None, :]
            dtypes += tl.sum(tl.where(matches, dscore[:, None], 0.0), 0)
        start += STEP
    tl.store(dq + task * SIZE + lane, dquery * SIZE**-0.5, lane < SIZE)
    tl.store(dtable + task * TYPES + slot, dtypes, slot < TYPES)


@triton.jit(do_not_specialize=["edge_count"])
def collect(
    x, x_stride, weights, offsets, edges, queries, edge_count, out,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """out[key] = the sum of weight * x[query], over the edges and the heads that read the key.

    Here HEADS counts the heads of the keys.
    """
    task, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row, first_head = task // HEADS, task % HEADS * GROUP
    result = tl.zeros([LANES], tl.float32)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < stop:
        j = start + tl.arange(0, STEP)
        real = j < stop
        e, readers = tl.load(edges + j, real, 0), tl.load(queries + j, real, 0)
        for member in range(GROUP):
            head = first_head + member
            weight = tl.load(weights + head * edge_count + e, real, 0.0)
            rows = read(x, x_stride, readers, real, head, SIZE, LANES)
            result += tl.sum(rows * weight[:, None], 0)
        start += STEP
    tl.store(out + task * SIZE + lane, result, lane < SIZE)
