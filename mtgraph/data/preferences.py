"""The chosen and the rejected translation of each training pair, as the two sides of a split."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from mtgraph.data.formats.preferences import preference_of
from mtgraph.data.store import Split, SplitWriter
from mtgraph.tokenizers.protocol import Tokenizer

FOLDER = "preferences"


class PreferenceWriter:
    """It leaves nothing in the `folder` of a split that has none."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, max_length: int) -> None:
        self.folder, self.tokenizer, self.max_length = folder / FOLDER, tokenizer, max_length
        self.writer: SplitWriter | None = None
        self.pairs = 0

    def add(self, targets: Sequence[str]) -> None:
        """A pair without a preference gets two empty sides, as does one with a useless side."""
        preferences = list(map(preference_of, targets))
        if not self.writer and any(chosen for chosen, _ in preferences):
            self.writer = SplitWriter(self.folder)
            self.writer.add([[]] * self.pairs, [[]] * self.pairs, np.zeros(self.pairs, int))
        if self.writer:
            ids = iter(self.tokenizer.encode(list(chain(*preferences))))
            sides = [
                both if all(0 < len(own) <= self.max_length for own in both) else ([], [])
                for both in zip(ids, ids, strict=True)
            ]
            self.writer.add([c for c, _ in sides], [r for _, r in sides], np.zeros(len(sides), int))
        self.pairs += len(targets)

    def finish(self) -> None:
        if self.writer:
            self.writer.finish()


def stored_preferences(split: Split) -> Split | None:
    """Its `source` is the chosen side, and its `target` the rejected one."""
    return Split(split.folder / FOLDER) if (split.folder / FOLDER).is_dir() else None
