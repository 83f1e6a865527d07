"""Runs on graphs that read the text, and on unions."""

import sys

import pytest
import torch
import yaml
from command_line import call
from small_runs import checkpoint, end, losses, outcome, small, start, weights

import mtgraph
from mtgraph.analysis.compare import compare
from mtgraph.analysis.runs import find_runs
from mtgraph.errors import UserError

OWN = "small_texts.same_id"
UNION = [f"graph=bpt+repeats+{OWN}", "graph.bpt.k=1", "trainer.subword_sampling=0.1"]
LINES = ["The dog sees the dog.", "The cat sees the dog.", "A dog finds a lamp.", "No."]


@pytest.fixture
def train(cache, tmp_path, capfd):
    def train(name, steps, *overrides):
        given = [f"run_dir={tmp_path / name}", f"trainer.max_steps={steps}", *overrides]
        train.messages = call(capfd, *small(cache, given)).err
        return tmp_path / name

    return train


def graph_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["graph"]


@pytest.mark.slow
def test_a_union_that_reads_the_text_trains_resumes_and_translates(
    train, cache, tmp_path, monkeypatch
):
    settings = *UNION, "trainer.eval_every=2"
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    two = start(tmp_path / "two", cache, *settings, "trainer.max_steps=4", "trainer.nproc=2")
    whole = train("whole", 4, *settings)
    code, messages = end(two)
    assert code == 0, messages
    assert losses(tmp_path / "two") == pytest.approx(losses(whole), rel=1e-4)
    train("stopped", 2, *settings)
    assert outcome(train("stopped", 4, *settings)) == outcome(whole)

    with pytest.raises(UserError, match=f"add --trust {OWN} "):
        mtgraph.load(whole)
    translator = mtgraph.load(whole, trust=[OWN])
    alone = [translator.score([line], ["Der Hund."])[0] for line in LINES]
    assert translator.score(LINES, ["Der Hund."] * 4) == pytest.approx(alone, abs=1e-4)
    assert translator.translate(LINES) == [translator.translate([line])[0] for line in LINES]

    # Fine-tuning imports the function only if the command names it.
    assert graph_of(train("tuned", 1, f"init_from={whole}"))["_target_"] == "mtgraph.graphs.bpt"
    assert f"To keep it, add graph=bpt+repeats+{OWN}." in train.messages


@pytest.mark.slow
def test_a_union_keeps_what_its_first_graph_has_learnt_and_is_inherited(train):
    plain = train("plain", 1)
    joined = train("joined", 1, f"init_from={plain}", "graph=bpt+repeats", "graph.repeats.reach=1")
    first, tables = weights(checkpoint(joined, 0)), 0
    for name, before in weights(plain / "model").items():
        assert torch.equal(first[name][: len(before)], before)
        assert not first[name][len(before) :].any()
        tables += len(first[name]) > len(before)
    assert tables == 2

    tuned = train("tuned", 1, f"init_from={joined}", "graph.repeats.common=0.5")
    expected = graph_of(joined)
    expected["repeats"]["common"] = 0.5
    assert graph_of(tuned) == expected
    rows = compare(find_runs([plain, joined, tuned]))[0].rows
    shown = {(row.settings["graph"], row.settings["graph.repeats.common"]) for row in rows}
    assert shown == {("bpt", ""), ("bpt+repeats", "0.1"), ("bpt+repeats", "0.5")}
