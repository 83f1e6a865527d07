"""Attention on the spans that `routing` has chosen: by a fused kernel, or on their listed edges."""

import logging
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import dispatch
from mtgraph.attention.routing import choose
from mtgraph.attention.scatter import widened
from mtgraph.attention.trial import Call
from mtgraph.graphs.edges import Edges
from mtgraph.graphs.routes import (
    MOVED_TO,
    PLACE,
    POSITION,
    SEEN,
    SEEN_STOP,
    SPAN,
    Routes,
    Routing,
)
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.triton.trial import compare, error_of, is_interpreted

KERNELS = {"numba": "mtgraph.kernels.cpu.routed", "tiles": "mtgraph.kernels.triton.routed"}
LISTED_NUMBERS = 2**24  # Of the keys that are gathered at once, where edges are listed.

logger = logging.getLogger(__name__)


class Listed(NamedTuple):
    """Edges of one head, into each head of some queries, from keys that are gathered for each.

    queries: [H * rows, 1, D]. keys: [E, 1, D], as they are moved.
    sources, key_heads, types: [E], where the key came from, and its `distance_types`.
    is_chosen: [E], the router picked it.
    """

    queries: Tensor
    keys: Tensor
    edges: Edges
    sources: Tensor
    key_heads: Tensor
    types: Tensor
    is_chosen: Tensor


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    routes: Routes,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    backend: str,
    cap: float,
) -> Tensor:
    call = Call.of(queries, keys, values, routes, relative, bias, dropout, cap)
    terms, chosen = terms_of(queries, routes, relative, bias), choose(queries, keys, routes)
    call, moves = call._replace(bias=terms.shape[2] > 0), routes.routing.rates is not None
    name = dispatch.used(_backend(backend, call, moves))
    if values.requires_grad and keys.is_contiguous():
        values = values.contiguous()  # A view would keep the unrotated queries and keys alive.
    inputs, mask = (queries, keys, values, terms, routes, chosen), DropoutMask.draw(dropout)
    if name in KERNELS:
        return import_module(KERNELS[name]).attend(*inputs, mask, cap)
    return on_edges(name, *inputs, mask, cap)


def terms_of(
    queries: Tensor, routes: Routes, relative: Tensor | None, bias: Tensor | None
) -> Tensor:
    """What an edge adds to each head's score: [Q, H, types], with no types if that is nothing."""
    parts = [x for x in (bias if bias is None else bias.T, routes.penalties) if x is not None]
    if relative is not None:
        parts.append(widened(queries) @ widened(relative).T * queries.shape[2] ** -0.5)
    if not parts:
        return widened(queries.new_empty(*queries.shape[:2], 0))
    return widened(sum(parts[1:], parts[0])).contiguous().expand(*queries.shape[:2], -1)


def listed(
    queries: Tensor, keys: Tensor, terms: Tensor, routes: Routes, chosen: Tensor, rows: Tensor
) -> Listed:
    """The edges into these queries. This is the definition that the kernels must equal."""
    spans, reads, routing = routes.listed(chosen, rows), routes.reads[rows].long(), routes.routing
    positions = spans[..., None] * SPAN + torch.arange(SPAN, device=spans.device)
    is_seen = positions >= reads[:, SEEN, None, None]
    is_seen &= positions < reads[:, SEEN_STOP, None, None]
    heads, readers, ranks, _ = is_seen.nonzero().T
    positions, reads, is_far = positions[is_seen], reads[readers], ranks < chosen.shape[2]
    sources = routes.slots[reads[:, PLACE] + positions].long()
    key_heads = heads * keys.shape[1] // len(spans)
    gathered = widened(keys[sources, key_heads])
    if routing.rates is not None:
        shifts = (reads[:, MOVED_TO] - positions // routing.chunk).clamp(min=0) * is_far
        gathered = routes.moved(gathered, shifts)
    distances = (reads[:, POSITION] - positions).clamp(-routing.max_distance, routing.max_distance)
    types = 2 * distances.abs() - (distances > 0).long()
    added = terms[rows][readers, heads, types] if terms.shape[2] else None
    offsets = functional.pad(is_seen.sum((2, 3)).flatten().cumsum(0), (1, 0))
    each = torch.arange(len(sources), device=spans.device)
    edges = Edges(offsets.int(), each.int(), log_sizes=added)
    own = queries[rows].transpose(0, 1).flatten(0, 1)[:, None]
    return Listed(own, gathered[:, None], edges, sources, key_heads, types, is_far & (ranks >= 2))


def on_edges(
    backend: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    terms: Tensor,
    routes: Routes,
    chosen: Tensor,
    mask: DropoutMask,
    cap: float,
) -> Tensor:
    """By a back end for edges, a few queries at a time. Backward lists the edges again."""

    def part(rows: Tensor, mask: DropoutMask) -> Tensor:
        own = listed(queries, keys, terms, routes, chosen, rows)
        gathered = values[own.sources, own.key_heads, None]
        mixed = dispatch.load(backend)(
            own.queries, own.keys, gathered, own.edges, None, None, mask, cap
        )
        return mixed.view(-1, len(rows), queries.shape[2]).transpose(0, 1)

    step = LISTED_NUMBERS // (queries[0].numel() * (chosen.shape[2] + routes.near_width) * SPAN)
    parts = torch.arange(len(queries), device=queries.device).split(max(1, step))
    masks = (mask._replace(seed=(mask.seed + n) % 2**31) for n in range(len(parts)))
    pairs = zip(parts, masks, strict=True)
    return torch.cat([checkpoint(part, *pair, use_reentrant=False) for pair in pairs])


def _backend(wish: str, call: Call, moves: bool) -> str:
    is_cpu = call.device.type == "cpu"
    if wish == "torch" or (wish == "dgl" and is_cpu):
        return wish
    if call.dtype == torch.float64:
        return "torch"
    if is_cpu and not (wish in ("tiles", "triton") and is_interpreted()):
        return "numba"
    # Its sums are atomic, and so come in any order.
    may_vary = is_cpu or not torch.are_deterministic_algorithms_enabled()
    return "tiles" if may_vary and _passes(call, moves) else "torch"


@cache
def _passes(call: Call, moves: bool) -> bool:
    """Whether the Triton kernel is there, compiles, and equals the CPU's."""
    if error := error_of(lambda: _check(call, moves)):
        dispatch.failures.setdefault("routed", error)
        logger.warning(
            f"The kernel for graph=routed failed its trial on {call.device} in {call.dtype} "
            f"({error}). Plain torch takes its place."
        )
    return not error


def _check(call: Call, moves: bool) -> None:
    routing, random = Routing(0, 1, 2), torch.Generator().manual_seed(0)
    routing = routing.moving(np.geomspace(1, 0.01, call.size // 2), 128) if moves else routing
    routes, shared = Routes.of_windows(routing, [[50, 20], [3]], True), call.heads // call.group
    shapes = [(heads, call.size) for heads in (call.heads, call.heads, shared, shared)]
    inputs = [
        torch.randn(73, *shape, generator=random).to(dtype)
        for shape, dtype in zip(shapes, call.dtypes, strict=False)
    ]
    inputs.append(torch.randn(73, call.heads, 5 * call.bias, generator=random))
    chosen, mask = choose(inputs[1], inputs[2], routes), DropoutMask(1, 2**29 * call.dropout, 1.0)

    def results(name: str, device: torch.device) -> list[Tensor]:
        grad, *leaves = (x.to(device).requires_grad_() for x in map(Tensor.detach, inputs))
        own = routes.to(device), chosen.to(device), mask, 1.5 * call.capped
        out = import_module(KERNELS[name]).attend(*leaves, *own)
        found = out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))
        return [x.detach().cpu().double() for x in found if x.numel()]

    compare(results("tiles", call.device), results("numba", torch.device("cpu")), call.tolerance)
