import json
import subprocess

import pytest
import torch
from small_runs import losses, outcome, results, train

from mtgraph.errors import UserError
from mtgraph.training.trainer import Trainer


def test_each_start_records_its_provenance(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graph.py").write_text("first")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "graph.py"], [*identity, "commit", "-m", "First"]):
        subprocess.run(["git", *command], check=True, capture_output=True)
    train(tmp_path / "run", cache, max_steps=1, seed=7)
    (tmp_path / "graph.py").write_text("second")
    train(tmp_path / "run", cache, max_steps=2, seed=7)

    first, second = map(json.loads, (tmp_path / "run/provenance.jsonl").read_text().splitlines())
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert first["git"]["working_folder"] == {"commit": commit, "changed_files": []}
    assert second["git"]["working_folder"]["changed_files"] == ["graph.py"]
    assert (first["step"], second["step"], second["seed"]) == (0, 1, 7)
    assert first["versions"]["torch"] == torch.__version__
    assert first["checksums"] == results(tmp_path / "run")["checksums"]


def test_a_cuda_error_is_noted_with_the_state_of_the_gpus(tmp_path, cache, monkeypatch, messages):
    def fail(*_):
        assert torch.are_deterministic_algorithms_enabled()
        raise RuntimeError("CUDA error: unspecified launch failure")

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0 has fallen off the bus\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(Trainer, "step", fail)
    with pytest.raises(RuntimeError, match="CUDA error"):
        train(tmp_path / "run", cache, max_steps=1, deterministic=True)
    assert "fallen off the bus" in messages.text
    assert "launch failure" in (tmp_path / "run/error.txt").read_text()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", ["config.yaml", "test.ref", "model", "results.json"])
def test_a_new_run_does_not_replace_the_users_files(tmp_path, cache, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"would replace .*{name}"):
        train(tmp_path, cache, max_steps=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("option", [{"r_drop": 1.0}, {"subword_sampling": 0.3}])
def test_a_regulariser_changes_the_run_and_resumes_exactly(tmp_path, cache, option):
    train(tmp_path / "plain", cache, max_steps=1)
    train(tmp_path / "whole", cache, max_steps=4, **option)
    for steps in (2, 4):
        train(tmp_path / "resumed", cache, max_steps=steps, **option)
    assert losses(tmp_path / "plain")[0] != losses(tmp_path / "whole")[0]
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    with pytest.raises(UserError, match=next(iter(option))):
        train(tmp_path / "resumed", cache, max_steps=5)
