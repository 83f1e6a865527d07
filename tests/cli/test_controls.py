"""A prefix, a glossary, alignments and the metric of --mbr, from the command line."""

import pytest
from command_line import call

import mtgraph

LINES = ["The dog finds a lamp.", "", "A cat sees the small boat."]


@pytest.fixture
def translate(toy_run, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_text("\n".join(LINES))
    return lambda *flags, **more: call(capfd, "translate", toy_run, "-i", "in", *flags, **more)


def test_the_flags_do_what_the_python_options_do(translate, toy_run, tmp_path):
    (tmp_path / "starts").write_text("Ein\n\nDie\n")
    (tmp_path / "terms.tsv").write_text("dog\tKatze\n")
    printed = translate("--prefixes", "starts", "--glossary", "terms.tsv", "--align").out
    texts, links = zip(*(line.split("\t") for line in printed.splitlines()), strict=True)
    assert texts[0].startswith("Ein") and "Katze" in texts[0] and texts[2].startswith("Die")
    translator = mtgraph.load(toy_run)
    options = {"prefix": ["Ein", "", "Die"], "glossary": {"dog": "Katze"}}
    assert list(texts) == translator.translate(LINES, **options)
    found = [[tuple(map(int, link.split("-"))) for link in own.split()] for own in links]
    assert found == translator.align(LINES, texts) and len(found[0]) == len(texts[0].split())
    chosen = translator.translate(LINES, n_best=3, mbr=True, mbr_metric="ter")
    assert translate("--mbr", 3, "--mbr-metric", "ter").out.splitlines() == chosen


def test_flags_that_do_not_fit_are_refused(translate, tmp_path):
    (tmp_path / "starts").write_text("Ein\nDie\n")
    assert "3 lines, but starts has 2" in translate("--prefixes", "starts", expect=1).err
    assert "goes with --mbr" in translate("--mbr-metric", "ter", expect=1).err
    assert "nonsense" in translate("--mbr", 2, "--mbr-metric", "nonsense", expect=1).err
