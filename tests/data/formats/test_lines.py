import bz2
import gzip
import lzma
import os

import pytest

from mtgraph.data.formats import lines
from mtgraph.data.formats.lines import read_lines, stream_lines
from mtgraph.errors import UserError

LINES = ["lone\rreturn", "a\u2028b\x85c\fd\te\x0b", "", "  <s> 中文 </s> ", "last"]
TEXT = "\n".join(LINES)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content)
        return list(read_lines(tmp_path / "file"))

    return read


@pytest.mark.parametrize("block", [5, 2**18])
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        (TEXT + "\n").encode("utf-8-sig"),
        (TEXT + "\n").replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-32"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
        bz2.compress(TEXT.encode()),
        lzma.compress(TEXT.encode()),
    ],
    ids=["plain", "bom", "crlf", "utf16", "utf16be", "utf32", "gz", "bz2", "xz"],
)
def test_every_way_of_saving_gives_the_same_lines(read, content, block, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", block)
    assert read(content) == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ok\n" * 100_000 + b"Gr\xfc\xdfe\n", "line 100001: not valid UTF-8"),
        (b"ok\n\xe4\xb8", "line 2: not valid UTF-8"),
        ("“no mark”\n".encode("utf-16-le"), "line 1: binary data"),
        (b"ok\n" + b"x" * (lines.MAX_LINE + 1) + b"\n", "line 2: longer than"),
        (gzip.compress(b"some text\n" * 1000)[:-20], "damaged or cut short"),
    ],
    ids=["latin1", "cut", "utf16", "long", "gz"],
)
def test_unreadable_text_stops_with_file_and_line(read, content, message):
    with pytest.raises(UserError, match=f"file.*{message}"):
        read(content)


def test_returns_end_lines_only_where_they_outnumber_line_feeds(read):
    assert read(b"one\rtwo\rthree\r") == ["one", "two", "three"]
    assert read(b'en,de\r"a\nb",c\rd,e') == ["en,de", '"a', 'b",c', "d,e"]
    assert read(b"one\rmore\ntwo\r\r\n") == ["one\rmore", "two\r"]


def test_absurd_compression_is_refused(read, monkeypatch):
    monkeypatch.setattr(lines, "FREE_EXPANSION", 2**16)
    with pytest.raises(UserError, match="unpacks to over"):
        read(bz2.compress(b"\n" * 2**20))


def test_a_line_on_a_pipe_is_yielded_before_the_next_arrives():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb", buffering=0) as sink:
        arriving = stream_lines(source, "stdin")
        for line in ["a", "", "zwölf"]:
            sink.write(line.encode() + b"\n")
            assert next(arriving) == line
