"""Which windows make up each step: a pure function of the data, the settings and the epoch."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import numpy as np

from mtgraph.data.store import Split
from mtgraph.data.windows import window_ranges

_REACH = 32  # numbers of micro-batches that are tried one by one


@dataclass
class Step:
    """The data of one update.

    Each micro-batch is [windows, 3] of (first, start, stop) sentences. `target_tokens` counts one
    EOS a sentence, and no sentence that is only context.
    """

    micro_batches: list[np.ndarray]
    target_tokens: int


@dataclass
class BatchPlan:
    """The steps of every epoch, each a random sample of windows.

    Packed tokens need no bucketing by length. What a step holds does not depend on
    `micro_batch_tokens`. Only a window that is over a budget by itself exceeds it.

    min_context: each epoch draws the windows' sizes anew, from this up to `context`.
    sentence_share: each epoch also has this share of the sentences alone, drawn anew.

    An epoch takes each part of the split as often as its `passes` say.
    """

    split: Split
    context: int
    batch_tokens: int
    micro_batch_tokens: int
    seed: int
    overlap: float = 0.0
    min_context: int | None = None
    sentence_share: float = 0.0

    def __post_init__(self) -> None:
        self.offsets = _target_offsets(self.split)

    def epoch(self, number: int) -> Sequence[Step]:
        random = np.random.default_rng([self.seed % 2**64, number])
        spans = self._windows(random)
        if any(part.passes != 1 for part in self.split.parts):
            spans = spans.repeat(self._copies(spans, number), axis=0)
        spans = spans[random.permutation(len(spans))]
        sizes = self.offsets[spans[:, 2]] - self.offsets[spans[:, 0]]
        return _Epoch(self, spans, sizes, _cut(sizes, self.batch_tokens))

    def _windows(self, random: np.random.Generator) -> np.ndarray:
        split, context = self.split, self.context
        sizes: int | np.ndarray = context
        if self.min_context and self.min_context < context:
            # Short windows are drawn more often, so that each doubling gets as much of the text.
            sizes = (1 / random.uniform(1 / context, 1 / self.min_context, len(split))).astype(int)
        spans = window_ranges(split.source.lengths, split.document_starts, sizes, self.overlap)
        if context and self.sentence_share:
            alone = np.flatnonzero(random.random(len(split)) < self.sentence_share)
            spans = np.concatenate([spans, np.stack([alone, alone, alone + 1], axis=1)])
        return spans

    def _copies(self, spans: np.ndarray, epoch: int) -> np.ndarray:
        """How often this epoch holds each window: [windows].

        A part is an endless row of shuffled passes, of which each epoch takes the next stretch.
        So all of a large corpus is seen before any of it comes again.
        """
        copies, by_line = np.zeros(len(spans), np.int64), np.argsort(spans[:, 1], kind="stable")
        stops = spans[by_line, 1].searchsorted([part.lines.stop for part in self.split.parts])
        for number, own in enumerate(np.split(by_line, stops)[:-1]):
            # What has been drawn by the end of this epoch, less what had been by its start.
            for sign, epochs in ((1, epoch + 1), (-1, epoch)) if len(own) else ():
                drawn = round(epochs * self.split.parts[number].passes * len(own))
                whole, rest = divmod(drawn, len(own))
                random = np.random.default_rng([self.seed % 2**64, whole, number + 1])
                copies[own] += sign * whole
                copies[random.permutation(own)[:rest]] += sign
        return copies


@dataclass
class _Epoch(Sequence[Step]):
    """The steps of one epoch, each built when it is asked for."""

    plan: BatchPlan
    spans: np.ndarray
    sizes: np.ndarray
    cuts: list[int]

    def __len__(self) -> int:
        return len(self.cuts) - 1

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        windows = slice(self.cuts[index], self.cuts[index + 1])
        spans, offsets = self.spans[windows], self.plan.offsets
        parts = _micro_batches(self.sizes[windows], self.plan.micro_batch_tokens)
        new_tokens = offsets[spans[:, 2]] - offsets[spans[:, 1]]
        return Step([spans[part] for part in parts], int(new_tokens.sum()))


def evaluation_batches(
    split: Split, context: int, tokens: int, overlap: float = 0.0
) -> list[np.ndarray]:
    """Every window once, in batches of similar lengths and at most `tokens` target tokens."""
    spans = window_ranges(split.source.lengths, split.document_starts, context, overlap)
    offsets = _target_offsets(split)
    sizes = offsets[spans[:, 2]] - offsets[spans[:, 0]]
    order = np.argsort(sizes, kind="stable")
    return np.split(spans[order], _cut(sizes[order], tokens)[1:])[:-1]


def _target_offsets(split: Split) -> np.ndarray:
    return np.append(0, np.cumsum(split.target.lengths + 1))


def budget_cuts(sizes: Sequence[int] | np.ndarray, budget: int) -> list[int]:
    """Bounds of consecutive groups that fill `budget`. An item over it is a group by itself."""
    offsets = np.append(0, np.cumsum(sizes))
    cuts = [0]
    while cuts[-1] < len(sizes):
        fitting = int(offsets.searchsorted(offsets[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts


def _cut(sizes: np.ndarray, budget: int) -> list[int]:
    """Like `budget_cuts`, but the last two groups share their load: a tiny batch is noisy."""
    cuts = budget_cuts(sizes, budget)
    if len(cuts) > 2:
        offsets = np.append(0, np.cumsum(sizes))
        middle = int(offsets.searchsorted((offsets[cuts[-3]] + offsets[-1]) / 2))
        cuts[-2] = min(cuts[-2], middle)
    return cuts


def _micro_batches(sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Indices of `sizes`, in few parts of near-equal load and of similar lengths."""
    order = np.argsort(sizes, kind="stable")
    fitting, oversized = order[sizes[order] <= budget], order[sizes[order] > budget]
    alone = [oversized[i : i + 1] for i in range(len(oversized))]
    ascending = sizes[fitting].tolist()
    least = max(1, -(-sum(ascending) // budget))
    cut = lru_cache(1)(lambda count: _even_parts(ascending, count, budget))
    count = _fewest(lambda count: bool(cut(count)), least, len(fitting))
    if count >= len(fitting):
        return [order[i : i + 1] for i in range(len(order))]
    return [fitting[part] for part in cut(count) or []] + alone


def _fewest(fits: Callable[[int], bool], least: int, most: int) -> int:
    """The first count from `least` that fits, or else `most`.

    A try takes linear time, and long windows can need half as many parts again as `least`. So
    beyond the first few counts, we stride and bisect. Near the answer, a count may fail though a
    smaller one fits, so the search ends only below a long row of failures.
    """
    near = min(least + _REACH, most)
    tried = [*range(least, near), *range(near, most, max(1, (most - near) // _REACH))]
    best = next(filter(fits, tried), most)
    failed = max((count for count in tried if count < best), default=best - 1)
    while best - failed > 1:
        middle = (failed + best) // 2
        failed, best = (failed, middle) if fits(middle) else (middle, best)
    count = best
    while (count := count - 1) >= max(near, best - _REACH):
        best = count if fits(count) else best
    return best


def _even_parts(ascending: list[int], count: int, budget: int) -> list[list[int]] | None:
    """Positions in `ascending`, in at most `count` parts. None if one would exceed `budget`.

    Each part takes the shortest windows that are left, up to its share of the load. It then swaps
    some for longer ones to fill that share, or else the last part would overflow.
    """
    sizes, places = list(ascending), list(range(len(ascending)))
    parts, start, left = [], 0, sum(sizes)
    while count > 1 and len(sizes) - start > 1:
        share = -(-left // count)
        if share > budget:
            return None
        stop, gap = start + 1, share - sizes[start]
        while sizes[stop] <= gap:
            stop, gap = stop + 1, gap - sizes[stop]
        while gap > 0:
            gain = ours = theirs = 0
            for own in range(start, stop):
                other = bisect_right(sizes, sizes[own] + gap, stop) - 1
                if other >= stop and sizes[other] - sizes[own] >= gain:
                    gain, ours, theirs = sizes[other] - sizes[own], own, other
            if not gain:
                break
            slot = bisect_right(sizes, sizes[ours], stop)  # which keeps the rest ascending
            for values in (sizes, places):
                values[ours], returned = values.pop(theirs), values[ours]
                values.insert(slot, returned)
            gap -= gain
        parts.append(places[start:stop])
        start, left, count = stop, left - (share - gap), count - 1
    return [*parts, places[start:]] if left <= budget else None
