"""The fused CPU kernel of routed attention.

Each query reads other spans, so the loop is turned around: a task sorts its queries by the spans
that they read, and a span's keys then meet all their readers while they are in the cache. A query
meets its spans in their order, whatever the task, so its result does not depend on the batch.

queries, keys, values, out and their gradients: [rows, H, D]. Keys and values may have fewer heads,
but their gradients have all. terms: [Q, H, types], added to the scores, or with no types.
log_sums: [H, Q], of exp(score). turns: [1, shifts, 2, D], as in `Routes`, which explains the rest.
"""

# Callers do not pass an intrinsic's first argument, which mypy cannot know.
# mypy: allow-untyped-defs, disable-error-code=call-arg
import numpy as np
from numba import types
from numba.extending import intrinsic

from mtgraph.graphs.routes import MOVED_TO, NEAR, NEAR_STOP, PLACE, POSITION, SEEN, SEEN_STOP, SPAN
from mtgraph.kernels.cpu.attention_kernel import LOWEST, ONE, at_least, index, tanh
from mtgraph.kernels.cpu.matmul import inlined
from mtgraph.kernels.cpu.simd import INT, ZERO, Vector, claim, exp, load, pick, store, total, zeros
from mtgraph.kernels.cpu.threads import jitable
from mtgraph.kernels.dropout_mask import scramble

RUN, READERS = 512, 32  # The queries of a task, and how many of them meet a span at once.
LANES = Vector(SPAN)


@intrinsic
def dots(_, rows, vector):
    """The dot products of SPAN contiguous rows with a vector. They share their shuffles."""

    def code(context, builder, signature, args):
        size, parts = vector.llvm.count, []
        data = context.make_array(rows)(context, builder, args[0]).data
        data = builder.bitcast(data, vector.llvm.element.as_pointer())

        def pieces(x):
            starts = range(0, size, SPAN)
            places = ([min(i, size) for i in range(s, s + SPAN)] for s in starts)
            return [pick(builder, x, own, x.type(None)) for own in places]

        for j in range(SPAN):
            address = builder.bitcast(builder.gep(data, [INT(j * size)]), vector.llvm.as_pointer())
            row, summed = builder.load(address, align=4, typ=vector.llvm), None
            for a, b in zip(pieces(row), pieces(args[1]), strict=True):
                x = builder.fmul(a, b, flags=("contract",))
                summed = builder.fadd(summed, x, flags=("contract",)) if summed else x
            parts.append(summed)
        for step in 8, 4, 2, 1:  # Lane i keeps a's sums if it lacks the bit `step`, else b's.
            kept = [i + SPAN * bool(i & step) for i in range(SPAN)]
            crossed = [(i ^ step) + SPAN * bool(i & step) for i in range(SPAN)]
            pairs = zip(parts[:step], parts[step:], strict=True)
            parts = [
                builder.fadd(pick(builder, a, kept, b), pick(builder, a, crossed, b))
                for a, b in pairs
            ]
        return parts[0]

    return LANES(rows, vector), code


@intrinsic
def largest(_, vector):
    def code(context, builder, signature, args):
        x = args[0]
        while half := x.type.count // 2:
            a, b = pick(builder, x, range(half)), pick(builder, x, range(half, 2 * half))
            x = builder.select(builder.fcmp_ordered(">", a, b), a, b)
        return builder.extract_element(x, INT(0))

    return types.float32(vector), code


@intrinsic
def swapped(_, vector):
    """Its second half, then its first."""
    size = vector.llvm.count
    places = [(i + size // 2) % size for i in range(size)]
    return vector(vector), lambda context, builder, signature, args: pick(builder, args[0], places)


@inlined
def turned(size, x, read, where, sign):
    """A query as it meets a span that may have been moved. With a sign of -1, the reverse."""
    span, chunk, turns = where
    shift = read[MOVED_TO] - chunk
    if shift <= 0 or span >= read[NEAR]:
        return x
    return (
        x * load(turns[0, :, 0], shift, size)
        + swapped(x) * load(turns[0, :, 1], shift, size) * sign
    )


@jitable
def sort_readers(reads, chosen, ends, who):
    """Span s is read by the queries who[ends[s - 1] : ends[s]]."""
    ends[:] = 0
    for i in range(len(reads)):
        for far in chosen[i]:
            if far >= 0:
                ends[index(far)] += 1
        for span in range(reads[i, NEAR], reads[i, NEAR_STOP]):
            ends[index(span)] += 1
    start = 0
    for span in range(len(ends)):
        count = ends[span]
        ends[span] = start
        start += count
    for i in range(len(reads)):
        for far in chosen[i]:
            if far >= 0:
                who[index(ends[index(far)])] = i
                ends[index(far)] += 1
        for span in range(reads[i, NEAR], reads[i, NEAR_STOP]):
            who[index(ends[index(span)])] = i
            ends[index(span)] += 1


@inlined
def gather(size, x, slots, copy):
    """A span's rows. The last span of a text may lack some."""
    for j in range(SPAN):
        store(copy, j, load(x, slots[j], size) if j < len(slots) else zeros(size))


@inlined
def type_of(leftwards, terms):
    """As `distance_types`."""
    return index(2 * min(abs(leftwards), len(terms) // 2) - (leftwards > 0 and len(terms) > 1))


@inlined
def finish_scores(scores, start, read, terms, cap):
    """Cap one reader's scores of the span at `start`, add their terms, and hide unseen keys."""
    if cap:
        for j in range(SPAN):
            scores[j] = cap * tanh(scores[j] / cap)
    if len(terms):
        for j in range(SPAN):
            scores[j] += terms[type_of(read[POSITION] - start - j, terms)]
    if start < read[SEEN] or start + SPAN > read[SEEN_STOP]:
        for j in range(SPAN):
            if not read[SEEN] <= start + j < read[SEEN_STOP]:
                scores[j] = LOWEST


@inlined
def drop(weights, row, start, dropout):
    """row: query * H + head."""
    seed, threshold, boost = dropout
    own = scramble(row, seed)
    for j in range(SPAN):
        weights[j] *= boost if scramble(start + j, own) >= threshold else ZERO


@inlined
def two_rows(size, a, r, panel):
    """a[r] @ panel and a[r + 1] @ panel."""
    x, y, upper, lower = zeros(size), zeros(size), a[r], a[r + 1]
    for j in range(index(len(panel))):
        row = load(panel, j, size)
        x, y = x + row * upper[j], y + row * lower[j]
    return x, y


@inlined
def exp_all(flat, count):
    for n in range(index(count)):
        flat[n] = exp(flat[n])


@jitable
def forward(
    thread, threads, size, counter, rows, lanes, flat, ends, readers, runs, reads, slots, chosen,
    chunk, turns, queries, keys, values, terms, cap, dropout, log_sums, out,
):  # fmt: skip
    """Scratch: rows [threads, 3, RUN, D], and lanes [threads, 4, RUN, SPAN], which is `flat`."""
    heads, scale = queries.shape[1], np.float32(queries.shape[2] ** -0.5)
    q, mixed, k, v = (
        rows[thread, 0],
        rows[thread, 1],
        rows[thread, 2, :SPAN],
        rows[thread, 2, SPAN:],
    )
    w, masses, bests, fades = (
        lanes[thread, 0],
        lanes[thread, 1],
        flat[thread, 2, 0],
        flat[thread, 3, 0],
    )
    who = readers[thread]
    while True:
        task = claim(counter)
        if task >= (len(runs) - 1) * heads:
            return
        head, first, stop = task % heads, runs[task // heads], runs[task // heads + 1]
        own, shared = reads[first:stop], head * keys.shape[1] // heads
        places = slots[own[0, PLACE] : own[0, PLACE] + own[-1, SEEN_STOP]]
        spans = ends[thread, : -(-len(places) // SPAN)]
        sort_readers(own, chosen[head, first:], spans, who)
        done = 0
        for i in range(len(own)):
            store(q, i, load(queries[first:, head], i, size) * scale)
            store(mixed, i, zeros(size))
            store(masses, i, zeros(LANES))
            bests[i] = LOWEST
        for span in range(len(spans)):
            start, where = span * SPAN, (span, span * SPAN // chunk, turns)
            if done < spans[span]:
                gather(size, keys[:, shared], places[start:], k)
                gather(size, values[:, shared], places[start:], v)
            while done < spans[span]:
                count = min(READERS, spans[span] - done)
                for r in range(index(count)):
                    i = index(who[index(done) + r])
                    store(w, r, dots(k, turned(size, load(q, i, size), own[i], where, ONE)))
                    finish_scores(w[r], start, own[i], terms[first + np.int64(i), head], cap)
                    best = at_least(bests[i], largest(load(w, r, LANES)))
                    store(w, r, load(w, r, LANES) + -best)
                    fades[r], bests[i] = bests[i] - best, best
                exp_all(flat[thread, 0, 0], count * SPAN)
                exp_all(fades, -(-count // 32) * 32)
                for r in range(index(count)):
                    i = who[index(done) + r]
                    store(masses, i, load(masses, i, LANES) * fades[r] + load(w, r, LANES))
                    if dropout[1]:
                        drop(w[r], (first + i) * heads + head, start, dropout)
                for r in range(0, count, 2):
                    x, y = two_rows(size, w, index(r), v[:SPAN])
                    i = who[index(done + r)]
                    store(mixed, i, load(mixed, i, size) * fades[index(r)] + x)
                    if r + 1 < count:
                        i = who[index(done + r + 1)]
                        store(mixed, i, load(mixed, i, size) * fades[index(r + 1)] + y)
                done += count
        for i in range(len(own)):
            mass = total(load(masses, i, LANES))
            log_sums[head, first + i] = bests[i] + np.log(mass)
            store(out[first:, head], i, load(mixed, i, size) * (ONE / mass))


@jitable
def backward(
    thread, threads, size, counter, rows, lanes, flat, ends, readers, runs, reads, slots, chosen,
    chunk, turns, queries, keys, values, terms, cap, dropout, log_sums, out, texts, grad,
    dqueries, dkeys, dvalues, dterms,
):  # fmt: skip
    """texts: the first run of each text, whose keys one task owns. The last three are zeros."""
    heads, scale = queries.shape[1], np.float32(queries.shape[2] ** -0.5)
    q, g, dq, small = rows[thread, 0], rows[thread, 1], rows[thread, 2], rows[thread, 3]
    k, v, qs, gs = small[:SPAN], small[SPAN : 2 * SPAN], small[2 * SPAN :], small[RUN // 2 :]
    w, ds, slopes, means = lanes[thread, 0], lanes[thread, 1], lanes[thread, 2], flat[thread, 3, 0]
    who = readers[thread]
    while True:
        task = claim(counter)
        if task >= (len(texts) - 1) * heads:
            return
        head = task % heads
        shared, dk, dv = head * keys.shape[1] // heads, dkeys[:, head], dvalues[:, head]
        for run in range(texts[task // heads], texts[task // heads + 1]):
            first, own, done = runs[run], reads[runs[run] : runs[run + 1]], 0
            places = slots[own[0, PLACE] : own[0, PLACE] + own[-1, SEEN_STOP]]
            spans, sums = ends[thread, : -(-len(places) // SPAN)], log_sums[head, first:]
            sort_readers(own, chosen[head, first:], spans, who)
            for i in range(len(own)):
                store(q, i, load(queries[first:, head], i, size) * scale)
                store(g, i, load(grad[first:, head], i, size))
                store(dq, i, zeros(size))
                means[i] = total(load(g, i, size) * load(out[first:, head], i, size))
            for span in range(len(spans)):
                start, where = span * SPAN, (span, span * SPAN // chunk, turns)
                if done < spans[span]:
                    gather(size, keys[:, shared], places[start:], k)
                    gather(size, values[:, shared], places[start:], v)
                while done < spans[span]:
                    count = min(READERS, spans[span] - done)
                    for r in range(index(count)):
                        i = index(who[index(done) + r])
                        query = turned(size, load(q, i, size), own[i], where, ONE)
                        store(qs, r, query)
                        store(w, r, dots(k, query))
                        store(gs, r, load(g, i, size))
                        store(ds, r, dots(v, load(g, i, size)))
                        if cap:
                            for j in range(SPAN):
                                slopes[r, j] = ONE - tanh(w[r, j] / cap) ** 2
                        finish_scores(w[r], start, own[i], terms[first + np.int64(i), head], cap)
                        store(w, r, load(w, r, LANES) + -sums[i])
                    exp_all(flat[thread, 0, 0], count * SPAN)
                    for r in range(index(count)):
                        i, plain = who[index(done) + r], load(w, r, LANES)
                        if dropout[1]:
                            drop(w[r], (first + i) * heads + head, start, dropout)
                        change = load(w, r, LANES) * load(ds, r, LANES) + plain * -means[index(i)]
                        store(ds, r, change * load(slopes, r, LANES) if cap else change)
                        if terms.shape[2]:
                            table = dterms[first + i, head]
                            for j in range(SPAN):
                                table[type_of(own[i, POSITION] - start - j, table)] += ds[r, j]
                    for r in range(0, count, 2):
                        x, y = two_rows(size, ds, index(r), k)
                        n = index(done + r)
                        x = turned(size, x, own[index(who[n])], where, -ONE)
                        store(dq, who[n], load(dq, who[n], size) + x)
                        if r + 1 < count:
                            n = index(done + r + 1)
                            y = turned(size, y, own[index(who[n])], where, -ONE)
                            store(dq, who[n], load(dq, who[n], size) + y)
                    scatter(size, ds, qs[:count], places[start:], dk)
                    scatter(size, w, gs[:count], places[start:], dv)
                    done += count
            for i in range(len(own)):
                store(dqueries[first:, head], i, load(dq, i, size) * scale)


@inlined
def scatter(size, factors, panel, slots, out):
    """out[slots[j]] += factors[:, j] @ panel, for the keys of one span."""
    for j in range(0, min(SPAN, len(slots)), 2):
        x, y = two_rows(size, factors.T, index(j), panel)
        store(out, slots[j], load(out, slots[j], size) + x)
        if j + 1 < len(slots):
            store(out, slots[j + 1], load(out, slots[j + 1], size) + y)


@jitable
def select(thread, threads, _, scores, allowed, bits, chosen):
    """The places of each row's best allowed scores, rising. Of equal scores, the later wins.

    scores: [1, H, Q, spans], the bits of floats. allowed: [Q, spans]. chosen: [1, H, Q, count].
    The threshold is found by bisection, as counting is vectorised and a heap is not.
    """
    width, wanted = index(scores.shape[3]), chosen.shape[3]
    own, lowest = bits[thread], np.int32(-(2**31))
    for row in range(thread, scores.shape[1] * len(allowed), threads):
        head, query = divmod(row, len(allowed))
        given, mask, found = scores[0, head, query], allowed[query], chosen[0, head, query]
        low, high = np.int32(2**31 - 1), lowest
        for s in range(width):  # Integers in the order of the floats.
            x = np.int32(given[s] ^ ((given[s] >> 31) & 0x7FFFFFFF))
            own[s] = x if mask[s] else lowest
            low, high = min(low, x if mask[s] else np.int32(2**31 - 1)), max(high, own[s])
        low, extra = max(low, np.int32(lowest + 1)), 1
        while low < high and extra:
            middle, count = np.int32((np.int64(low) + high + 1) >> 1), np.int32(0)
            for s in range(width):
                count = np.int32(count + (own[s] >= middle))
            if count >= wanted:
                low, extra = middle, count - wanted
            else:
                high = np.int32(middle - 1)
        ties, taken = wanted, 0
        for s in range(width if extra else index(0)):
            ties -= own[s] > low
        for s in range(width if extra else index(0)):
            if own[width - s - index(1)] == low:
                own[width - s - index(1)], ties = low if ties > 0 else lowest, ties - 1
        for s in range(width):  # Without a branch, which could not be predicted.
            own[index(taken)], taken = s, taken + (own[s] >= low)
        for rank in range(wanted):
            found[rank] = own[rank] if rank < taken else -1
