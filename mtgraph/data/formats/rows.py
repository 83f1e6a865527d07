"""What the reader of each format is asked for, and what it yields."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mtgraph.data.formats.names import language_match, named_direction
from mtgraph.errors import UserError

# The line in the file, the texts, and the document (None if unknown). There is a text for each side
# asked for, and then any further references. A row that is left out has none: it stays in the
# stream, so that a file beside this one remains in step.
Row = tuple[int, tuple[str, ...], Hashable]

DEFAULT_MARKER = "<d>"

# What readers count, named as in the summary.
TURNED = "turned"
ODD_ROW = "dropped: odd row"
OTHER_LANGUAGE = "dropped: other language"
NO_REFERENCE = "dropped: no reference"

# The look-behind keeps a long run of spaces from being tried at each of them.
_LINE_BREAK = re.compile(r"(?<![ \t])[ \t]*\r?\n\s*")

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What one pass over a corpus has found besides its text."""

    counts: Counter[str] = field(default_factory=Counter)
    references: list[str] = field(default_factory=list)  # their translators or columns
    notices: dict[str, int] = field(default_factory=dict)  # with their log levels


@dataclass(frozen=True)
class Layout:
    """The sides to read, and what the user has said about the files.

    purpose: a corpus for training, a text to translate, its references, a system's output, or a
        glossary. Only a corpus has the keys of `dataset` to set.
    turns: whether a row that runs the other way is turned, or counts as one of other languages.
    """

    langs: tuple[str, ...]
    roles: tuple[str | None, ...]
    columns: tuple[str | tuple[str, ...], ...] = ()  # a tuple holds several references
    documents: str = "auto"
    marker: str | None = None
    translator: str | None = None
    is_training: bool = False
    other_lang: str | None = None  # of the side that is not read, where one is read alone
    purpose: Literal["corpus", "text", "references", "output", "glossary"] = "corpus"
    turns: bool = True
    is_silent: bool = False
    findings: Findings = field(default_factory=Findings, compare=False)

    @property
    def has_target(self) -> bool:
        return self.roles[-1] == "target"

    @property
    def translators(self) -> list[str]:
        """The references that were chosen by name."""
        is_named = self.translator not in (None, "all")
        return [name.strip() for name in str(self.translator).split(",")] if is_named else []

    def or_else(self, advice: str) -> str:
        """A further remedy by a key of `dataset`, where there are such keys."""
        return f", or {advice}" if self.purpose == "corpus" else ""

    def notice(self, message: str, level: int = logging.INFO) -> None:
        """Log once, though the files are read several times."""
        if message not in self.findings.notices and not self.is_silent:
            self.findings.notices[message] = level
            log.log(level, "%s", message)

    def count(self, what: str, rows: int = 1) -> None:
        """Sides that are read apart meet the same rows, so only the target's reader counts."""
        if self.has_target and rows:
            self.findings.counts[what] += rows

    def is_backwards(self, path: Path) -> bool:
        """Whether the file's name, as in train.de-en.tsv, puts the target language first."""
        pair = named_direction(path.name, self.langs)
        if pair is None or self.purpose == "output":  # Its other column is a reference.
            return False
        first, second = (language_match(side, self.langs[0]) for side in pair)
        return first > second if self.roles[0] == "target" else second > first

    def warn_of_doubtful_name(self, path: Path) -> None:
        """For a file whose content gives no direction: whether its name or folder disagrees."""
        pair = named_direction(path.name, self.langs)
        if pair and not all(any(language_match(x, lang) for x in pair) for lang in self.langs):
            doubt = f"its name says {'-'.join(pair)}"
        elif not pair and self.is_backwards(path.parent):
            # Hugging Face sorts the languages in a folder's name, so that is no evidence.
            doubt = f"its folder is named {path.parent.name}"
        else:
            return
        self.notice(
            f"{path} is read with {self.langs[0]} as the {self.roles[0]}, though {doubt}. If that "
            "is wrong, name the columns after their languages.",
            logging.WARNING,
        )


def counting_left_out(rows: Iterable[Row], path: Path, layout: Layout) -> Iterator[Row]:
    """The same rows, of a format that leaves out those without a reference."""
    total = left_out = 0
    for row in rows:
        total, left_out = total + 1, left_out + (not row[1])
        yield row
    if left_out and left_out == total:
        raise UserError(f"{path} holds no finished translations. Name a file with references.")
    if left_out:
        layout.count(NO_REFERENCE, left_out)
        layout.notice(
            f"{path}: leaving out {left_out:,} of {total:,} sentences, which are in test suites or "
            "have no finished reference.",
            logging.WARNING,
        )


def on_one_line(rows: Iterable[Row], path: Path, layout: Layout) -> Iterator[Row]:
    """Turn line breaks inside a field into spaces, since a translation is one line."""
    changed = []
    for line, texts, document in rows:
        if any("\n" in text for text in texts):
            texts = tuple(_LINE_BREAK.sub(" ", text).strip(" ") for text in texts)
            changed.append(line)
        yield line, texts, document
    if changed:
        layout.notice(
            f"{path}: line breaks inside {len(changed)} sentence(s) became spaces, first at line "
            f"{changed[0]}.",
            logging.WARNING,
        )
