"""Today's code trains, resumes and translates as commit 30cee49 did."""

import json
import shutil
import subprocess
import sys

import pytest
from command_line import call
from release import record

RECORDED = json.loads((record.HERE / "outcomes.json").read_text("utf-8"))
# Another processor rounds differently. A changed dropout mask alone moves a loss by about 1e-2.
TOLERANCE = 2e-4
SLOW_CASES = [
    pytest.param(case, marks=pytest.mark.slow)
    for case in record.CASES
    if case not in ("bpt", "documents", "init_from")
]


@pytest.fixture
def folder(tmp_path, monkeypatch, unmended_loops):
    record.lay_out(tmp_path)
    shutil.copytree(record.HERE / "stopped", tmp_path / "stopped")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_as_recorded(run_dir):
    found, recorded = record.outcome(run_dir), RECORDED[run_dir.name]
    assert found["train"] == pytest.approx(recorded["train"], rel=TOLERANCE)
    assert found["dev"] == pytest.approx(recorded["dev"], rel=TOLERANCE)
    assert found["translations"] == recorded["translations"]


@pytest.mark.parametrize("case", ["bpt", "documents", *SLOW_CASES])
def test_the_loss_curve_and_translations_are_the_releases(folder, capfd, case):
    call(capfd, *record.overrides(case), "model.spans=learned")  # The default that it had.
    assert_as_recorded(folder / case)


def test_a_run_that_the_release_stopped_ends_as_it_would_have(folder, capfd):
    (folder / "stopped").rename(folder / "muon")
    assert "Resuming from step" in call(capfd, *record.overrides("muon")).err
    assert_as_recorded(folder / "muon")


def test_a_stopped_init_from_run_keeps_the_releases_defaults(folder, capfd):
    """Today init_from brings a lower rate, and a run that began without it must not get it."""
    shutil.copytree(record.HERE / "stopped_init_from", folder / "init_from")
    shutil.rmtree(folder / "stopped")
    path = folder / "init_from/checkpoints/step-00000010/training.json"
    path.write_text(path.read_text().replace('"stopped"', json.dumps(str(folder / "stopped"))))
    call(capfd, *record.overrides("init_from"))
    assert_as_recorded(folder / "init_from")


@pytest.mark.slow
def test_a_program_written_against_the_release_works(tmp_path):
    copy = shutil.copytree(record.CORPUS.parent, tmp_path / "stored")
    done = subprocess.run([sys.executable, record.HERE / "program.py"], cwd=copy, timeout=280)
    assert done.returncode == 0
