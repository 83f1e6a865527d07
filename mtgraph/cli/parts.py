"""A translation's input in groups of documents: as they arrive, or as parts that are kept on disk.

With parts, a large translation continues after a stop and can be shared out. A part's name tells
all that decided its content, so jobs need no locks, and none reads a stale one.
"""

import argparse
import logging
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import TypeVar

from mtgraph import storage, user_code
from mtgraph.data.formats.lines import stream_lines
from mtgraph.data.formats.rows import DEFAULT_MARKER
from mtgraph.data.windows import blank_separated
from mtgraph.evaluation import kept
from mtgraph.evaluation.documents import ALWAYS, LINES, ONE, UNMARKED
from mtgraph.metrics import metric_named

log = logging.getLogger(__name__)

# The first answer comes quickly. Later groups are larger, and so sort into better batches.
FIRST_GROUP, LARGEST_GROUP = 8, 4096
PART_LINES = 2048  # Enough to sort into full batches, and little to lose.
# These may change between two starts, or between shards. Any other flag makes other parts.
FREE_FLAGS = {"runs", "input", "output", "outputs", "shard", "nproc", "device", "batch_tokens"}
Document = list[str]
Group = list[Document]
Item = TypeVar("Item")
SILENCE = 2.0  # seconds
SILENT = (
    "Context is not in use: the input paused before any blank line, so each line is now answered "
    "as it comes. To have a document awaited up to its blank line, add --documents."
)


class Arrivals(Iterator[Item]):
    """An iterator that a thread reads ahead, so that one can tell whether it would block."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._queue: queue.Queue[Item | Exception] = queue.Queue(LARGEST_GROUP)
        self._next: Item | Exception | None = None
        threading.Thread(target=self._read, args=[items], daemon=True).start()

    def __next__(self) -> Item:
        item = self._queue.get() if self._next is None else self._next
        self._next = item if isinstance(item, Exception) else None
        if isinstance(item, Exception):
            raise item
        return item

    def is_silent(self, seconds: float) -> bool:
        """Whether nothing comes within this time, not even the end."""
        if self._next is None:
            with suppress(queue.Empty):
                self._next = self._queue.get(timeout=seconds)
        return self._next is None

    def has_item(self) -> bool:
        return not self.is_silent(0) and not isinstance(self._next, Exception)

    def _read(self, items: Iterator[Item]) -> None:
        try:
            while True:
                self._queue.put(next(items))
        except Exception as error:  # The end is a StopIteration.
            self._queue.put(error)


def as_documents(lines: Iterable[str], starts: list[int] | None) -> Iterator[Document]:
    """Without `starts`, each line alone."""
    remaining = iter(lines)
    if starts is None:
        return ([line] for line in remaining)
    sizes = [*(stop - start for start, stop in pairwise(starts)), None]
    return filter(None, (list(islice(remaining, size)) for size in sizes))


def piped_documents(rule: str, warns: bool = True) -> Iterator[Document]:
    """Those of standard input, as a file would give them, and each as soon as it is known.

    warns: of an input that ends without having marked any.
    """
    # Unbuffered, since Python cannot exit while a thread waits on a buffered stream.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stream:
        lines = stream_lines(stream, "standard input")
        if rule == LINES:
            yield from as_documents(lines, None)
            return
        head = list(islice(lines, 1))
        if [line.strip() for line in head] == [DEFAULT_MARKER]:
            runs = groupby(lines, lambda line: line.strip() == DEFAULT_MARKER)
            marked = (list(own) for is_marker, own in runs if not is_marker)
            yield from as_documents(chain(*marked), [0]) if rule == ONE else marked
        elif rule == ONE:
            yield from as_documents(chain(head, lines), [0])
        elif rule == ALWAYS:
            yield from blank_separated(chain(head, lines))
        else:
            yield from _if_parted(head, Arrivals(lines), warns)


def _if_parted(head: list[str], lines: Arrivals[str], warns: bool) -> Iterator[Document]:
    """Documents, once a blank line stands between two others. Else each line alone.

    Whoever falls silent may be waiting for an answer, so then it is settled by what has come.
    """
    has_text, follows_blank = any(map(str.strip, head)), False
    while not (is_silent := lines.is_silent(SILENCE)) and (line := next(lines, None)) is not None:
        head.append(line)
        if follows_blank and line.strip():
            return blank_separated(chain(head, lines))
        follows_blank, has_text = has_text and not line.strip(), has_text or bool(line.strip())
    if is_silent and follows_blank:
        return blank_separated(chain(head, lines))
    if is_silent or warns:
        log.warning(SILENT if is_silent else UNMARKED)
    return as_documents(chain(head, lines), None)


def file_groups(documents: Iterator[Document]) -> Iterator[Group]:
    size = FIRST_GROUP
    while group := list(islice(documents, size)):
        yield group
        size = LARGEST_GROUP


def arriving_groups(documents: Iterator[Document]) -> Iterator[Group]:
    """Whatever has arrived so far, without waiting for more."""
    arrivals, size = Arrivals(documents), FIRST_GROUP
    for first in arrivals:
        group = [first]
        while len(group) < size and arrivals.has_item():
            group.append(next(arrivals))
        yield group
        size = LARGEST_GROUP


def make(
    flags: argparse.Namespace,
    models: kept.ModelFiles,
    documents: Iterable[Document],
    translate: Callable[[Group, int], list[str]],
    advance: Callable[[int], object],
) -> list[Path]:
    """Translate the parts that this shard still lacks, and return the names of all shards' parts.

    `translate` takes a group and the number of lines before it. `advance` takes lines passed.
    """
    folder = flags.output.with_name(f"{flags.output.name}.parts")
    parts = kept.Kept(folder, models.key(), _settings(flags))
    found = [path.name.partition("-")[0] for path in folder.glob("*-*.json")]
    if parts.name in found:
        log.info(f"Continuing after the {found.count(parts.name)} finished parts in {folder}.")
    elif found:
        log.warning(f"The parts in {folder} are of other weights, code or flags, and are not used.")

    shard, shards = getattr(flags, "shard", None) or (0, 1)
    paths, before = [], 0
    for index, group in enumerate(_cut(documents)):
        paths.append(parts.path([before, group]))
        if index % shards == shard and kept.read(paths[-1]) is None:
            kept.write(paths[-1], translate(group, before))
        before += (size := sum(map(len, group)))
        advance(size)
    return paths


def lines_of(path: Path) -> list[str]:
    if (lines := kept.read(path)) is None:
        raise storage.DamagedError(f"{path} is damaged. Run the command again without --shard.")
    return lines


def remove(paths: list[Path]) -> None:
    """Delete these parts, and their folder unless it holds more."""
    for path in paths:
        path.unlink(missing_ok=True)
    if paths:
        with suppress(OSError):
            paths[0].parent.rmdir()


def _settings(flags: argparse.Namespace) -> list[object]:
    given = {name: own for name, own in vars(flags).items() if name not in {*FREE_FLAGS, "_given"}}
    if not (name := given.get("mbr_metric") or given.get("metric")):
        return [given]
    return [given, metric_named(name, "en").fingerprint or user_code.checksum([name])]


def _cut(documents: Iterable[list[str]]) -> Iterator[Group]:
    """Groups of whole documents, which depend on the text alone."""
    group, lines = [], 0
    for document in documents:
        group.append(document)
        lines += len(document)
        if lines >= PART_LINES:
            yield group
            group, lines = [], 0
    if group:
        yield group
