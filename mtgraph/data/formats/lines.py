"""Bytes to lines: decompression, encodings and line ends, in the one place all readers share.

The standard library does the work. xopen would pick the decompressor too, but cannot tell how much
of the packed file it has read, which the limit on expansion needs.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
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
_XML_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"']((?!utf)[\w-]+)", re.IGNORECASE)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or compressed file."""
    return _split(read_chunks(path), path)


def read_chunks(path: Path) -> Iterator[str]:
    """The text of a plain or compressed file in pieces, for formats that have no lines."""
    return _decoded(_blocks(path), path)


def stream_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines of plain text, each as soon as it arrives."""
    return plain_text(_split(stream_chunks(stream, name), name), name)


def stream_chunks(stream: IO[bytes], name: str) -> Iterator[str]:
    read = getattr(stream, "read1", stream.read)  # read1 does not wait for a full block
    return _decoded(iter(partial(read, _BLOCK), b""), name)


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


def without_compression(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz)$", "", name, flags=re.IGNORECASE)


def check_expansion(name: object, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} unpacks to over {MAX_EXPANSION} times its size, which no real corpus does. "
            "If you trust it, unpack it yourself."
        )


def _blocks(path: Path) -> Iterator[bytes]:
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
            while block := content.read(_BLOCK):
                if opener and packed.seekable():
                    check_expansion(path, content.tell(), packed.tell())
                yield block
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {reason}.") from error


def _decoded(blocks: Iterator[bytes], name: object) -> Iterator[str]:
    """Text in the encoding that its byte-order mark or XML declaration gives, or else in UTF-8."""
    head, line = next(blocks, b""), 1
    declared = _XML_ENCODING.match(head)
    encoding = declared[1].decode() if declared else json.detect_encoding(head)
    try:
        opening = head.decode(encoding, "ignore").rstrip("\r")
        if opening.count("\0") > max(1, len(opening) // 8):
            raise UserError(f"{name}, line 1: binary data, and not text. Save the file as UTF-8.")
        # Universal newlines would shift the lines of WMT's corpora, which hold stray CRs.
        end = "\r" if len(re.findall("\r(?!\n)", opening)) > opening.count("\n") else "\n"
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder(encoding)(), end == "\r"
        )
        for block in chain([head], blocks, [b""]):
            yield (chunk := decoder.decode(block, final=not block))
            line += chunk.count("\n")
    except LookupError:
        raise UserError(f"{name}, line 1: unknown encoding {encoding}. Save it as UTF-8.") from None
    except UnicodeDecodeError as error:
        valid = error.object[: error.start].decode(error.encoding, "ignore")
        yield valid  # so that the lines before a fault are still answered
        raise UserError(
            f"{name}, line {line + valid.count(end)}: not valid "
            f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
        ) from None


def _split(chunks: Iterator[str], name: object) -> Iterator[str]:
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
