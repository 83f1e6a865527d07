"""Routed attention on a GPU.

Neighbouring queries read different spans, so they make no tile for a tensor core. The readers of
one span do. So all pairs of a reader and a span are sorted by span, on the device, and a program
takes PAIRS of them. It runs twice: for each pair's share of the softmax, and for the result.
"""

# mypy: allow-untyped-defs
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.graphs import routes as layout
from mtgraph.graphs.routes import Routes
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.triton.attention_kernel import capped, mask, scramble
from mtgraph.kernels.triton.tiles import precision
from mtgraph.kernels.triton.tiles_kernel import dot

SPAN, PAIRS = tl.constexpr(layout.SPAN), tl.constexpr(64)
POSITION, PLACE, NEAR = map(tl.constexpr, (layout.POSITION, layout.PLACE, layout.NEAR))
SEEN, SEEN_STOP, MOVED_TO = map(tl.constexpr, (layout.SEEN, layout.SEEN_STOP, layout.MOVED_TO))
WEIGH, MIX, BACKWARD = map(tl.constexpr, range(3))
NONE = tl.constexpr(2**62)  # In place of a pair's span. It is sorted last.


@triton.jit(do_not_specialize=["pairs", "count", "width", "places", "types", "seed", "threshold"])
def routed(
    spans, order, pairs, count, width, reads, slots, places, turns, chunk, q, k, v, terms,
    term_strides, types, cap, seed, threshold, boost, sums, out, grad, means, dk, dv, dterms,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
    PASS: tl.constexpr, MOVES: tl.constexpr, TYPED: tl.constexpr, DROPS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """spans: [pairs], sorted, each its head of the keys * places + the place of its first token.
    order: [pairs], where each was in [H, count, width].
    sums: the log of a softmax's sum. WEIGH writes each pair's, and the others read [H, count].
    out: what MIX adds to, or the gradient of q. All rows of heads are contiguous.
    """
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    own = tl.load(spans + pair, pair < pairs, NONE)
    real, origin = own < NONE, tl.load(order + pair, pair < pairs, 0)
    head, row = origin // width // count, origin // width % count
    read, lane, key = reads + row * 7, tl.arange(0, LANES)[None, :], tl.arange(0, SPAN)
    start = own % places - tl.load(read + PLACE)
    at, inside = (row * HEADS + head)[:, None] * SIZE, real[:, None] & (lane < SIZE)
    swapped = (lane + SIZE // 2) % SIZE
    queries = tl.load(q + at + lane, inside, 0.0)
    if MOVES:
        shift = tl.maximum(tl.load(read + MOVED_TO) - start // chunk, 0)
        shift = tl.where(start < tl.load(read + NEAR) * SPAN, shift, 0)[:, None] * 2 * SIZE
        cos = tl.load(turns + shift + lane, inside, 0.0)
        sin = tl.load(turns + shift + SIZE + lane, inside, 0.0)
        queries = queries * cos + tl.load(q + at + swapped, inside, 0.0) * sin
    queries = queries.to(k.dtype.element_ty)

    positions = start[:, None] + key[None, :]
    is_seen = real[:, None] & (positions >= tl.load(read + SEEN)[:, None])
    is_seen &= positions < tl.load(read + SEEN_STOP)[:, None]
    base = tl.zeros([PAIRS, SPAN], tl.float32)
    if TYPED:
        leftwards = tl.load(read + POSITION)[:, None] - positions
        kind = 2 * tl.minimum(tl.abs(leftwards), types // 2) - ((leftwards > 0) & (types > 1))
        own_terms = terms + row * term_strides[0] + head * term_strides[1]
        base = tl.load(own_terms[:, None] + kind, is_seen, 0.0)
    kept = tl.full([PAIRS, SPAN], 1.0, tl.float32)
    if DROPS:
        seeds = scramble((row * HEADS + head).to(tl.int32), seed)[:, None]
        kept = mask(positions.to(tl.int32), seeds, threshold, boost)
    if PASS != WEIGH:
        base -= tl.load(sums + head * count + row, real, 0.0)[:, None]
    if PASS == BACKWARD:
        grads = tl.load(grad + at + lane, inside, 0.0).to(v.dtype.element_ty)
        mean = tl.load(means + row * HEADS + head, real, 0.0)[:, None]

    result, found = tl.zeros([PAIRS, LANES], tl.float32), tl.zeros([PAIRS, SPAN], tl.float32)
    span = tl.min(own, 0)
    while span < NONE:
        mine = is_seen & (own == span)[:, None]
        is_there = tl.max(mine.to(tl.int32), 0) > 0
        rows = tl.load(slots + span % places + key, is_there, 0).to(tl.int64)
        there = (rows * (HEADS // GROUP) + span // places)[:, None] * SIZE + lane
        exists = is_there[:, None] & (lane < SIZE)
        keys = tl.load(k + there, exists, 0.0)
        scores, slope = capped(dot(queries, tl.trans(keys), None, PRECISION) * SIZE**-0.5, cap)
        if PASS == WEIGH:
            found = tl.where(mine, scores + base, found)
        else:
            values = tl.load(v + there, exists, 0.0)
            weights = tl.exp(tl.where(mine, scores + base, float("-inf")))
            if PASS == MIX:
                result = dot(weights * kept, values, result, PRECISION)
            else:
                changes = weights * (dot(grads, tl.trans(values), None, PRECISION) * kept - mean)
                found += changes
                changes *= slope * SIZE**-0.5
                result = dot(changes, keys, result, PRECISION)
                of_keys = dot(tl.trans(changes), queries, None, PRECISION)
                of_values = dot(tl.trans(weights * kept), grads, None, PRECISION)
                tl.atomic_add(dk + there, of_keys, exists, "relaxed")
                tl.atomic_add(dv + there, of_values, exists, "relaxed")
        span = tl.min(tl.where(own > span, own, NONE), 0)

    if PASS == WEIGH:
        found = tl.where(is_seen | ~real[:, None], found, float("-inf"))
        best = tl.max(found, 1)
        tl.store(sums + origin, best + tl.log(tl.sum(tl.exp(found - best[:, None]), 1)), real)
    elif PASS == BACKWARD and MOVES:
        tl.atomic_add(out + at + lane, result * cos, inside, "relaxed")
        tl.atomic_add(out + at + swapped, result * sin, inside & (shift > 0), "relaxed")
    else:
        tl.atomic_add(out + at + lane, result, inside, "relaxed")
    if PASS == BACKWARD and TYPED:
        of_row = dterms + (row * HEADS + head)[:, None] * types
        tl.atomic_add(of_row + kind, found, is_seen, "relaxed")


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    terms: Tensor,
    routes: Routes,
    chosen: Tensor,
    dropout_mask: DropoutMask,
    cap: float,
) -> Tensor:
    tensors = (x.contiguous() for x in (queries, keys, values))
    return TritonRouted.apply(*tensors, terms, routes, chosen, dropout_mask, cap)


class Launcher:
    """The sorted pairs of one call, and the kernel's arguments that all passes share."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        routes: Routes,
        chosen: Tensor,
        mask: DropoutMask,
        cap: float,
    ) -> None:
        q, k, v, terms = tensors
        (count, heads, size), places, routing = q.shape, len(routes.slots), routes.routing
        spans, group = routes.listed(chosen, slice(None)), heads // k.shape[1]
        firsts = torch.arange(heads, device=q.device)[:, None] // group * places
        firsts = (firsts + routes.reads[:, layout.PLACE])[..., None]
        self.shape = spans.shape
        by_span = (firsts + spans * layout.SPAN).where(spans >= 0, NONE.value).flatten().sort()
        self.arguments = (
            *by_span, spans.numel(), count, spans.shape[2], routes.reads, routes.slots, places,
            routes.turns, routing.chunk, q, k, v, terms, terms.stride()[:2], terms.shape[2],
            float(cap) or None, *mask,
        )  # fmt: skip
        self.constants = {
            "HEADS": heads, "GROUP": group, "SIZE": size,
            "LANES": max(16, triton.next_power_of_2(size)), "MOVES": routing.rates is not None,
            "TYPED": terms.shape[2] > 0, "DROPS": mask.threshold > 0, "PRECISION": precision(k),
        }  # fmt: skip

    def __call__(self, which: tl.constexpr, *tensors: Tensor) -> None:
        given, grid = (
            (*tensors, *[None] * (7 - len(tensors))),
            -(-self.shape.numel() // PAIRS.value),
        )
        with torch.cuda.device_of(tensors[0]):
            routed[(grid,)](*self.arguments, *given, PASS=which.value, **self.constants)


class TritonRouted(torch.autograd.Function):
    """Keeps the choice, and sorts its pairs again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        terms: Tensor,
        routes: Routes,
        chosen: Tensor,
        mask: DropoutMask,
        cap: float,
    ) -> Tensor:
        launch, out = (
            Launcher((q, k, v, terms), routes, chosen, mask, cap),
            terms.new_zeros(q.shape),
        )
        launch(WEIGH, of_pairs := out.new_full(launch.shape, -torch.inf))
        launch(MIX, log_sums := of_pairs.logsumexp(2), out)
        out = out.to(q.dtype)
        ctx.save_for_backward(chosen, log_sums, out, q, k, v, terms)
        ctx.routes, ctx.settings = routes, (mask, cap)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chosen, log_sums, out, *tensors = ctx.saved_tensors
        dq, *others = (log_sums.new_zeros(x.shape) for x in tensors)
        means, launch = (
            (grad.float() * out).sum(2),
            Launcher(tensors, ctx.routes, chosen, *ctx.settings),
        )
        launch(BACKWARD, log_sums, dq, grad.contiguous(), means.contiguous(), *others)
        return dq, *others, None, None, None, None
