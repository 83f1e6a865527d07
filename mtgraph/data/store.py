"""Encoded splits on disk: raw little-endian arrays, memory-mapped for reading."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph import storage
from mtgraph.config.directions import Direction
from mtgraph.data.annotations import AnnotatedLine, Annotation, Arc
from mtgraph.data.windows import Window
from mtgraph.tokenizers.protocol import Framing

FORMAT_VERSION = 1
SIDES = ("source", "target")
ACROSS = "arcs across sentences"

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


class Annotations:
    """The arcs of a split's sources. `annotations[i]` is an `Annotation`."""

    def __init__(self, folder: Path, source: Sentences, labels: list[str]) -> None:
        self._labels = np.array(labels, object)
        self._token_ends = np.append(0, source.lengths.cumsum())
        self._offsets = _map(folder / "source.offsets", _ID, 2 * self._token_ends[-1]).reshape(
            -1, 2
        )
        self._numbers = _map(folder / "source.numbers", _INDEX, len(source))
        self._arc_ends = np.append(0, _map(folder / "arcs.ends", _INDEX, len(source)))
        # The five numbers of an `Arc`, and its label's.
        self._arcs = _map(folder / "arcs.rows", _ID, 6 * self._arc_ends[-1]).reshape(-1, 6)

    def __getitem__(self, index: int) -> Annotation:
        offsets = self._offsets[self._token_ends[index] : self._token_ends[index + 1]]
        arcs = self._arcs[self._arc_ends[index] : self._arc_ends[index + 1]]
        labels = self._labels[arcs[:, 5]].tolist()
        return Annotation(int(self._numbers[index]), offsets, arcs[:, :5], labels)

    def line(self, index: int, text: str, kinds: Collection[str]) -> AnnotatedLine:
        own = self[index]
        arcs = (
            Arc._make([*row, label])
            for row, label in zip(own.arcs.tolist(), own.labels, strict=True)
        )
        return AnnotatedLine(text, arcs, own.number, kinds)


@dataclass(frozen=True)
class Part:
    """One of the corpora that a split was joined from, and its references' names.

    In training, an epoch takes `passes` through it, and its windows get `framing`.
    """

    name: str
    lines: range
    references: list[str]
    passes: float = 1.0
    framing: Framing | None = None


class Split:
    """The training, dev or test set, as token ids. Dev and test also have their text.

    Its annotations are opened only if `kinds` says which it has, for a graph that reads them.
    `by_direction` is empty unless it is a `JoinedSplit`.
    """

    def __init__(self, folder: Path, kinds: Collection[str] = ()) -> None:
        self.folder = folder
        self.parts: list[Part] = []
        self.by_direction: dict[Direction, Split] = {}
        counts = storage.read_json(folder / "split.json", FORMAT_VERSION)
        self.source, self.target = (Sentences(folder, side, counts["pairs"]) for side in SIDES)
        self.document_starts = _map(folder / "document.starts", _INDEX, counts["documents"])
        self._text, self.annotation_kinds = counts["text"], sorted(kinds)
        self.arc_counts: dict[str, int] = counts.get("arcs", {})
        self.annotations = Annotations(folder, self.source, counts["labels"]) if kinds else None

    def __len__(self) -> int:
        return len(self.source)

    @property
    def has_documents(self) -> bool:
        return len(self.document_starts) < len(self)

    def source_text(self) -> list[str]:
        """The sentences as they were read. Kept for dev and test only."""
        if self.annotations is None:
            return list(self._text["source"])
        texts = enumerate(self._text["source"])
        return [self.annotations.line(index, text, self.annotation_kinds) for index, text in texts]

    def reference_text(self) -> list[str]:
        """The first reference, whose ids are the target side."""
        return list(self._text["target"])

    def reference_texts(self) -> list[list[str]]:
        """A stream for each reference. A part that has fewer repeats its first, at no gain."""
        return [self.reference_text(), *map(list, self._text.get("further references", ()))]

    def windows(self, spans: np.ndarray) -> list[Window]:
        """spans: [windows, 3], as `window_ranges` gives them."""
        arcs = self.annotations
        return [
            Window(
                [self.source[i] for i in range(first, stop)],
                [self.target[i] for i in range(first, stop)],
                context=start - first,
                annotations=[arcs[i] for i in range(first, stop)] if arcs else None,
                framing=self._framing(first),
            )
            for first, start, stop in np.asarray(spans).tolist()
        ]

    def _framing(self, line: int) -> Framing | None:
        index = bisect_right(self.parts, line, key=lambda part: part.lines.stop)
        return self.parts[index].framing if self.parts else None


class SplitWriter:
    """A split that is being written. The caller makes the folder appear atomically."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.pairs = self.documents = 0
        self._tokens = dict.fromkeys(SIDES, 0)
        self._last_document = -1
        self._arcs: dict[str, int] | None = None
        self._labels: dict[str, int] = {}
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

    def add_annotations(self, annotations: Sequence[Annotation]) -> None:
        """Those of the pairs that were added last."""
        if not annotations:
            return
        known = self._labels
        labels = [known.setdefault(name, len(known)) for own in annotations for name in own.labels]
        rows = np.column_stack([np.concatenate([own.arcs for own in annotations]), labels])
        self._arcs = self._arcs or {"arcs": 0, ACROSS: 0}
        ends = self._arcs["arcs"] + np.cumsum([len(own.arcs) for own in annotations])
        self._append("arcs.rows", rows.astype(_ID))
        self._append("arcs.ends", ends.astype(_INDEX))
        self._append("source.offsets", np.concatenate([a.offsets for a in annotations]).astype(_ID))
        self._append("source.numbers", np.array([own.number for own in annotations], _INDEX))
        self._arcs["arcs"] += len(rows)
        self._arcs[ACROSS] += int(np.count_nonzero(rows[:, 0]))

    def finish(self, text: dict[str, Any] | None = None) -> Split:
        content: dict[str, Any] = {"pairs": self.pairs, "documents": self.documents, "text": text}
        if self._arcs is not None:
            content |= {"labels": list(self._labels), "arcs": self._arcs}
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
