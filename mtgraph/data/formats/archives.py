"""Single members of zip and tar archives, unpacked into the cache."""

import logging
import posixpath
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from mtgraph import storage
from mtgraph.data import cache
from mtgraph.data.formats.lines import READ_ERRORS, check_expansion
from mtgraph.errors import UserError, suggest

FORMAT_VERSION = 1
MAX_BYTES = 2**39  # of a download, and of an archive's content
MAX_MEMBERS = 10**6

_SUFFIX = r"\.(?:zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)"
# zipfile raises RuntimeError for a password or an unknown method.
_ARCHIVE_ERRORS = (*READ_ERRORS, tarfile.TarError, zipfile.BadZipFile, RuntimeError)

log = logging.getLogger(__name__)


def is_archive(name: str) -> bool:
    return re.search(_SUFFIX + "$", name, re.IGNORECASE) is not None


def split_name(name: str) -> tuple[str | None, str]:
    """`a.tgz/b.zip/c` gives the innermost archive, `a.tgz/b.zip`, and its member `c`."""
    found = re.fullmatch(rf"(.*{_SUFFIX})/(.+)", name, re.IGNORECASE)
    return (found[1], found[2]) if found else (None, name)


def members(archive: Path, cache_dir: Path) -> dict[str, int]:
    """The position of each file in the archive. Listing reads all of a tar, so it is kept."""
    listing = _folder(archive, cache_dir) / "members.json"
    with suppress(storage.DamagedError):
        return storage.read_json(listing, FORMAT_VERSION)["members"]
    with cache.sole_writer(listing.parent), _explained(archive):
        found = _zip_members(archive) if _is_zip(archive) else _tar_members(archive)
        # A name that is not UTF-8 cannot be asked for, nor stored.
        found = {name.encode(errors="replace").decode(): at for name, at in found.items()}
        storage.write_json(listing, {"members": found}, FORMAT_VERSION)
    return found


def extract(archive: Path, member: str, cache_dir: Path) -> Path:
    """Unpack one member. Its place is ours to choose, so no name can lead out of the cache."""
    listing = members(archive, cache_dir)
    # Repacking adds or drops leading folders.
    alike = [n for n in listing if n.endswith("/" + member) or member.endswith("/" + n)]
    matches = [member] if member in listing else alike
    if len(matches) != 1:
        hint = suggest(member, islice(matches or listing, 200))
        raise UserError(f"{archive} has no file {member}. {hint}")
    position, name = listing[matches[0]], posixpath.basename(member).strip(".") or "member"
    path = _folder(archive, cache_dir) / str(position) / name
    if not _is_whole(path, cache_dir):
        with cache.sole_writer(path.parent):
            if not _is_whole(path, cache_dir):
                if path.exists():
                    log.warning("The cached %s is damaged, and is unpacked again.", path)
                _unpack(archive, position, path)
                cache.seal(path.parent)
    return path


def _is_whole(path: Path, cache_dir: Path) -> bool:
    with suppress(storage.DamagedError):
        cache.verify(path.parent, cache_dir)
        return path.exists()
    return False


def _unpack(archive: Path, position: int, path: Path) -> None:
    with storage.atomic_file(path) as partial, partial.open("wb") as file, _explained(archive):
        if _is_zip(archive):
            with zipfile.ZipFile(archive) as opened:
                shutil.copyfileobj(opened.open(opened.infolist()[position]), file, 2**20)
        else:
            with tarfile.open(archive) as tar:
                content = tar.extractfile(next(islice(tar, position, None)))
                assert content is not None
                shutil.copyfileobj(content, file, 2**20)


def _folder(archive: Path, cache_dir: Path) -> Path:
    return cache_dir / "unpacked" / cache.checksum(archive, cache_dir)[:32]


def _is_zip(archive: Path) -> bool:
    with archive.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def _zip_members(archive: Path) -> dict[str, int]:
    with zipfile.ZipFile(archive) as opened:
        entries = opened.infolist()
    _check_size(archive, sum(entry.file_size for entry in entries), len(entries))
    return {_normal(e.filename): at for at, e in enumerate(entries) if not e.is_dir()}


def _tar_members(archive: Path) -> dict[str, int]:
    files, links, size = {}, {}, 0
    with tarfile.open(archive) as opened:
        for position, entry in enumerate(opened):
            size += entry.size
            _check_size(archive, size, position)
            if entry.isfile():
                files[_normal(entry.name)] = position
            elif entry.issym() or entry.islnk():
                folder = posixpath.dirname(entry.name) if entry.issym() else ""
                links[_normal(entry.name)] = _normal(posixpath.join(folder, entry.linkname))
        # The checksum of a compressed stream is at its very end.
        while block := opened.fileobj.read(2**20):  # type: ignore[union-attr]
            size += len(block)
            _check_size(archive, size, 0)
    return files | {name: files[target] for name, target in links.items() if target in files}


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _check_size(archive: Path, size: int, count: int) -> None:
    if size > MAX_BYTES or count > MAX_MEMBERS:
        raise UserError(
            f"{archive} holds over {MAX_BYTES >> 30} GiB or {MAX_MEMBERS:,} files. Unpack the "
            "files you need yourself."
        )
    check_expansion(archive, size, archive.stat().st_size)


@contextmanager
def _explained(archive: Path) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        if getattr(error, "errno", None):  # the disk's fault, not the archive's
            raise
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(
            f"Cannot unpack {archive} ({reason}). If it is damaged or cut short, fetch it again."
        ) from error
