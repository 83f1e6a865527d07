"""The training loop and its step: batch, loss, backward, all-reduce, clip, update."""

import logging
import math
import signal
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph import memory
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData
from mtgraph.distributed.signals import Signals, Stopped, requeue
from mtgraph.distributed.world import Agreement
from mtgraph.errors import UserError
from mtgraph.model.stored import TranslationModel
from mtgraph.runs import checkpoints
from mtgraph.runs.metrics_log import MetricsLog
from mtgraph.runs.progress import StepSums
from mtgraph.training.loader import Loader, MicroBatch, Shard
from mtgraph.training.objective import Objective, is_sequence_level
from mtgraph.training.optimizers import build_schedule, last_step, take_step
from mtgraph.training.precision import Precision
from mtgraph.training.sequence_objective import SequenceObjective
from mtgraph.training.stability import Clipper, DivergedError
from mtgraph.training.state import TrainingState
from mtgraph.training.validation import Validator

log = logging.getLogger(__name__)


class PendingStep(NamedTuple):
    """A step whose numbers are still on the device. losses: this rank's sums [loss, nll]."""

    step: int
    tokens: int
    losses: Tensor
    norm: Tensor


@dataclass
class Trainer:
    """One rank's training loop, with its evaluations and checkpoints.

    On a GPU the host runs ahead: it queues step after step, and reads their losses and norms only
    when it must log, evaluate, save or stop.

    eval_model: the same network, with all else that translation needs.
    record: what each checkpoint stores of how the run was set up.
    estimated_bytes: what the set-up expected a step to take on each device.
    """

    config: RunConfig
    data: PreparedData
    state: TrainingState
    eval_model: TranslationModel
    loader: Loader
    record: dict[str, Any]
    signals: Signals
    precision: Precision
    estimated_bytes: int
    metrics: MetricsLog = field(default_factory=MetricsLog)

    def __post_init__(self) -> None:
        self.run_dir = Path(self.config.run_dir)
        self.world, self.progress = self.loader.world, self.state.progress
        self.steps_per_epoch = len(self.loader.plan.epoch(0))
        self.last_step = last_step(self.config, self._steps_in_all_epochs())
        if self.in_sentence_phase:
            self._set_context(0)
        self.learning_rate = build_schedule(self.config, self.last_step)
        self.loss = Objective(self.config, self.state.network)
        if is_sequence_level(self.config):
            self.loss = SequenceObjective(self.config, self.data, self.loader, self.state.run)
        self.gradients = self.state.sharding.gradients(self.state.network)
        norms = self.state.stability.recent_norms
        self.clipper = Clipper(self.config.trainer, norms, self.world.device)
        self.agreement = Agreement(self.world)
        self.pending: list[PendingStep] = []
        self.busy_since = time.monotonic()
        self.validator = Validator(self.eval_model, self.config.trainer, self.state.sharding)
        self.saved_step, self.saved_seconds = self.progress.step, self.progress.seconds
        self.gradient_norm, self.stop_signal, self.has_split = 0.0, 0, False

    def train(self) -> None:
        """Take steps until a limit is reached. A signal saves, then raises `Stopped`."""
        progress = self.progress
        self.loss.start(progress.step, self.precision)
        self.clock_zero = time.monotonic() - progress.seconds
        with self.signals.deferred(), self.metrics.progress_bar():
            self._between_steps()  # Scores an init_from model, or an evaluation that was cut short.
            if self.in_sentence_phase:
                self._take_sentence_phase()
            self._take_steps()
            self.state.stability.check_finished(progress.step)
            if self.saved_step != progress.step:
                self._save()
        # The last steps' row. If the run goes on later, it is replaced by the next regular row.
        if progress.unlogged.seconds:
            self._log()

    def step(self, shard: Shard, rate: float) -> None:
        """One update from the step's global batch, of which `shard` is this rank's part."""
        if self.precision.name == "fp16":
            self.sync_metrics()  # The loss scale depends on whether the last step overflowed.
        step, scale = self.progress.step + 1, self.state.stability.loss_scale(self.config.trainer)

        # Loss and backward, a micro-batch at a time. The weight makes their sum the step's mean.
        self.loss.begin(shard)
        with self.precision.matmuls():
            losses = self.backward(shard.micro_batches, step, scale / shard.global_tokens)

        # All-reduce: every rank now has the gradient averaged over the global batch.
        self.gradients.all_reduce()

        # Clip, or skip the step if its gradient is zero or not finite. The norm goes by tensor,
        # since one fp32 sum over a whole large model loses digits on a CPU.
        norm = self.state.sharding.norms(self.gradients.parts()).norm().double() / scale
        clipping = self.clipper.judge(self.gradients.flat, norm, scale)

        # Update. An optimizer that draws random numbers must draw the same on every rank.
        seed_dropout(self.world.device, self.config.seed, step)
        take_step(self.state.optimizer, rate, clipping)
        self.state.update_average(step, clipping.skips)
        self.pending.append(PendingStep(step, shard.global_tokens, losses, norm))

    def backward(self, micro_batches: list[MicroBatch], step: int, weight: float) -> Tensor:
        """Leave `weight` times the gradient of their loss in `.grad`. Returns sums [loss, nll]."""
        device = self.world.device
        self.gradients.zero()
        sums = torch.zeros(2, dtype=torch.float64, device=device)
        for micro_batch in micro_batches:
            seed_dropout(device, self.config.seed, step, *micro_batch.place)
            try:
                with self.precision.autocast(device):
                    loss = self.state.run(partial(self.loss, micro_batch, step))
                self.gradients.backward(loss.total * weight, micro_batch is micro_batches[-1])
            except (RuntimeError, MemoryError) as error:
                self._check_can_split(error, micro_batch)
                break
            sums += torch.stack([loss.total.detach(), loss.nll.detach()])
        else:
            return sums
        # Memory ran out with part of a gradient added, so start again, on halves.
        loss = None  # type: ignore[assignment]  # Its graph holds the activations.
        halves = [half for whole in micro_batches for half in self.loader.halves(whole)]
        self.loss.forget()
        return self.backward(halves, step, weight)

    def sync_metrics(self) -> None:
        """Wait for the device, and take note of the steps that it has taken since the last time."""
        if not self.pending:
            return
        pending, self.pending = self.pending, []
        trainer, stability = self.config.trainer, self.state.stability
        losses = self.world.sum(torch.stack([step.losses for step in pending]))
        norms = torch.stack([step.norm for step in pending])
        rows = torch.column_stack([losses, norms]).tolist()
        started, self.busy_since = self.busy_since, time.monotonic()
        sums = StepSums(seconds=self.busy_since - started, figures=self.loss.figures())
        for (step, tokens, *_), (loss, nll, norm) in zip(pending, rows, strict=True):
            if math.isfinite(norm):
                sums.add(StepSums(loss, nll, tokens))
            elif stability.loss_scale(trainer) == 1:
                log.warning("Skipping step %d: its gradient is not finite.", step)
            stability.count(trainer, norm)
            stability.check(step)
            self.gradient_norm = norm
        self.progress.add_sums(sums)

    @property
    def epochs(self) -> float:
        return self.progress.epoch + self.progress.step_in_epoch / self.steps_per_epoch

    @property
    def in_sentence_phase(self) -> bool:
        return self.config.has_sentence_phase and self.progress.sentence_steps is None

    def limit_reached(self, share: float = 1) -> str | None:
        """The key that ends training now, if any; or that ends this `share` of it."""
        progress, trainer = self.progress, self.config.trainer
        limits = {
            "trainer.max_steps": (progress.step, trainer.max_steps),
            "trainer.max_epochs": (progress.epoch, trainer.max_epochs),
            "trainer.max_minutes": (progress.seconds, 60 * (trainer.max_minutes or 0)),
            "optimizer.decay_steps": (progress.step, self.config.optimizer.decay_steps),
        }
        for key, (now, limit) in limits.items():
            if limit and now >= (limit if share == 1 else int(limit * share)):
                return key
        is_stale = progress.stale_evaluations >= (trainer.patience or math.inf)
        return "trainer.patience" if is_stale else None

    def score_dev(self) -> dict[str, Any] | None:
        """The dev scores of `eval_model`; None if a signal interrupts."""
        scores = self.validator.evaluate(
            self.data.dev, lambda: self.signals.deferring and self.signals.received > 0
        )
        if scores and not math.isfinite(scores["loss"]):
            raise DivergedError(self.progress.step, "the dev loss is not finite")
        return scores and {"step": self.progress.step, **scores}

    def _take_sentence_phase(self) -> None:
        self._take_steps(self.config.trainer.sentence_phase)
        if (limit := self.limit_reached()) not in (None, "trainer.patience"):
            log.warning(f"The run ends before its windows, as a sentence model. Raise {limit}.")
            return
        log.info("The sentence phase ends at step %d. Windows follow.", self.progress.step)
        self.progress.end_sentence_phase()
        self._set_context(self.config.dataset.context)

    def _take_steps(self, share: float = 1) -> None:
        progress, self.busy_since = self.progress, time.monotonic()
        with closing(self.loader.shards(progress.epoch, progress.step_in_epoch)) as shards:
            while not self.limit_reached(share):
                shard = next(shards)
                self.step(shard, self.learning_rate(progress.step + 1))
                progress.count_step(shard.ends_epoch)
                if self._can_run_ahead(share):
                    self.metrics.show(progress, self._seconds_left())
                else:
                    self._pause()

    def _can_run_ahead(self, share: float) -> bool:
        """Whether the next step can follow at once. All ranks answer alike."""
        if self.world.device.type == "cpu":
            return False
        self._share_clock_and_signal(may_lag=True)
        step, every = self.progress.step, self.config.trainer
        is_due = step % every.log_every == 0 or step % every.eval_every == 0
        is_over = self.stop_signal or self.limit_reached(share)
        return not (is_due or is_over or self._is_time_to_save())

    def _pause(self) -> None:
        """Catch up with the device, then do whatever is due."""
        progress = self.progress
        self.sync_metrics()
        self._share_clock_and_signal()
        self.metrics.show(progress, self._seconds_left())
        if progress.step % self.config.trainer.log_every == 0:
            self._log()
            progress.unlogged = StepSums()
            progress.metrics_rows += 1
        self._between_steps()
        self.busy_since = time.monotonic()

    def _steps_in_all_epochs(self) -> int | None:
        if not (epochs := self.config.trainer.max_epochs):
            return None
        first = int(epochs * self.config.trainer.sentence_phase * self.config.has_sentence_phase)
        of_sentences = first and first * len(replace(self.loader.plan, context=0).epoch(0))
        return of_sentences + (epochs - first) * self.steps_per_epoch

    def _set_context(self, tokens: int) -> None:
        self.loader.plan = replace(self.loader.plan, context=tokens)
        self.steps_per_epoch = len(self.loader.plan.epoch(0))
        self.eval_model.context = tokens

    def _between_steps(self) -> None:
        """Evaluate, save and stop, whichever is due."""
        progress, every = self.progress, self.config.trainer
        has_weights = progress.step > 0 or self.config.init_from is not None
        is_sound = has_weights and not self.state.stability.in_doubt
        is_best = False
        if is_sound and progress.step % every.eval_every == 0 and not progress.is_evaluated:
            is_best = not self.stop_signal and self._evaluate()
        is_new = progress.step != self.saved_step
        if is_sound and (is_best or (is_new and (self._is_time_to_save() or self.stop_signal))):
            self._save()
        if self.stop_signal:
            self._stop()

    def _is_time_to_save(self) -> bool:
        progress, every = self.progress, self.config.trainer
        minutes = (progress.seconds - self.saved_seconds) / 60
        return progress.step % every.save_every == 0 or minutes >= (every.save_minutes or math.inf)

    def _share_clock_and_signal(self, may_lag: bool = False) -> None:
        """So that all ranks stop at the same step."""
        now = [time.monotonic() - self.clock_zero, self.signals.received]
        self.progress.seconds, number = self.agreement.max(now, may_lag)
        self.stop_signal = int(number)

    def _evaluate(self) -> bool:
        """Whether the scores are the best so far."""
        with self.state.averaged():
            scores = self.score_dev()
        self._share_clock_and_signal()
        if scores is None:
            return False
        self.progress.count_evaluation(scores)
        self.progress.metrics_rows += 1
        self.metrics.dev_row(scores, self.progress.best_dev is scores)
        return self.progress.best_dev is scores

    def _save(self) -> None:
        progress, world, trainer = self.progress, self.world, self.config.trainer
        sums = torch.stack([weight.sum() for weight in self.state.trained.values()])
        if not world.sum(sums).isfinite().all():
            raise DivergedError(progress.step, "the weights are not finite")
        world.on_rank_zero(self.metrics.sync)
        self.state.save(self.eval_model, self.record)
        has_model = world.on_rank_zero((self.run_dir / "model").exists)
        if progress.best_step in (None, progress.step) or not has_model:
            self.state.save_model(self.eval_model, [progress.step])
        world.on_rank_zero(lambda: checkpoints.prune(self.run_dir, trainer, progress.best_step))
        self.saved_step, self.saved_seconds = progress.step, progress.seconds

    def _stop(self) -> None:
        name = signal.Signals(self.stop_signal).name
        log.info("Stopped by %s. The same command goes on from step %d.", name, self.saved_step)

        def hand_over() -> None:
            requeue(self.stop_signal)
            if self.metrics.tracker:
                self.metrics.tracker.close(128 + self.stop_signal)

        self.world.on_rank_zero(hand_over)
        self.world.leave()
        raise Stopped(self.stop_signal)

    def _log(self) -> None:
        progress = self.progress
        self.metrics.train_row(
            progress,
            self._seconds_left(),
            epoch=self.epochs,
            learning_rate=self.learning_rate(progress.step),
            gradient_norm=self.gradient_norm or math.nan,
        )

    def _seconds_left(self) -> float:
        progress, minutes = self.progress, self.config.trainer.max_minutes or math.inf
        by_steps = (self.last_step - progress.step) * progress.pace(self.config.trainer.eval_every)
        return max(0.0, min(by_steps, 60 * minutes - progress.seconds))

    def _check_can_split(self, error: BaseException, micro_batch: MicroBatch) -> None:
        """Raise unless the error is a lack of memory that smaller micro-batches may cure."""
        if not memory.is_exhausted(error):
            raise error
        if self.state.sharding.shards.size > 1:  # The others wait for this rank in some layer.
            raise UserError(
                f"Rank {self.world.rank} ran out of memory. Lower trainer.micro_batch_tokens, set "
                "trainer.recompute=true, or shard over more processes. The run then goes on."
            )
        if len(micro_batch.bounds) == 1:
            raise UserError(
                f"Out of memory on a single window of {micro_batch.batch.target_tokens} target "
                "tokens. Try trainer.recompute=true, a smaller model or a lower dataset.context."
            )
        if not self.has_split:
            log.warning(
                "Out of memory: splitting micro-batches whenever that happens. A lower "
                "trainer.micro_batch_tokens would be faster, and exactly repeatable."
            )
        self.has_split = True


def seed_dropout(device: torch.device, *place: int) -> None:
    """Make the masks depend on a micro-batch's place in the run, and not on who computes it."""
    seed = int(np.random.SeedSequence([len(place), *place]).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
