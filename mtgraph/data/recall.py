"""Windows that are chosen: a sentence after the pairs most like it, laid side by side.

the pairs just before it, ..., its second best match, its best match, the sentence itself
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtgraph.config.directions import Direction
from mtgraph.config.model import BEFORE, MATCHES, RECALL, THRESHOLD
from mtgraph.data.joined import JoinedSplit
from mtgraph.data.prepare import PreparedData
from mtgraph.data.store import Split
from mtgraph.data.translation_memory import CANDIDATES, Ids, Memory, as_key, bigrams, indexed
from mtgraph.data.windows import Window

SURPLUS_WEIGHT = 0.25  # What a match has too much counts less than what it lacks.
UNTAUGHT_THRESHOLD = 0.3  # On other graphs, whose models have not learnt to ignore a weak match.
MENTIONS = 8  # A bigram finds only this many of its last sentences, which keeps the time linear.


class Match(NamedTuple):
    """A pair that a sentence reads, by its place in the memory or else in the document."""

    similarity: float
    is_remembered: bool
    number: int


def similarity(own: set[str], other: set[str]) -> float:
    """Tversky's index of a sentence's bigrams and another's: 0 for none in common, 1 for all."""
    size = (1 - SURPLUS_WEIGHT) * len(own) + SURPLUS_WEIGHT * len(other)
    return len(own & other) / size if size else 0.0


@dataclass(frozen=True)
class Recall:
    """The settings of `graph=recall`, and the memory if there is one."""

    matches: int = MATCHES
    threshold: float = THRESHOLD
    before: int = BEFORE
    memory: Memory | None = None

    @classmethod
    def of(cls, graph: Mapping[str, Any], memory: Memory | None = None) -> "Recall":
        if graph["_target_"] != RECALL:
            return cls(threshold=UNTAUGHT_THRESHOLD, memory=memory)
        return cls(graph["matches"], graph["threshold"], graph["before"], memory)

    def of_document(
        self, sources: Sequence[Ids], reach: int | None = None
    ) -> Iterator[list[Match]]:
        """What each sentence reads, in order. reach: none of its document from farther back."""
        grams = list(map(bigrams, sources))
        mentions: dict[str, list[int]] = defaultdict(list)
        for number, source in enumerate(sources):
            first = 0 if reach is None else max(0, number - reach)
            near = max(first, number - self.before)
            shared = Counter(n for gram in grams[number] for n in mentions[gram][-MENTIONS:])
            ranked = sorted((count, n) for n, count in shared.items() if first <= n < near)
            earlier = {n: grams[n] for _, n in ranked[-CANDIDATES:]}
            yield self.choose(source, {n: grams[n] for n in range(near, number)}, earlier)
            for gram in grams[number]:
                mentions[gram].append(number)

    def choose(
        self,
        source: Ids,
        near: dict[int, set[str]],
        earlier: dict[int, set[str]],
        is_in_memory: bool = False,
    ) -> list[Match]:
        """All of `near`, then matches. Each adds the most to those that are better than it.

        near, earlier: the bigrams of sentences of its document, by their number.
        is_in_memory: as in training. It then retrieves no pair that has the same source.
        """
        own = bigrams(source)
        pool = {Match(similarity(own, other), False, n): other for n, other in earlier.items()}
        for n, ids in self.memory.search(source).items() if self.memory else ():
            match = Match(similarity(own, other := bigrams(ids)), True, n)
            is_itself = is_in_memory and as_key(ids) == as_key(source)
            if match.similarity >= self.threshold and not is_itself:
                pool[match] = other
        chosen: list[Match] = []
        left = set(own)
        while pool and len(chosen) < self.matches:
            shares = {m: len(left & other) / len(own & other) for m, other in pool.items()}
            best = max(pool, key=lambda match: (match.similarity * shares[match], match))
            if not shares[best]:
                break
            chosen.insert(0, best)
            left -= pool.pop(best)
        return [Match(similarity(own, other), False, n) for n, other in near.items()] + chosen


class RecalledSplit(Split):
    """A split whose windows are single lines, each after what it recalls.

    Every other line goes without the pairs before it, as in a text that marks no documents.
    """

    def __init__(self, whole: Split, recall: Recall) -> None:
        vars(self).update(vars(whole))
        self._whole, self.recall = whole, recall

    def windows(self, spans: np.ndarray) -> list[Window]:
        assert self.recall.memory
        pairs, starts, windows = self.recall.memory.pairs, self.document_starts, []
        for line, alone in zip(spans[:, 1].tolist(), self._whole.windows(spans), strict=True):
            opening = int(starts[starts.searchsorted(line, "right") - 1])
            first = max(opening, line - self.recall.before * (line % 2))
            near = {n: bigrams(self.source[n]) for n in range(first, line)}
            read = self.recall.choose(self.source[line], near, {}, pairs is self._whole)
            owners = [(pairs if match.is_remembered else self, match.number) for match in read]
            source = [split.source[n] for split, n in owners] + alone.source
            target = [split.target[n] for split, n in owners] + alone.target
            windows.append(replace(alone, source=source, target=target, context=len(read)))
        return windows


def with_recall(
    data: PreparedData, recall: Recall, directions: Sequence[Direction], cache_dir: Path
) -> tuple[PreparedData, dict[Direction, Memory]]:
    """The data with recalled windows, and each direction's memory, which is its training set."""
    memories, train, dev = {}, dict[Direction, Split](), dict[Direction, Split]()
    for direction, own in (data.by_direction or {directions[0]: data}).items():
        memories[direction] = memory = indexed(own.train, own.fingerprint, cache_dir.expanduser())
        train[direction] = RecalledSplit(own.train, replace(recall, memory=memory))
        unseen = memory.without(own.dev.target[n] for n in range(len(own.dev)))
        dev[direction] = RecalledSplit(own.dev, replace(recall, memory=unseen))
    if data.by_direction:
        return replace(data, train=JoinedSplit(train), dev=JoinedSplit(dev)), memories
    return replace(data, train=train[directions[0]], dev=dev[directions[0]]), memories
