"""A run that has begun keeps its settings, and one can be repeated from its folder."""

import shutil
from pathlib import Path

import pytest
from command_line import call
from small_runs import losses, results, small

from mtgraph.cli.hydra import CONF
from mtgraph.model.folder import read_config

RECIPE = "# @package _global_\ntrainer:\n  clip_norm: {}\n"


@pytest.fixture
def train(tmp_path, cache, capfd, monkeypatch):
    """With a copy of conf/ as ours, which a test may change as a new release would."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CONF, tmp_path / "conf")
    for module in ("cli.train", "cli.hydra.compose", "cli.hydra.begun"):
        monkeypatch.setattr(f"mtgraph.{module}.CONF", tmp_path / "conf")

    def train(steps, *overrides, expect=0):
        typed = small(cache, ["dataset.test=[]", f"trainer.max_steps={steps}", *overrides])
        return call(capfd, "run_dir=run", *typed, expect=expect).err

    return train


def test_a_run_outlasts_a_change_of_our_recipe_but_not_of_its_command(train):
    recipe = Path("conf/experiment/paper.yaml")
    recipe.write_text(RECIPE.format(0.5))
    train(1, "experiment=paper", "seed=3")
    recipe.write_text(RECIPE.format(0.7) + "  label_smoothing: 0.3\n")
    for steps in (2, 3):
        assert "keeps trainer.label_smoothing=0.1" in train(steps, "experiment=paper", "seed=3")
    assert (results(Path("run"))["steps"], read_config(Path("run"))["trainer"]["clip_norm"]) == (
        3,
        0.5,
    )
    for typed, message in [
        (["experiment=paper", "seed=3", "trainer.clip_norm=0.7"], "clip_norm was 0.5"),
        (["experiment=paper"], "seed was 3"),
        (["seed=3"], "clip_norm was 0.5"),
        (["experiment=paper", "seed=3", "graph=bpt_k2"], "graph.k was 4"),
    ]:
        assert message in train(4, *typed, expect=1)


def test_a_change_of_the_users_own_file_is_refused(train):
    (recipe := Path("mine/experiment/own.yaml")).parent.mkdir(parents=True)
    recipe.write_text(RECIPE.format(0.5))
    train(1, "--config-dir=mine", "experiment=own")
    for text in (RECIPE.format(0.7), "# @package _global_\nseed: 1\n"):
        recipe.write_text(text)
        assert "clip_norm was 0.5" in train(2, "--config-dir=mine", "experiment=own", expect=1)


def test_a_run_keeps_the_spans_that_it_began_with(train):
    train(1, "model.spans=learned")
    train(2)
    assert read_config(Path("run"))["model"]["spans"] == "learned"
    assert "model.spans was learned" in train(3, "model.spans=pooled", expect=1)


def test_a_run_is_repeated_from_its_folder(train, capfd):
    train(2, "graph=window", "seed=5")
    call(capfd, "--config-dir", "run", "run_dir=again")
    assert losses(Path("again")) == losses(Path("run"))
    call(capfd, "--config-path", "run", "--config-name", "config", "trainer.max_steps=3")
    assert results(Path("run"))["steps"] == 3
    call(capfd, "--config-dir=again", "run_dir=dense", "graph=dense", "trainer.max_steps=1")
    config = read_config(Path("dense"))
    assert (config["graph"]["_target_"], config["seed"]) == ("mtgraph.graphs.dense", 5)
