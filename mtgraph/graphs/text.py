"""The source text that a graph may read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mtgraph.data.annotations import Arcs
from mtgraph.graphs.edges import ranges
from mtgraph.graphs.words import Lexicon
from mtgraph.tokenizers.protocol import EOS, SPACE_MARK

# What a graph function may ask for. Each is None in the decoder.
TEXT_ARGUMENTS = ("tokens", "pieces", "word_starts", "annotations")


@dataclass(frozen=True)
class SourceText:
    """The encoder's input for one or more sequences, one after the other.

    ids: [tokens], with the special tokens. sequence_bounds: [sequences + 1].
    sentences: [sentences, 2], the first and stop row of each sentence without its special tokens.
    lexicon, arcs: None unless the graph needs them. The arcs are in the order of their sequences.
    """

    ids: np.ndarray
    sequence_bounds: np.ndarray
    sentences: np.ndarray
    lexicon: Lexicon | None = None
    arcs: Arcs | None = None

    @cached_property
    def is_own(self) -> np.ndarray:
        """bool [tokens]: false for what frames a sentence, such as T5's task and the end mark."""
        is_own = np.zeros(len(self.ids), dtype=bool)
        is_own[ranges(self.sentences[:, 0], np.diff(self.sentences).ravel())] = True
        return is_own

    @cached_property
    def word_bounds(self) -> np.ndarray:
        """[words + 1]"""
        assert self.lexicon
        is_border = np.append(self.lexicon.begins_word(self.ids), True)
        is_border[self.sequence_bounds] = is_border[self.sentences] = True
        return np.flatnonzero(is_border)

    def argument(self, name: str, sequence: int) -> Any:
        """One of TEXT_ARGUMENTS for one sequence. It is a copy, which a function may change."""
        start, stop = self.sequence_bounds[sequence : sequence + 2]
        if name == "tokens":
            return self.ids[start:stop].copy()
        if name == "pieces":
            assert self.lexicon
            return self.lexicon.pieces(self.ids[start:stop])
        if name == "word_starts":
            first, last = self.word_bounds.searchsorted([start, stop])
            return (self.word_bounds[first:last] - start).tolist()
        assert self.arcs
        heads, dependents, labels = self.arcs
        own = slice(*self._arc_bounds[sequence : sequence + 2])
        return Arcs(heads[own] - start, dependents[own] - start, labels[own])

    @cached_property
    def _arc_bounds(self) -> np.ndarray:
        assert self.arcs
        sequences = self.sequence_bounds.searchsorted(self.arcs.dependents[:, 0], "right") - 1
        return sequences.searchsorted(np.arange(len(self.sequence_bounds)))


# A stored model whose graph declares no type_count has as many types as the made-up text shows.
# So the text must never change.
_PIECES = "_The _old _ferry man _saw _a _dog , _and _it _swam _12 _miles _to _Os lo ."
_LABELS = "det amod nsubj obj punct cc conj nummod obl case nmod:poss advmod aux compound coref"
_FIRST_ID, _IDS = 4, 97


def made_up_text(length: int, starts: Sequence[int]) -> SourceText:
    """A sequence to try a graph on. It has words of several pieces, repeats, and a tree."""
    positions, stops = np.arange(length), np.array([*starts[1:], length])
    ids = _FIRST_ID + positions**2 // 7 % _IDS
    ids[stops - 1] = EOS
    sentences = np.stack([np.array(starts), stops - 1], axis=1)
    plain = SourceText(ids, np.array([0, length]), sentences, _MADE_UP_LEXICON)

    words = np.stack([plain.word_bounds[:-1], plain.word_bounds[1:]], axis=1)
    words = words[plain.is_own[words[:, 0]]]
    sentence = stops.searchsorted(words[:, 0], "right")
    root, last = sentence.searchsorted(sentence), sentence.searchsorted(sentence, "right") - 1
    place = np.arange(len(words)) - root
    # Odd words hang from the next word, and even ones from the word two before.
    heads = np.clip(root + place + np.where(place % 2, 1, -2), root, None)
    heads = np.where(heads > last, root, heads)
    names = _LABELS.split()
    labels = [names[n % len(names)] if n else "root" for n in place]
    arcs = Arcs(words[heads], words, labels)
    return SourceText(ids, plain.sequence_bounds, sentences, _MADE_UP_LEXICON, arcs)


def _made_up_lexicon() -> Lexicon:
    pieces = (_PIECES.replace("_", SPACE_MARK).split() * _IDS)[:_IDS]
    spellings = [b""] * _FIRST_ID + [piece.replace(SPACE_MARK, " ").encode() for piece in pieces]
    return Lexicon(["</s>"] * _FIRST_ID + pieces, spellings, spellings)


_MADE_UP_LEXICON = _made_up_lexicon()
