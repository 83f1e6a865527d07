"""A rank ends with its own exit code, and is not aborted by a thread of its process group."""

import subprocess
import sys

import pytest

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


def test_ranks_that_finish_or_fail_right_after_a_transfer_keep_their_exit_codes(tmp_path):
    codes = subprocess.check_output([sys.executable, "-c", RANKS, tmp_path], text=True, timeout=120)
    assert codes.splitlines() == ["0 0", "7 7"]
