"""Splits made of others, without a copy of their ids: several directions, or a sample."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from mtgraph.config.directions import Direction
from mtgraph.data.store import Sentences, Split
from mtgraph.data.windows import Window
from mtgraph.errors import UserError


class JoinedSentences(Sentences):
    def __init__(self, members: Sequence[Sentences]) -> None:
        self._members = members
        self._starts = [0, *accumulate(map(len, members))]
        self.lengths = np.concatenate([member.lengths for member in members])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._members[number][index - self._starts[number]]


class JoinedSplit(Split):
    """One direction's lines after another's. Their text is in `by_direction` only."""

    def __init__(self, by_direction: dict[Direction, Split]) -> None:
        self.by_direction = by_direction
        self._members = members = list(by_direction.values())
        self._starts = [0, *accumulate(map(len, members))][:-1]
        self.source = JoinedSentences([member.source for member in members])
        self.target = JoinedSentences([member.target for member in members])
        placed = list(zip(by_direction, members, self._starts, strict=True))
        self.document_starts = np.concatenate([m.document_starts + start for _, m, start in placed])
        self.parts = [
            replace(
                part,
                name=f"{direction} {part.name}",
                lines=range(start + part.lines.start, start + part.lines.stop),
            )
            for direction, member, start in placed
            for part in member.parts
        ]
        if len({tuple(member.annotation_kinds) for member in members}) > 1:
            raise UserError("The directions differ in their annotations. Annotate all alike.")
        self.annotation_kinds = members[0].annotation_kinds

    def windows(self, spans: np.ndarray) -> list[Window]:
        spans = np.asarray(spans).reshape(-1, 3)
        owners = np.searchsorted(self._starts, spans[:, 0], side="right") - 1
        found = {
            number: iter(
                self._members[number].windows(spans[owners == number] - self._starts[number])
            )
            for number in set(owners.tolist())
        }
        return [next(found[number]) for number in owners.tolist()]


class SampledSentences(Sentences):
    def __init__(self, whole: Sentences, lines: np.ndarray) -> None:
        self._whole, self._lines, self.lengths = whole, lines, whole.lengths[lines]

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._whole[int(self._lines[index])]


class SampledSplit(Split):
    """About `count` lines: the starts of documents that are evenly spread over the whole split."""

    def __init__(self, whole: Split, count: int) -> None:
        bounds = np.append(whole.document_starts, len(whole))
        sizes = np.diff(bounds)
        wanted = -(-count * len(sizes) // len(whole))
        chosen = np.arange(wanted) * len(sizes) // wanted
        kept = np.minimum(sizes[chosen], -(-count // wanted))
        self.document_starts = kept.cumsum() - kept
        self._lines = np.arange(kept.sum()) + np.repeat(bounds[chosen] - self.document_starts, kept)
        self._whole, self.parts, self.by_direction = whole, [], {}
        self.source = SampledSentences(whole.source, self._lines)
        self.target = SampledSentences(whole.target, self._lines)
        self.annotation_kinds = whole.annotation_kinds

    def source_text(self) -> list[str]:
        return self._of(self._whole.source_text())

    def reference_text(self) -> list[str]:
        return self._of(self._whole.reference_text())

    def reference_texts(self) -> list[list[str]]:
        return list(map(self._of, self._whole.reference_texts()))

    def windows(self, spans: np.ndarray) -> list[Window]:
        spans = np.asarray(spans).reshape(-1, 3)
        return self._whole.windows(spans - spans[:, :1] + self._lines[spans[:, :1]])

    def _of(self, texts: list[str]) -> list[str]:
        return [texts[line] for line in self._lines]


def sampled(split: Split, count: int | None) -> Split:
    """About `count` lines of each direction. None is all."""
    if count and split.by_direction:
        return JoinedSplit({key: sampled(own, count) for key, own in split.by_direction.items()})
    return SampledSplit(split, count) if count and count < len(split) else split
