"""Wrapped plain text as tokens."""

import re
from collections.abc import Iterator

from mtgraph.formatted.tokens import Token, words, writer

ITEM = r"[ \t>]*(?:[-*+•]|\d{1,2}[.)])[ \t]"
# What ends a paragraph: a blank line, a heading's underline, or the next item of a list.
BORDER = re.compile(
    rf"((?:\A|\n)(?:[ \t\r>]*\n|[-=*_~]{{3,}}\r?(?:\n|\Z))+(?:{ITEM}|[ \t>]*)"
    rf"|(?:\A|\n){ITEM}|\A[ \t>]+)"
)


def read(source: str) -> Iterator[Token]:
    write, depth = writer(str), 0
    for n, part in enumerate(BORDER.split(source)):
        for token in [Token("kept", part)] if n % 2 else words(part, write):
            before = depth
            if token.kind in ("kept", "wrap"):  # A quotation's start or end is a border too.
                depth = token.raw.rpartition("\n")[2].count(">")
            yield token if depth == before else Token("kept", token.raw)
