"""What every format is read into. Joined, the tokens' `raw` texts are the document."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from mtgraph.translation.pieces import WIDE_SENTENCE_ENDS

Kind = Literal[
    "text",
    "code",  # A word of its sentence that is not translated.
    "object",  # An image, say. It is a word inside a sentence, and stays put at its edge.
    "open",  # Of emphasis or a link.
    "close",
    "space",
    "wrap",  # A line's end that a short translation may lose.
    "break",  # One that stays.
    "cue",  # One that stays, and that no emphasis crosses.
    "kept",  # Structure. No sentence crosses it.
]
GAPS = "space", "wrap", "break", "cue"
# A line's end takes the next one's indentation and quotation marks with it.
_PARTS = re.compile(
    rf"(?P<wrap>[ \t\r]*\n[ \t\r\n>]*)|(?P<space>[ \t\r]+)"
    rf"|(?P<text>[^ \t\r\n{WIDE_SENTENCE_ENDS}]+|[{WIDE_SENTENCE_ENDS}]+[”’」』）]*)"
)


class Token(NamedTuple):
    """text: what `raw` reads as, or a tag's name.

    write: of a text, turns the tokens of its sentence's translation into markup. Their texts are
    not escaped yet. Each text has its own, since Markdown may hold HTML.
    """

    kind: Kind
    raw: str
    text: str = ""
    write: Callable[[Sequence["Token"]], str] | None = None


def writer(escape: Callable[[str], str]) -> Callable[[Sequence[Token]], str]:
    return lambda tokens: "".join(
        escape(t.raw) if t.kind == "text" else t.raw for t in runs(tokens)
    )


def runs(tokens: Sequence[Token]) -> Iterator[Token]:
    """With the words and spaces between two pieces of markup as one text."""
    for is_text, run in groupby(tokens, lambda token: token.kind in ("text", "space")):
        own = list(run)
        yield from [Token("text", joined(own))] if is_text else own


def words(
    raw: str, write: Callable[[Sequence[Token]], str], unescape: Callable[[str], str] = str
) -> Iterator[Token]:
    for part in _PARTS.finditer(raw):
        if part["text"]:
            yield Token("text", part[0], re.sub("[\r\n]", " ", unescape(part[0])), write)
        else:
            yield Token("wrap" if part["wrap"] else "space", part[0])


def joined(tokens: Sequence[Token]) -> str:
    return "".join(token.raw for token in tokens)
