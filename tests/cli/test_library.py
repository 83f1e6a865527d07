"""mtgraph.train"""

import logging
import os
import signal
import subprocess
import sys

import hydra
import pytest
import torch
from command_line import call
from small_runs import outcome, results, small

import mtgraph
from mtgraph.errors import UserError
from mtgraph.training.trainer import Trainer


def global_state():
    loggers = logging.getLogger(), logging.getLogger("mtgraph")
    return [
        [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)],
        [torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()],
        [torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()],
        [torch.get_rng_state().tolist(), dict(os.environ), list(sys.argv), list(sys.path)],
    ]


@pytest.mark.slow
def test_it_trains_as_the_command_does_and_leaves_the_process_as_it_was(tmp_path, cache, capfd):
    overrides = small(cache, ["trainer.max_steps=3", "trainer.deterministic=true"])
    call(capfd, *overrides, f"run_dir={tmp_path}/command")
    os.environ.pop("HYDRA_FULL_ERROR")
    (tmp_path / "mine.yaml").write_text("mine: 1")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
            before = global_state()
            for name in ("first", "second", "second"):
                returned = mtgraph.train(*overrides, f"run_dir={tmp_path / name}")
                assert returned == results(tmp_path / name)
                assert outcome(tmp_path / name) == outcome(tmp_path / "command")
                assert global_state() == before
            assert hydra.compose("mine").mine == 1
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("override", ["-m", "seed=1,2", "model.heads=5", 3])
def test_a_wrong_override_raises(override):
    before = global_state()
    with pytest.raises(UserError):
        mtgraph.train(override)
    assert global_state() == before


def test_ctrl_c_saves_and_interrupts(tmp_path, cache, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *a: os.kill(os.getpid(), signal.SIGINT) or step(*a))
    with pytest.raises(KeyboardInterrupt):
        mtgraph.train(*small(cache, [f"run_dir={tmp_path}"]))
    assert (tmp_path / "checkpoints/step-00000001").is_dir()


@pytest.mark.slow
def test_a_script_without_a_main_guard_trains_on_two_processes(tmp_path, cache):
    overrides = small(cache, ["trainer.max_steps=2", "trainer.nproc=2"])
    (tmp_path / "script.py").write_text(
        f"import mtgraph\nprint(mtgraph.train(*{overrides})['processes'])"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.stdout == "2\n" and "Test BLEU" in done.stderr, done.stderr
