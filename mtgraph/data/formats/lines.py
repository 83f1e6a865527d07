"""Bytes to lines: decompression, encodings and line ends, in the one place all readers share.

The standard library does the work. xopen would pick the decompressor too, but cannot tell how much
of the packed file it has read, which the limit on expansion needs.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mtgraph.errors import UserError

MAX_LINE = 2**20
MAX_EXPANSION = 500  # text compresses about 3 to 10 times
FREE_EXPANSION = 2**26  # bytes that may be unpacked at any ratio
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
XML_OPENING = re.compile(r"\s*(<\?xml\s|<!doctype\s|<(tmx|xliff)\s+(version|xmlns))", re.IGNORECASE)
CONLLU_OPENING = re.compile(
    r"\s*(# ?(newdoc\b|newpar\b|sent_id ?=|text ?=|generator ?=|global\.columns ?=)"
    r"|1(-\d)?(\t[^\t\n]+){5}\t(\d+|_)(\t[^\t\n]+){3}(\n|$))"
)

_BLOCK = 2**18
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",  # first, as its mark begins with UTF-16's
    rb"\xff\xfe|\xfe\xff": "utf-16",
}
_XML_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"']((?!utf)[\w-]+)", re.IGNORECASE)

# Invalid bytes become a character that no valid text holds, so that their line can be named.
_INVALID = "\udfff"
codecs.register_error("mtgraph", lambda error: (_INVALID, error.end))  # type: ignore[attr-defined]


def read_lines(path: Path, is_table: bool = False) -> Iterator[str]:
    """The lines of a plain or compressed file. A lone CR is text, unless it ends all the lines."""
    return _split(read_chunks(path, is_table), str(path))


def stream_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of plain text, each as soon as it arrives."""
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a full block
    text = _as_text(read, name)
    yield from plain_text(_split(_chunks(text.readline, text.encoding, name), name), name)


def plain_text(lines: Iterator[str], name: object) -> Iterator[str]:
    """The same lines, unless they are XML or CoNLL-U. In a pipe, nothing has checked that yet."""
    for first in lines:
        for kind, opening in ("XML", XML_OPENING), ("CoNLL-U", CONLLU_OPENING):
            if opening.match(first):
                raise UserError(
                    f"{name} is {kind}, which is read only from a file. Give the file's name."
                )
        yield first
        yield from lines


def read_chunks(path: Path, is_table: bool = False) -> Iterator[str]:
    """The text of a plain or compressed file in pieces, for formats that have no lines."""
    with _opened(path) as read:
        text = _as_text(read, str(path), is_table)
        yield from _chunks(text.read, text.encoding, str(path))


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", name, flags=re.IGNORECASE)


def check_expansion(name: object, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_EXPANSION} times its size, which no real corpus does. "
            "If you trust it, unpack it yourself."
        )


@contextmanager
def _opened(path: Path) -> Iterator[Callable[[int], bytes]]:
    """A function that reads the file's unpacked bytes."""
    try:
        with path.open("rb") as packed:
            head = packed.peek(10)
            if head.startswith(b"PK\x03\x04"):
                raise UserError(
                    f"{path} is a zip archive or a workbook. Name a file in it, as in "
                    "corpus.zip/train.en, or save the sheet as CSV."
                )
            opener = next((o for magic, o in _DECOMPRESSORS.items() if re.match(magic, head)), None)
            content = opener(packed) if opener else packed

            def read(size: int) -> bytes:
                if opener and packed.seekable():
                    check_expansion(path, content.tell(), packed.tell())
                return content.read(size)

            yield read
    except (*READ_ERRORS, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {reason}.") from error


class _Source(io.RawIOBase):
    """A function that reads bytes, as the stream that `io` can buffer and decode."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._read(len(buffer))
        buffer[: len(block)] = block
        return len(block)


def _as_text(read: Callable[[int], bytes], name: str, is_table: bool = False) -> io.TextIOWrapper:
    stream = io.BufferedReader(_Source(read), 2**18)
    head = stream.peek()
    encoding = _encoding(head, name)
    ends = re.findall(r"\r\n?|\n", head.decode(encoding, "ignore"))
    returns = ends.count("\r")
    # Excel for Mac ends rows with CR, and the lines inside a cell with LF.
    is_mac = ends[:1] == ["\r"] and (
        2 * returns > len(ends) if is_table else 1 < returns == len(ends)
    )
    return io.TextIOWrapper(stream, encoding, "mtgraph", newline=None if is_mac else "\n")


def _encoding(head: bytes, name: str) -> str:
    """The encoding that the first bytes announce."""
    for mark, encoding in _ENCODINGS.items():
        if re.match(mark, head):
            return encoding
    if head.count(0) > max(1, len(head) // 8):
        raise UserError(
            f"{name}, line 1: binary data, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    declared = _XML_ENCODING.match(head)
    encoding = declared[1].decode() if declared else "utf-8-sig"
    try:
        # Python also calls its escapes an encoding, and those can give any code point.
        is_known = not declared or rb"\u0041".decode(encoding, "ignore") != "A"
    except (LookupError, UnicodeError):
        is_known = False
    if not is_known:
        raise UserError(f"{name}, line 1: unknown encoding {encoding}. Save it as UTF-8.")
    return encoding


def _chunks(read: Callable[[int], str], encoding: str, name: str) -> Iterator[str]:
    line = 1
    while chunk := read(_BLOCK):
        valid, invalid, _ = chunk.partition(_INVALID)
        yield valid  # so that the lines before a fault are still answered
        line += valid.count("\n")
        if invalid:
            encoding = encoding.removesuffix("-sig").upper()
            raise UserError(f"{name}, line {line}: not valid {encoding}. Save the file as UTF-8.")


def _split(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Splitting whole chunks is faster than a `readline` for each line."""
    rest, count = "", 0
    for chunk in chunks:
        lines = (rest + chunk).replace("\r\n", "\n").split("\n")
        # A chunk is shorter than the limit, so only the line carried over can exceed it.
        if len(lines[0]) > MAX_LINE:
            raise UserError(
                f"{name}, line {count + 1}: longer than {MAX_LINE:,} characters. "
                "Put one sentence on a line, and end lines with LF or CRLF."
            )
        rest = lines.pop()
        count += len(lines)
        yield from lines
    if rest:
        yield rest
