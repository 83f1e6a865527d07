"""How ranks end: with their own exit code, and naming the one whose death began it."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest

from mtgraph.distributed.supervisor import supervise
from mtgraph.errors import UserError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks")]

# Two ranks, of which one has a thread of gloo that is slow to let go of a tensor.
RANKS = """
import os, sys, time, weakref
import torch
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.world import join

def rank(number, code):
    with join(Rank(number, 2, number, meeting_file=f"{sys.argv[1]}/{code}")) as world:
        tensor = torch.ones(1)
        if number == 0:  # Before rank 1 starts its part, so that the thread is the last holder.
            weakref.finalize(tensor, time.sleep, 0.05).atexit = False
            world.start_sum(tensor)
            del tensor
        world.gather("started")
        if number == 1:
            world.sum(tensor)
        world.gather("summed")
        if code:
            sys.exit(code)
    return world

for code in (0, 7):
    pids = []
    for number in range(2):
        if not (pid := os.fork()):
            kept = rank(number, code)  # As a trainer keeps it.
            sys.exit(0)
        pids.append(pid)
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids), flush=True)
"""

# Rank 0 hears of rank 1's death from gloo, before its watchdog does.
WATCHED = """
import os, sys, time
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.watchdog import watchdog
from mtgraph.distributed.world import join

number = int(os.fork() == 0)
with join(me := Rank(number, 2, number, port=int(sys.argv[1]))) as world, watchdog(world, me):
    world.gather("watching")
    if number == 0:
        raise RuntimeError("Connection closed by peer")
    time.sleep(0.1)
    os._exit(0)
"""


def test_ranks_that_finish_or_fail_right_after_a_transfer_keep_their_exit_codes(tmp_path):
    codes = subprocess.check_output([sys.executable, "-c", RANKS, tmp_path], text=True, timeout=120)
    assert codes.splitlines() == ["0 0", "7 7"]


def test_the_watchdog_names_a_death_and_not_the_error_that_it_causes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", WATCHED, str(free.getsockname()[1])]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "Rank 1 was killed" in ended.stderr, ended.stderr
    assert "Traceback" not in ended.stderr


def die_after_the_other_has_failed(folder, me):
    (folder / str(me.number)).touch()
    while not (folder / str(1 - me.number)).exists():
        time.sleep(0.01)
    if me.number == 0:
        raise RuntimeError("Connection closed by peer")
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_supervisor_names_a_death_and_not_the_error_that_it_causes(tmp_path):
    with pytest.raises(UserError, match="Rank 1 died of SIGKILL"):
        supervise(partial(die_after_the_other_has_failed, tmp_path), 2)
