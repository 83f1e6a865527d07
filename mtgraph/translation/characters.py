"""Replaces source characters that a model has never seen by plain ones that it has."""

import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from mtgraph.tokenizers.prompted import PromptedTokenizer
from mtgraph.tokenizers.protocol import Tokenizer, written

# The characters of a row can stand for each other. Unicode does not link them.
LOOKALIKES = ("'’‘‚‛ʼ′´`", '"“”„‟«»″', "-‐‑‒–—―−")
# Written plainly, 10² and 2½ would become other numbers.
KEPT_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>")
INVISIBLE = ("Cf", "Cc")  # Unicode's categories of zero-width marks and control characters
# For a regex's set: what Unicode may join to the character before it, such as accents and jamo.
MARKS = "\u0300-\u036f\u1160-\u11ff\u3099\u309a\uff9e\uff9f"


def has_letters(line: str) -> bool:
    return any(map(str.isalpha, line))


def is_in_word(character: str) -> bool:
    """Unlike `isalnum`, this holds for accents and for the vowel signs of Indian scripts."""
    return bool(character) and unicodedata.category(character)[0] in "LMN"


def familiarity(tokenizer: Tokenizer) -> Callable[[str], bool]:
    """The test of whether a model with this tokenizer can read a character."""

    @cache
    def knows(character: str) -> bool:
        is_sure = character.isprintable() or isinstance(tokenizer, PromptedTokenizer)
        if is_sure or not tokenizer.knows(character):
            return character == " " or tokenizer.knows(character)
        # A few strays on either side of a corpus give an odd space or a zero-width mark a token,
        # as in Multi30k. Where one is really in use, it is also part of longer tokens.
        names = tokenizer.pieces(range(len(tokenizer)))
        return any(character in name and len(name) > 1 for name in names)

    return knows


def in_known_characters(line: str, knows: Callable[[str], bool]) -> str:
    """The line without outer spaces. A character with no known equivalent stays as it is."""
    line = line.strip()
    if all(map(knows, set(line))):
        return line
    if _reads_better_composed(line, knows):
        line = unicodedata.normalize("NFC", line)
    changes = {ord(c): _equivalent(c, knows) for c in set(line) if not knows(c)}
    plain = line.translate(changes)
    # A dropped mark or an odd space may leave two spaces in a row.
    return line if plain == line else " ".join(filter(None, plain.split(" ")))


def token_offsets(
    line: str, ids: Sequence[int], tokenizer: Tokenizer, knows: Callable[[str], bool]
) -> np.ndarray:
    """[tokens, 2]: where each of the `ids` of `in_known_characters(line)` stands in the line."""
    return original_offsets(tokenizer.offsets(in_known_characters(line, knows), ids), line, knows)


def original_offsets(offsets: np.ndarray, line: str, knows: Callable[[str], bool]) -> np.ndarray:
    """From [tokens, 2] offsets in `in_known_characters(line)` to those in the line itself."""
    plain = in_known_characters(line, knows)
    if plain == line.strip():
        return offsets + line.index(plain)
    composes = _reads_better_composed(line.strip(), knows)
    origins = []  # of each character of `plain` that is no space
    for start, stop in pairwise(_letter_bounds(line) if composes else range(len(line) + 1)):
        letter = unicodedata.normalize("NFC", line[start:stop]) if composes else line[start]
        spelling = "".join(c if knows(c) else _equivalent(c, knows) for c in letter)
        origins += [(start, stop)] * len("".join(spelling.split()))
    places, spans = written(plain), np.array([*origins, (len(line), len(line) + 1)])
    first = places.searchsorted(offsets[:, 0])
    last = np.maximum(first, places.searchsorted(offsets[:, 1]) - 1)
    return np.stack([spans[first, 0], spans[last, 1]], axis=1)


def _reads_better_composed(line: str, knows: Callable[[str], bool]) -> bool:
    composed = set(unicodedata.normalize("NFC", line))
    return any(not knows(character) and character not in composed for character in set(line))


def _letter_bounds(line: str) -> list[int]:
    """Where NFC joins nothing: not before an accent, nor inside a Korean syllable."""
    bounds = [0]
    for index, character in enumerate(line[1:], 1):
        if not unicodedata.combining(character):
            parts = line[bounds[-1] : index], character
            apart = "".join(unicodedata.normalize("NFC", part) for part in parts)
            bounds += [index] * (apart == unicodedata.normalize("NFC", "".join(parts)))
    return [*bounds, len(line)]


def _equivalent(character: str, knows: Callable[[str], bool]) -> str:
    if character.isspace():
        return " "
    if unicodedata.category(character) in INVISIBLE:
        return ""
    choices = [lookalike for row in LOOKALIKES if character in row for lookalike in row]
    if not unicodedata.decomposition(character).startswith(KEPT_FORMS):
        choices += [unicodedata.normalize(form, character) for form in ("NFKC", "NFKD")]
    return next((choice for choice in choices if all(map(knows, choice))), character)
