"""The fused CPU kernel. Threads claim tasks, each a block's share of heads, until none is left.

Every row of a result is summed by one task, in an order that the graph alone fixes.

queries, keys, values, out and their gradients: [rows, H, D]. Keys and values may have fewer heads,
but their gradients have all. relative: [types, D].
bias: [H, types]. A table that is not used has no types. log_sizes: [E], or empty.
weights: [H, E], exp(score - the query's best), negative if dropped.
norms: [H, Q], one over the sum of a query's weights.
scratch: [threads, buffers, rows, D]. by_type: zeros [threads, types].
`EdgeBlocks` explains the rest.
"""

# mypy: allow-untyped-defs
import numpy as np

from mtgraph.kernels.cpu.simd import ZERO, claim, exp, load, prefetch, store, total, zeros
from mtgraph.kernels.cpu.threads import jitable
from mtgraph.kernels.dropout_mask import scramble

AHEAD = 4  # Rows of one head lie too far apart for the processor to fetch them in time itself.
LOWEST, ONE = np.float32(-np.inf), np.float32(1)
index = np.uint64  # Numba tests every signed index for wrapping around.


@jitable
def next_task(counter, threads, blocks, heads):
    """A block and a range of heads, which is empty at the end. Few blocks are cut finer."""
    shares = min(heads, 1 + 8 * threads // blocks)
    # Each thread claims one too many. The counter then serves a replay of the call as well.
    task = claim(counter) % (shares * blocks + threads)
    share = task // blocks
    return task % blocks, share * heads // shares, min(heads, (share + 1) * heads // shares)


@jitable
def forward(
    thread, threads, size, counter, scratch, by_type, offsets, sources, types, type_counts,
    query_bounds, key_rows, key_bounds, pools, members, queries, keys, values, relative, cap,
    bias, log_sizes, boost, weights, norms, seed, threshold, out,
):  # fmt: skip
    while True:
        block, low, high = next_task(counter, threads, query_bounds.shape[1] - 1, out.shape[1])
        if low >= high:
            return
        for head in range(low, high):
            shared = head * keys.shape[1] // queries.shape[1]
            k, v, w = keys[:, shared], values[:, shared], weights[head]
            if len(key_rows):
                rows = key_rows[key_bounds[block] : key_bounds[block + 1]]
                k = gather(size, k, rows, pools, members, scratch[thread, 0])
                v = gather(size, v, rows, pools, members, scratch[thread, 1])
            for run in range(len(query_bounds)):
                first, stop = query_bounds[run, block], query_bounds[run, block + 1]
                ends, counts, q = (
                    offsets[first : stop + 1],
                    type_counts[first:],
                    queries[first:, head],
                )
                table, own = by_type[thread], bias[head]
                terms = relative, cap, own, log_sizes
                score(size, ends, sources, types, counts, q, k, terms, table, w)
                weigh(w[ends[0] : ends[-1]], head * len(w) + ends[0], seed, threshold)
                mix(size, ends, sources, v, w, boost, norms[head, first:], out[first:, head])


@jitable
def gather(size, x, rows, pools, members, copy):
    """One head's rows side by side. A whole row apart, they would evict each other from cache."""
    for i in range(len(rows)):
        span = rows[i] - len(x)
        if span < 0:
            prefetch(x, rows[i] + 2 * AHEAD, size)
            store(copy, i, load(x, rows[i], size))
            continue
        store(copy, i, mean_of(size, copy, members[pools[span] : pools[span + 1]]))
    return copy


@jitable
def mean_of(size, x, members):
    summed = zeros(size)
    for member in members:
        summed += load(x, member, size)
    return summed * (ONE / np.float32(len(members)))


@jitable
def write(thread, threads, size, slots, pools, members, new_keys, new_values, keys, values):
    """Store the new rows in their slots, and in the slots after those the pooled spans."""
    for task in range(thread, 2 * keys.shape[1], threads):
        new = new_values[:, task // 2] if task % 2 else new_keys[:, task // 2]
        x = values[:, task // 2] if task % 2 else keys[:, task // 2]
        for i in range(len(new)):
            store(x, slots[i], load(new, i, size))
        for span in range(len(pools) - 1):
            own = members[pools[span] : pools[span + 1]]
            store(x, slots[len(new) + span], mean_of(size, x, own))


@jitable
def score(size, ends, sources, types, type_counts, q, k, terms, table, w):
    relative, cap, bias, log_sizes = terms
    scale = np.float32(q.shape[1] ** -0.5)
    for i in range(len(ends) - 1):
        prefetch(q, i + AHEAD, size)
        query, count, best = load(q, i, size) * scale, type_counts[i], LOWEST
        # The query meets `relative` once a type or once an edge, whichever are fewer.
        has_table = 0 < count < ends[i + 1] - ends[i]
        if has_table:
            for kind in range(count):
                table[kind] = total(query * load(relative, kind, size))
        for e in range(index(ends[i]), index(ends[i + 1])):
            key = load(k, sources[e], size)
            if has_table:
                value = total(query * key) + table[index(types[e])]
            elif count:
                value = total(query * (key + load(relative, types[e], size)))
            else:
                value = total(query * key)
            if cap:
                value = cap * tanh(value / cap)
            if len(bias):
                value += bias[index(types[e])]
            if len(log_sizes):
                value += log_sizes[e]
            w[e], best = value, at_least(best, value)
        for e in range(index(ends[i]), index(ends[i + 1])):
            w[e] -= best


@jitable
def weigh(w, counter, seed, threshold):
    for e in range(len(w)):
        w[e] = exp(w[e])
    if threshold:
        for e in range(len(w)):
            w[e] = w[e] if scramble(counter + e, seed) >= threshold else -w[e]


@jitable
def mix(size, ends, sources, v, w, boost, norms, out):
    for i in range(len(ends) - 1):
        prefetch(out, i + AHEAD, size)
        mixed, mass = zeros(size), ZERO
        for e in range(index(ends[i]), index(ends[i + 1])):
            mass += abs(w[e])
            mixed += load(v, sources[e], size) * at_least(ZERO, w[e])
        norms[i] = 1 / mass
        store(out, i, mixed * (norms[i] * boost))


@jitable
def tanh(x):
    small = exp(np.float32(-2) * abs(x))
    return np.copysign((ONE - small) / (ONE + small), x)


@jitable
def at_least(floor, x):
    return floor if x < floor else x


@jitable
def backward(
    thread, threads, size, counter, scratch, by_type, offsets, sources, types, type_counts,
    query_bounds, key_rows, key_bounds, pools, members, queries, keys, values, relative, cap,
    boost, weights, norms, reader_offsets, readers, grad, dscores, dqueries, dkeys, dvalues,
    drelative, dbias,
):  # fmt: skip
    """drelative: zeros [blocks, H, types, D]. dbias: zeros [blocks, H, types]."""
    k, v, q, g = scratch[thread, 0], scratch[thread, 1], scratch[thread, 2], scratch[thread, 3]
    ds = dscores[thread]
    while True:
        block, low, high = next_task(counter, threads, len(drelative), grad.shape[1])
        if low >= high:
            return
        rows = key_rows[key_bounds[block] : key_bounds[block + 1]]
        for head in range(low, high):
            shared = head * keys.shape[1] // queries.shape[1]
            gather(size, keys[:, shared], rows, pools, members, k)
            gather(size, values[:, shared], rows, pools, members, v)
            done = 0
            for run in range(len(query_bounds)):
                first, stop = query_bounds[run, block], query_bounds[run, block + 1]
                differentiate(
                    size, offsets[first : stop + 1], sources, types, type_counts[first:], k, v,
                    relative, cap, weights[head], boost, norms[head, first:], queries[first:, head],
                    grad[first:, head], q[done:], g[done:], by_type[thread], ds,
                    dqueries[first:, head], drelative[block, head],
                )  # fmt: skip
                if dbias.shape[2]:
                    add_by_type(offsets[first], offsets[stop], types, ds, k, dbias[block, head])
                done += stop - first
            graph = reader_offsets, readers, rows, pools, members
            collect(size, graph, weights[head], ZERO, g, dvalues[:, head])
            collect(size, graph, ds, LOWEST, q, dkeys[:, head])


@jitable
def differentiate(
    size, ends, sources, types, type_counts, k, v, relative, cap, w, boost, norms, queries,
    grad, q, g, shares, ds, dq, dr,
):  # fmt: skip
    """The gradients of the scores, the queries and `relative`. Gathers q and g on the way."""
    scale = np.float32(k.shape[1] ** -0.5)
    for i in range(len(ends) - 1):
        prefetch(grad, i + AHEAD, size)
        dmixed, mean = load(grad, i, size) * (norms[i] * boost), ZERO
        store(g, i, dmixed)
        for e in range(index(ends[i]), index(ends[i + 1])):
            ds[e] = change = total(dmixed * load(v, sources[e], size)) * at_least(ZERO, w[e])
            mean += change
        prefetch(queries, i + AHEAD, size)
        store(q, i, load(queries, i, size))
        dquery, mean, count = zeros(size), mean * norms[i], type_counts[i]
        for e in range(index(ends[i]), index(ends[i + 1])):
            dscore = (ds[e] - abs(w[e]) * mean) * scale
            if cap:
                capped = tanh(total(load(q, i, size) * load(k, sources[e], size)) * scale / cap)
                dscore *= ONE - capped * capped
            ds[e] = dscore
            dquery += load(k, sources[e], size) * dscore
            if count:
                shares[index(types[e])] += dscore
        for kind in range(count):
            share, shares[kind] = shares[kind], ZERO
            if share != 0:
                dquery += load(relative, kind, size) * share
                store(dr, kind, load(dr, kind, size) + load(q, i, size) * share)
        prefetch(dq, i + AHEAD, size)
        store(dq, i, dquery)


@jitable
def add_by_type(start, stop, types, ds, k, dbias):
    """`ds` holds the scores' gradients times the scale, which the bias does not share."""
    unscale = np.float32(k.shape[1] ** 0.5)
    for e in range(index(start), index(stop)):
        dbias[index(types[e])] += ds[e] * unscale


@jitable
def collect(size, graph, factors, floor, x, out):
    """out[row] = the sum, over the edges that read it, of the edge's factor times x[its query].

    A pooled span has no row, and shares its sum among its tokens.
    """
    offsets, readers, rows, pools, members = graph
    edges, queries = readers[0], readers[1]
    for row in rows:
        prefetch(out, row + AHEAD, size)
        result = zeros(size)
        for j in range(index(offsets[row]), index(offsets[row + 1])):
            result += load(x, queries[j], size) * at_least(floor, factors[edges[j]])
        span = row - len(out)
        if span < 0:
            store(out, row, result)
            continue
        own = members[pools[span] : pools[span + 1]]
        result = result * (ONE / np.float32(len(own)))
        for member in own:
            store(out, rows[member], load(out, rows[member], size) + result)
