"""Stored files: written whole or not at all, and read only in a format we know."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtgraph.errors import UserError

PARTIAL_SUFFIX = ".partial"


class DamagedError(UserError):
    """A stored file is missing, cut short or not what its name says."""


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: Path, content: dict[str, Any], version: int, checked: bool = False) -> None:
    """`checked` adds a checksum of the content, for `is_intact`."""
    versioned = {"format_version": version, **content}
    if checked:
        versioned["crc32"] = _json_checksum(versioned)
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
    return content.get("crc32") in (None, _json_checksum(rest))


def file_checksum(path: Path) -> str:
    """CRC-32, which finds accidents as well as a cryptographic hash does, and much faster."""
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return f"{total:08x}"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to. On success it is synced and replaces `path`."""
    partial = _partial_name(path)
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. On success it is synced and replaces `path`.

    A folder cannot be renamed over another, so an earlier `path` is moved aside first. A kill
    between the two renames leaves no `path`, but never half of one.
    """
    partial, earlier = _partial_name(path), _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for member in [*partial.rglob("*"), partial]:
            _sync(member)
        if path.exists():
            path.rename(earlier)
        partial.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must be its only writer."""
    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _json_checksum(content: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
