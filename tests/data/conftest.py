import io
import tarfile
import threading
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.corpus import read_pairs
from mtgraph.data.prepare import prepare
from mtgraph.data.sources import download
from mtgraph.data.sources.resolve import find_sources


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


class Folder:
    """A user's corpus folder, and a cache beside it."""

    def __init__(self, tmp_path):
        self.path, self.cache = tmp_path / "corpus", tmp_path / "cache"
        self.path.mkdir()

    def write(self, files):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(as_bytes(content))
        return self

    def config(self, **settings):
        return DatasetConfig(**{"path": str(self.path), "vocab_size": 320, **settings})

    def rows(self, split="train", **settings):
        corpora = find_sources(self.config(**settings), self.cache).corpora[split]
        return [pair for corpus in corpora for pair in read_pairs(corpus)]

    def pairs(self, split="train", **settings):
        return [row[:2] for row in self.rows(split, **settings)]

    def starts(self, split="train", **settings):
        return [index for index, row in enumerate(self.rows(split, **settings)) if row[2]]

    def prepare(self, subwords=None, **settings):
        return prepare(self.config(**settings), self.cache, subwords)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def pack():
    def pack(files, kind="gz"):
        buffer = io.BytesIO()
        if kind == "zip":
            with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in files.items():
                    archive.writestr(name, content)
        else:
            with tarfile.open(fileobj=buffer, mode=f"w:{kind}") as archive:
                for name, content in files.items():
                    entry = tarfile.TarInfo(name)
                    entry.size = len(as_bytes(content))
                    archive.addfile(entry, io.BytesIO(as_bytes(content)))
        return buffer.getvalue()

    return pack


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        name = name if name in server.files else name.partition("?")[0].rpartition("/")[2]
        server.logins.append(self.headers["Authorization"])
        server.requests.append((name, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults else None
        if name not in server.files or fault == "busy":
            self.send_error(503 if fault else 404)
            return
        tag = f'"{zlib.crc32(server.files[name])}"'
        is_current = self.headers["If-Range"] in (None, tag)
        is_partial = server.has_ranges and self.headers["Range"] and is_current
        start = int(self.headers["Range"][6:-1]) if is_partial else 0
        body = server.files[name][start:]
        if is_partial and not body:
            self.send_error(416)
            return
        self.send_response(206 if is_partial else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `.files` on loopback, by their whole path or else their name.

    Each request takes one of `.faults`: "cut" or "busy".
    """
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests, server.has_ranges = {}, [], [], True
        server.logins = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
