"""What the reader of each format is asked for, and what it yields."""

import logging
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mtgraph.data.formats.names import best_matches, language_match, language_pair
from mtgraph.errors import UserError

# The line in the file, a text for each side asked for, and the document (None if unknown).
Row = tuple[int, tuple[str, ...], Hashable]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """The sides to read, and what the user has said about the files."""

    langs: tuple[str, ...]
    roles: tuple[str | None, ...]
    columns: tuple[str, ...] = ()
    documents: str = "auto"
    marker: str | None = None
    _noticed: set[str] = field(default_factory=set, compare=False)

    def notice(self, message: str, level: int = logging.INFO) -> None:
        """Log once, though the files are read several times."""
        if message not in self._noticed:
            self._noticed.add(message)
            log.log(level, "%s", message)

    def find_sides(self, names: Sequence[str], where: str) -> list[int]:
        """For each side, which of a header's or a record's `names` holds it."""
        found = []
        for lang, role in zip(self.langs, self.roles, strict=True):
            matches = best_matches(names, lang, role)
            if len(matches) != 1 or matches[0] in found:
                raise UserError(
                    f"{where}: cannot tell which of {', '.join(names)[:200]} holds {lang}. Check "
                    "the languages, name the columns after them, or set dataset.columns=[A,B]."
                )
            found.append(matches[0])
        return found

    def is_backwards(self, path: Path) -> bool:
        """Whether the file's name, as in train.de-en.tsv, puts the target language first."""
        pair = language_pair(path.name, self.langs)
        lang, role = self.langs[0], self.roles[0]
        return bool(pair and language_match(pair[1 if role == "target" else 2], lang))


def on_one_line(rows: Iterable[Row], path: Path, layout: Layout) -> Iterator[Row]:
    """Turn line breaks inside a field into spaces, since a translation is one line."""
    changed = []
    for line, texts, document in rows:
        if any("\n" in text for text in texts):
            texts = tuple(re.sub(r"[ \t]*\r?\n\s*", " ", text).strip(" ") for text in texts)
            changed.append(line)
        yield line, texts, document
    if changed:
        layout.notice(
            f"{path}: line breaks inside {len(changed)} sentence(s) became spaces, first at line "
            f"{changed[0]}.",
            logging.WARNING,
        )
