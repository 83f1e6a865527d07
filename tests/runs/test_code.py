"""A run knows the user's code that trained it."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
from command_line import call
from small_runs import results, small

import mtgraph
from mtgraph.errors import UserError

LOSS = """import torch.nn.functional as F
def loss(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none") ** {}
"""


def test_a_redefined_loss_does_not_get_the_first_ones_results(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    typed = small(cache, ["loss._target_=__main__.loss", "trainer.max_steps=2", "dataset.test=[]"])
    found = []
    for power in (1, 2, 1, 2):
        exec(LOSS.format(power), vars(notebook))
        found.append(mtgraph.train(*typed))
    assert found[0]["dev"] != found[1]["dev"] and found[2:] == found[:2]
    with pytest.raises(UserError, match="your code has changed"):
        mtgraph.train(*typed, f"run_dir={min(Path('outputs').iterdir())}")


def test_a_resume_says_that_the_code_changed_and_keeps_both(tmp_path, cache, capfd, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    typed = small(
        cache, ["loss._target_=edited.loss", f"run_dir={tmp_path}/run", "dataset.test=[]"]
    )
    for steps, power, is_changed in (1, 1, False), (2, 1, False), (3, 1.5, True):
        (tmp_path / "edited.py").write_text(LOSS.format(power))
        printed = call(capfd, *typed, f"trainer.max_steps={steps}").err
        (tmp_path / "edited.py").write_text(LOSS.format(0.25))
        assert "importlib.reload" in call(capfd, *typed, expect=1).err
        del sys.modules["edited"]
        assert ("code has changed" in printed) == is_changed
        copy = tmp_path / "run/code" / results(tmp_path / "run")["code"] / "edited.py"
        assert copy.read_text() == LOSS.format(power)
    assert len(list(tmp_path.glob("run/code/*"))) == 2


def test_a_loss_is_told_what_it_can_ask_for(tmp_path, cache, capfd, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "asking.py").write_text("def loss(logits, labels, model): ...")
    printed = call(capfd, *small(cache, ["loss._target_=asking.loss"]), expect=1).err
    assert "logits, labels, states, sentences, step" in printed
