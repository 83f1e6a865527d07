"""Which windows make up each step: a pure function of the data, the settings and the epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from mtgraph.data.store import Split
from mtgraph.data.windows import window_spans


@dataclass
class Step:
    """`micro_batches` are [windows, 2] spans. `target_tokens` counts one EOS a sentence."""

    micro_batches: list[np.ndarray]
    target_tokens: int


class BatchPlan:
    """Steps are random samples of windows: packed tokens need no bucketing by length.

    What a step holds does not depend on `micro_batch_tokens`. Only a window that is over a
    budget by itself exceeds it.
    """

    def __init__(
        self, split: Split, context: int, batch_tokens: int, micro_batch_tokens: int, seed: int
    ) -> None:
        self.spans, self.sizes = _sized_windows(split, context)
        self.batch_tokens = batch_tokens
        self.micro_batch_tokens = micro_batch_tokens
        self.seed = seed

    def epoch(self, number: int) -> Sequence[Step]:
        order = np.random.default_rng([self.seed % 2**64, number]).permutation(len(self.sizes))
        return _Epoch(self, order, _cut(self.sizes[order], self.batch_tokens))


@dataclass
class _Epoch(Sequence[Step]):
    """Builds each step when it is asked for."""

    plan: BatchPlan
    order: np.ndarray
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
        windows = self.order[self.cuts[index] : self.cuts[index + 1]]
        sizes = self.plan.sizes[windows]
        parts = _micro_batches(sizes, self.plan.micro_batch_tokens)
        return Step([self.plan.spans[windows[part]] for part in parts], int(sizes.sum()))


def evaluation_batches(split: Split, context: int, tokens: int) -> list[np.ndarray]:
    """Every window once, in batches of similar lengths and at most `tokens` target tokens."""
    spans, sizes = _sized_windows(split, context)
    order = np.argsort(sizes, kind="stable")
    return np.split(spans[order], _cut(sizes[order], tokens)[1:])[:-1]


def _sized_windows(split: Split, context: int) -> tuple[np.ndarray, np.ndarray]:
    spans = window_spans(split.source.lengths, split.document_starts, context)
    offsets = np.append(0, np.cumsum(split.target.lengths + 1))
    return spans, offsets[spans[:, 1]] - offsets[spans[:, 0]]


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
    for count in range(max(1, -(-int(sizes[fitting].sum()) // budget)), len(fitting)):
        parts = _even_parts(sizes, fitting, count)
        if all(sizes[part].sum() <= budget for part in parts):
            return parts + alone
    return [order[i : i + 1] for i in range(len(order))]


def _even_parts(sizes: np.ndarray, rest: np.ndarray, count: int) -> list[np.ndarray]:
    """Cut the indices `rest`, which ascend in size, into at most `count` parts."""
    parts = []
    while count > 1 and len(rest) > 1:
        loads = np.cumsum(sizes[rest])
        share = -(-loads[-1] // count)
        taken = max(1, int(loads.searchsorted(share, side="right")))
        part, rest = rest[:taken].copy(), rest[taken:].copy()
        _trade(sizes, part, rest, gap=share - loads[taken - 1])
        parts.append(part)
        count -= 1
    return [*parts, rest]


def _trade(sizes: np.ndarray, part: np.ndarray, rest: np.ndarray, gap: int) -> None:
    """Swap windows of `part` for longer ones, in place. With a gap, a full step needs a stub."""
    while gap > 0:
        longer = sizes[rest].searchsorted(sizes[part] + gap, side="right") - 1
        gains = np.where(longer >= 0, sizes[rest[longer]] - sizes[part], 0)
        best = len(part) - 1 - int(gains[::-1].argmax())
        if gains[best] <= 0:
            return
        part[best], rest[longer[best]] = rest[longer[best]], part[best]
        rest[:] = rest[np.argsort(sizes[rest], kind="stable")]
        gap -= gains[best]
