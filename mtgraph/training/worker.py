"""The life of one rank: meet the others, set up or resume, train and finish."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from mtgraph import memory, storage
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData, prepare
from mtgraph.data.sampler import BatchPlan
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.watchdog import lifeline
from mtgraph.distributed.world import World, join
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology
from mtgraph.model import folder as files
from mtgraph.model.stored import TranslationModel, read_weights
from mtgraph.runs import folder as run_folder
from mtgraph.runs import provenance
from mtgraph.runs import resume as identity
from mtgraph.runs.metrics_log import Reporter
from mtgraph.runs.tracking import Tracker, tensorboard_writer
from mtgraph.tokenizers.sampling import SubwordSampler
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.training import checkpoints, gpu
from mtgraph.training import final_evaluation as finish
from mtgraph.training.job import Job
from mtgraph.training.loader import Feed
from mtgraph.training.stability import Stability
from mtgraph.training.state import Progress, State
from mtgraph.training.trainer import Trainer

log = logging.getLogger(__name__)
Start = tuple[PreparedData, State, dict[str, Any]]


def work(config: RunConfig, job: Job, me: Rank, signals: Signals) -> float:
    """Returns the dev BLEU of the final model."""
    run_dir = Path(config.run_dir)
    memory.reuse_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(gpu.state_logged_on_error())
        if config.trainer.deterministic:
            stack.enter_context(gpu.strictly_deterministic())
        world = stack.enter_context(join(me))
        if me.size > 1 and not me.meeting_file:
            stack.enter_context(lifeline(world, me.host))
        if world.is_first:
            stack.enter_context(run_folder.own(run_dir))
        else:
            logging.getLogger("mtgraph").setLevel(logging.WARNING)
        trainer = set_up(config, world, signals)
        results = world.first(lambda: _standing_results(trainer))
        if results:
            log.info(
                "%s is finished: it reached %s at step %d. Raise that limit to go on.",
                *(run_dir, trainer.limit_reached(), results["steps"]),
            )
        else:
            results = _train(trainer, job)
        finish.announce(results, run_dir)
        return results["dev"]["bleu"]


def set_up(config: RunConfig, world: World, signals: Signals) -> Trainer:
    """A trainer at the run's latest whole checkpoint, or else at its start."""
    Topology(config.graph).check()
    trainer, dataset = config.trainer, config.dataset
    checkpoint = world.first(lambda: run_folder.find_checkpoint(Path(config.run_dir)))
    data, state, settings = (
        _resume(config, world, Path(checkpoint)) if checkpoint else _begin(config, world)
    )
    world.copy_from_first((state.published.state_dict() | state.private_tensors()).values())
    languages = dataset.source_lang, dataset.target_lang
    saved = TranslationModel(
        state.published, data.subwords, *languages, dataset.context, config.decoding
    )
    sizes = trainer.batch_tokens, trainer.micro_batch_tokens
    plan = BatchPlan(data.train, dataset.context, *sizes, config.seed)
    rate = trainer.subword_sampling
    sampler = SubwordSampler(data.subwords.source, rate) if rate else None
    feed = Feed(data.train, plan, state.network.topology, world, sampler)
    return Trainer(config, data, state, saved, feed, settings, signals, Reporter())


def _begin(config: RunConfig, world: World) -> Start:
    # The earlier model is read but not built, so its graph is never imported.
    folder = files.find_model(Path(config.init_from)) if config.init_from else None
    if folder:
        initial = storage.read_json(folder / files.CONFIG, files.FORMAT_VERSION)
        identity.check_initial_model(config, initial)
    data = _prepare(config, world, Subwords.load(folder) if folder else None)
    state = State.fresh(config, data.subwords, world)
    if folder:
        identity.copy_initial_weights(
            read_weights(folder), initial["graph"]["_target_"], state.network
        )
        state.published.load_state_dict(state.network.state_dict())
    return data, state, identity.identity_of(config, data)


def _resume(config: RunConfig, world: World, checkpoint: Path) -> Start:
    record = world.first(lambda: checkpoints.read_record(checkpoint))
    stored, subwords = record["identity"], Subwords.load(checkpoint)
    data = _prepare(config, world, subwords if stored["init_from"] else None)
    wanted = identity.identity_of(config, data)
    is_relearnt = data.subwords.fingerprint != subwords.fingerprint
    if is_relearnt and identity.has_same_sources(stored, wanted):
        # A new cache, and a sentencepiece that learns other pieces. The model needs its own.
        data = _prepare(config, world, subwords)
        wanted[identity.FINGERPRINT] = stored[identity.FINGERPRINT]
    identity.check_resumable(Path(config.run_dir), stored, wanted)
    state = State.fresh(config, data.subwords, world)
    state.progress = Progress.from_dict(record["progress"])
    state.stability = Stability(**record["stability"])
    world.first(lambda: checkpoints.load_tensors(checkpoint, state))
    return data, state, wanted


def _train(trainer: Trainer, job: Job) -> dict[str, Any]:
    _introduce(trainer)
    trainer.world.first(lambda: _open_folder(trainer, job))
    tracker, exit_code = trainer.reporter.tracker, 1
    try:
        trainer.train()
        log.info("Reached %s at step %d.", trainer.limit_reached(), trainer.progress.step)
        results = finish.finish(trainer, job.command, job.overrides)
        if tracker:
            tracker.summarise(results)
        exit_code = 0
        return results
    finally:
        if trainer.reporter.board:
            trainer.reporter.board.close()
        if tracker:
            tracker.close(exit_code)


def _prepare(config: RunConfig, world: World, subwords: Subwords | None) -> PreparedData:
    """Rank 0 goes first, so that the others find a shared cache filled."""
    arguments = config.dataset, Path(config.cache_dir), subwords
    early = prepare(*arguments) if world.is_first else None
    expected = world.first(lambda: early and early.fingerprint)
    data = early or prepare(*arguments)
    if data.fingerprint != expected:
        raise UserError(
            f"Rank {world.rank} reads other data than rank 0. Put dataset.path and cache_dir on "
            "a file system that all nodes share."
        )
    return data


def _standing_results(trainer: Trainer) -> dict[str, Any] | None:
    """The results in the folder, if this command would only make them again."""
    results = finish.read_results(trainer.run_dir)
    expected = {"steps": trainer.progress.step} | finish.finishing_settings(trainer.config)
    stands = results and all(results.get(key) == value for key, value in expected.items())
    is_complete = (trainer.run_dir / "model").is_dir()
    return results if stands and is_complete and trainer.limit_reached() else None


def _open_folder(trainer: Trainer, job: Job) -> None:
    config, run_dir, progress = trainer.config, trainer.run_dir, trainer.progress
    provenance.record(
        run_dir,
        step=progress.step,
        command=job.command,
        seed=config.seed,
        processes=trainer.world.size,
        checksums=trainer.data.checksums,
    )
    for stale in (files.RESULTS, files.TEST_HYPOTHESES):
        (run_dir / stale).unlink(missing_ok=True)
    settings = yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
    storage.write_text(run_dir / files.RUN_CONFIG, settings)
    trainer.reporter.path = run_dir / files.METRICS
    trainer.reporter.rewind(progress.metrics_rows)
    group = Path(job.sweep_dir).name if job.sweep_dir else None
    trainer.reporter.tracker = Tracker(config, progress.run_id, job.name or run_dir.name, group)
    if config.trainer.tensorboard:
        trainer.reporter.board = tensorboard_writer(run_dir, progress.step)


def _introduce(trainer: Trainer) -> None:
    world, progress = trainer.world, trainer.progress
    parameters = sum(weight.numel() for weight in trainer.state.network.parameters())
    log.info("%s", trainer.data.table())
    log.info(
        f"Training {parameters:,} parameters on {world.size} × {world.device.type}, "
        f"{trainer.steps_per_epoch:,} steps an epoch, in {trainer.run_dir}"
    )
    if progress.step:
        log.info("Resuming from step %d.", progress.step)
    steps = trainer.feed.plan.epoch(progress.epoch) if world.is_first and world.size > 1 else []
    most = max((len(step.micro_batches) for step in steps[:100]), default=world.size)
    if most < world.size:
        log.warning(
            f"There are more processes ({world.size}) than micro-batches in a step ({most}), so "
            "some stay idle. Lower trainer.micro_batch_tokens, or raise trainer.batch_tokens."
        )
