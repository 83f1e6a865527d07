import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from command_line import call

from mtgraph import migrations
from mtgraph.config.run import RunConfig, dotted
from mtgraph.model import stored
from mtgraph.model.folder import read_config, read_description
from mtgraph.runs import checkpoints

FIRST = Path(__file__).parent / "stored/format-1"


def test_each_key_that_came_later_has_a_former_value():
    """If this fails, add the key to FORMER_VALUES, with the value that keeps old runs the same."""
    first = dotted(yaml.safe_load((FIRST / "run/config.yaml").read_text()))
    today = dotted(asdict(RunConfig()))
    assert today.keys() - first.keys() == migrations.FORMER_VALUES.keys()
    model = stored.load_model(FIRST / "run")
    assert stored.describe(model).keys() <= read_description(FIRST / "run/model").keys()


def test_a_missing_key_has_its_former_value_and_not_todays():
    identity = checkpoints.newest_record(FIRST / "run")["identity"]
    for settings in (identity, dotted(read_config(FIRST / "run"))):
        assert settings["dataset.exclude_held_out"] is False
        assert (settings["model.spans"], settings["model.dim"]) == ("learned", 16)


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors"])
def test_a_checkpoint_without_checksums_is_still_checked(tmp_path, name):
    copy = shutil.copytree(FIRST / "run/checkpoints/step-00000150", tmp_path / "step-1")
    assert checkpoints.is_whole(copy)
    (copy / name).write_bytes(bytes((copy / name).stat().st_size))
    assert not checkpoints.is_whole(copy)


def test_the_new_jobs_of_an_old_sweep_get_its_defaults(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "stored"))
    typed = json.loads(Path("run/results.json").read_text())["overrides"]
    Path("sweep").mkdir()
    Path("run").rename("sweep/0")
    monkeypatch.setattr("mtgraph.training.launch.launch", lambda config, _: jobs.append(config))
    jobs = []
    call(capfd, "-m", *typed, "run_dir=sweep", "seed=1,2")
    call(capfd, "-m", *typed, "run_dir=other", "seed=1,2")
    found = [(job.model.spans, job.dataset.exclude_held_out) for job in jobs]
    assert found == [("learned", False)] * 2 + [("pooled", True)] * 2
