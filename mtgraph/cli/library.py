"""`mtgraph.train`: the training command inside a user's own program, which it leaves as it was."""

import json
import logging
import os
import signal
import sys
from contextlib import ExitStack
from typing import Any

import torch
from hydra.core.global_hydra import GlobalHydra

from mtgraph import memory
from mtgraph.cli import show_messages
from mtgraph.cli.train import run_jobs
from mtgraph.distributed.signals import Stopped
from mtgraph.errors import UserError
from mtgraph.model.folder import RESULTS


def train(overrides: tuple[str, ...]) -> dict[str, Any]:
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(f"{override!r} is no override. Give strings, as in train('seed=2').")
        if override.startswith("-") and not override.startswith(("--config-", "-cd", "-cn")):
            raise UserError(f"train takes no {override}. For a sweep, call it in a loop.")
    with ExitStack() as undo:
        _borrow_process(undo)
        _borrow_logging(undo)
        _borrow_torch(undo)
        try:
            folder = run_jobs(list(overrides))
        except Stopped as stop:
            if stop.number == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
    return json.loads((folder / RESULTS).read_bytes())


def _borrow_process(undo: ExitStack) -> None:
    undo.callback(setattr, sys, "argv", sys.argv)
    undo.callback(_set_environment, dict(os.environ))
    undo.callback(memory.return_freed_memory)
    if "" not in sys.path:  # As for the command, a user's code may lie in the working folder.
        sys.path.append("")
        undo.callback(sys.path.remove, "")
    # The caller may be a Hydra application itself.
    theirs = GlobalHydra.instance().hydra
    undo.callback(lambda: setattr(GlobalHydra.instance(), "hydra", theirs))
    GlobalHydra.instance().clear()


def _set_environment(earlier: dict[str, str]) -> None:
    for name in os.environ.keys() - earlier.keys():
        del os.environ[name]
    os.environ.update(earlier)


def _borrow_logging(undo: ExitStack) -> None:
    """A program that has set up logging gets our messages there. Else they go to stderr."""
    ours = logging.getLogger("mtgraph")
    for logger in (logging.getLogger(), ours):
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(setattr, logger, "handlers", list(logger.handlers))
    if not ours.hasHandlers():
        show_messages()


def _borrow_torch(undo: ExitStack) -> None:
    """Take torch's defaults, so as to train the same weights as the command."""
    undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.enable_grad())
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    if (device := torch.get_default_device()).type != "cpu":
        undo.callback(torch.set_default_device, device)
        torch.set_default_device(None)
    undo.enter_context(torch.autocast("cpu", enabled=False))
    if torch.cuda.is_available():
        undo.enter_context(torch.autocast("cuda", enabled=False))
        undo.callback(torch.cuda.set_device, torch.cuda.current_device())
