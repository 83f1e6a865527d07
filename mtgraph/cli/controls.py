"""The flags of `translate` that steer its output: a prefix, a glossary, and further columns."""

import argparse
import json
import logging
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.cli.parts import Group
from mtgraph.config.model import RECALL
from mtgraph.data.formats.readers import SideFile
from mtgraph.data.formats.rows import Layout
from mtgraph.errors import UserError
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.literals import Required

if TYPE_CHECKING:
    from mtgraph.translation.request import Translation
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)
# Of a pipe's lines, this many are kept, to tell why a glossary did not match.
KEPT_LINES = 1000


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("control over the output")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prefix", metavar="TEXT", help="start every translation with this")
    add("--prefixes", type=Path, metavar="FILE", help="start each with its own line of this file")
    add = group.add_argument
    add("--glossary", type=Path, metavar="FILE", help="terms, and translations that must appear")
    add("--align", action="store_true", help="add a tab and word alignments, such as 0-0 2-1")
    add("--retrieved", action="store_true", help="add a tab and the pairs that it read, as JSON")


def check_flags(flags: argparse.Namespace) -> None:
    if flags.score and (flags.prefix or flags.prefixes or flags.glossary):
        raise UserError("--score translates nothing. Leave out the prefix and the glossary.")
    if flags.retrieved and (flags.score or flags.n_best):
        raise UserError("--retrieved takes one translation a line. Leave out --score or --n-best.")
    if flags.attention and flags.prefixes:
        raise UserError("--attention takes one --prefix, not --prefixes.")
    if flags.align and flags.n_best:
        raise UserError("--align takes one translation a line. Leave out --n-best.")


class WatchedGlossary(Glossary):
    """Notes whether any term matched, since a pipe's lines cannot be read twice."""

    def __init__(self, path: Path, source_lang: str, target_lang: str) -> None:
        super().__init__(path, source_lang, target_lang)
        self.has_matched = False
        self.first_lines: list[str] = []

    def terms(self, line: str) -> list[Required]:
        found = super().terms(line)
        self.has_matched |= bool(found)
        self.first_lines += [line] * (len(self.first_lines) < KEPT_LINES)
        return found


class Controls:
    """The files of those flags, read and checked. source: the input, if it is a file."""

    def __init__(
        self, flags: argparse.Namespace, translator: "Translator", source: SideFile | None
    ) -> None:
        self.flags, self.translator, self.prefixes = flags, translator, None
        source_lang, target_lang = translator.model.source_lang, translator.model.target_lang
        self.glossary = flags.glossary and WatchedGlossary(flags.glossary, source_lang, target_lang)
        self._is_piped = source is None
        if translator.memory:
            log.info(f"The memory has {len(translator.memory.pairs):,} pairs.")
        elif translator.model.network.topology.target == RECALL:
            log.info("This model can read a translation memory, and has none. See --memory.")
        elif flags.retrieved:
            raise UserError("--retrieved shows nothing without --memory or graph=recall.")
        if self.glossary and source and not any(self.glossary.terms(line) for line, _ in source):
            log.warning(self.glossary.mismatch(line for line, _ in source))
        if not flags.prefixes:
            return
        layout = Layout((target_lang,), ("target",), other_lang=source_lang)
        self.prefixes = SideFile(flags.prefixes, layout)
        self._unread, self._passed = iter(self.prefixes), 0
        if source:  # Now, and not after hours.
            self._check_count(source.lines)
            for number, ((line, _), (prefix, _)) in enumerate(
                zip(source, self.prefixes, strict=True), 1
            ):
                translator.constraints.prefix(prefix, line, number)

    def options(self, numbers: range = range(0)) -> dict[str, Any]:
        """The translator's options for these lines, which count from 1 and never go back."""
        if not self.prefixes:
            return {"prefix": self.flags.prefix, "glossary": self.glossary}
        if (last := numbers.stop - 1) > self.prefixes.lines:
            self._check_count(last, "at least ")
        own = islice(self._unread, numbers.start - 1 - self._passed, last - self._passed)
        self._passed = last
        return {"prefix": [text for text, _ in own], "glossary": self.glossary}

    def check_all_used(self) -> None:
        """Only at its end is it known what lines a pipe had."""
        if (glossary := self.glossary) and self._is_piped and not glossary.has_matched:
            log.warning(glossary.mismatch(glossary.first_lines))
        if self.prefixes and self._is_piped:
            self._check_count(self._passed)

    def _check_count(self, lines: int, hedge: str = "") -> None:
        if self.prefixes and self.prefixes.lines != lines:
            raise UserError(
                f"{self.flags.input or 'Standard input'} has {hedge}{lines} lines, but "
                f"{self.flags.prefixes} has {self.prefixes.lines}. Give one prefix for each source "
                "line, and a blank line for none."
            )

    def aligned(self, lines: list[str], sources: Group, targets: Sequence[str]) -> list[str]:
        """The output lines, each with the links to its target if they are asked for."""
        if not self.flags.align:
            return lines
        remaining = iter(targets)
        translations = [[next(remaining) for _ in document] for document in sources]
        found = chain(*self.translator.align_documents(sources, translations))
        pharaoh = (" ".join(f"{source}-{target}" for source, target in own) for own in found)
        return [f"{line}\t{links}" for line, links in zip(lines, pharaoh, strict=True)]

    def with_retrieved(self, lines: list[str], found: Sequence["Translation"]) -> list[str]:
        """The output lines, each with the pairs that it read if they are asked for."""
        if not self.flags.retrieved:
            return lines
        records = (
            [pair._asdict() | {"similarity": round(pair.similarity, 3)} for pair in own.retrieved]
            for own in found
        )
        shown = (json.dumps(own, ensure_ascii=False) for own in records)
        return [f"{line}\t{own}" for line, own in zip(lines, shown, strict=True)]
