"""One side of a corpus, whatever its format."""

from dataclasses import dataclass
from pathlib import Path

from mtgraph.data.lines import read_lines


@dataclass
class Text:
    lines: list[str]
    document_starts: list[int] | None


def read_side(path: Path, lang: str, role: str | None = None) -> Text:
    """`role`, "source" or "target", picks the column of a table that names no languages."""
    return Text(list(read_lines(path)), None)


def is_plain_text(path: Path) -> bool:
    return True
