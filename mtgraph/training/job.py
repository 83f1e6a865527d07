"""The entry point: run in this process, as one of a launcher's ranks, or in several new ones."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mtgraph.config.run import RunConfig
from mtgraph.distributed.launch import supervise
from mtgraph.distributed.ranks import Rank, given_rank
from mtgraph.distributed.signals import Signals, handled_by
from mtgraph.errors import UserError
from mtgraph.model.folder import METRICS, note_failure


@dataclass
class Job:
    """How a run was asked for."""

    overrides: list[str] = field(default_factory=list)
    command: str = ""
    sweep_dir: str | None = None
    # In a sweep, the overrides that set this job apart.
    name: str = ""


def run(config: RunConfig, job: Job) -> float | None:
    """Train or go on training, then score the test set. Returns the model's dev BLEU."""
    me = given_rank()
    count = 1 if me else _process_count(config.trainer.nproc)
    # A sweep's job gets its own process: its peak memory is then its own, and so is a crash.
    if me or (count == 1 and not job.name):
        return _run_rank(config, job, me or Rank())
    try:
        return supervise(partial(_run_rank, config, job), count)
    except Exception as error:
        # Rank 0 notes its own errors, but is killed if another rank fails.
        if (Path(config.run_dir) / METRICS).exists():
            note_failure(Path(config.run_dir), error)
        raise


def _run_rank(config: RunConfig, job: Job, me: Rank) -> float:
    signals = Signals(is_first=me.number == 0)
    with handled_by(signals.receive):
        # Loading torch takes seconds, in which SLURM's warning must not be fatal.
        from mtgraph.training.worker import work

        return work(config, job, me, signals)


def _process_count(asked: int | None) -> int:
    if asked == 1:
        return 1
    import torch

    gpus = torch.cuda.device_count()
    if asked and 0 < gpus < asked:
        raise UserError(
            f"trainer.nproc={asked} is more than the {gpus} visible GPUs. Lower it, or hide them "
            "with CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return asked or gpus or 1
