"""One rank's run from start to end: meet the others, set up or resume, train and evaluate."""

import json
import logging
import math
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median_high
from typing import Any

import torch

from mtgraph import memory, redaction, storage
from mtgraph.config.run import Job, RunConfig
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.watchdog import watchdog
from mtgraph.distributed.world import join
from mtgraph.kernels.torch_settings import float32_matmuls
from mtgraph.model import folder as files
from mtgraph.model.stored import open_weights, read_constants
from mtgraph.runs import folder as run_folder
from mtgraph.runs import provenance, resume
from mtgraph.runs.progress import selection_score
from mtgraph.runs.tracking import WandbTracker, tensorboard_writer
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.training import gpu
from mtgraph.training.final_evaluation import (
    announce,
    as_yaml,
    file_checksums,
    final_evaluation,
    standing_results,
)
from mtgraph.training.setup import set_up
from mtgraph.training.trainer import Trainer
from mtgraph.user_code import UserCode

log = logging.getLogger(__name__)
BUSY_SHARE = 0.9  # A run whose ranks compute for less of a step is warned.


def run_rank(config: RunConfig, job: Job, me: Rank, signals: Signals) -> float:
    """Returns the final model's trainer.best_metric on the dev set, negated if lower is better."""
    run_dir = Path(config.run_dir)
    memory.reuse_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(redaction.in_messages())
        stack.enter_context(gpu.state_logged_on_error())
        stack.enter_context(float32_matmuls())
        if config.trainer.deterministic:
            stack.enter_context(gpu.strictly_deterministic())
        world = stack.enter_context(join(me))
        if me.size > 1 and not me.meeting_file:
            stack.enter_context(watchdog(world, me))
        if world.is_rank_zero:
            stack.enter_context(run_folder.own(run_dir))
        else:
            logging.getLogger("mtgraph").setLevel(logging.WARNING)
        code = UserCode(config.targets)  # Now, as it may be edited while the data is prepared.
        trainer = set_up(config, world, signals, job)
        is_over = bool(trainer.limit_reached())
        world.on_rank_zero(lambda: resume.check_code(run_dir, code.checksum, is_over))
        results = _finished_results(trainer)
        if results:
            log.info(
                "%s is finished: it reached %s at step %d. Raise that limit to go on.",
                *(run_dir, trainer.limit_reached(), results["steps"]),
            )
        else:
            results = _train(trainer, job, code)
        announce(results, trainer)
        return selection_score(results["dev"])


def _train(trainer: Trainer, job: Job, code: UserCode) -> dict[str, Any]:
    _introduce(trainer)
    if steps := trainer.world.on_rank_zero(lambda: _open_folder(trainer, job, code)):
        _mend_model(trainer, steps)
    tracker, exit_code = trainer.metrics.tracker, 1
    try:
        trainer.train()
        log.info("Reached %s at step %d.", trainer.limit_reached(), trainer.progress.step)
        results = final_evaluation(trainer, job, code.checksum)
        if tracker:
            tracker.summarise(results)
        exit_code = 0
        return results
    finally:
        if trainer.metrics.board:
            trainer.metrics.board.close()
        if tracker:
            tracker.close(exit_code)


def _finished_results(trainer: Trainer) -> dict[str, Any] | None:
    results = trainer.world.on_rank_zero(lambda: standing_results(trainer))
    return results if results and _mend_model(trainer, results["model_steps"]) else None


def _mend_model(trainer: Trainer, steps: list[int]) -> bool:
    """Make model/ the mean of these checkpoints, unless it is. False if it stays unusable."""
    is_usable, is_stale = trainer.world.on_rank_zero(lambda: _check_model(trainer, steps))
    if is_stale:
        if trainer.world.is_rank_zero:
            folder = trainer.run_dir / "model"
            log.warning(
                "%s is missing, damaged or stale. It is made again from the checkpoints.", folder
            )
        trainer.state.save_model(trainer.eval_model, steps)
    return is_usable or is_stale


def _check_model(trainer: Trainer, steps: list[int]) -> tuple[bool, bool]:
    """Whether model/ can be used, and whether these checkpoints would give another."""
    folder = trainer.run_dir / "model"
    try:
        description = json.loads((folder / files.CONFIG).read_bytes())
        is_ours = Subwords.load(folder).fingerprint == trainer.eval_model.subwords.fingerprint
        found = open_weights(folder) if is_ours and storage.is_intact(description) else {}
        read_constants(folder, description)
    except (storage.DamagedError, OSError, ValueError, AttributeError):
        found = {}
    try:
        expected = trainer.state.mean_of(steps, check=True)
    except storage.DamagedError:
        return bool(found), False
    is_same = found.keys() == expected.keys() and all(
        torch.equal(found[name][...], expected[name][...]) for name in found
    )
    return bool(found), not is_same


def _open_folder(trainer: Trainer, job: Job, code: UserCode) -> list[int]:
    """Returns the checkpoints that model/ must now be the mean of, if any."""
    config, run_dir, progress, steps = trainer.config, trainer.run_dir, trainer.progress, []
    if config.trainer.tensorboard:
        trainer.metrics.board = tensorboard_writer(run_dir, progress.step)
    provenance.copy_code(run_dir, code)
    provenance.record(
        run_dir,
        step=progress.step,
        command=job.command,
        seed=config.seed,
        processes=trainer.world.size,
        checksums=file_checksums(trainer),
        chosen=job.chosen,
        code=code.checksum,
    )
    (run_dir / files.ERROR).unlink(missing_ok=True)
    # A finished run that only has to be tested again keeps its results until the new are ready.
    if not (trainer.limit_reached() and (run_dir / files.RESULTS).exists()):
        steps = [progress.step if progress.best_step is None else progress.best_step]
        with suppress(storage.DamagedError, KeyError):
            steps = files.read_results(run_dir)["model_steps"]
        outputs = [
            files.test_file(files.TEST_HYPOTHESES, str(d)) for d in trainer.data.by_direction
        ]
        for stale in (files.RESULTS, files.TEST_HYPOTHESES, *outputs):
            (run_dir / stale).unlink(missing_ok=True)
        storage.write_text(run_dir / files.RUN_CONFIG, as_yaml(config))
    trainer.metrics.path = run_dir / files.METRICS
    trainer.metrics.rewind(progress.metrics_rows)
    group = Path(job.sweep_dir).name if job.sweep_dir else None
    trainer.metrics.tracker = WandbTracker(config, progress.run_id, job.name or run_dir.name, group)
    return steps if files.list_checkpoints(run_dir) else []


def _introduce(trainer: Trainer) -> None:
    world, progress, state = trainer.world, trainer.progress, trainer.state
    trained, frozen = (
        sum(state.named[name].numel() for name in part) for part in (state.trained, state.frozen)
    )
    log.info("%s", trainer.data.table())
    log.info(
        f"Training {trained:,} parameters{f' ({frozen:,} are frozen)' if frozen else ''} on "
        f"{world.size} × {world.device.type} in {trainer.precision}, "
        f"{trainer.steps_per_epoch:,} steps an epoch, in {trainer.run_dir}"
    )
    if progress.step:
        log.info("Resuming from step %d.", progress.step)
    if world.is_rank_zero and world.size > 1:
        _warn_of_idle_ranks(trainer)


def _warn_of_idle_ranks(trainer: Trainer) -> None:
    size, steps = trainer.world.size, trainer.loader.plan.epoch(trainer.progress.epoch)[:100]
    usual = median_high(len(step.micro_batches) for step in steps)
    even = size * math.ceil(usual / size)
    if usual < BUSY_SHARE * even:
        tokens = math.ceil(trainer.config.trainer.batch_tokens / even)
        log.warning(
            f"{size} processes cannot share a step's {usual} micro-batch{'es' * (usual > 1)} "
            f"evenly, so some stay idle. Set trainer.micro_batch_tokens={tokens}, or use fewer."
        )
