"""How much of a corpus a tokenizer cannot read."""

from collections import Counter
from collections.abc import Iterable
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
    counts: Counter[str] = Counter()
    remaining = iter(lines)
    while chunk := list(islice(remaining, 1000)):
        # Normalised in their words, since a letter and its accent may become one character.
        counts.update("".join(map(tokenizer.normalize, chunk)))
    written = {c: n for c, n in counts.items() if not c.isspace() and c not in (SPACE_MARK, "\0")}
    missing = Counter({c: n for c, n in written.items() if not tokenizer.knows(c)})
    return Coverage(missing.total() / max(1, sum(written.values())), missing)
