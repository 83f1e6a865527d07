"""What keeps the cache right: checksums of content, and locks between jobs."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mtgraph import storage

FORMAT_VERSION = 1
SEAL = ".checksums.json"
REMEMBER_ABOVE = 2**23  # smaller files are hashed each time, which takes milliseconds

log = logging.getLogger(__name__)


def default_folder() -> Path:
    """The default of the key `cache_dir`, for what takes no keys."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "mtgraph")
    return Path(os.environ.get("MTGRAPH_CACHE", usual)).expanduser()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    state = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(2**20):
            state.update(block)
    return state.hexdigest()


def checksum(path: Path, cache_dir: Path, algorithm: str = "sha256") -> str:
    """The hash of a file, remembered for a large one until anything writes to it."""
    status = path.stat()
    if status.st_size <= REMEMBER_ABOVE:
        return hash_file(path, algorithm)
    # Tools restore the modification time, but cannot restore the change time.
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    note = cache_dir / "checksums" / f"{digest([str(path.resolve()), algorithm])[:32]}.json"
    with suppress(storage.DamagedError):
        known = storage.read_json(note, FORMAT_VERSION)
        if known.get("stamp") == stamp and "checksum" in known:
            return known["checksum"]
    value = hash_file(path, algorithm)
    with suppress(OSError):  # a cache that a colleague filled may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(note, {"stamp": stamp, "checksum": value}, FORMAT_VERSION)
    return value


def seal(folder: Path) -> None:
    """Store the checksum of every file in `folder`, for `verify`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    sums = {path.relative_to(folder).as_posix(): hash_file(path) for path in files}
    storage.write_json(folder / SEAL, {"files": sums}, FORMAT_VERSION)


def verify(folder: Path, cache_dir: Path) -> None:
    """Raise DamagedError if a file has changed since `seal`."""
    sums = storage.read_json(folder / SEAL, FORMAT_VERSION).get("files")
    if not isinstance(sums, dict):
        raise storage.DamagedError(f"{folder / SEAL} is damaged.")
    for name, expected in sums.items():
        if not (folder / name).is_file() or checksum(folder / name, cache_dir) != expected:
            raise storage.DamagedError(f"{folder / name} does not have its checksum.")


def fill(folder: Path, cache_dir: Path, write: Callable[[Path], None]) -> None:
    """Unless `folder` is there and whole, have `write` fill an empty one that takes its place."""
    if not _damage(folder, cache_dir):
        return
    with sole_writer(folder.parent):
        if damage := _damage(folder, cache_dir):
            if folder.exists():
                log.warning("The prepared data is damaged, and is made again: %s", damage)
            with storage.atomic_folder(folder) as partial:
                write(partial)
                seal(partial)


def _damage(folder: Path, cache_dir: Path) -> str | None:
    try:
        verify(folder, cache_dir)
    except storage.DamagedError as error:
        return str(error).partition(" Restore")[0]
    return None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold `folder` against other jobs, and clear what a killed one left in it."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.info("Waiting for another job that is writing %s", folder)
        lock.acquire()
    try:
        storage.remove_partials(folder)
        yield
    finally:
        lock.release()
