"""Cuts a line that is too long for a model: into its sentences, or into pieces of a given size."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer

T = TypeVar("T")
SENTENCE_ENDS = ".!?…؟۔।॥։።។။"
WIDE_SENTENCE_ENDS = "。！？"  # These need no space after them.
CLOSERS = "\"'”“’‘»«)]」』）"
ENDING = re.compile(
    rf"(?<![{SENTENCE_ENDS}])[{SENTENCE_ENDS}]+[{re.escape(CLOSERS)}]*(?: »)?\s+"
    rf"|[{WIDE_SENTENCE_ENDS}]+[”’」』）]*\s*"
)
OPENERS = "\"'“„‘‚«»([¿¡「『（ "
# Those that `_is_abbreviation` cannot tell by their form, in English, German, French and Spanish.
ABBREVIATIONS = re.compile(
    "prof|capt|corp|dept|gov|sept|univ|mrs|messrs|mlle|dipl|approx|incl|excl|fig|vol|etc|inkl|usw|evtl"
    "|ca|sog|ehem|geb|env|av|pág|núm|ul|ул|им",
    re.IGNORECASE,
)
# Of Multi30k's training lines, under 0.3% have several sentences. Of WMT's, 5% do.
RARE_SHARE = 0.005
# A model that does not record the length of its training lines is taken for a model of sentences.
# It gets a line whole unless that has this many sentences, or this many tokens.
MANY_SENTENCES, MANY_TOKENS = 4, 160


def longest_whole_line(sources: Sequence[str], lengths: Sequence[int] | np.ndarray) -> int:
    """A model's `sentence_tokens`, from a sample of its training sources and their tokens.

    A model that has hardly seen a second sentence on a line drops it, however short the line.
    """
    several = sum(len(sentences(line)) > 1 for line in sources)
    return int(np.percentile(lengths, 99)) if several > RARE_SHARE * len(sources) else 0


def for_model(line: str, tokens: int, sentence_tokens: int | None) -> list[str]:
    """The line's sentences if it is longer than the model's training lines, else the line."""
    if sentence_tokens is not None and tokens <= sentence_tokens:
        return [line]
    found = sentences(line)
    is_long = sentence_tokens is not None or len(found) >= MANY_SENTENCES or tokens > MANY_TOKENS
    return found if is_long else [line]


def sentences(line: str) -> list[str]:
    """Where in doubt it does not cut, since half a sentence translates worse than two."""
    found, start = [], 0
    is_cased = line != line.lower()
    for ending in ENDING.finditer(line):
        following = line[ending.end() : ending.end() + 4].lstrip(OPENERS)[:1]
        last_word = line[max(start, ending.start() - 20) : ending.start()].rpartition(" ")[2]
        goes_on = not following.isalnum() or (is_cased and following.islower())
        if ending[0].rstrip() == ".":
            goes_on = goes_on or following.isdigit() or _is_abbreviation(last_word.lstrip(OPENERS))
        if not goes_on:
            found.append(line[start : ending.end()].strip())
            start = ending.end()
    return [*found, line[start:]]


def _is_abbreviation(word: str) -> bool:
    """Whether a full stop may belong to this word: J., U.S., Mrs., bzw., Prof., German's 3."""
    is_acronym = len(word) >= 3 and word.isupper()  # HTML
    return (
        len(word) == 1
        or "." in word
        or (len(word) <= 3 and (word.istitle() or word.isdigit()))
        or (not is_acronym and re.fullmatch("[b-df-hj-np-tv-xz]+", word.lower()) is not None)
        or ABBREVIATIONS.fullmatch(word) is not None
    )


def cut(ids: list[int], limit: int, tokenizer: Tokenizer) -> list[list[int]]:
    """Pieces of at most `limit` tokens: whole sentences where possible, else whole words."""
    if len(ids) <= limit:
        return [ids]
    names = tokenizer.pieces(ids)

    def quality(stop: int) -> int:
        starts_word = names[stop].startswith(SPACE_MARK)
        if names[stop - 1].endswith(tuple(WIDE_SENTENCE_ENDS + SENTENCE_ENDS * starts_word)):
            return 3
        # The bytes that spell one unseen character stay together.
        is_inside_character = "<0x80>" <= names[stop] <= "<0xBF>"
        return 2 if starts_word else 0 if is_inside_character else 1

    pieces, start = [], 0
    while len(ids) - start > limit:
        stop = max(range(start + limit, start, -1), key=quality)
        pieces.append(ids[start:stop])
        start = stop
    return [*pieces, ids[start:]]


def grouped(items: Sequence[T], sizes: Sequence[int]) -> list[list[T]]:
    remaining = iter(items)
    return [list(islice(remaining, size)) for size in sizes]
