"""A model's translations of test sets. Those that are in the cache need neither it nor torch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph.data import cache
from mtgraph.evaluation.kept import Entry, can_keep
from mtgraph.evaluation.test_sets import ScoredSet, translate_in_context
from mtgraph.model.folder import find_model

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)


@dataclass
class StoredTranslations:
    """load: opens a model folder. search: `decoding` keys, in place of the model's own."""

    path: Path
    load: Callable[[Path], "Translator"]
    search: dict[str, Any]
    device: str | None
    cache_dir: Path

    def __post_init__(self) -> None:
        self.folder = find_model(self.path)
        self._files = self._checksums()
        self._translator: Translator | None = None

    def of(self, test: ScoredSet, use_context: bool) -> list[str]:
        starts = test.document_starts if use_context else None
        key = [self._files, self.search, self.device, test.languages, test.sources, starts]
        entry = Entry(self.cache_dir, "translations", key)
        if (lines := entry.read()) is not None:
            return lines
        log.info(f"Translating {test.name} with {self.path}.")
        translator = self._loaded().for_languages(*(code or None for code in test.languages))
        sources = list(test.sources)
        if translator.annotator and test.source_file:
            sources = test.matching(translator.read(test.source_file))
        lines = translate_in_context(translator, sources, starts, "own")
        if self._is_known:
            entry.write(lines)
        return lines

    def _loaded(self) -> "Translator":
        if not self._translator:
            self._translator = translator = self.load(self.folder)
            translator.model.decoding = replace(translator.model.decoding, **self.search)
            # A run that is still training may have replaced the files since they were hashed.
            self._is_known = can_keep(translator) and self._checksums() == self._files
        return self._translator

    def _checksums(self) -> dict[str, str]:
        """config.json has the checksum of a checkpoint's frozen weights, which lie elsewhere."""
        return {
            path.relative_to(self.folder).as_posix(): cache.checksum(path, self.cache_dir)
            for path in self.folder.rglob("*")
            if path.is_file() and not path.name.startswith(".")
        }
