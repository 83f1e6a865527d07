"""Telling formats apart, and reading one side of a file for translation or scoring."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, repeat
from pathlib import Path

from mtgraph.data.formats.lines import read_chunks, read_lines, without_compression
from mtgraph.data.formats.markup import segment_rows, tags_rows, tmx_rows
from mtgraph.data.formats.records import json_rows
from mtgraph.data.formats.rows import Layout, Row, on_one_line
from mtgraph.data.formats.tables import csv_rows, tsv_rows
from mtgraph.data.sources import archives
from mtgraph.errors import UserError

DEFAULT_MARKER = "<d>"
SUFFIXES = {
    ".tsv": "tsv",
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".tmx": "tmx",
    ".sgm": "segments",
    ".sgml": "segments",
    ".xml": "segments",
}
_READERS: dict[str, Callable[[Path, Layout], Iterator[Row]]] = {
    "tsv": tsv_rows,
    "csv": csv_rows,
    "json": json_rows,
    "tmx": tmx_rows,
    "segments": segment_rows,
    "tags": tags_rows,
}
_OPENINGS = {
    "tmx": r"(<[?!][^>]*>\s*)*<tmx\b",
    "tags": r"(<doc\b[^>]*>\s*)?<(url|talkid|keywords|speaker)>(?!.*<seg\b)",
    "segments": r"(<[?!][^>]*>\s*)*<(mteval|srcset|refset|tstset|dataset|doc)\b.*<seg\b",
}


@dataclass
class Text:
    lines: list[str]
    document_starts: list[int] | None


def read_side(path: Path, lang: str, role: str | None = None) -> Text:
    """The sentences in `lang` of a file, or of an archive's member. Blank lines are kept.

    `role`, "source" or "target", picks the column of a table that names no languages.
    """
    archive, member = archives.split_name(str(path))
    if archive and Path(archive).is_file():
        with tempfile.TemporaryDirectory() as folder:
            return read_side(archives.extract(Path(archive), member, Path(folder)), lang, role)
    layout = Layout((lang,), (role,))
    sentences = list(with_documents(read_rows(path, layout), layout, path))
    starts = [index for index, (_, opens) in enumerate(sentences) if opens]
    lines = [texts[0] for texts, _ in sentences]
    return Text(lines, starts if len(starts) < len(lines) else None)


def is_plain_text(path: Path) -> bool:
    """Whether `read_lines` gives the same lines as `read_side`."""
    if not path.is_file():
        return archives.split_name(str(path))[0] is None and file_format(path) == "text"
    first = next((line for line in read_lines(path) if line.strip()), "")
    return file_format(path) == "text" and first.strip() != DEFAULT_MARKER


def file_format(path: Path, sides: int = 1) -> str:
    """Markup is known by its opening, the rest by suffix. Text with two sides is a table."""
    name = without_compression(path.name).lower()
    by_suffix = SUFFIXES.get(Path(name).suffix, "tags" if "train.tags" in name else None)
    if by_suffix in (None, "segments") and path.is_file():  # a pipe can be read only once
        head = next(read_chunks(path)).lstrip()
        for kind, opening in _OPENINGS.items():
            if re.match(opening, head, re.IGNORECASE | re.DOTALL):
                return kind
    return by_suffix or ("text" if sides == 1 else "tsv")


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    kind = file_format(path, len(layout.langs))
    if kind == "text":
        return zip(count(1), zip(read_lines(path)), repeat(None))
    return on_one_line(_READERS[kind](path, layout), path, layout)


def with_documents(
    rows: Iterable[Row], layout: Layout, name: object
) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Each sentence's texts, and whether it opens a document. Boundary lines are consumed.

    Where nothing marks documents, each sentence is one.
    """
    marker, blank_separates = layout.marker, layout.documents == "blank"
    stand_alone = layout.documents == "none"
    has_text, opens, previous = False, True, None
    for line, texts, document in rows:
        if not has_text and any(map(str.strip, texts)):
            has_text = True
            marker = marker or (DEFAULT_MARKER if DEFAULT_MARKER in map(str.strip, texts) else None)
        if marker and marker in map(str.strip, texts):
            if any(text.strip() != marker for text in texts):
                raise UserError(
                    f"{name}, line {line}: {marker} on one side only, so the sides are out of "
                    "step. Mend the document above it."
                )
            opens = True
        elif blank_separates and not any(map(str.strip, texts)):
            opens = True
        else:
            is_unmarked = document is None and not marker and not blank_separates
            yield texts, opens or is_unmarked or stand_alone or document != previous
            opens, previous = False, document
