"""Replaces source characters that a model has never seen by plain ones that it has."""

import unicodedata
from collections.abc import Callable
from functools import cache

from mtgraph.tokenizers.protocol import Tokenizer

# The characters of a row can stand for each other. Unicode does not link them.
LOOKALIKES = ("'’‘‚‛ʼ′´`", '"“”„‟«»″', "-‐‑‒–—―−")
# Written plainly, 10² and 2½ would become other numbers.
KEPT_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>")
INVISIBLE = ("Cf", "Cc")  # Unicode's categories of zero-width marks and control characters


def has_letters(line: str) -> bool:
    return any(map(str.isalpha, line))


def familiarity(tokenizer: Tokenizer) -> Callable[[str], bool]:
    """The test of whether a model with this tokenizer can read a character."""

    @cache
    def knows(character: str) -> bool:
        if character.isprintable() or not tokenizer.knows(character):
            return character == " " or tokenizer.knows(character)
        # A few strays on either side of a corpus give an odd space or a zero-width mark a token,
        # as in Multi30k. Where one is really in use, it is also part of longer tokens.
        names = tokenizer.pieces(range(len(tokenizer)))
        return any(character in name and len(name) > 1 for name in names)

    return knows


def in_known_characters(line: str, knows: Callable[[str], bool]) -> str:
    """The line without outer spaces. A character with no known equivalent stays as it is."""
    line = line.strip()
    unknown = {character for character in set(line) if not knows(character)}
    if not unknown:
        return line
    composed = unicodedata.normalize("NFC", line)
    if not unknown <= set(composed):
        line = composed
    changes = {ord(c): _equivalent(c, knows) for c in set(line) if not knows(c)}
    plain = line.translate(changes)
    # A dropped mark or an odd space may leave two spaces in a row.
    return line if plain == line else " ".join(filter(None, plain.split(" ")))


def _equivalent(character: str, knows: Callable[[str], bool]) -> str:
    if character.isspace():
        return " "
    if unicodedata.category(character) in INVISIBLE:
        return ""
    choices = [lookalike for row in LOOKALIKES if character in row for lookalike in row]
    if not unicodedata.decomposition(character).startswith(KEPT_FORMS):
        choices += [unicodedata.normalize(form, character) for form in ("NFKC", "NFKD")]
    return next((choice for choice in choices if all(map(knows, choice))), character)
