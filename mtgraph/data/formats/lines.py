"""Bytes to lines: decompression, encodings and line ends, in the one place all readers share."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from mtgraph.errors import UserError

MAX_LINE = 2**20
MAX_EXPANSION = 500  # text compresses about 3 to 10 times
FREE_EXPANSION = 2**26  # bytes that may be unpacked at any ratio
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_BLOCK = 2**18
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_XML_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"']((?!utf)[\w-]+)", re.IGNORECASE)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or compressed file. Only LF and CRLF end a line."""
    return _split(read_chunks(path), str(path))


def stream_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Like `read_lines`, yielding each line as soon as it arrives."""
    return _split(_decode(_blocks(stream), name), name)


def read_chunks(path: Path) -> Iterator[str]:
    """The text of a plain or compressed file in pieces, for formats that have no lines."""
    return _decode(_file_blocks(path), str(path))


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", name, flags=re.IGNORECASE)


def check_expansion(name: object, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_EXPANSION} times its size, which no real corpus does. "
            "If you trust it, unpack it yourself."
        )


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a full block
    while block := read(_BLOCK):
        yield block


def _file_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            head = raw.peek(10)
            opener = next((o for magic, o in _DECOMPRESSORS.items() if re.match(magic, head)), None)
            if head.startswith(b"PK\x03\x04"):
                raise UserError(
                    f"{path} is a zip archive or a workbook. Name a file in it, as in "
                    "corpus.zip/train.en, or save the sheet as CSV."
                )
            unpacked = 0
            for block in _blocks(opener(raw) if opener else raw):
                unpacked += len(block)
                if opener and raw.seekable():
                    check_expansion(path, unpacked, raw.tell())
                yield block
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {reason}.") from error


def _decode(blocks: Iterator[bytes], name: str) -> Iterator[str]:
    head = b""
    while len(head) < 4 and b"\n" not in head and (block := next(blocks, b"")):
        head += block
    encoding, head = _encoding(head, name)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for block, is_last in chain([(head, False)], ((b, False) for b in blocks), [(b"", True)]):
        try:
            text = decoder.decode(block, is_last)
        except UnicodeDecodeError as error:
            valid = error.object[: error.start].decode(encoding, "replace")
            yield valid  # so that the lines before the fault are still answered
            line += valid.count("\n")
            raise UserError(
                f"{name}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8."
            ) from error
        line += text.count("\n")
        yield text


def _encoding(head: bytes, name: str) -> tuple[str, bytes]:
    """The encoding that the first bytes announce, and those bytes without the mark."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding, head[len(mark) :]
    if head.count(0) > max(1, len(head) // 8):
        raise UserError(
            f"{name}, line 1: binary data, or UTF-16 with no byte-order mark. Save it as UTF-8."
        )
    declared = _XML_ENCODING.match(head)
    encoding = declared[1].decode() if declared else "utf-8"
    try:
        "a".encode(encoding)
    except LookupError:
        raise UserError(f"{name}, line 1: unknown encoding {encoding}. Save it as UTF-8.") from None
    return encoding, head


def _split(chunks: Iterator[str], name: str) -> Iterator[str]:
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
    if count == 0 and rest.count("\r") > 1:
        raise UserError(f"{name} ends its lines with CR alone. Save it with LF or CRLF line ends.")
    if rest:
        yield rest
