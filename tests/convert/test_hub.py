"""Downloads, from a small stand-in for the Hub on this machine."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from command_line import call
from huggingface_hub import constants

from mtgraph.convert.importing import describe, import_model
from mtgraph.errors import UserError

COMMIT = "c0ffee" + "0" * 34
REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        _, _, name, action, revision, *file = [*parts, "main"]
        files = self.server.files
        if name in REFUSALS:
            return self.answer(REFUSALS[name][0], b"{}", {"X-Error-Code": REFUSALS[name][1]})
        if revision not in ("main", "v2", COMMIT):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            self.server.asked.add(file[0])
            content = files[file[0]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
            return self.answer(200, content, headers, is_cut=file[0] == self.server.cut)
        if action == "tree":
            listing = [
                {"type": "file", "path": path, "size": len(content), "oid": path}
                for path, content in files.items()
            ]
        else:
            listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
        return self.answer(200, json.dumps(listing).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, content, headers, is_cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:100] if is_cut else content)

    def log_message(self, *arguments):
        pass


def point_at(port, monkeypatch):
    """The library reads HF_ENDPOINT when it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(pretrained, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    paths = pretrained("t5")[0].glob("*.*")
    server.files = {path.name: path.read_bytes() for path in paths} | {"pytorch_model.bin": b"no"}
    server.asked, server.cut = set(), None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    point_at(server.server_port, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_takes_only_what_it_needs_and_then_works_offline(hub, monkeypatch, capfd):
    origin = {"name": "some/t5", "revision": COMMIT, "family": "t5"}
    assert describe("some/t5", "v2").origin == origin
    assert hub.asked == {"config.json", "generation_config.json"}
    assert import_model("some/t5", "en", "de").origin == origin
    assert "pytorch_model.bin" not in hub.asked
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    capfd.readouterr()
    assert import_model("some/t5", "en", "de").origin == origin
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("some/gated", None, "is gated. Accept its terms"),
        ("some/absent", None, "neither a folder nor a public model"),
        ("not/a/name", None, "neither a folder nor a public model"),
        ("./absent", None, "is not a folder"),
        ("some/t5", "v3", "has no revision v3"),
    ],
)
def test_what_the_hub_refuses_gets_a_remedy(hub, name, revision, message):
    with pytest.raises(UserError, match=message):
        describe(name, revision)


def test_without_a_network_only_a_cached_model_is_found(hub, monkeypatch):
    import_model("some/t5", "en", "de")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        assert import_model("some/t5", "en", "de").origin["revision"] == COMMIT
        with pytest.raises(UserError, match=r"not in the cache.*Check the network"):
            describe("some/other")


def test_weights_that_the_disk_cannot_hold_are_not_downloaded(hub, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
        with pytest.raises(UserError, match="Make room, or set HF_HOME"):
            import_model("some/t5", "en", "de")
    assert "model.safetensors" not in hub.asked
    import_model("some/t5", "en", "de")
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert import_model("some/t5", "en", "de").origin["revision"] == COMMIT


def test_an_interrupted_download_leaves_no_folder_and_can_be_repeated(hub, tmp_path, capfd):
    command = ["import", "some/t5", "-o", tmp_path / "out", "--source-lang=en", "--target-lang=de"]
    hub.cut = "model.safetensors"
    assert "Run the same command again" in call(capfd, *command, expect=1).err
    assert not (tmp_path / "out").exists()
    hub.cut = None
    assert "holds some/t5 at c0ffee0000" in call(capfd, *command).out
