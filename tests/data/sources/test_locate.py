"""Corpora by their addresses, from a server on loopback."""

import base64
import hashlib
import logging
import traceback

import pytest

from mtgraph import redaction
from mtgraph.errors import UserError

SECRET = "k7-Opensesame"


def table(word):
    return "".join(f"{word} {n}\tWort {n}\n" for n in range(20)).encode()


def first_words(folder, *urls, split="train", **settings):
    pairs = folder.pairs(split, path=None, urls=list(urls), **settings)
    return sorted({source.split()[0] for source, _ in pairs})


@pytest.fixture
def token(monkeypatch):
    """Sets a variable that the config has read."""
    monkeypatch.setenv(redaction.HIDDEN, "CORPUS_TOKEN")
    return lambda value: monkeypatch.setenv("CORPUS_TOKEN", value) or value


@pytest.mark.parametrize("form", ["{}/train.tsv", "train.tsv?release={}&as=a/b.zip"])
@pytest.mark.parametrize("train", [None, "train.tsv"])
def test_each_address_gives_its_own_corpus_and_is_fetched_once(folder, server, form, train):
    server.files = {form.format(word): table(word) for word in ("old", "new")}
    for word in ("old", "new", "old"):
        assert first_words(folder, f"{server.url}/{form.format(word)}", train=train) == [word]
    assert len(server.requests) == 2


@pytest.mark.parametrize("key", ["mirror", "urls"])
def test_the_query_of_a_folders_address_follows_the_files_name(folder, server, key):
    server.files = {f"all/a.tsv?v={word}": table(word) for word in ("old", "new")}
    for word in ("old", "new"):
        url = f"{server.url}/all/?v={word}"
        pairs = folder.pairs(path=None, train="a.tsv", **{key: url if key == "mirror" else [url]})
        assert pairs[0][0] == f"{word} 0"


def test_another_test_set_does_not_fetch_the_training_set_again(folder, server):
    server.files = {f"{name}.tsv": table(name) for name in ("train", "test1", "test2")}
    for name in ("test1", "test2"):
        urls = [f"{server.url}/train.tsv", f"{server.url}/{name}.tsv"]
        assert first_words(folder, *urls, split="test") == [name]
    assert [name for name, _ in server.requests] == list(server.files)


def test_files_of_one_name_are_told_apart_by_their_folders(folder, server):
    server.files = {f"{split}/tsv/0000.tsv": table(split) for split in ("train", "test")}
    urls = [f"{server.url}/{name}" for name in server.files]
    for split in ("train", "test"):
        assert first_words(folder, *urls, split=split) == [split]
    with pytest.raises(UserError, match="two addresses that give the same file name"):
        first_words(folder, f"{server.url}/get?file=train.en", f"{server.url}/get?file=train.de")


def test_a_file_with_a_checksum_is_known_wherever_it_came_from(folder, server):
    server.files = {"train.tsv": table("new")}
    settings = {"checksums": {"train.tsv": hashlib.md5(table("new")).hexdigest()}}
    placed = folder.cache / "downloads" / "custom" / "train.tsv"
    placed.parent.mkdir(parents=True)
    for content, place, requests in [("new", "a", 0), ("old", "b", 1), ("old", "c", 1)]:
        placed.write_bytes(table(content))
        assert first_words(folder, f"{server.url}/{place}/train.tsv", **settings) == ["new"]
        assert len(server.requests) == requests


def test_a_deleted_download_is_fetched_again(folder, server):
    server.files = {"train.tsv": table("old")}
    first_words(folder, f"{server.url}/train.tsv")
    next((folder.cache / "downloads" / "files").rglob("train.tsv")).unlink()
    server.files = {"train.tsv": table("new")}
    assert first_words(folder, f"{server.url}/train.tsv") == ["new"]


def test_a_login_is_sent(folder, server):
    server.files = {"my%20train.tsv": table("new")}
    assert first_words(folder, server.url.replace("//", "//kim:a%2Fb@") + "/my train.tsv") == [
        "new"
    ]
    assert server.logins == ["Basic " + base64.b64encode(b"kim:a/b").decode()]


@pytest.mark.parametrize(
    ("form", "is_from_environment"),
    [
        ("http://kim:{secret}@{host}/train.tsv", False),
        ("http://{secret}@{host}/train.tsv", False),
        ("http://{host}/train.tsv?a=b c&key={secret}", False),
        ("http://{host}/{secret}/train.tsv", True),
        ("http://{host}/train.{secret}.tsv", True),
    ],
)
def test_a_secret_is_kept_nowhere_and_may_be_rotated(
    folder, server, caplog, token, form, is_from_environment
):
    caplog.set_level(logging.INFO)

    def prepare(secret, **settings):
        secret = token(secret) if is_from_environment else secret
        url = form.format(secret=secret, host=server.url.removeprefix("http://"))
        return folder.prepare(**{"path": None, "urls": [url], **settings})

    shown = []
    for settings in ({}, {"path": str(folder.path), "train": "train.tsv"}):
        with pytest.raises(UserError, match=r"Cannot download|needs train") as refusal:
            prepare(SECRET, **settings)
        shown += traceback.format_exception(refusal.value)
    names = ["train.tsv", f"train.{SECRET}.tsv", "train.rotated-key.tsv"]
    server.files, server.faults = dict.fromkeys(names, table("new")), ["busy", "cut"]
    data = prepare(SECRET)
    assert prepare("rotated-key").fingerprint == data.fingerprint
    shown += [caplog.text, repr(data.checksums), repr(data.summary)]
    for path in folder.cache.rglob("*"):
        shown += [str(path), path.read_text("latin-1") if path.is_file() else ""]
    assert SECRET not in "".join(shown)


@pytest.mark.parametrize("query", ["", "?download=true"])
def test_a_whole_address_may_come_from_the_environment(folder, server, caplog, token, query):
    caplog.set_level(logging.INFO)
    server.files = {"train.tsv": table("new")}
    assert first_words(folder, token(f"{server.url}/{SECRET}/train.tsv{query}")) == ["new"]
    assert "Downloading" in caplog.text and SECRET not in caplog.text


def test_a_value_from_the_environment_may_say_how_a_file_is_read(folder, server, token):
    server.files = {"train.de-en.tsv": table("Haus")}
    assert first_words(folder, f"{server.url}/train.{token('de-en')}.tsv") == ["Wort"]


@pytest.mark.parametrize("form", ["example.org/a.tsv?key={}", "https://kim:{}/x@example.org/a.tsv"])
def test_a_malformed_address_is_refused_without_being_shown(folder, form):
    with pytest.raises(UserError, match=r"dataset\.urls takes addresses") as refusal:
        folder.config(urls=[form.format(SECRET)])
    assert SECRET not in str(refusal.value)
