"""How far a run has come, and its best scores so far."""

import math
import uuid
from dataclasses import dataclass, field
from typing import Any

# What a loss logs, by name: a mean as [sum, count], or a text, of which the latest counts.
Figures = dict[str, Any]


@dataclass
class StepSums:
    """Sums over training steps. A skipped step adds its time, but no loss and no tokens."""

    loss: float = 0.0
    nll: float = 0.0
    tokens: int = 0
    seconds: float = 0.0
    figures: Figures = field(default_factory=dict)

    def add(self, other: "StepSums") -> None:
        self.loss += other.loss
        self.nll += other.nll
        self.tokens += other.tokens
        self.seconds += other.seconds
        for name, new in other.figures.items():
            old = self.figures.get(name, (0, 0))
            self.figures[name] = new if isinstance(new, str) else [old[0] + new[0], old[1] + new[1]]

    @property
    def means(self) -> dict[str, float | str]:
        pairs = self.figures.items()
        return {k: v if isinstance(v, str) else v[0] / (v[1] or math.nan) for k, v in pairs}

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@dataclass
class Progress:
    """A run's counters and dev scores. All ranks hold the same, so all decide alike."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    seconds: float = 0.0  # In the training loop, evaluations and saves included.
    total: StepSums = field(default_factory=StepSums)
    unlogged: StepSums = field(default_factory=StepSums)
    latest_dev: dict[str, Any] | None = None
    best_dev: dict[str, Any] | None = None
    stale_evaluations: int = 0
    metrics_rows: int = 0
    sentence_steps: int | None = None  # Set once a first phase on sentences is over.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        sums: dict[str, Any] = {name: StepSums(**stored[name]) for name in ("total", "unlogged")}
        return cls(**stored | sums)

    @property
    def best_step(self) -> int | None:
        return self.best_dev["step"] if self.best_dev else None

    @property
    def is_evaluated(self) -> bool:
        return self.latest_dev is not None and self.latest_dev["step"] == self.step

    def pace(self, eval_every: int) -> float:
        """Seconds a step. An evaluation, as at step 0, is shared by the steps up to the next."""
        covered = (self.step // eval_every + 1) * eval_every
        return self.total.seconds / self.step + (self.seconds - self.total.seconds) / covered

    def count_step(self, ends_epoch: bool) -> None:
        self.step += 1
        self.epoch += ends_epoch
        self.step_in_epoch = 0 if ends_epoch else self.step_in_epoch + 1

    def add_sums(self, sums: StepSums) -> None:
        self.total.add(sums)
        self.unlogged.add(sums)

    def end_sentence_phase(self) -> None:
        """The epoch starts again, in windows. Scores without context do not compete with theirs."""
        self.sentence_steps, self.step_in_epoch = self.step, 0
        self.latest_dev, self.best_dev, self.stale_evaluations = None, None, 0

    def count_evaluation(self, scores: dict[str, Any]) -> None:
        self.latest_dev = scores
        self.stale_evaluations += 1
        if self.best_dev is None or selection_key(scores) > selection_key(self.best_dev):
            self.best_dev, self.stale_evaluations = scores, 0


def selection_score(scores: dict[str, Any]) -> float:
    """The dev score by trainer.best_metric, so signed that more is better."""
    return scores.get("selection", scores["bleu"])


def selection_key(scores: dict[str, Any]) -> tuple[bool, float, float]:
    """Orders dev scores: by trainer.best_metric, then by the loss, which breaks early ties.

    A diverged model comes last, since its nonsense may by chance outscore a young model.
    """
    is_sound = scores["nll"] < 30  # Guessing evenly among a million tokens gives 14.
    return is_sound, selection_score(scores), -scores["nll"]
