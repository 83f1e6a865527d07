"""Two ways to call the command line: as a process, and faster, inside the test's own."""

import logging
import os
import shlex
import subprocess
import sys
from unittest import mock

from mtgraph.cli import main

MTGRAPH = [sys.executable, "-m", "mtgraph"]


def run(*arguments, expect=0, **options):
    command = [*MTGRAPH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=280, **options)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def call(capfd, *arguments, expect=0):
    """Returns what was printed, with `.out` and `.err`."""
    capfd.readouterr()
    logger = logging.getLogger("mtgraph")
    with (
        mock.patch.object(sys, "argv", ["mtgraph", *map(str, arguments)]),
        mock.patch.multiple(logger, handlers=[], propagate=logger.propagate, level=logger.level),
    ):
        code = main()
    printed = capfd.readouterr()
    assert code == expect, printed.err
    return printed


def follow(capfd, script):
    """Run the lines of a manual's page in the working folder, and return what they print.

    mtgraph's commands run inside the test's process, which spares each the import of torch.
    """
    printed = ""
    for line in script.replace("\\\n", " ").splitlines():
        before, is_ours, arguments = line.partition("python -m mtgraph ")
        piped = ["-i", "piped"] if is_ours and before else []
        if before:
            shell = before.strip().removesuffix("|") + " >piped" * bool(piped)
            subprocess.run(["bash", "-ec", shell], check=True)
        if is_ours:
            with mock.patch.dict(os.environ, WANDB_MODE="disabled"):
                printed += call(capfd, *shlex.split(arguments), *piped).out
    return printed
