"""Starts the ranks of one machine, passes signals on, and ends them all if one fails."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any, cast

from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Stopped, handled_by
from mtgraph.errors import UserError

Work = Callable[[Rank], Any]


def supervise(work: Work, count: int) -> Any:
    """Call `work` in `count` new processes; returns rank 0's result, or raises the first error."""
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
                ranks[reports].start()
                report.close()
            return _collect(ranks)
        finally:
            for process in ranks.values():
                if process.pid:
                    process.kill()
                    process.join()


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
                raise RuntimeError(f"Rank {number} failed:\n{value}")
            elif kind == "stopped":
                raise Stopped(value)
            else:
                outcomes[numbers.pop(reports)] = value
    return outcomes[0]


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
    """A rank's whole life. It ends by the supervisor's hand, so one failure causes no others."""
    watcher = threading.Thread(target=_die_with_parent, daemon=True)
    watcher.start()
    handler = QueueHandler(SimpleNamespace(put_nowait=lambda r: report.send(("log", r))))
    logging.basicConfig(handlers=[handler], format="%(message)s", force=True)
    logging.getLogger("mtgraph").setLevel(log_level)
    with suppress(OSError):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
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
