"""How each head of a query chooses the far spans that it reads, on `graph=routed`.

A span's keys are pooled into one key and a spread, from which a router picks. The first span is
always read, as much attention rests there, and in an encoder so is the last.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph.errors import UserError
from mtgraph.graphs.routes import MOVED_TO, NEAR, NEAR_STOP, SEEN_STOP, SPAN, Routes, Text
from mtgraph.targets import Target, reported

# The scores that exist at once: what a CPU's cache holds, or enough to fill a GPU.
CPU_SCORES, DEVICE_SCORES = 2**20, 2**27


class Pooled(NamedTuple):
    """Each is [heads of the keys, spans, D]. moved: the keys as they lie for `moved_to`."""

    keys: Tensor
    spreads: Tensor
    moved: Tensor
    moved_to: int = 0


def best_spans(
    queries: Tensor, keys: Tensor, spreads: Tensor, allowed: Tensor, count: int
) -> Tensor:
    """Our router. Its score is halfway between a span's mean score and a bound on its best.

    queries: [heads of the keys, rows, D]. keys, spreads: [heads of the keys, spans, D].
    allowed: bool [rows, spans]. Returns [heads of the keys, rows, count], with -1 for none.
    """
    scores = (queries @ keys.mT).baddbmm_(queries.abs(), spreads.mT)
    if scores.is_cpu:
        from mtgraph.kernels.cpu.routed import best

        return best(scores, allowed, count)
    top = scores.masked_fill_(~allowed, -torch.inf).topk(count, sorted=False)
    return top.indices.where(top.values > -torch.inf, -1)


def pool(keys: Tensor) -> tuple[Tensor, Tensor]:
    """[spans * SPAN, heads, D] -> a key and a spread, each [heads, spans, D].

    The mean alone hides the one key that matches. The least and the greatest of each number bound
    its score (Tang et al. 2024), but that bound alone prefers spans whose keys merely differ.
    """
    keys = keys.float().unflatten(0, (-1, SPAN))
    low, high = keys.amin(1), keys.amax(1)
    pooled = keys.mean(1) / 2 + (low + high) / 4, (high - low) / 4
    return pooled[0].transpose(0, 1), pooled[1].transpose(0, 1)


@torch.no_grad()
def choose(queries: Tensor, keys: Tensor, routes: Routes) -> Tensor:
    """The far spans that each head of each query reads: [H, Q, 2 + count]. -1 is none."""
    (count, heads, _), routing, table = queries.shape, routes.routing, routes.table
    lasts = (table[:, SEEN_STOP] - 1) // SPAN
    has_choice = (table[:, NEAR] > 0) | (table[:, NEAR_STOP] <= lasts)
    width = (2 + routing.count) * bool(routes.texts and has_choice.any())
    kind = torch.int16 if lasts.max() < 2**15 else torch.int32  # Training keeps the choice.
    chosen = torch.full((heads, count, width), -1, dtype=kind, device=queries.device)
    if not width:
        return chosen
    near, near_stop = routes.reads[:, NEAR, None], routes.reads[:, NEAR_STOP, None]
    last = (routes.reads[:, SEEN_STOP, None] - 1) // SPAN
    if routes.reads_first:
        chosen[..., :1], chosen[..., 1:2] = near.clamp(max=1) - 1, last.where(near_stop <= last, -1)
    router = partial(_own_choice, routing.router) if routing.router else best_spans
    for text in routes.texts if routes.reads_chosen else ():
        choosers = text.rows.start + np.flatnonzero(has_choice[text.rows])
        if not len(choosers):
            continue
        pooled, first, stop = _pooled(keys, routes.slots, text), choosers[0], choosers[-1] + 1
        step = (CPU_SCORES if queries.is_cpu else DEVICE_SCORES) // (heads * text.spans)
        borders = first + 1 + np.flatnonzero(np.diff(table[first:stop, MOVED_TO]))
        for start, end in pairwise(sorted({*range(first, stop, max(step, 64)), *borders, stop})):
            rows, spans = slice(start, end), min(text.spans, lasts[start:end].max())
            if (moved_to := max(0, table[start, MOVED_TO])) != pooled.moved_to:
                pooled = _moved(pooled, routes, moved_to)
            each = torch.arange(spans, dtype=torch.int32, device=queries.device)
            allowed = (each < near[rows]) | ((each >= near_stop[rows]) & (each < last[rows]))
            allowed[:, 0] = False
            own = queries[rows].transpose(0, 1).float().reshape(keys.shape[1], -1, keys.shape[2])
            given = pooled.moved[:, :spans], pooled.spreads[:, :spans]
            picks = router(own, *given, allowed.repeat(heads // len(own), 1), routing.count)
            chosen[:, rows, 2 : 2 + picks.shape[2]] = picks.reshape(heads, end - start, -1)
        if text.pooled is not None:
            text.pooled[keys] = pooled
    return chosen


def _pooled(keys: Tensor, slots: Tensor, text: Text) -> Pooled:
    known = None if text.pooled is None else text.pooled.get(keys)
    done = known.keys.shape[1] if known else 0
    if known and done >= text.spans:
        return known
    both = pool(keys[slots[text.place + done * SPAN : text.place + text.spans * SPAN]])
    old = known[:2] if known else [x[:, :0] for x in both]
    pooled, spreads = (torch.cat(pair, 1) for pair in zip(old, both, strict=True))
    return Pooled(pooled, spreads, pooled)


def _moved(pooled: Pooled, routes: Routes, moved_to: int) -> Pooled:
    """The spreads stay: a pair that turns fast has the same spread in each direction."""
    keys = pooled.keys
    chunks = torch.arange(keys.shape[1], device=keys.device) * SPAN // routes.routing.chunk
    moved = routes.moved(keys, (moved_to - chunks).clamp(min=0))
    return pooled._replace(moved=moved, moved_to=moved_to)


def _own_choice(
    router: Target, queries: Tensor, keys: Tensor, spreads: Tensor, allowed: Tensor, count: int
) -> Tensor:
    """What a user's router picks, less what is not allowed or comes twice."""
    with reported(router):
        picks = router(queries=queries, keys=keys, spreads=spreads, allowed=allowed, count=count)
    shape = list(queries.shape[:2])
    is_index = isinstance(picks, Tensor) and picks.dtype in (torch.int32, torch.int64)
    if not (is_index and list(picks.shape[:-1]) == shape and picks.shape[-1] <= count):
        raise UserError(
            f"{router} must return the numbers of up to `count` spans for each head and query. "
            f"Here that is an integer tensor of the shape {[*shape, count]}."
        )
    picks = picks.long().sort().values
    inside = picks.clamp(0, allowed.shape[1] - 1)
    is_new = picks.diff(prepend=picks[..., :1] - 1) > 0
    is_allowed = allowed.expand(len(picks), -1, -1).gather(2, inside)
    return picks.where(is_allowed & is_new & (picks == inside), -1)


def check_router(router: Target, size: int, count: int) -> None:
    """Refuse a router that would let a later token, or the batch, change what a query reads."""
    spans, random = 4 * count + 8, torch.Generator().manual_seed(0)
    queries, keys, spreads = torch.randn(3, 2, 2 * spans, size, generator=random)
    each = torch.arange(2 * spans)
    allowed = (each > 0) & (each < torch.tensor([spans] * 4 + [2 * spans] * 4)[:, None])
    keys[:, spans:] *= 5
    whole = _own_choice(router, queries[:, :8], keys, spreads.abs(), allowed, count)
    pooled = keys[:, :spans], spreads[:, :spans].abs()
    alone = _own_choice(router, queries[:, :3], *pooled, allowed[:3, :spans], count)
    sets = [[{*row} - {-1} for row in x[:, :3].flatten(0, 1).tolist()] for x in (whole, alone)]
    if sets[0] != sets[1]:
        raise UserError(
            f"{router} chooses other spans when there are more queries and later spans, so a model "
            "would see its future. Let a row depend on its own query and allowed spans alone."
        )
