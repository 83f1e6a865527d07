"""Downloads that retry, resume and are verified before they get their name.

pooch and urllib3's Retry repeat a request, but do not continue a transfer that breaks half-way,
which is how downloads of gigabytes fail. So the retries are ours.
"""

import logging
import re
import time
import urllib.error
import urllib.request
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from string import punctuation
from urllib.parse import quote, unquote, urlsplit

from tqdm import tqdm

from mtgraph.data import cache
from mtgraph.data.formats.archives import MAX_BYTES
from mtgraph.errors import UserError
from mtgraph.redaction import redact

ATTEMPTS = 4  # in a row that bring nothing new
PAUSE_SECONDS = 1.0
TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def download(url: str, path: Path, checksum: str | None) -> None:
    """Fetch `url` to `path`, unless another job does. A partial file is kept to resume from."""
    part = path.with_name(f".{path.name}.part")
    with cache.sole_writer(path.parent):
        if not path.exists():
            log.info("Downloading %s", public_address(url))
            try:
                _fetch_whole(url, part, checksum)
            except (OSError, HTTPException, ValueError) as error:
                # Not chained, since urllib's errors may quote the address.
                raise UserError(
                    f"Cannot download {public_address(url)}: {_reason(error)}. Fetch {path.name} "
                    f"another way and put it in {path.parent}, or set dataset.path to a folder "
                    "that holds it, or dataset.mirror to a server that does."
                ) from None
            part.replace(path)
        for leftover in (part, _version(part)):
            leftover.unlink(missing_ok=True)


def public_address(url: str) -> str:
    """Without its login, its query, and whatever came from the environment."""
    parts = urlsplit(url)
    if parts.query:  # Cut from its query, an address from the environment would not be known.
        url = f"{parts.scheme}://{parts.netloc}/.../{parts.path.rpartition('/')[2]}"
    return re.sub("(?<=://)[^/]*@", "", redact(url))


def address_key(url: str) -> str:
    """A hash of the whole address. It leaves out the password, which could be guessed from it."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return cache.digest([parts.scheme, parts.username, host, parts.path, parts.query])[:32]


def algorithm_of(checksum: str) -> str:
    return "md5" if len(checksum) == 32 else "sha256"


def _reason(error: Exception) -> str:
    return redact(str(getattr(error, "reason", error)))


def _version(part: Path) -> Path:
    """Holds the server's ETag or date for what is in `part`."""
    return part.with_suffix(".version")


def _fetch_whole(url: str, part: Path, checksum: str | None) -> None:
    was_resumed = _fetch(url, part)
    problem = _problem(part, checksum)
    if problem and was_resumed:  # the first half may be of another version
        part.unlink()
        _fetch(url, part)
        problem = _problem(part, checksum)
    if problem:
        part.unlink()
        raise OSError(problem)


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
            log.info("Trying again after: %s", _reason(error))
            time.sleep(PAUSE_SECONDS * failures)


def _open(url: str, headers: dict[str, str]) -> HTTPResponse:
    """urllib takes no login in an HTTP address. Its handler sends one to that host alone."""
    parts, logins = urlsplit(url), urllib.request.HTTPPasswordMgrWithPriorAuth()
    if parts.username and parts.scheme in ("http", "https"):
        host = parts.netloc.rpartition("@")[2]
        login = unquote(parts.username), unquote(parts.password or "")
        logins.add_password(None, f"{parts.scheme}://{host}", *login, is_authenticated=True)
        parts = parts._replace(netloc=host)
    parts = parts._replace(
        path=quote(parts.path, punctuation), query=quote(parts.query, punctuation)
    )
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(logins))
    request = urllib.request.Request(parts.geturl(), headers={"User-Agent": "mtgraph", **headers})
    return opener.open(request, timeout=TIMEOUT_SECONDS)


def _transfer(url: str, part: Path) -> bool:
    headers, version = {}, _version(part)
    if have := _size(part):
        headers["Range"] = f"bytes={have}-"
        # A file that has changed since then is sent whole, and not joined to the old half.
        if version.exists() and (known := version.read_text("utf-8")):
            headers["If-Range"] = known
    with _open(url, headers) as response:
        start = have if response.status == 206 else 0
        if not start:
            part.unlink(missing_ok=True)
            tag = response.headers.get("ETag", "")
            is_strong = tag.startswith('"')  # If-Range takes no other
            version.write_text(
                tag if is_strong else response.headers.get("Last-Modified", ""), "utf-8"
            )
        length = response.headers.get("Content-Length")
        total = start + int(length) if length else None
        bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, leave=False, disable=None)
        with bar, part.open("ab") as file:
            while block := response.read1(2**20):
                if max(total or 0, file.tell()) > MAX_BYTES:
                    raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB")
                bar.update(file.write(block))
    if total is not None and _size(part) < total:
        raise OSError(f"the connection closed after {_size(part):,} of {total:,} bytes")
    return start > 0


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0
