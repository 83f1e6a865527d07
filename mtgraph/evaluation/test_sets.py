"""A test set from the user's files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mtgraph.data.formats.readers import References, Text, is_plain_text, read_references, read_side
from mtgraph.errors import UserError

log = logging.getLogger(__name__)
# For the readers, which then take a table's columns by their role.
UNKNOWN_LANGUAGE = "und"


@dataclass
class TestSet:
    """Source lines with their references.

    references: [references, lines]. names: their translators or columns, where they have any.
    document_starts: None unless the files mark documents.
    left_out: the sentences of the files that have no reference, by their index there.
    parts: the sets that it is pooled from, in their order.
    """

    sources: list[str]
    references: list[list[str]]
    names: list[str]
    document_starts: list[int] | None
    left_out: list[int] = field(default_factory=list)
    parts: dict[str, "TestSet"] = field(default_factory=dict)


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
    return test_set
