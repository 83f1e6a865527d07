"""A test set from the user's files, translated with its own context, none, or a wrong one."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mtgraph.data.formats.readers import References, Text, is_plain_text, read_references, read_side
from mtgraph.data.windows import blank_separated
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.translation.translator import Candidate, Translator

log = logging.getLogger(__name__)
# For the readers, which then take a table's columns by their role.
UNKNOWN_LANGUAGE = "und"


@dataclass
class TestSet:
    """Source lines with their references.

    references: [references, lines]. names: their translators or columns, where they have any.
    document_starts: None unless the files mark documents.
    left_out: the sentences of the files that have no reference, by their index there.
    """

    sources: list[str]
    references: list[list[str]]
    names: list[str]
    document_starts: list[int] | None
    left_out: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ScoredSet:
    """What scores were measured on. They are comparable if its text and BLEU's tokeniser are equal.

    languages: each "" if it is unknown. parts: the names of the sets that it is pooled from.
    """

    sources: tuple[str, ...]
    references: tuple[tuple[str, ...], ...]
    tokenize: str
    name: str = field(compare=False)
    languages: tuple[str, str] = field(compare=False)
    document_starts: list[int] | None = field(default=None, compare=False)
    parts: Sequence[str] = field(default=(), compare=False)
    source_file: Path | None = field(default=None, compare=False)
    left_out: list[int] = field(default_factory=list, compare=False)

    def read_target(self, path: Path) -> Text:
        source, target = (language or UNKNOWN_LANGUAGE for language in self.languages)
        return read_side(path, target, "target", source)

    def matching(self, text: Text) -> list[str]:
        """A source's or translation's lines, less those that have no reference if it has them."""
        return References([list(self.sources)], [], None, self.left_out).matching(text).lines


def read_test_set(
    source: Path,
    references: Sequence[Path],
    languages: tuple[str, str],
    translator: str | None = None,
    blank_lines_separate: bool = False,
    annotations: Sequence[Path] = (),
) -> TestSet:
    """`translator` chooses among the references of one file: names, or "all"."""
    if source.resolve() in map(Path.resolve, references) and is_plain_text(source):
        raise UserError(
            f"{source} is both source and reference, and is read as plain text. Name two files, "
            "or end a table's name with .tsv or .csv."
        )
    text = read_side(source, languages[0], "source", languages[1], annotations)
    files = [read_references(path, languages[1], translator, languages[0]) for path in references]
    for file in files:
        text = file.matching(text)
    left_out = next((file.left_out for file in files if file.left_out), [])
    if not text.lines:
        raise UserError(f"{source} is empty. Name a file with one sentence a line.")

    test_set = TestSet(text.lines, [], [], text.document_starts, left_out)
    for path, file in zip(references, files, strict=True):
        if len(file.streams[0]) != len(text.lines):
            raise UserError(
                f"{source} has {len(text.lines)} lines, but {path} has {len(file.streams[0])}. "
                "Give one reference for each source line."
            )
        test_set.document_starts = test_set.document_starts or file.document_starts
        if file.document_starts not in (None, test_set.document_starts):
            raise UserError(f"{source} and {path} hold different documents. Name a matching pair.")
        test_set.references += file.streams
        test_set.names += filter(None, file.names)
    rows = zip(text.lines, *test_set.references, strict=True)
    lacking = [not "".join(translations).strip() for line, *translations in rows if line.strip()]
    if lacking and all(lacking):
        raise UserError(f"{references[0]} holds no translations. Name a file with references.")
    if any(lacking):
        log.warning(
            f"{sum(lacking):,} sentence(s) have an empty reference, which lowers the scores."
        )
    if translator not in (None, "all") and not test_set.names:
        raise UserError(f"{references[0]} names no translators. Leave out --translator.")
    if test_set.document_starts is None and blank_lines_separate:
        test_set.document_starts = _blank_line_starts(text.lines)
        for path, file in zip(references, files, strict=True):
            _check_blank_lines(source, text.lines, path, file.streams)
    return test_set


class Document(NamedTuple):
    """Indices of lines that the model reads together. The first `borrowed` are only context."""

    lines: list[int]
    borrowed: int = 0


def documents_in_context(
    lines: list[str], document_starts: list[int] | None, context: str
) -> list[Document]:
    """`context` is "own", "none" or "other". Each line comes once as more than context."""
    if document_starts is None or context == "none":
        return [Document([index]) for index in range(len(lines))]
    documents = [list(range(*span)) for span in pairwise([*document_starts, len(lines)])]
    if context == "own":
        return [Document(document) for document in documents]
    blank = [Document([index]) for index, line in enumerate(lines) if not line.strip()]
    sentences = ([index for index in document if lines[index].strip()] for document in documents)
    return blank + _mixed(list(filter(None, sentences)))


def translate_in_context(
    translator: "Translator",
    lines: list[str],
    document_starts: list[int] | None,
    context: str,
) -> list[str]:
    documents = documents_in_context(lines, document_starts, context)
    texts = [[lines[index] for index in document.lines] for document in documents]
    numbers = [index + 1 for document in documents for index in document.lines]
    found = translator.candidates(texts, numbers)
    by_line: dict[int, list[Candidate]] = {}
    for (indices, borrowed), candidates in zip(documents, found, strict=True):
        by_line.update(zip(indices[borrowed:], candidates[borrowed:], strict=True))
    return [by_line[index][0].text for index in range(len(lines))]


def _blank_line_starts(lines: list[str]) -> list[int]:
    starts, start = [], 0
    for document in blank_separated(lines):
        if document[0].strip():
            starts.append(start)
        start += len(document)
    return [0, *starts[1:]]


def _check_blank_lines(
    source: Path, lines: list[str], reference: Path, streams: list[list[str]]
) -> None:
    for number, (line, *translations) in enumerate(zip(lines, *streams, strict=True), 1):
        if not line.strip() and any(map(str.strip, translations)):
            raise UserError(
                f"{source}, line {number}: a document ends here, but not in {reference}. "
                "Put the blank lines at the same places in both."
            )


def _mixed(documents: list[list[int]]) -> list[Document]:
    """New documents: all the first sentences, all the second ones, and so on.

    So each sentence comes after some of other documents, and beside none of its own.
    """
    if len(documents) < 2:
        raise UserError("--context other needs two or more documents. Give a larger test set.")
    by_place = defaultdict(list)
    for number, document in enumerate(documents):
        for place in range(len(document)):
            by_place[place].append(number)
    mixed = []
    for place, numbers in by_place.items():
        lines = [documents[number][place] for number in numbers]
        # Nothing comes before the first of them, so it is read again after a stranger.
        strangers = documents[numbers[0] - 1]
        mixed.append(Document([strangers[place % len(strangers)], lines[0]], borrowed=1))
        if len(lines) > 1:
            mixed.append(Document(lines, borrowed=1))
    return mixed
