"""Starts the ranks of one machine, passes signals on, and ends them all if one fails.

torch's elastic `start_processes` takes a signal as an order to end the ranks after a fixed time,
and reports every failure as a traceback. Ours must save first, and a refusal is one line.
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from tqdm import tqdm

from mtgraph.distributed.ranks import NEWS_SECONDS, Rank
from mtgraph.distributed.signals import Stopped, handled_by
from mtgraph.errors import UserError

Work = Callable[[Rank], Any]


def supervise(work: Work, count: int, needs_main: bool = True) -> Any:
    """Call `work` in `count` new processes; returns rank 0's result, or raises the first error.

    needs_main: whether each must import the user's script, which then needs a `__main__` guard.
    """
    context = multiprocessing.get_context("spawn")
    ranks: dict[Connection, BaseProcess] = {}

    def pass_on(number: int) -> None:
        for process in ranks.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    with tempfile.TemporaryDirectory() as folder, handled_by(pass_on):
        try:
            for number in range(count):
                me = Rank(number, count, number, meeting_file=f"{folder}/meeting")
                reports, report = context.Pipe(duplex=False)
                level = logging.getLogger("mtgraph").getEffectiveLevel()
                ranks[reports] = context.Process(target=_serve, args=(work, me, report, level))
                with nullcontext() if needs_main else _hidden_main():
                    ranks[reports].start()
                report.close()
            return _collect(ranks)
        finally:
            for process in ranks.values():
                if process.pid:
                    process.kill()
                    process.join()


@contextmanager
def _hidden_main() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _collect(ranks: dict[Connection, BaseProcess]) -> Any:
    numbers = {reports: number for number, reports in enumerate(ranks)}
    outcomes: dict[int, Any] = {}
    while numbers:
        ready = {reports: _receive(reports) for reports in cast(list[Connection], wait(numbers))}
        # A death makes the other ranks fail too, so it is reported first.
        for reports, (kind, value) in sorted(ready.items(), key=lambda r: r[1][0] != "died"):
            number = numbers[reports]
            if kind == "log":
                logging.getLogger(value.name).handle(value)
            elif kind == "died":
                raise _death(number, ranks[reports])
            elif kind == "refused":
                raise UserError(value)
            elif kind == "failed":
                _wait_for_death(list(ranks.values()))
                raise RuntimeError(f"Rank {number} failed:\n{value}")
            elif kind == "stopped":
                raise Stopped(value)
            else:
                outcomes[numbers.pop(reports)] = value
    return outcomes[0]


def _wait_for_death(processes: list[BaseProcess]) -> None:
    """Raise it, if one comes. The other ranks may notice a death a moment before we do."""
    ended = wait([process.sentinel for process in processes], NEWS_SECONDS * (len(processes) > 1))
    for number, process in enumerate(processes):
        if process.sentinel in ended:
            raise _death(number, process)


def _receive(reports: Connection) -> tuple[str, Any]:
    try:
        return reports.recv()
    except (EOFError, OSError):
        return "died", None


def _death(number: int, process: BaseProcess) -> BaseException:
    process.join()
    code = process.exitcode or 0
    if -code in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):  # Before it had handlers.
        return Stopped(-code)
    cause = signal.Signals(-code).name if code < 0 else f"exit code {code}"
    hint = " Was the machine out of memory?" if code == -signal.SIGKILL else ""
    return UserError(f"Rank {number} died of {cause}.{hint} The same command continues the run.")


def _serve(work: Work, me: Rank, report: Connection, log_level: int) -> None:
    """Run a rank, then wait to be killed: a rank that left by itself would make the others fail."""
    watcher = threading.Thread(target=_die_with_parent, daemon=True)
    watcher.start()
    handler = QueueHandler(SimpleNamespace(put_nowait=lambda r: report.send(("log", r))))
    logging.basicConfig(handlers=[handler], format="%(message)s", force=True)
    logging.getLogger("mtgraph").setLevel(log_level)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed rank would leak.
    try:
        outcome = "done", work(me)
    except Stopped as stop:
        outcome = "stopped", stop.number
    except UserError as error:
        outcome = "refused", str(error)
    except Exception:
        outcome = "failed", traceback.format_exc()
    with handled_by(lambda _number: None):
        handler.acquire()
        report.send(outcome)
        watcher.join()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
