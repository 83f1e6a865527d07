"""Downloads that retry, resume and are verified before they get their name.

urllib3's Retry repeats a request, but does not continue a transfer that breaks half-way, which is
how downloads of gigabytes fail. So the retries are ours.
"""

import logging
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from mtgraph.data import cache
from mtgraph.data.formats.archives import MAX_BYTES
from mtgraph.errors import UserError

ATTEMPTS = 4  # in a row that bring nothing new
PAUSE_SECONDS = 1.0
TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def download(url: str, path: Path, checksum: str | None) -> None:
    """Fetch `url` to `path`, unless another job does. A partial file is kept to resume from."""
    part = _part(path)
    with cache.sole_writer(path.parent):
        if path.exists():
            return
        log.info("Downloading %s", url)
        try:
            was_resumed = _fetch(url, part)
            problem = _problem(part, checksum)
            if problem and was_resumed:  # the first half may be of another version
                part.unlink()
                _fetch(url, part)
                problem = _problem(part, checksum)
            if problem:
                part.unlink()
                raise OSError(problem)
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(
                f"Cannot download {url}: {getattr(error, 'reason', error)}. Fetch {path.name} "
                f"another way and put it in {path.parent}, or set dataset.path to a folder that "
                "holds it, or dataset.mirror to a server that does."
            ) from error
        part.replace(path)


def remove_unfinished(path: Path) -> None:
    """Delete what a killed download left of a file that has since arrived another way."""
    with suppress(OSError):  # a cache that a colleague filled may be read-only
        if _part(path).exists():
            with cache.sole_writer(path.parent):
                _part(path).unlink()


def _part(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def algorithm_of(checksum: str) -> str:
    return "md5" if len(checksum) == 32 else "sha256"


def _problem(part: Path, checksum: str | None) -> str | None:
    with part.open("rb") as file:
        if file.read(200).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            return "the server sent a web page instead"
    if checksum and (found := cache.hash_file(part, algorithm_of(checksum))) != checksum.lower():
        return f"its checksum is {found}, where dataset.checksums has {checksum}"
    return None


def _fetch(url: str, part: Path) -> bool:
    """Complete `part`. Returns whether it was put together from several transfers."""
    failures, furthest = 0, _size(part)
    while True:
        try:
            return _transfer(url, part)
        except (OSError, HTTPException) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else None
            if status == 416:  # what we have is no beginning of this file
                part.unlink(missing_ok=True)
            failures = 0 if _size(part) > furthest else failures + 1
            furthest = max(furthest, _size(part))
            is_final = status is not None and status < 500 and status not in (408, 416, 429)
            if is_final or failures == ATTEMPTS:
                raise
            log.info("Trying again after: %s", getattr(error, "reason", error))
            time.sleep(PAUSE_SECONDS * failures)


def _transfer(url: str, part: Path) -> bool:
    headers = {"User-Agent": "mtgraph"}
    if have := _size(part):
        headers["Range"] = f"bytes={have}-"
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        start = have if response.status == 206 else 0
        length = response.headers.get("Content-Length")
        total = start + int(length) if length else None
        bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, leave=False, disable=None)
        with bar, part.open("ab" if start else "wb") as file:
            while block := response.read1(2**20):
                if max(total or 0, file.tell()) > MAX_BYTES:
                    raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB")
                bar.update(file.write(block))
    if total is not None and _size(part) < total:
        raise OSError(f"the connection closed after {_size(part):,} of {total:,} bytes")
    return start > 0


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0
