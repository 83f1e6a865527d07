"""Several runs in one group of processes, since starting those takes longer than the runs do."""

import os
import signal

import torch

from mtgraph.config.run import Job
from mtgraph.distributed.signals import Signals
from mtgraph.training import footprint
from mtgraph.training.run import run_rank
from mtgraph.training.trainer import Trainer

FAULT_STEP = 6
TOO_FEW_BYTES = 250_000  # For a whole copy.


def run_all(configs, fault, me):
    """The last run meets the fault on rank 1."""
    for config in configs:
        if config is configs[-1] and me.number == 1:
            Trainer.step = with_fault(fault, Trainer.step)
        capacity = TOO_FEW_BYTES if config.trainer.sharding == "auto" else 2**40
        footprint.capacity_of = lambda *_, capacity=capacity: capacity
        run_one(config, me)


def run_one(config, me):
    run_rank(config, Job(), me, Signals(me.number == 0))


def with_fault(fault, step):
    def faulty(trainer, *arguments):
        if trainer.progress.step + 1 == FAULT_STEP:
            trainer.state.network.decoder_layers[0].feed_forward.register_forward_hook(fault)
        step(trainer, *arguments)

    return faulty


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)
