"""Encoded splits on disk: raw little-endian arrays, memory-mapped for reading."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph import storage
from mtgraph.data.windows import Window

FORMAT_VERSION = 1
SIDES = ("source", "target")

_ID, _INDEX = np.dtype("<i4"), np.dtype("<i8")


class Sentences:
    """One side of a split. `sentences[i]` is a read-only array of ids, without BOS or EOS."""

    def __init__(self, folder: Path, side: str, count: int) -> None:
        self._ends = _map(folder / f"{side}.ends", _INDEX, count)
        self._ids = _map(folder / f"{side}.ids", _ID, int(self._ends[-1]) if count else 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self._ids[self._ends[index - 1] if index else 0 : self._ends[index]]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends, prepend=0)


@dataclass(frozen=True)
class Part:
    """One of the corpora that a dev or test set was joined from, and its references' names."""

    name: str
    lines: range
    references: list[str]


class Split:
    """The training, dev or test set, as token ids. Dev and test also have their text and parts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts: list[Part] = []
        counts = storage.read_json(folder / "split.json", FORMAT_VERSION)
        self.source, self.target = (Sentences(folder, side, counts["pairs"]) for side in SIDES)
        self.document_starts = _map(folder / "document.starts", _INDEX, counts["documents"])
        self._text = counts["text"]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def has_documents(self) -> bool:
        return len(self.document_starts) < len(self)

    def source_text(self) -> list[str]:
        """The sentences as they were read. Kept for dev and test only."""
        return list(self._text["source"])

    def reference_text(self) -> list[str]:
        """The first reference, whose ids are the target side."""
        return list(self._text["target"])

    def reference_texts(self) -> list[list[str]]:
        """A stream for each reference. A part that has fewer repeats its first, at no gain."""
        return [self.reference_text(), *map(list, self._text.get("further references", ()))]

    def windows(self, spans: np.ndarray) -> list[Window]:
        ranges = [range(first, stop) for first, stop in np.asarray(spans).tolist()]
        return [Window([self.source[i] for i in r], [self.target[i] for i in r]) for r in ranges]


class SplitWriter:
    """A split that is being written. The caller makes the folder appear atomically."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.pairs = self.documents = 0
        self._tokens = dict.fromkeys(SIDES, 0)
        self._last_document = -1
        self.add([], [], np.empty(0, _INDEX))

    def add(
        self, source: Sequence[list[int]], target: Sequence[list[int]], documents: np.ndarray
    ) -> None:
        """`documents` holds the number of each pair's document."""
        for side, sentences in zip(SIDES, (source, target), strict=True):
            ids = np.fromiter(chain.from_iterable(sentences), _ID)
            ends = self._tokens[side] + np.cumsum(np.fromiter(map(len, sentences), _INDEX))
            self._append(f"{side}.ids", ids)
            self._append(f"{side}.ends", ends.astype(_INDEX))
            self._tokens[side] += len(ids)
        starts = np.flatnonzero(np.diff(documents, prepend=self._last_document))
        self._append("document.starts", (self.pairs + starts).astype(_INDEX))
        self.pairs += len(documents)
        self.documents += len(starts)
        if len(documents):
            self._last_document = documents[-1]

    def finish(self, text: dict[str, Any] | None = None) -> Split:
        content = {"pairs": self.pairs, "documents": self.documents, "text": text}
        storage.write_json(self.folder / "split.json", content, FORMAT_VERSION)
        return Split(self.folder)

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(values.tobytes())


def _map(path: Path, dtype: np.dtype, count: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != count * dtype.itemsize:
        raise storage.DamagedError(f"{path} is missing or cut short.")
    # A plain view slices several times faster than a memmap. An empty file cannot be mapped.
    return np.asarray(np.memmap(path, dtype, "r")) if count else np.empty(0, dtype)
