"""The translation memory that a model gets for a test."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from mtgraph.config.directions import Direction
from mtgraph.config.model import RECALL
from mtgraph.evaluation.run_sets import prepared_data, run_of
from mtgraph.model.folder import RUN_CONFIG

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)


def remembering(
    translator: "Translator", path: Path, memory: Path | None, is_own_set: bool
) -> "Translator":
    """With `memory`, if it can read one. Else a run on recall gets the one that it was tested with.

    path: of its model. is_own_set: the test is on a run's own test or dev set.
    """
    if memory and (obstacle := translator.memory_obstacle):
        log.warning(f"{path} goes without the memory. {obstacle}")
    elif memory:
        return translator.with_memory(memory)
    elif translator.model.network.topology.target == RECALL:
        if is_own_set and (run_of(path) / RUN_CONFIG).is_file():
            log.info(f"The memory of {path} is its training set.")
            return _with_training_set(translator, run_of(path))
        log.info(f"{path} can read a translation memory, and has none. See --memory.")
    return translator


def _with_training_set(translator: "Translator", run: Path) -> "Translator":
    from mtgraph.data.translation_memory import indexed

    data, cache_dir = prepared_data(run, "training", annotated=False, needs_ids=True)
    direction = Direction(translator.model.source_lang, translator.model.target_lang)
    own = data.by_direction.get(direction) if data.by_direction else data
    if own is None:  # It was never trained on this direction.
        return translator
    return translator.with_memory(indexed(own.train, own.fingerprint, cache_dir.expanduser()))
