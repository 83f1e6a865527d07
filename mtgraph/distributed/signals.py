"""TERM, INT and SLURM's warning: they end a run, but in the training loop only after a save."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger(__name__)
TIME_WARNING = signal.SIGUSR2
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, TIME_WARNING)
# One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
ECHO_SECONDS = 1.0


class Stopped(SystemExit):
    """The exit of a run or a sweep that a signal stopped, with the shell's code for it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


@dataclass
class Signals:
    """One rank's handler of the stop signals, and its record of the one that came."""

    is_rank_zero: bool
    received: int = 0
    received_at: float = 0.0
    deferring: bool = False

    def receive(self, number: int) -> None:
        if self.received and number != signal.SIGINT:
            return
        if self.received and time.monotonic() < self.received_at + ECHO_SECONDS:
            return
        is_insistent = bool(self.received)
        self.received, self.received_at = number, time.monotonic()
        if is_insistent:
            raise Stopped(number)
        # On a warning, the other ranks must outlive rank 0's request to requeue.
        if not self.deferring and (self.is_rank_zero or number != TIME_WARNING):
            if self.is_rank_zero:
                requeue(number)
            raise Stopped(number)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only note a signal in `received`. A second Ctrl-C still stops at once."""
        self.deferring = True
        yield
        self.deferring = False
        if late := self.received:
            self.received = 0
            self.receive(late)


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {n: signal.signal(n, lambda number, _frame: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)


def requeue(number: int) -> None:
    """Put our SLURM job back in the queue, if that is what the signal calls for.

    TERM also comes with `scancel` and with a preemption that SLURM requeues itself, but the job
    is then no longer running. In a script of the user's own, TERM may mean anything.
    """
    job = os.environ.get("SLURM_JOB_ID")
    is_ours = "SUBMITIT_EXECUTOR" in os.environ
    if job is None or not (number == TIME_WARNING or (number == signal.SIGTERM and is_ours)):
        return
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        # The last task of an array has the id of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if _slurm("squeue", "--noheader", "--format=%T", f"--jobs={job}") == "RUNNING":
            log.info("Requeueing job %s.", job)
            _slurm("scontrol", "requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Could not requeue job %s, so its batch script must: %s", job, error)


def _slurm(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=60).strip()
