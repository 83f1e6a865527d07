"""The entry point: run in this process, as one of a launcher's ranks, or in several new ones."""

from functools import partial
from pathlib import Path

from mtgraph import memory
from mtgraph.config.run import Job, RunConfig
from mtgraph.distributed.ranks import Rank, given_rank
from mtgraph.distributed.signals import Signals, handled_by
from mtgraph.distributed.supervisor import supervise
from mtgraph.errors import UserError
from mtgraph.runs.folder import count_starts, note_failure


def launch(config: RunConfig, job: Job) -> float | None:
    """Train or go on training, then score the test set. Returns what `run_rank` does."""
    me, run_dir = given_rank(), Path(config.run_dir)
    # Without torch where possible: until its import is done, a signal has no handler.
    count = 1 if config.trainer.nproc == 1 else process_count(config)
    # A sweep's job gets its own process: its peak memory is then its own, and so is a crash.
    if me or (count == 1 and not job.name):
        return _run_rank(config, job, me or Rank())
    starts = count_starts(run_dir)
    needs_main = any(target.startswith("__main__.") for target in config.targets)
    try:
        return supervise(partial(_run_rank, config, job), count, needs_main)
    except Exception as error:
        if count_starts(run_dir) > starts:
            note_failure(run_dir, error)
        raise


def _run_rank(config: RunConfig, job: Job, me: Rank) -> float:
    signals = Signals(is_rank_zero=me.number == 0)
    with handled_by(signals.receive):
        # Loading torch takes seconds, in which SLURM's warning must not be fatal.
        from mtgraph.training.run import run_rank

        _check_memory(config, 1, me.size)
        return run_rank(config, job, me, signals)


def process_count(config: RunConfig) -> int:
    """How many processes to start here, provided that they can fit."""
    if given_rank():
        return 1
    import torch

    from mtgraph.distributed.devices import why_no_gpu

    # A GPU whose driver is too old is counted, but not available.
    asked, gpus = config.trainer.nproc, torch.cuda.device_count() * torch.cuda.is_available()
    if config.cluster.gpus_per_node and not gpus:
        remedy = " To submit the job, add cluster=slurm." * (config.cluster.name == "local")
        raise UserError(f"cluster.gpus_per_node asks for GPUs, but {why_no_gpu()}{remedy}")
    if asked and 0 < gpus < asked:
        raise UserError(
            f"trainer.nproc={asked} is more than the {gpus} visible GPUs. Lower it, or hide them "
            "with CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    _check_memory(config, asked or gpus or 1, asked or gpus or 1)
    return asked or gpus or 1


def _check_memory(config: RunConfig, processes: int, in_all: int) -> None:
    """Refuse what cannot fit even before any batch or token table, and before it is allocated."""
    import torch

    parameters = config.model.parameter_count(0, 0)
    on_host = parameters * (bool(config.model.targets) or not torch.cuda.device_count())
    # The weights, their gradient and a moment, unless they may be frozen or go to a GPU.
    is_light = config.finetune.lora_rank or config.finetune.freeze or torch.cuda.device_count()
    shards = 1 if config.trainer.sharding == "none" else in_all
    each = memory.PROCESS_BYTES + on_host * (2 if is_light else 12) / shards
    for needed, limit in (each, memory.process_limit()), (each * processes, memory.machine_limit()):
        if needed > limit:
            keys = "trainer.nproc, " * (processes > 1) + "model.dim, model.ff_dim or the layers"
            raise UserError(
                f"{processes} × {parameters:,} parameters need over {needed / 2**30:,.1f} GiB of "
                f"memory, and there are {limit / 2**30:,.1f}. Lower {keys}."
            )
