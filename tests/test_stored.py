"""What a release stored opens in every later one.

Each folder of tests/stored was written by the release that introduced its format, and its
continued.json is the dev NLL that that release reached in two more steps. Never write one
again: add the next.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from command_line import call

import mtgraph

STORED = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def test_a_stored_model_gives_the_scores_and_translations_it_gave(stored):
    sources, hypotheses = (
        Path("run", f"test.{n}").read_text("utf-8").splitlines() for n in ("src", "hyp")
    )
    translator = mtgraph.load("run", device="cpu")
    assert translator.translate(sources) == hypotheses
    expected = json.loads(Path("scores.json").read_text())
    assert translator.score(sources, hypotheses) == pytest.approx(expected, abs=1e-3)


def test_a_stored_run_is_read_and_continued(stored, capfd):
    before = json.loads(Path("run/results.json").read_text())
    table = call(capfd, "compare", "run", "--format", "csv", "--columns", "bleu,chrf").out
    [row] = csv.DictReader(table.splitlines())
    for heading in ("BLEU", "chrF"):
        assert float(row[heading]) == pytest.approx(before["test"][heading.lower()], abs=0.005)
    total = call(capfd, "inspect", "run").out.splitlines()[-1]
    assert total.split() == ["parameters", f"{before['parameters']:,}"]
    more = f"trainer.max_steps={before['steps'] + 2}"
    assert "Resuming from step" in call(capfd, *before["overrides"], more).err
    after = json.loads(Path("run/results.json").read_text())
    assert after["steps"] == before["steps"] + 2
    assert after["dev"]["nll"] == pytest.approx(
        json.loads(Path("continued.json").read_text()), rel=1e-4
    )
