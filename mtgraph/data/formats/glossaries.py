"""Glossaries, as DeepL, OmegaT, spreadsheets and translation tools save them."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtgraph.data.formats.readers import read_rows
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.errors import UserError

log = logging.getLogger(__name__)


def read_glossary(
    path: Path, source_lang: str, target_lang: str
) -> list[tuple[int, str, list[str]]]:
    """Each term with its line and its translations. Rows that lack either side are left out."""
    layout = Layout((source_lang, target_lang), ("source", "target"), purpose="glossary")
    entries, incomplete = [], []
    for line, texts, _ in _rows(path, layout):
        term, *translations = [text.strip() for text in texts] or [""]
        if term and any(translations):
            entries.append((line, term, list(filter(None, translations))))
        elif (lone := "".join([term, *translations])) and not lone.startswith("#"):  # a comment
            incomplete.append(line)
    if not entries:
        raise UserError(f"{path} has no terms. Give a term, a tab and its translation.")
    if incomplete:
        log.warning(
            f"{path}: leaving out {len(incomplete):,} row(s) without a term in both {source_lang} "
            f"and {target_lang}, first at line {incomplete[0]}."
        )
    return entries


def _rows(path: Path, layout: Layout) -> list[Row]:
    """Entries for the opposite direction count only if the file has none for this one."""
    with suppress(UserError):  # Any other fault comes up again.
        return list(read_rows(path, replace(layout, turns=False)))
    return list(read_rows(path, layout))
