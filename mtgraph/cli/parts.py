"""A large translation in parts on disk, so that it continues after a stop and can be shared out.

A part's name tells all that decided its content, so jobs need no locks, and none reads a stale one.
"""

import argparse
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mtgraph import storage
from mtgraph.data.cache import digest, hash_file
from mtgraph.model.folder import CONFIG, WEIGHTS, find_model

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PART_LINES = 2048  # Enough to sort into full batches, and little to lose.
# These may change between two starts, or between shards. Any other flag makes other parts.
FREE_FLAGS = {
    "runs",
    "input",
    "output",
    "outputs",
    "shard",
    "nproc",
    "device",
    "batch_tokens",
    "_given",
}
Group = list[list[str]]  # Documents, each a list of lines.


def make(
    flags: argparse.Namespace,
    documents: Iterable[list[str]],
    translate: Callable[[Group, int], list[str]],
    advance: Callable[[int], object],
) -> list[Path]:
    """Translate the parts that this shard still lacks, and return the names of all shards' parts.

    `translate` takes a group and the number of lines before it. `advance` takes lines passed.
    """
    folder, settings = flags.output.with_name(f"{flags.output.name}.parts"), _settings(flags)
    found = [path.name.partition("-")[0] for path in folder.glob("*-*-*.json")]
    if settings in found:
        log.info(f"Continuing after the {found.count(settings)} finished parts in {folder}.")
    elif found:
        log.warning(f"The parts in {folder} are of another model or other flags, and are not used.")

    shard, shards = flags.shard or (0, 1)
    paths, before = [], 0
    for index, group in enumerate(_cut(documents)):
        paths.append(folder / f"{settings}-{index:06}-{digest([before, group])[:16]}.json")
        if index % shards == shard and _read(paths[-1]) is None:
            folder.mkdir(parents=True, exist_ok=True)
            part = {"lines": translate(group, before)}
            storage.write_json(paths[-1], part, FORMAT_VERSION, checked=True)
        before += (size := sum(map(len, group)))
        advance(size)
    return paths


def lines_of(path: Path) -> list[str]:
    if (lines := _read(path)) is None:
        raise storage.DamagedError(f"{path} is damaged. Run the command again without --shard.")
    return lines


def remove(paths: list[Path]) -> None:
    """Delete these parts, and their folder unless it holds more."""
    for path in paths:
        path.unlink(missing_ok=True)
    if paths:
        with suppress(OSError):
            paths[0].parent.rmdir()


def _settings(flags: argparse.Namespace) -> str:
    """A digest of the models, the flags and the files that they name."""

    def content(value: object) -> object:
        if isinstance(value, list):
            return list(map(content, value))
        if isinstance(value, Path) and value.exists():
            return hash_file(value) if value.is_file() else uuid.uuid4().hex  # A pipe is unknown.
        return str(value)

    folders = [find_model(Path(run).expanduser()) for run in flags.runs]
    models = [folder / name for folder in folders for name in (CONFIG, WEIGHTS)]
    given = {name: content(value) for name, value in vars(flags).items() if name not in FREE_FLAGS}
    return digest([content(models), given])[:16]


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


def _read(path: Path) -> list[str] | None:
    with suppress(storage.DamagedError):
        stored = storage.read_json(path, FORMAT_VERSION)
        if "crc32" in stored and storage.is_intact(stored):
            return stored["lines"]
    return None
