"""`evaluate` and `compare` with a translation memory."""

import csv
import json
from pathlib import Path

import pytest
from command_line import call
from small_models import LINES, saved_model
from small_runs import train

from mtgraph.data.translation_memory import Memory
from mtgraph.model.stored import save_model

TEST_SET = ["--source=test.en", "--reference=test.de", "--beam=1", "--one-document"]


@pytest.fixture
def retrieved(monkeypatch):
    """The memory's lines that searches have found."""
    found, search = set(), Memory.search
    monkeypatch.setattr(Memory, "search", lambda *a: found.update(own := search(*a)) or own)
    return found


def test_every_test_reads_the_memory_but_for_its_references(
    tmp_path, monkeypatch, capfd, retrieved
):
    monkeypatch.chdir(tmp_path)
    for name, context in {"documents": 999, "sentences": 0}.items():
        Path(name).mkdir()
        save_model(Path(name), saved_model(context=context))
    Path("test.en").write_text(f"{LINES[0]}\n{LINES[2]}\n")
    Path("test.de").write_text("Ein Hund.\nNein.\n")
    pairs = ["en\tde", f"{LINES[0]}\tEin Hund.", f"{LINES[0]}\tDer Hund."]
    Path("tm.tsv").write_text("\n".join(pairs))
    for command in [
        "evaluate documents --baseline=sentences",
        "evaluate documents --attention",
        "evaluate documents --cxmi --knock-out=memory --json",
        "compare documents sentences --cxmi",
    ]:
        retrieved.clear()
        printed = call(capfd, *command.split(), *TEST_SET, "--memory=tm.tsv")
        assert retrieved == {1}
        assert ("sentences goes without the memory" in printed.err) == ("sentences" in command)
        if "--json" in command:
            losses = json.loads(printed.out)["nll"]
    plain = json.loads(call(capfd, "evaluate", "documents", *TEST_SET, "--cxmi", "--json").out)
    assert losses["without memory"] == plain["nll"]["own"] != losses["own"]

    # What is kept for one memory serves neither another, nor none.
    def cxmi(*flags):
        command = "compare", "documents", *TEST_SET, "--cxmi", "--format=csv", *flags
        return float(next(csv.DictReader(call(capfd, *command).out.splitlines()))["CXMI"])

    first = cxmi("--memory=tm.tsv")
    Path("tm.tsv").write_text("\n".join([*pairs, f"{LINES[2]}\tNicht."]))
    assert cxmi() == plain["cxmi"] and len({first, cxmi("--memory=tm.tsv"), plain["cxmi"]}) == 3


@pytest.mark.slow
def test_a_run_on_recall_repeats_its_own_test(cache, tmp_path, capfd, retrieved):
    results = train(tmp_path, cache, "experiment=memory", max_steps=2)
    retrieved.clear()
    printed = call(capfd, "evaluate", tmp_path, "--json", "-o", tmp_path / "again")
    assert retrieved and json.loads(printed.out) == results["test"]
    assert (tmp_path / "again").read_text("utf-8") == (tmp_path / "test.hyp").read_text("utf-8")
    retrieved.clear()
    call(capfd, "compare", tmp_path, "--memory", next((cache / "corpus").glob("train*en")))
    assert retrieved
