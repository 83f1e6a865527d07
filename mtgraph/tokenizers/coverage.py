"""How much of a corpus a tokenizer cannot read."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import NamedTuple

from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer

SHOWN = 12


class Coverage(NamedTuple):
    """A count of the characters of a corpus that a tokenizer does not know.

    share: of all characters but spaces. missing: each such character, as normalised.
    """

    share: float
    missing: Counter[str]

    def __str__(self) -> str:
        if not self.missing:
            return "every character is in the vocabulary"
        shown = [c if c.isprintable() else ascii(c) for c, _ in self.missing.most_common(SHOWN)]
        more = f" and {len(self.missing) - SHOWN} more" if len(self.missing) > SHOWN else ""
        share = f"{100 * self.share:.3g}%"
        return f"{share} of the characters are not in the vocabulary: {' '.join(shown)}{more}"


def measure_coverage(tokenizer: Tokenizer, lines: Iterable[str]) -> Coverage:
    is_known = cache(lambda c: c.isspace() or c in (SPACE_MARK, "\0") or tokenizer.knows(c))
    is_plain = cache(lambda c: c == " " or (is_known(c) and tokenizer.normalize(c) == c))
    missing: Counter[str] = Counter()
    total, remaining = 0, iter(lines)
    while chunk := list(islice(remaining, 1000)):
        # Normalising is slow, so it is kept for the lines that it may change. Those are normalised
        # whole, since a letter and its accent may become one character.
        odd = {c for c in set("".join(chunk)) if not is_plain(c) or unicodedata.combining(c)}
        text = "".join(
            line if odd.isdisjoint(line) else tokenizer.normalize(line) for line in chunk
        )
        total += len(text) - text.count(" ")
        if lacking := {c for c in set(text) if not is_known(c)}:
            missing.update(filter(lacking.__contains__, text))
    return Coverage(missing.total() / max(1, total), missing)
