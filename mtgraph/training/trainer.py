"""The training loop."""

import logging
import math
import signal
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mtgraph import storage
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData
from mtgraph.distributed.signals import Signals, Stopped, requeue
from mtgraph.model.stored import TranslationModel, save_model
from mtgraph.runs.metrics_log import Reporter
from mtgraph.training import checkpoints
from mtgraph.training.loader import Feed
from mtgraph.training.schedule import last_step, learning_rate
from mtgraph.training.stability import DivergedError
from mtgraph.training.state import State, Tally
from mtgraph.training.step import Stepper
from mtgraph.training.validation import Scorer

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    config: RunConfig
    data: PreparedData
    state: State
    saved: TranslationModel
    feed: Feed
    identity: dict[str, Any]
    signals: Signals
    reporter: Reporter

    def __post_init__(self) -> None:
        self.run_dir = Path(self.config.run_dir)
        self.world, self.progress = self.feed.world, self.state.progress
        self.stepper = Stepper(self.config, self.state, self.feed)
        self.scorer = Scorer(self.saved, self.config.trainer, self.world)
        self.steps_per_epoch = len(self.feed.plan.epoch(0))
        self.last_step = last_step(self.config, self.steps_per_epoch)
        self.saved_step, self.saved_seconds = self.progress.step, self.progress.seconds
        self.stop_signal = 0

    def train(self) -> None:
        """Take steps until a limit is reached. A signal saves, then raises `Stopped`."""
        progress, every = self.progress, self.config.trainer
        self.clock_zero = time.monotonic() - progress.seconds
        shards = self.feed.shards(progress.epoch, progress.step_in_epoch)
        with closing(shards), self.signals.deferred(), self.reporter.progress_bar():
            self._review()  # A signal may have cut the last evaluation short.
            while not self.limit_reached():
                started, shard = time.monotonic(), next(shards)
                tally = self.stepper.step(shard, self._rate(progress.step + 1))
                tally.seconds = time.monotonic() - started
                progress.count_step(tally, shard.ends_epoch)
                self._agree()
                self.reporter.show(progress, self._seconds_left())
                if progress.step % every.log_every == 0:
                    self._log()
                    progress.unlogged, progress.metrics_rows = Tally(), progress.metrics_rows + 1
                self._review()
            self.state.stability.check(progress.step, tolerated=1)
            if self.saved_step != progress.step:
                self._save()
        # Not counted in the checkpoint, so that a raised limit leaves no trace of this one.
        if progress.unlogged.seconds:
            self._log()

    def limit_reached(self) -> str | None:
        """The key that ends training now, if any."""
        progress, trainer = self.progress, self.config.trainer
        limits = {
            "trainer.max_steps": (progress.step, trainer.max_steps),
            "trainer.max_epochs": (progress.epoch, trainer.max_epochs),
            "trainer.max_minutes": (progress.seconds / 60, trainer.max_minutes),
            "trainer.patience": (progress.stale_evaluations, trainer.patience),
            "optimizer.decay_steps": (progress.step, self.config.optimizer.decay_steps),
        }
        return next((key for key, (now, limit) in limits.items() if limit and now >= limit), None)

    def score_dev(self) -> dict[str, Any] | None:
        """Dev scores of the published weights; None if a signal interrupts."""
        scores = self.scorer.evaluate(
            self.data.dev, lambda: self.signals.deferring and self.signals.received > 0
        )
        if scores and not math.isfinite(scores["loss"]):
            raise DivergedError(self.progress.step, "the dev loss is not finite")
        return scores and {"step": self.progress.step, **scores}

    def publish(self) -> None:
        with storage.atomic_folder(self.run_dir / "model") as folder:
            save_model(folder, self.saved)

    def _review(self) -> None:
        """Between two steps: evaluate, save and stop, whichever is due."""
        progress, every = self.progress, self.config.trainer
        is_sound = progress.step > 0 and not self.state.stability.in_doubt
        is_best = False
        if is_sound and progress.step % every.eval_every == 0 and not progress.is_evaluated:
            is_best = not self.stop_signal and self._evaluate()
        minutes = (progress.seconds - self.saved_seconds) / 60
        is_due = progress.step % every.save_every == 0 or minutes >= (
            every.save_minutes or math.inf
        )
        is_new = progress.step != self.saved_step
        if is_sound and (is_best or (is_new and (is_due or self.stop_signal))):
            self._save()
        if self.stop_signal:
            self._stop()

    def _agree(self) -> None:
        """Share the clock and any signal, so that all ranks stop at the same step."""
        now = [time.monotonic() - self.clock_zero, self.signals.received]
        self.progress.seconds, number = self.world.max(now)
        self.stop_signal = int(number)

    def _evaluate(self) -> bool:
        scores = self.score_dev()
        self._agree()
        if scores is None:
            return False
        self.progress.count_evaluation(scores)
        self.progress.metrics_rows += 1
        self.reporter.dev_row(scores, self.progress.best_dev is scores)
        return self.progress.best_dev is scores

    def _save(self) -> None:
        progress = self.progress
        if not torch.stack([w.sum() for w in self.state.network.parameters()]).isfinite().all():
            raise DivergedError(progress.step, "the weights are not finite")

        def write() -> None:
            self.reporter.sync()
            checkpoints.save(self.run_dir, self.state, self.saved, self.identity)
            if progress.best_step in (None, progress.step) or not (self.run_dir / "model").exists():
                self.publish()
            checkpoints.prune(self.run_dir, self.config.trainer, progress.best_step)

        self.world.first(write)
        self.saved_step, self.saved_seconds = progress.step, progress.seconds

    def _stop(self) -> None:
        name = signal.Signals(self.stop_signal).name
        log.info("Stopped by %s. The same command goes on from step %d.", name, self.saved_step)

        def leave() -> None:
            requeue(self.stop_signal)
            if self.reporter.tracker:
                self.reporter.tracker.close(128 + self.stop_signal)

        self.world.first(leave)
        raise Stopped(self.stop_signal)

    def _log(self) -> None:
        progress = self.progress
        self.reporter.train_row(
            progress,
            self._seconds_left(),
            epoch=progress.epoch + progress.step_in_epoch / self.steps_per_epoch,
            learning_rate=self._rate(progress.step),
            gradient_norm=self.stepper.norm if self.stepper.norm else math.nan,
        )

    def _rate(self, step: int) -> float:
        end = self.config.optimizer.decay_steps or self.last_step
        return learning_rate(self.config.optimizer, self.config.model.dim, step, end)

    def _seconds_left(self) -> float:
        progress, minutes = self.progress, self.config.trainer.max_minutes or math.inf
        by_steps = (self.last_step - progress.step) * progress.seconds / progress.step
        return max(0.0, min(by_steps, 60 * minutes - progress.seconds))
