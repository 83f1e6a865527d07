"""Wrapped plain text as tokens."""

import re
from collections.abc import Iterator

from mtgraph.formatted.tokens import Token, words, writer

# What ends a paragraph: a blank line, a heading's underline, or the next item of a list.
BORDER = re.compile(
    r"((?:\A|\n)(?:[ \t\r>]*\n|[-=*_~]{3,}\r?(?:\n|\Z))+(?:{item})?|(?:\A|\n){item})".replace(
        "{item}", r"[ \t>]*(?:[-*+•]|\d{1,2}[.)])[ \t]"
    )
)


def read(source: str) -> Iterator[Token]:
    write = writer(str)
    for n, part in enumerate(BORDER.split(source)):
        yield from [Token("kept", part)] if n % 2 else words(part, write)
