"""Arcs between words, such as a dependency tree's, on their way from a corpus to a graph.

They are kept in character offsets, which hold under any tokenizer and any choice of windows.
`token_arcs` turns them into token positions, once a window is known.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TREES, EDGES = "trees", "edges"  # the kinds of annotation: syntax, and any other links
_LINE = 2**32  # more than the characters of any line, so that one number can say line and offset


class Arc(NamedTuple):
    """A labelled link to the word at `line[start:stop]` from its head, `head_shift` lines on."""

    head_shift: int
    head_start: int
    head_stop: int
    start: int
    stop: int
    label: str


class Word(NamedTuple):
    """A node of a tree. `start` and `stop` count in `letters_of` its line. `head` is an index."""

    start: int
    stop: int
    head: int
    label: str


class AnnotatedLine(str):
    """A line of text with the arcs that end in it. It passes through any code that takes a line.

    number: its place in its file, from 1, by which arcs from other lines find it.
    kinds: TREES, EDGES or both. A line may have been searched for edges, and have none.
    """

    arcs: tuple[Arc, ...]
    number: int
    kinds: frozenset[str]
    sent_id: str | None = None  # its name in CoNLL-U

    def __new__(
        cls, text: str, arcs: Iterable[Arc] = (), number: int = 0, kinds: Iterable[str] = ()
    ) -> "AnnotatedLine":
        line = super().__new__(cls, text)
        line.arcs, line.number, line.kinds = tuple(arcs), number, frozenset(kinds)
        return line


def kinds_of(line: str) -> frozenset[str]:
    return line.kinds if isinstance(line, AnnotatedLine) else frozenset()


def annotate(line: str, kind: str, arcs: Iterable[Arc], number: int = 0) -> AnnotatedLine:
    """The line with these arcs added to any that it has."""
    old = line if isinstance(line, AnnotatedLine) else AnnotatedLine(line)
    new = AnnotatedLine(line, (*old.arcs, *arcs), number or old.number, {*old.kinds, kind})
    new.sent_id = old.sent_id
    return new


def letters_of(text: str) -> str:
    """What a text and a parser's words agree on: no spaces, and accents as separate characters."""
    return unicodedata.normalize("NFD", "".join(text.split()))


def letter_places(text: str) -> list[int]:
    """For each of `letters_of(text)`, its character in the text."""
    return [
        place
        for place, character in enumerate(text)
        if not character.isspace()
        for _ in unicodedata.normalize("NFD", character)
    ]


def tree_arcs(words: Sequence[Word], line: str) -> list[Arc]:
    """An arc to each word from its head. The root's comes from itself."""
    places = letter_places(line)
    spans = [(places[w.start], places[w.stop - 1] + 1) if w.stop > w.start else () for w in words]
    return [
        Arc(0, *head, *own, "root" if word.head == index else word.label)
        for index, word in enumerate(words)
        if (own := spans[index]) and (head := spans[word.head])
    ]


@dataclass(frozen=True)
class Annotation:
    """The arcs of one encoded sentence, and where its tokens stand in its line.

    offsets: [tokens, 2], the first and stop character of each token.
    arcs: [arcs, 5], the numbers of each `Arc`. continues: it is a later piece of a cut line.
    """

    number: int
    offsets: np.ndarray
    arcs: np.ndarray
    labels: Sequence[str]
    continues: bool = False

    @staticmethod
    def of(line: str, offsets: np.ndarray) -> "Annotation":
        line = line if isinstance(line, AnnotatedLine) else AnnotatedLine(line)
        arcs = np.array([arc[:-1] for arc in line.arcs], np.int64).reshape(-1, 5)
        return Annotation(line.number, offsets, arcs, [arc.label for arc in line.arcs])

    def cut(self, lengths: Sequence[int]) -> list["Annotation"]:
        """One for each piece of these many tokens. An arc goes with its dependent's first token."""
        stops = np.cumsum(lengths)
        first_tokens = self.offsets[:, 1].searchsorted(self.arcs[:, 3], "right")
        owners = stops.searchsorted(first_tokens, "right")
        order = owners.argsort(kind="stable")
        groups = np.split(order, owners[order].searchsorted(np.arange(1, len(stops))))
        return [
            Annotation(self.number, offsets, self.arcs[own], [self.labels[i] for i in own], n > 0)
            for n, (offsets, own) in enumerate(
                zip(np.split(self.offsets, stops[:-1]), groups, strict=True)
            )
        ]


class Arcs(NamedTuple):
    """Arcs in token positions, as a graph gets them.

    heads, dependents: [arcs, 2], the first and stop token of the word at each end.
    The root of a tree is its own head, with the label "root".
    """

    heads: np.ndarray
    dependents: np.ndarray
    labels: list[str]


def token_arcs(windows: Sequence[Sequence[Annotation]], starts: Sequence[int] | np.ndarray) -> Arcs:
    """The arcs of all `windows`. `starts` has the position of each sentence's first own token.

    A word has every token that spells a part of it. An arc with an end outside its window is left
    out, as is one whose word the tokenizer has dropped.
    """
    sentences = [sentence for window in windows for sentence in window]
    # The same line may come several times, so each time it gets a place of its own.
    places = np.cumsum([n == 0 or not s.continues for w in windows for n, s in enumerate(w)])
    lengths, counts = [len(s.offsets) for s in sentences], [len(s.arcs) for s in sentences]
    tokens = (
        np.concatenate([s.offsets for s in sentences]) + _LINE * places.repeat(lengths)[:, None]
    )
    arcs = np.concatenate([s.arcs for s in sentences])

    lines = places.repeat(counts)[:, None].repeat(2, axis=1)  # of the head and of the dependent
    if len(far := np.flatnonzero(arcs[:, 0])):
        names = [(index, s.number) for index, window in enumerate(windows) for s in window]
        place_of = dict(zip(names, places.tolist(), strict=True))
        wanted = np.repeat(names, counts, axis=0)[far]
        wanted[:, 1] += arcs[far, 0]
        lines[far, 0] = [place_of.get((index, number), -1) for index, number in wanted.tolist()]
    first = tokens[:, 1].searchsorted(_LINE * lines + arcs[:, 1::2], "right")
    stop = tokens[:, 0].searchsorted(_LINE * lines + arcs[:, 2::2], "left")
    kept = np.flatnonzero((first < stop).all(axis=1))

    before = np.cumsum(lengths) - lengths
    positions = np.arange(len(tokens)) + (np.asarray(starts, np.int64) - before).repeat(lengths)
    words = np.stack([positions[first[kept]], positions[stop[kept] - 1] + 1], axis=2)
    labels = [label for sentence in sentences for label in sentence.labels]
    return Arcs(words[:, 0], words[:, 1], [labels[index] for index in kept.tolist()])
