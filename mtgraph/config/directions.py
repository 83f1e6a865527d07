"""A direction of translation, written as in en-de."""

import re
from typing import NamedTuple

# A language with any script and region: en, deu_Latn, pt-BR, zh-Hant-TW.
_LANGUAGE = r"[A-Za-z]\w{0,30}(?:-(?:[A-Z][a-z]{3}|[A-Z]{2}|\d{3})){0,2}"
FORM = "Write two different languages, as in en-de, en-pt-BR or eng_Latn-tha_Thai."


class Direction(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"


def parse_direction(text: object) -> Direction | None:
    found = re.fullmatch(f"({_LANGUAGE})-({_LANGUAGE})", str(text), re.ASCII)
    return Direction(*found.groups()) if found and found[1] != found[2] else None


def parse_directions(texts: str | list[str]) -> list[Direction]:
    """Those that are well-formed."""
    return list(filter(None, map(parse_direction, [texts] if isinstance(texts, str) else texts)))
