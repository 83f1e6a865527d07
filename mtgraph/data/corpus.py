"""One parallel corpus: its files, and the aligned pairs in them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from typing import cast

from mtgraph.data.annotations import AnnotatedLine
from mtgraph.data.formats.lines import read_lines, without_compression
from mtgraph.data.formats.names import language_pair, words
from mtgraph.data.formats.readers import (
    annotation_kinds,
    file_format,
    read_rows,
    with_annotations,
    with_documents,
)
from mtgraph.data.formats.rows import DEFAULT_MARKER, Layout, Row
from mtgraph.errors import UserError

Pair = tuple[str, str, bool]  # source, target, and whether it opens a document
Sentence = tuple[tuple[str, ...], bool]  # the same, with any further references after the target


@dataclass
class Corpus:
    """A parallel corpus: one file with both sides, or the source's file and each reference's.

    `ids` gives each line's document. `starts` are files of the lines at which documents start,
    keyed by the line that each file counts from. `annotations` are files of trees or edges for
    the source. They are no part of the corpus's `identity`, as most graphs never read them.
    `entry` is its place in the config's list. Corpora that one wildcard found share it, and
    its `weight`.
    """

    files: list[Path]
    layout: Layout
    ids: Path | None = None
    starts: dict[int, Path] = field(default_factory=dict)
    annotations: list[Path] = field(default_factory=list)
    given_name: str | None = None
    entry: int = 0
    weight: float | None = None
    tag: str | None = None

    def __str__(self) -> str:
        return " and ".join(map(str, self.files))

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *filter(None, [self.ids]), *self.starts.values()]

    @property
    def name(self) -> str:
        """By default the first file's name, less its language."""
        plain = without_compression(self.files[0].name)
        return self.given_name or plain.removesuffix(f".{self.layout.langs[0]}")

    @property
    def formats(self) -> list[str]:
        return [file_format(path, 2 if len(self.files) == 1 else 1) for path in self.files]

    @cached_property
    def annotation_kinds(self) -> set[str]:
        return annotation_kinds(self.files[0], self.annotations)

    def identity(self, checksums: dict[Path, str]) -> object:
        """The files' content and the settings. Checkpoints store its hash, so its form is fixed."""
        layout, first = self.layout, self.files[0]
        pair = language_pair(first.name, layout.langs)
        # The fixed form knows a direction only by a pair of plain codes. The cache's key has all.
        is_short = pair is not None and (pair.first in layout.langs or len(words(pair.first)) == 1)
        return [
            [checksums[path] for path in self.paths],
            self.formats,
            len(self.files) == 1 and is_short and layout.is_backwards(first),
            [layout.langs, layout.columns, layout.documents, layout.marker],
            list(self.starts),
            *filter(None, [layout.translator]),
        ]


def read_pairs(corpus: Corpus) -> Iterator[Pair]:
    """Each source with its first reference."""
    return ((texts[0], texts[1], opens) for texts, opens in read_sentences(corpus))


def read_sentences(corpus: Corpus) -> Iterator[Sentence]:
    """Afterwards `corpus.layout.findings` tells what this pass has counted."""
    corpus.layout.findings.counts.clear()
    return with_documents(_rows(corpus), corpus.layout, corpus)


def with_blank_borders(corpus: Corpus) -> Corpus:
    """Read with documents=blank, if blank lines part its text and nothing else marks documents."""
    layout = corpus.layout
    has_lines = set(corpus.formats) == {"text"} or corpus.formats in (["tsv"], ["csv"])
    if layout.documents != "auto" or layout.marker or not has_lines:
        return corpus
    parted = replace(corpus, layout=replace(layout, documents="blank"))
    has_text = has_gap = False
    for _, texts, document in _rows(replace(parted, annotations=[])):
        if document is not None or (not has_text and DEFAULT_MARKER in map(str.strip, texts)):
            break
        if any(map(str.strip, texts)):
            if has_gap:
                return parted
            has_text = True
        elif texts:
            has_gap = has_text
    return corpus


def _rows(corpus: Corpus) -> Iterator[Row]:
    files, layout = corpus.files, corpus.layout
    has_both = len(files) == 1 and file_format(files[0], 2) not in ("segments", "tags")
    rows = read_rows(files[0], layout if has_both else _one_side(layout, 0))
    rows = with_annotations(rows, files[0], corpus.annotations, layout)
    if not has_both:
        for target in files[1:] or files:
            rows = _side_by_side(rows, files[0], target, layout)
    if corpus.ids:
        rows = _with_ids(rows, corpus.ids, corpus)
    if corpus.starts:
        rows = _with_starts(rows, corpus.starts, corpus)
    return rows


def _side_by_side(rows: Iterator[Row], source: Path, target: Path, layout: Layout) -> Iterator[Row]:
    """The rows of `source`, each with the texts of `target` added."""
    sides = [rows, read_rows(target, _one_side(layout, 1))]
    differs = source != target
    are_treebanks = file_format(source) == file_format(target) == "conllu"
    strays: tuple[set[str], set[str]] = set(), set()
    for count, (left, right) in enumerate(zip_longest(*sides)):
        if left is None or right is None:
            rest = chain([left or right], sides[left is None])
            shorter, longer = (source, target) if left is None else (target, source)
            _check_rest_is_blank(rest, count, shorter, longer, layout)
            break
        if are_treebanks:
            _check_order(left, right, source, target, strays)
        if left[2] != right[2] and None not in (left[2], right[2]) and layout.documents != "none":
            raise UserError(
                f"{source}, line {left[0]} is in document {left[2]}, but its partner, {target}, "
                f"line {right[0]}, is in document {right[2]}. Mend the files; or, if the "
                "sentences do match, set dataset.documents=none."
            )
        differs = differs or left[1] != right[1]
        texts = left[1] + right[1] if left[1] and right[1] else ()
        yield left[0], texts, right[2] if left[2] is None else left[2]
    if not differs:
        raise UserError(f"{source} holds one side only. Give a file for each language.")


def _check_order(
    left: Row, right: Row, source: Path, target: Path, strays: tuple[set[str], set[str]]
) -> None:
    """`strays` gathers each side's sent_ids that differ from their partner's.

    That alone is no fault, as two files may name their sentences in ways of their own.
    """
    ours, theirs = (cast(AnnotatedLine, row[1][0]).sent_id for row in (left, right))
    if ours and theirs and ours != theirs:
        if ours in strays[1] or theirs in strays[0]:
            raise UserError(
                f"{source}, line {left[0]} is sentence {ours}, but its partner, {target}, "
                f"line {right[0]}, is {theirs}. Put both files in the same order."
            )
        strays[0].add(ours)
        strays[1].add(theirs)


def _one_side(layout: Layout, side: int) -> Layout:
    columns = layout.columns[side : side + 1] + layout.columns[2:]
    lang, role, other = layout.langs[side], layout.roles[side], layout.langs[1 - side]
    return replace(layout, langs=(lang,), roles=(role,), columns=columns, other_lang=other)


def _check_rest_is_blank(
    rest: Iterator[Row], count: int, shorter: object, longer: Path, layout: Layout
) -> None:
    extra, first_text = 0, None
    for line, texts, _ in rest:
        extra += 1
        first_text = first_text or (line if "".join(texts).strip() else None)
    if first_text:
        raise UserError(
            f"{longer} has {count + extra:,} lines of text and {shorter} has {count:,}: line "
            f"{first_text} has no partner. Mend the files so that they match line for line."
        )
    layout.notice(f"{longer}: ignoring {extra} blank line(s) at its end.")


def _with_ids(rows: Iterator[Row], path: Path, corpus: Corpus) -> Iterator[Row]:
    # WMT's files give a domain and an id, OPUS's two ids and then sentence numbers.
    ids = ((n, tuple(text.split("\t")[:2]), None) for n, text in enumerate(read_lines(path), 1))
    count = 0
    for line, texts, _ in rows:
        entry = next(ids, None)
        if entry is None and any(map(str.strip, texts)):
            raise UserError(
                f"{path} ends after line {count}, before {corpus}. Give an id for each line."
            )
        count += 1
        yield line, texts, tuple(map(str.strip, entry[1])) if entry else ()
    if entry := next(ids, None):
        _check_rest_is_blank(chain([entry], ids), count, corpus, path, corpus.layout)


def _with_starts(rows: Iterator[Row], files: dict[int, Path], corpus: Corpus) -> Iterator[Row]:
    starts = {offset + start: path for offset, path in files.items() for start in _starts(path)}
    document = 0
    for index, (line, texts, _) in enumerate(rows):
        document += starts.pop(index, None) is not None
        yield line, texts, document
    if starts:
        raise UserError(f"{starts[max(starts)]} starts a document after the end of {corpus}.")


def _starts(path: Path) -> list[int]:
    """Start lines counted from 0. The first, 0 or 1, shows how the file counts."""
    starts = []
    for line, text in enumerate(map(str.strip, read_lines(path)), 1):
        if text and not (text.isdecimal() and len(text) < 20):
            raise UserError(f"{path}, line {line}: expected the number of a document's first line.")
        starts += [int(text)] if text else []
    if starts[:1] not in ([0], [1]) or any(a >= b for a, b in pairwise(starts)):
        raise UserError(f"{path}: start lines must begin with 0 or 1, and rise.")
    return [start - starts[0] for start in starts]
