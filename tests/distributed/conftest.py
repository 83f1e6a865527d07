import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from small_runs import wait_for


@pytest.fixture(autouse=True)
def importable_helpers(monkeypatch):
    """The processes that these tests start can name this folder's modules as a `_target_`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture
def hold(tmp_path):
    """With `overrides`, a run stands still at an early step until it gets a signal."""
    marker = tmp_path / "held"
    overrides = "schedule._target_=held_schedule.rate", f"schedule.marker={marker}"
    return SimpleNamespace(overrides=overrides, wait=lambda: wait_for(marker.exists))
