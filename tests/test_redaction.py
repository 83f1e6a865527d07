import pytest

from mtgraph.errors import UserError
from mtgraph.redaction import HIDDEN, hide, redact, redacted, restored


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv(HIDDEN, "")
    monkeypatch.setenv("TOKEN", "k9/Zq+77xw")
    hide("TOKEN")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ann:p@ss@host:80/a.tsv?sig=1,2&x[]=3", "https://host:80/a.tsv"),
        ("https://key@host/a", "https://host/a"),
        ("Cannot get https://h/a?sig=abc: 404.", "Cannot get https://h/a: 404."),
        ("urls=[https://h/a?s=1,http://u:p@h/b?s=2]", "urls=[https://h/a,http://h/b]"),
        ("urls=[https://h/a,http://u:p@h/b?s=2] x", "urls=[https://h/a,http://h/b] x"),
        ("['https://h/a?s=1','https://h/b']", "['https://h/a','https://h/b']"),
        ("https://proxy/https://u:p@h/a?s=1", "https://proxy/https://h/a"),
        ("https://h/a?next=https://g/b&s=1", "https://h/a"),
        ("https://h/k9/Zq+77xw/a", "https://h/${oc.env:TOKEN}/a"),
        ("https://h/a?x=1&t=k9%2FZq%2B77xw", "https://h/a?t=${oc.env:TOKEN}"),
        ("https://ann:k9/Zq+77xw@h/a", "https://ann:${oc.env:TOKEN}@h/a"),
        ("Is it ann@host/a? Yes.", "Is it ann@host/a? Yes."),
    ],
)
def test_secrets_are_removed_and_the_rest_stays(text, expected):
    assert redact(text) == redact(expected) == expected


def test_a_short_value_is_hidden_only_as_a_word(monkeypatch):
    monkeypatch.setenv("DATA", "data/")
    hide("DATA")
    assert redact("dataset.path=data/a") == "dataset.path=${oc.env:DATA}/a"


def test_references_are_filled_in_again(monkeypatch):
    settings = {"key": ["a k9/Zq+77xw"], "size": 3}
    stored = redacted(settings)
    assert stored == {"key": ["a ${oc.env:TOKEN}"], "size": 3}
    assert restored(stored) == settings
    monkeypatch.delenv("TOKEN")
    with pytest.raises(UserError, match="Set TOKEN"):
        restored(stored)
