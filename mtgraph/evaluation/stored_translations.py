"""A model's translations and CXMI on test sets. What is in the cache needs neither it nor torch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mtgraph.evaluation import kept
from mtgraph.evaluation.documents import say_context, translate_in_context
from mtgraph.evaluation.memories import remembering
from mtgraph.evaluation.test_sets import ScoredSet, TestSet
from mtgraph.model.folder import find_model, read_description

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class StoredTranslations:
    """load: opens the model. settings: all else that decides what it then writes.

    memory, is_own_set: as for `remembering`.
    """

    files: kept.ModelFiles
    load: Callable[[], "Translator"]
    settings: Any
    cache_dir: Path
    memory: Path | None = None
    is_own_set: bool = False

    def of(self, test: ScoredSet, use_context: bool) -> list[str]:
        starts = test.document_starts if use_context else None
        if use_context:
            path = self.files.runs[0]
            tokens = read_description(find_model(path))["context"]
            say_context(tokens, None, starts and len(starts), f"{path}: ")

        def translate(translator: "Translator", sources: list[str]) -> list[str]:
            log.info(f"Translating {test.name} with {self.files.runs[0]}.")
            return translate_in_context(translator, sources, starts, "own")

        return self._get(test, [starts], translate)

    def cxmi(self, test: ScoredSet) -> float:
        def measure(translator: "Translator", sources: list[str]) -> float:
            from mtgraph.evaluation.cxmi import evaluate_cxmi

            log.info(f"Measuring CXMI on {test.name} with {self.files.runs[0]}.")
            own = TestSet(sources, list(map(list, test.references)), [], test.document_starts)
            return evaluate_cxmi({"own": (translator, "own")}, own)["cxmi"]

        return self._get(test, ["cxmi", test.document_starts, test.references], measure)

    def _get(self, test: ScoredSet, key: list, make: Callable[["Translator", list[str]], T]) -> T:
        sources = list(test.sources)
        key = [
            *key,
            test.languages,
            bool(test.source_file),
            bool(self.memory),
            self.is_own_set,
            sources,
        ]
        if (result := kept.read(self._kept().path(key))) is not None:
            return result
        translator = self._translator.for_languages(*(code or None for code in test.languages))
        if translator.annotator and test.source_file:
            # Only the model knows which annotations it reads, so these are found after loading.
            sources = test.matching(translator.read(test.source_file))
            key = [*key, sources]
        translator = remembering(translator, self.files.runs[0], self.memory, self.is_own_set)
        if translator.memory:
            key = [*key, translator.memory.key, test.references]
            translator = translator.without_references(test.references)
        return self._kept().get(key, lambda: make(translator, sources))

    @cached_property
    def _translator(self) -> "Translator":
        return self.load()

    def _kept(self) -> kept.Kept:
        return kept.Kept(
            self.cache_dir / "translations", self.files.key(self.cache_dir), self.settings
        )
