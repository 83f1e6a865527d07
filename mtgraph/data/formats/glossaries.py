"""Glossaries, as DeepL, OmegaT, spreadsheets and translation tools save them."""

import logging
from pathlib import Path

from mtgraph.data.formats.readers import read_rows
from mtgraph.data.formats.rows import Layout
from mtgraph.errors import UserError

log = logging.getLogger(__name__)


def read_glossary(
    path: Path, source_lang: str, target_lang: str
) -> list[tuple[int, str, list[str]]]:
    """Each term with its line and its translations. Rows that lack either side are left out."""
    entries, incomplete = [], []
    for line, texts, _ in read_rows(path, Layout((source_lang, target_lang), ("source", "target"))):
        term, *translations = [text.strip() for text in texts] or [""]
        if term and any(translations):
            entries.append((line, term, list(filter(None, translations))))
        elif term or any(translations):
            incomplete.append(line)
    if not entries:
        raise UserError(f"{path} has no terms. Give a term, a tab and its translation.")
    if incomplete:
        log.warning(
            f"{path}: leaving out {len(incomplete):,} row(s) without a term in both {source_lang} "
            f"and {target_lang}, first at line {incomplete[0]}."
        )
    return entries
