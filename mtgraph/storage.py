"""Stored files: written whole or not at all, and read only in a format we know."""

import fcntl
import glob
import json
import os
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mtgraph.errors import UserError

PARTIAL_SUFFIX = ".partial"
LOCKING_SECONDS = 1  # A temporary that is newer may not be locked yet.


class DamagedError(UserError):
    """A stored file is missing, cut short or not what its name says."""


def absolute(path: str) -> str:
    return os.path.normpath(Path(path).expanduser().absolute())


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: Path, content: dict[str, Any], version: int, checked: bool = False) -> None:
    """`checked` adds a checksum of the content, for `is_intact`."""
    versioned = {"format_version": version, **content}
    if checked:
        versioned["crc32"] = text_checksum(json.dumps(versioned))
    write_text(path, json.dumps(versioned, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """What `write_json` stored, provided that its format is no newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > version
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged. Restore it from a copy.") from error
    if is_newer:
        raise UserError(
            f"{path} has format {content['format_version']}, and this mtgraph reads up to "
            f"{version}. Upgrade mtgraph."
        )
    return content


def is_intact(content: dict[str, Any]) -> bool:
    """Whether JSON content matches its checksum. Content that has none passes."""
    rest = {key: value for key, value in content.items() if key != "crc32"}
    return content.get("crc32") in (None, text_checksum(json.dumps(rest)))


def text_checksum(text: str) -> str:
    """The `file_checksum` of what `write_text` would write."""
    return f"{zlib.crc32(text.encode()):08x}"


def file_checksum(path: Path) -> str:
    """CRC-32, which finds accidents as well as a cryptographic hash does, and much faster."""
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to. On success it is synced and replaces `path`.

    A file or folder that is replaced keeps its mode and its group.
    """
    with _partial(path, Path.touch) as partial:
        yield partial
        _sync(partial)
        _take_over_mode(path, partial)
        partial.replace(path)
        _sync(path.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. On success it is synced and replaces `path`.

    A folder cannot be renamed over another, so an earlier `path` is moved aside first. A kill
    between the two renames leaves no `path`, but never half of one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _partial(path, Path.mkdir) as partial:
        yield partial
        for member in [*partial.rglob("*"), partial]:
            _sync(member)
        _take_over_mode(path, partial)
        earlier = path.rename(_partial_name(path)) if path.exists() else None
        partial.rename(path)
        _sync(path.parent)
        if earlier:
            _remove(earlier)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _remove(leftover)


@contextmanager
def _partial(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A locked temporary for `path`. An earlier one that nobody locks is a killed writer's."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}{PARTIAL_SUFFIX}"):
        with suppress(OSError), _locked(leftover):
            if time.time() - leftover.stat().st_mtime > LOCKING_SECONDS:
                _remove(leftover)
    partial = _partial_name(path)
    create(partial)
    with ExitStack() as stack:
        stack.callback(_remove, partial)
        _take_over_mode(path, partial, stat.S_IRWXU)  # Before any private content is in it.
        with suppress(OSError):  # Where locks do not work, nobody can take one to remove it.
            stack.enter_context(_locked(partial))
        yield partial


def _take_over_mode(path: Path, partial: Path, more: int = 0) -> None:
    with suppress(OSError):  # There may be no earlier one, and some file systems have no modes.
        earlier = path.stat()
        if stat.S_IFMT(earlier.st_mode) == stat.S_IFMT(partial.stat().st_mode):
            partial.chmod(stat.S_IMODE(earlier.st_mode) | more)
            os.chown(partial, -1, earlier.st_gid)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
