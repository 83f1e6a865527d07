"""What stands between a gradient and the weights: loss scale, clipping and skipped steps."""

import math
from dataclasses import dataclass, field

import numpy as np

from mtgraph.config.training import TrainerConfig
from mtgraph.errors import UserError

NORM_HISTORY = 1000
NORMS_BEFORE_PERCENTILE = 10
STEPS_BEFORE_DOUBLING_SCALE = 2000
MAX_FAILURES = 10


class DivergedError(UserError):
    """The end of a run whose weights have become useless."""

    def __init__(self, step: int, symptom: str) -> None:
        super().__init__(
            f"Training diverged by step {step}: {symptom}. Nothing more was saved. Start a new "
            "run, perhaps with init_from an earlier checkpoint, at a lower optimizer.factor or "
            "optimizer.peak_rate or with more optimizer.warmup_steps."
        )


@dataclass
class Stability:
    """The fp16 loss scale, the recent gradient norms and the count of skipped steps.

    It is the same on every rank, since all see the same gradient after the all-reduce.
    """

    fp16_scale: float = 2.0**15
    steps_at_scale: int = 0
    recent_norms: list[float] = field(default_factory=list)
    skipped: int = 0
    failures_in_a_row: int = 0

    @property
    def in_doubt(self) -> bool:
        """One bad gradient may be the batch's fault. More may be the weights'."""
        return self.failures_in_a_row > 1

    def loss_scale(self, config: TrainerConfig) -> float:
        return self.fp16_scale if config.precision == "fp16" else 1.0

    def clip_factor(self, config: TrainerConfig, norm: float) -> float | None:
        """The factor that unscales and clips a gradient of true norm `norm`; None to skip it."""
        scale = self.loss_scale(config)
        if not math.isfinite(norm):
            self.skipped += 1
            self.steps_at_scale = 0
            if scale > 1:
                self.fp16_scale /= 2
            else:
                self.failures_in_a_row += 1
            return None
        self.failures_in_a_row = 0
        if config.precision == "fp16":
            self.steps_at_scale += 1
            if self.steps_at_scale % STEPS_BEFORE_DOUBLING_SCALE == 0:
                self.fp16_scale *= 2
        limit = self._limit(config)
        if config.clip_percentile:
            self.recent_norms = [*self.recent_norms, norm][-NORM_HISTORY:]
        return (limit / norm if norm > limit else 1.0) / scale

    def check(self, step: int, tolerated: int = MAX_FAILURES - 1) -> None:
        if self.failures_in_a_row > tolerated:
            raise DivergedError(step, f"{self.failures_in_a_row} non-finite gradients in a row")

    def check_finished(self, step: int) -> None:
        """An fp16 overflow only lowers the loss scale, but a run made of them has not trained."""
        self.check(step, tolerated=1)
        if self.skipped > step / 2:
            raise DivergedError(step, f"{self.skipped} of {step} steps had a non-finite gradient")

    def _limit(self, config: TrainerConfig) -> float:
        ceiling = config.clip_norm or math.inf
        if config.clip_percentile and len(self.recent_norms) >= NORMS_BEFORE_PERCENTILE:
            return min(ceiling, float(np.percentile(self.recent_norms, config.clip_percentile)))
        return ceiling
