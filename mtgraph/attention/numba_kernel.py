"""The fused CPU kernel. A task is one head of one block, so no two threads write the same row.

queries, keys, values, out and their gradients: [rows, H, D]. relative: [types, D], with no rows
for a graph without types. weights: [H, E], exp(score - the query's best), negative if dropped.
norms: [H, Q], one over the sum of a query's weights. The other arguments are those of `Plan`.
"""

# mypy: allow-untyped-defs
import numpy as np

from mtgraph.attention.cpu import jitable
from mtgraph.attention.noise import scramble
from mtgraph.attention.simd import ZERO, exp, load, prefetch, store, total, zeros

jitable(scramble)
AHEAD = 4  # Rows of one head lie too far apart for the processor to fetch them in time itself.
index = np.uint64  # Numba tests every signed index for wrapping around.


@jitable
def forward(
    thread, threads, size, scratch, offsets, sources, types, query_bounds, key_rows, key_bounds,
    queries, keys, values, relative, seed, threshold, boost, weights, norms, out,
):  # fmt: skip
    heads, blocks = queries.shape[1], query_bounds.shape[1] - 1
    for block in range(blocks):
        for head in range(heads):
            if (head * blocks + block) * threads // (heads * blocks) != thread:
                continue
            k, v, w = keys[:, head], values[:, head], weights[head]
            if len(key_rows):
                rows = key_rows[key_bounds[block] : key_bounds[block + 1]]
                k = gather(size, k, rows, scratch[thread, 0])
                v = gather(size, v, rows, scratch[thread, 1])
            for run in range(len(query_bounds)):
                first, stop = query_bounds[run, block], query_bounds[run, block + 1]
                ends = offsets[first : stop + 1]
                score(size, ends, sources, types, queries[first:, head], k, relative, w)
                weigh(w[ends[0] : ends[-1]], head * len(w) + ends[0], seed, threshold)
                mix(size, ends, sources, v, w, boost, norms[head, first:], out[first:, head])


@jitable
def gather(size, x, rows, copy):
    """One head's rows side by side. A whole row apart, they would evict each other from cache."""
    for i in range(len(rows)):
        prefetch(x, rows[i] + 2 * AHEAD, size)
        store(copy, i, load(x, rows[i], size))
    return copy


@jitable
def score(size, ends, sources, types, q, k, relative, w):
    scale = np.float32(q.shape[1] ** -0.5)
    for i in range(len(ends) - 1):
        prefetch(q, i + AHEAD, size)
        query = load(q, i, size) * scale
        best = np.float32(-np.inf)
        for e in range(index(ends[i]), index(ends[i + 1])):
            key = load(k, sources[e], size)
            if len(relative):
                key += load(relative, types[e], size)
            w[e] = value = total(query * key)
            best = value if value > best else best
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
            mixed += load(v, sources[e], size) * kept(w[e])
        norms[i] = 1 / mass
        store(out, i, mixed * (norms[i] * boost))


@jitable
def kept(weight):
    return ZERO if weight < ZERO else weight


@jitable
def backward(
    thread, threads, size, scratch, offsets, sources, types, query_bounds, key_rows, key_bounds,
    queries, keys, values, relative, boost, weights, norms, grad, dqueries, dkeys, dvalues,
    drelative,
):  # fmt: skip
    """drelative: [blocks, H, types, D], so that the order of its sum is not the threads'."""
    heads, blocks = queries.shape[1], query_bounds.shape[1] - 1
    dweights = np.empty(len(sources), np.float32)
    for block in range(blocks):
        for head in range(heads):
            if (head * blocks + block) * threads // (heads * blocks) != thread:
                continue
            rows = key_rows[key_bounds[block] : key_bounds[block + 1]]
            k = gather(size, keys[:, head], rows, scratch[thread, 0])
            v = gather(size, values[:, head], rows, scratch[thread, 1])
            dk, dv = scratch[thread, 2], scratch[thread, 3]
            for run in range(len(query_bounds)):
                first, stop = query_bounds[run, block], query_bounds[run, block + 1]
                differentiate(
                    size, offsets[first : stop + 1], sources, types, queries[first:, head], k, v,
                    relative, weights[head], boost, norms[head, first:], grad[first:, head],
                    dweights, dqueries[first:, head], dk, dv, drelative[block, head],
                )  # fmt: skip
            drain(size, dk, rows, dkeys[:, head])
            drain(size, dv, rows, dvalues[:, head])


@jitable
def differentiate(
    size, ends, sources, types, q, k, v, relative, w, boost, norms, grad, dw, dq, dk, dv, dr
):
    """Three loops over a query's edges, since registers hold only one head's vector at a time."""
    scale = np.float32(q.shape[1] ** -0.5)
    for i in range(len(ends) - 1):
        prefetch(grad, i + AHEAD, size)
        prefetch(q, i + AHEAD, size)
        prefetch(dq, i + AHEAD, size)
        first, stop = index(ends[i]), index(ends[i + 1])
        g, mean = load(grad, i, size) * (norms[i] * boost), ZERO
        for e in range(first, stop):
            weight, source = kept(w[e]), sources[e]
            dw[e - first] = change = total(g * load(v, source, size)) * weight
            mean += change
            store(dv, source, load(dv, source, size) + g * weight)
        mean *= norms[i]
        dquery = zeros(size)
        for e in range(first, stop):
            dw[e - first] = dscore = (dw[e - first] - abs(w[e]) * mean) * scale
            key = load(k, sources[e], size)
            if len(relative):
                key += load(relative, types[e], size)
            dquery += key * dscore
        store(dq, i, dquery)
        query = load(q, i, size)
        for e in range(first, stop):
            dscore, source = dw[e - first], sources[e]
            store(dk, source, load(dk, source, size) + query * dscore)
            if len(relative):
                store(dr, types[e], load(dr, types[e], size) + query * dscore)


@jitable
def drain(size, sums, rows, x):
    """Move the sums to their rows of x, and leave zeros for the next task."""
    for i in range(len(rows)):
        prefetch(x, rows[i] + 2 * AHEAD, size)
        store(x, rows[i], load(sums, i, size))
        store(sums, i, zeros(size))
