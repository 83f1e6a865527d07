"""What a translation carries over as it stands: placeholders, addresses and unreadable characters.

A pretrained vocabulary has one unknown token for all that it lacks, and its model copies that token
like any other. Here it is decoded as UNKNOWN, and the source tells what it stood for.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Literal, NamedTuple

from mtgraph.tokenizers.protocol import Tokenizer
from mtgraph.translation.characters import (
    KEPT_FORMS,
    familiarity,
    in_known_characters,
    is_in_word,
)

# For private use, so a vocabulary encodes it as the unknown token again. Normalisers drop U+FFFD.
UNKNOWN = "\U0010fffd"
PLACEHOLDER = re.compile(
    r"""(?: \{\{[^{}]{1,80}\}\} | [$%\#]?\{[^\s{}]{0,80}\}      # {{ name }}, ${x}, {0:.2f}
    | \{[A-Za-z]+(?:\ [A-Za-z]+){1,3}\}                         # {first name}
    | (?<![\d%])%(?:\(\w+\)|\d+\$)?[-+\#]?\d*(?:\.\d+)?(?:ll?|h|z)?[cdefgiprsuxX@](?![^\W_])
    | (?<![\w%])%\d\b | (?<![\w$])\$[A-Za-z_]{3}\w*             # %1, $HOME
    | </?[A-Za-z][\w:-]*(?:\ [\w:-]+="[^"<>]*")*\ ?/?>          # <b>, <a href="x">
    | \b(?:(?:https?|ftps?|file)://|www\.)[!\#-&*-;=?-Z_a-z~\wÀ-ԯ]*(?:\(\w*\)|[\wÀ-ԯ/=\#~])
    | (?<![\w.+-])[\w.+-]+@[A-Za-z\d-]+(?:\.[A-Za-z\d-]+)+
    )+""",
    re.VERBOSE | re.ASCII,
)
GUESSES = 4
EMOJI_JOINERS = "\u200d\ufe0f"

Span = tuple[int, int]


class Required(NamedTuple):
    """A stretch of the source, and the forms of which one must stand for it in the translation."""

    start: int
    stop: int
    forms: tuple[str, ...]
    kind: Literal["term", "placeholder", "unreadable"]

    @property
    def span(self) -> Span:
        return self.start, self.stop

    @property
    def is_sign(self) -> bool:
        return self.kind != "term" and not any(map(str.isalnum, self.forms[0]))


def overlaps(span: Span, others: Sequence[Span]) -> bool:
    return any(start < span[1] and span[0] < stop for start, stop in others)


class Alphabet:
    """Which characters a model can read and write, and how the others get past it."""

    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self.source, self.target, self.knows = source, target, familiarity(source)
        # Our own vocabularies have no use for one: they spell in bytes.
        self._unknown: int | None = getattr(target, "unknown", None)
        self._is_lost = cache(partial(self._loses, target))
        self._is_unread = cache(partial(self._loses, source))

    @cached_property
    def has_letters(self) -> bool:
        return any(map(self.source.knows, filter(str.isalpha, map(chr, range(0x10000)))))

    def capitals_before(self, letters: str) -> list[str]:
        """The few missing capitals whose small letters the vocabulary has most before these."""
        lengths = range(min(len(letters), 6), -1, -1)

        def counts(capital: str) -> list[int]:
            return [self._pieces.count((capital + letters[:n]).lower()) for n in lengths]

        return sorted(self._missing_capitals, key=counts, reverse=True)[:GUESSES]

    @cached_property
    def _pieces(self) -> str:
        return " ".join(self.target.pieces(range(len(self.target))))

    @cached_property
    def _missing_capitals(self) -> list[str]:
        """Those that the target's vocabulary has only as small letters."""
        capitals = (c for c in map(chr, range(0x2000)) if c.isupper() and c.lower().upper() == c)
        return [c for c in capitals if self.target.knows(c.lower()) and not self.target.knows(c)]

    def literals(self, line: str, is_spaced: bool, terms: Sequence[Required]) -> list[Required]:
        """All that the line requires, in order. A placeholder beats a term, and a term the rest."""
        found = [Required(*m.span(), (m[0],), "placeholder") for m in PLACEHOLDER.finditer(line)]
        taken = [own.span for own in found]
        found += [t for t in terms if not overlaps(t.span, taken) or t.span in taken]
        found = list({own.span: own for own in found}.values())
        if self._unknown is None or not any(map(self._is_unread, set(line))):
            return sorted(found)
        free = [True] * len(line)
        for start, stop, *_ in found:
            free[start:stop] = [False] * (stop - start)

        def run_of(at: int) -> str | None:
            character = line[at]
            if free[at] and is_spaced and is_in_word(character) and character not in EMOJI_JOINERS:
                return "word"
            is_odd = self._is_unread(character) or character in EMOJI_JOINERS
            return "symbols" if free[at] and is_odd else None

        for run, group in groupby(range(len(line)), run_of):
            places = list(group)
            text = line[places[0] : places[-1] + 1]
            if run and any(map(self._is_unread, in_known_characters(text, self.knows))):
                found.append(Required(places[0], places[-1] + 1, (text,), "unreadable"))
        return sorted(found)

    def decode(self, ids: Sequence[int]) -> str:
        """With UNKNOWN for each run of unknown tokens."""
        if self._unknown not in ids:
            return self.target.decode([ids])[0]
        # A letter in its place keeps the spaces around it, and shows where it stands.
        spelt = [self._letter if token == self._unknown else token for token in ids]
        stops = [n + 1 for n, token in enumerate(ids) if token == self._unknown]
        whole, *heads = self.target.decode([spelt, *(spelt[:stop] for stop in stops)])
        characters = list(whole)
        for head in heads:
            characters[len(head) - 1] = UNKNOWN
        return re.sub(f"{UNKNOWN}+", UNKNOWN, "".join(characters))

    def restore(self, text: str, line: str, required: Sequence[Required], start: int = 0) -> str:
        """Put each literal where the text, from `start`, has it as the model read it."""
        changes: dict[Span, str] = {}
        literals = [own for own in required if own.kind != "term"]
        for own in sorted(literals, key=lambda own: own.start - own.stop):
            (read,) = self.target.encode([in_known_characters(own.forms[0], self.knows)])
            # Models change capitals, and put spaces around signs.
            parts = re.findall(r"\w+|\S", self.decode(read)) or own.forms
            pattern = re.compile(" ?".join(map(re.escape, parts)), re.IGNORECASE)
            around = _neighbours(line, own.span)
            ranked = []
            for span in (match.span() for match in pattern.finditer(text, start)):
                pairs = zip(_neighbours(text, span), around, strict=True)
                ends = zip((text[span[0]], text[span[1] - 1]), pairs, strict=True)
                fits = [_fits(own, end, *pair) for end, pair in ends]
                if min(fits) and not overlaps(span, list(changes)):
                    ranked.append((text[slice(*span)] != own.forms[0], -sum(fits), span))
            if ranked:
                changes[min(ranked)[2]] = own.forms[0]
        for (first, stop), literal in sorted(changes.items(), reverse=True):
            text = text[:first] + literal + text[stop:]
        return text

    def spelling_score(self, source: str, target: str) -> float:
        """The log-probability of a target's unknown characters, given its unknown tokens.

        Those that repeat the source's in order are certain, as translation carries them over. Any
        other has 1 / (n (n + 1)) for its code point n, which sums to 1 and tells them all apart.
        """
        if self._unknown is None:
            return 0.0
        total, pending = 0.0, [c for c in self.target.normalize(source) if self._is_lost(c)]
        for character in filter(self._is_lost, self.target.normalize(target)):
            if pending[:1] == [character]:
                del pending[0]
            else:
                total -= math.log(ord(character) * (ord(character) + 1))
        return total

    @cached_property
    def _letter(self) -> int:
        names = self.target.pieces(range(len(self.target)))
        return next(row for row, name in enumerate(names) if len(name) == 1 and name.isalnum())

    @staticmethod
    def _loses(tokenizer: Tokenizer, character: str) -> bool:
        """Whether it becomes the unknown token, or another number as the 2 of 10² does."""
        (ids,) = tokenizer.encode([character])
        if unicodedata.decomposition(character).startswith(KEPT_FORMS):
            return tokenizer.decode([ids])[0] != character
        return not character.isspace() and getattr(tokenizer, "unknown", None) in ids


def _neighbours(text: str, span: Span) -> tuple[str, str]:
    return text[: span[0]][-1:] or " ", text[span[1] : span[1] + 1] or " "


def _fits(literal: Required, end: str, neighbour: str, in_source: str) -> int:
    """How well one end of a match suits the literal. 0 if it seems to be part of another word."""
    if neighbour == in_source:
        return 2
    if not is_in_word(neighbour) or is_in_word(in_source):
        return 1
    is_inflected = literal.kind == "unreadable" and end.isalpha()
    return int(is_inflected or not (end == UNKNOWN or is_in_word(end)))
