import hashlib

import pytest

from mtgraph.data.sources.download import ATTEMPTS, download
from mtgraph.errors import UserError

CONTENT = bytes(range(256)) * 16
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def fetch(server, tmp_path):
    server.files["a.tgz"] = CONTENT

    def fetch(checksum=SHA256):
        download(f"{server.url}/a.tgz", tmp_path / "a.tgz", checksum)
        return (tmp_path / "a.tgz").read_bytes()

    return fetch


def test_a_broken_transfer_resumes_where_it_stopped(server, fetch):
    server.faults = ["cut", "busy", "cut"]
    assert fetch(hashlib.md5(CONTENT).hexdigest()) == CONTENT
    ranges = [wanted for _, wanted in server.requests]
    assert ranges == [None, "bytes=2048-", "bytes=2048-", "bytes=3072-"]


def test_a_server_without_ranges_starts_over(server, fetch):
    server.faults, server.has_ranges = ["cut"], False
    assert fetch(None) == CONTENT


@pytest.mark.parametrize("leftover", [b"another version", CONTENT + b"more"], ids=["old", "long"])
def test_a_stale_partial_file_is_replaced(fetch, tmp_path, leftover):
    (tmp_path / ".a.tgz.part").write_bytes(leftover)
    assert fetch() == CONTENT


@pytest.mark.parametrize(
    ("files", "faults", "reason", "requests"),
    [
        ({}, [], "Not Found", 1),
        ({}, ["busy"] * 9, "Service Unavailable", ATTEMPTS),
        ({"a.tgz": b"other"}, [], "its checksum is", 1),
        ({"a.tgz": b"<!DOCTYPE html>Log in"}, [], "web page", 1),
    ],
)
def test_a_failure_says_what_to_fetch_and_where_to_put_it(
    server, fetch, tmp_path, files, faults, reason, requests
):
    server.files, server.faults = files, faults
    with pytest.raises(UserError, match=f"{reason}.* Fetch a.tgz .* put it in {tmp_path}"):
        fetch()
    assert not (tmp_path / "a.tgz").exists()
    assert len(server.requests) == requests


def test_half_of_a_file_is_not_joined_to_a_newer_one(server, fetch, tmp_path):
    server.faults = ["cut", *["busy"] * ATTEMPTS]
    with pytest.raises(UserError, match="Service Unavailable"):
        fetch(None)
    server.files["a.tgz"] = CONTENT[::-1]
    assert fetch(None) == CONTENT[::-1]
    assert {path.name for path in tmp_path.iterdir()} <= {"a.tgz", ".lock"}
