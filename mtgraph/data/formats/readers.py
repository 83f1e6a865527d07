"""Telling formats apart, and reading one side of a file for translation or scoring."""

import logging
import re
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, repeat, zip_longest
from pathlib import Path

from mtgraph.data.annotations import EDGES, TREES
from mtgraph.data.formats import archives
from mtgraph.data.formats.edges import with_edges
from mtgraph.data.formats.lines import (
    CONLLU_OPENING,
    XML_OPENING,
    plain_text,
    read_chunks,
    read_lines,
    without_compression,
)
from mtgraph.data.formats.markup import segment_rows, tags_rows
from mtgraph.data.formats.memories import tbx_rows, tmx_rows, xliff_rows
from mtgraph.data.formats.records import json_rows, parquet_rows
from mtgraph.data.formats.rows import DEFAULT_MARKER, Layout, Row, on_one_line
from mtgraph.data.formats.tables import table_rows
from mtgraph.data.formats.trees import conllu_rows, has_trees, with_trees
from mtgraph.errors import UserError

_PROLOG = r"(<!--(?:(?!-->).)*-->\s*|<(?!!--)[?!][^>]*>\s*)*"
# Each format's reader, its suffixes, and the opening by which markup is known under any name.
_FORMATS: dict[str, tuple[Callable[[Path, Layout], Iterator[Row]], str, str | None]] = {
    "tsv": (partial(table_rows, is_csv=False), ".tsv", None),
    "csv": (partial(table_rows, is_csv=True), ".csv", None),
    "json": (json_rows, ".json .jsonl .ndjson", None),
    "parquet": (parquet_rows, ".parquet", None),
    "conllu": (conllu_rows, ".conllu", None),
    "tmx": (tmx_rows, ".tmx", _PROLOG + r"<tmx\b"),
    "tbx": (tbx_rows, "", _PROLOG + r"<(martif|tbx)\b"),
    "xliff": (xliff_rows, ".xlf .xliff .sdlxliff .mxliff .mqxliff", _PROLOG + r"<(\w+:)?xliff\b"),
    "tags": (tags_rows, "", r"(<doc\b[^>]*>\s*)?<(url|talkid|keywords|speaker)>(?!.*<seg\b)"),
    "segments": (segment_rows, ".sgm .sgml .xml", _PROLOG + r"<(mteval|\w+set|doc)\b.*<seg\b"),
}
SUFFIXES = {suffix: kind for kind, (_, own, _) in _FORMATS.items() for suffix in own.split()}
# What sacreBLEU does not undo, and the share of lines above which it is no accident.
_TOKENISED = {
    "holds subword marks": (re.compile(r"\w@@( |$)|▁\w|\w ##\w|￭"), 0.02),
    "looks tokenised": (re.compile(r"[^\s.] [.,。，]( (?!\.)|$)| @-@ | &apos;"), 0.25),
}

log = logging.getLogger(__name__)


@dataclass
class Text:
    """The sentences of one side of a file, and where its documents start if it marks any."""

    lines: list[str]
    document_starts: list[int] | None


@dataclass
class References:
    """The references in one file: a stream of lines for each translator or column in `names`.

    `left_out` numbers the file's source sentences that have no reference, from 0.
    """

    streams: list[list[str]]
    names: list[str]
    document_starts: list[int] | None
    left_out: list[int]

    def matching(self, text: Text) -> Text:
        """A source or its translation without the sentences left out here, if it has them."""
        if not self.left_out or len(text.lines) != len(self.streams[0]) + len(self.left_out):
            return text
        kept = sorted(set(range(len(text.lines))) - set(self.left_out))
        starts = sorted({bisect_left(kept, at) for at in text.document_starts or ()} - {len(kept)})
        return Text([text.lines[i] for i in kept], starts if 0 < len(starts) < len(kept) else None)


def read_side(
    path: Path,
    lang: str,
    role: str | None = None,
    other: str | None = None,
    annotations: Sequence[Path] = (),
) -> Text:
    """The sentences in `lang` of a file, or of an archive's member. Blank lines are kept.

    `role`, "source" or "target", picks the column of a table that names no languages.
    `other`, the other side's language, tells a turned row from one of a third language.
    """
    layout = Layout((lang,), (role,), other_lang=other, purpose="text")
    found = _read_streams(path, layout, annotations)
    return Text(found.streams[0], found.document_starts)


class SideFile:
    """What `read_side` gives, but read anew in each pass, so that its size takes no memory.

    The first pass, made here, finds any fault and counts. `documents` is None if none are marked.
    """

    def __init__(self, path: Path, layout: Layout, annotations: Sequence[Path] = ()) -> None:
        self._path, self._layout = path, replace(layout, purpose="text")
        self._rows = partial(_annotated_rows, path, self._layout, annotations)
        if any(p.exists() and not p.is_file() for p in (path, *annotations)):  # Such as a pipe.
            self._rows = partial(iter, list(self._rows()))  # type: ignore[assignment]
        self.lines = openings = 0
        for _, opens in self:
            self.lines += 1
            openings += opens
        self.documents = openings if openings < self.lines else None

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        """Each sentence, and whether it opens a document."""
        sentences = with_documents(self._rows(), self._layout, self._path)
        return ((texts[0], opens) for texts, opens in sentences)


def read_references(
    path: Path, lang: str, choice: str | None = None, other: str | None = None
) -> References:
    """`choice` is "all", or names such as "B" or "A,C".

    Without it, every reference column is read, and of WMT's XML translator A.
    """
    layout = Layout((lang,), ("target",), translator=choice, other_lang=other, purpose="references")
    found = _read_streams(path, layout)
    warn_if_tokenised(path, found.streams[0])
    return found


def read_outputs(path: Path, lang: str | None, other: str | None = None) -> dict[str, Text]:
    """The translations in a file, by their system's name. A reference is never among them.

    Without `lang` this is a first look, which logs nothing.
    """
    layout = Layout((lang or "und",), ("target",), other_lang=other, purpose="output")
    found = _read_streams(path, replace(layout, turns=False, is_silent=not lang))
    texts = (Text(lines, found.document_starts) for lines in found.streams)
    return dict(zip(found.names, texts, strict=True))


def warn_if_tokenised(name: object, lines: Sequence[str]) -> None:
    """Scores of such text are far from those of the same text as people write it."""
    for fault, (pattern, share) in _TOKENISED.items():
        marked = [number for number, line in enumerate(lines, 1) if pattern.search(line)]
        if len(marked) > share * len(lines):
            log.warning(
                f"{name} {fault}: {len(marked):,} of {len(lines):,} sentences, first number "
                f"{marked[0]}. Detokenise it, or the scores are not comparable."
            )
            return


def reference_streams(
    rows: list[tuple[str, ...]], names: list[str]
) -> tuple[list[list[str]], list[str]]:
    """Each row's references as streams, with "" where a row has fewer, and a name for each."""
    streams = [list(stream) for stream in zip_longest(*rows, fillvalue="")] or [[]]
    if len(names) != len(streams):
        names = [str(number) for number in range(1, len(streams) + 1)] if streams[1:] else [""]
    return streams, list(names)


def _read_streams(path: Path, layout: Layout, annotations: Sequence[Path] = ()) -> References:
    rows = list(_annotated_rows(path, layout, annotations))
    sentences = list(with_documents(rows, layout, path))
    starts = [index for index, (_, opens) in enumerate(sentences) if opens]
    streams, names = reference_streams([row[0] for row in sentences], layout.findings.references)
    left_out = [index for index, (_, texts, _) in enumerate(rows) if not texts]
    return References(streams, names, starts if len(starts) < len(sentences) else None, left_out)


def _annotated_rows(path: Path, layout: Layout, annotations: Sequence[Path]) -> Iterator[Row]:
    """Of the file itself, or of a copy if it is an archive's member."""
    archive, member = archives.split_name(str(path))
    if archive and Path(archive).is_file():
        with tempfile.TemporaryDirectory() as folder:
            copy = archives.extract(Path(archive), member, Path(folder))
            yield from _annotated_rows(copy, layout, annotations)
    else:
        yield from with_annotations(read_rows(path, layout), path, annotations, layout)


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
        if _is_parquet(path):
            return "parquet"
        head = next(read_chunks(path), "").lstrip()
        for kind, (_, _, opening) in _FORMATS.items():
            if opening and re.match(opening, head, re.IGNORECASE | re.DOTALL):
                return kind
        if XML_OPENING.match(head):
            return "segments"  # whose reader refuses XML of other kinds
        if CONLLU_OPENING.match(head) and sides == 1:
            return "conllu"
    return by_suffix or ("text" if sides == 1 else "tsv")


def _is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"
    return False


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    kind = file_format(path, len(layout.langs))
    if kind == "text":
        return zip(count(1), zip(plain_text(read_lines(path), path)), repeat(None))
    if kind in ("tsv", "csv") and path.is_fifo():
        raise UserError(f"{path} is a pipe, but a table is read twice. Save it as a file.")
    return on_one_line(_FORMATS[kind][0](path, layout), path, layout)


def annotation_stem(source: Path, lang: str) -> str:
    """What a source's annotation files are called, less their suffix."""
    name = Path(without_compression(source.name))
    if name.suffix.lower() in (".txt", ".conllu"):
        return name.stem
    if name.suffix.lower() not in SUFFIXES:
        return name.name
    # A table's train.conllu might be of either language.
    return f"{name.stem.removesuffix(f'.{lang}')}.{lang}"


def annotations_beside(source: Path, lang: str) -> list[Path]:
    """train.en.conllu and train.en.edges, if they lie beside train.en, or beside train.tsv."""
    found = []
    for suffix in [".edges"] if file_format(source) == "conllu" else [".conllu", ".edges"]:
        name = annotation_stem(source, lang) + suffix
        paths = [source.parent / (name + packing) for packing in ("", ".gz", ".bz2", ".xz")]
        found += [path for path in paths if path.is_file()][:1]
    return found


def annotation_kind(path: Path) -> str:
    return TREES if file_format(path) == "conllu" else EDGES


def annotation_kinds(source: Path, annotations: Sequence[Path]) -> set[str]:
    """The kinds that a source has throughout, with these files. A tagger's CoNLL-U has no trees."""
    parsed = [path for path in (source, *annotations) if annotation_kind(path) == TREES]
    kinds = set(map(annotation_kind, annotations)) - {TREES}
    return kinds | {TREES} if any(map(has_trees, parsed)) else kinds


def with_annotations(
    rows: Iterator[Row], source: Path, annotations: Sequence[Path], layout: Layout
) -> Iterator[Row]:
    """The rows, each with the arcs of these files on its first text."""
    for path in annotations:
        is_conllu = annotation_kind(path) == TREES
        rows = (
            with_trees(rows, source, path, layout) if is_conllu else with_edges(rows, source, path)
        )
    return rows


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
        if not texts:
            continue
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
