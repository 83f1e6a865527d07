"""What stands between a gradient and the weights: loss scale, clipping and skipped steps."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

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

    It is the same on every rank, since all see the same gradient after the all-reduce. It is the
    host's record, and learns of a step only after the `Clipper` has dealt with it.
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

    def count(self, config: TrainerConfig, norm: float) -> None:
        """Take note of a step whose unscaled gradient had this norm."""
        if not math.isfinite(norm):
            self.skipped += 1
            self.steps_at_scale = 0
            if self.loss_scale(config) > 1:
                self.fp16_scale /= 2
            else:
                self.failures_in_a_row += 1
            return
        self.failures_in_a_row = 0
        if config.precision == "fp16":
            self.steps_at_scale += 1
            if self.steps_at_scale % STEPS_BEFORE_DOUBLING_SCALE == 0:
                self.fp16_scale *= 2
        if config.clip_percentile and norm:
            self.recent_norms = [*self.recent_norms, norm][-NORM_HISTORY:]

    def check(self, step: int, tolerated: int = MAX_FAILURES - 1) -> None:
        if self.failures_in_a_row > tolerated:
            raise DivergedError(step, f"{self.failures_in_a_row} non-finite gradients in a row")

    def check_finished(self, step: int) -> None:
        """An fp16 overflow only lowers the loss scale, but a run made of them has not trained."""
        self.check(step, tolerated=1)
        if self.skipped > step / 2:
            raise DivergedError(step, f"{self.skipped} of {step} steps had a non-finite gradient")


class Clipping(NamedTuple):
    """What is to become of a step's `gradient`. The other two are float32 [], on its device.

    divisor: unscales and clips it. skips: 1 if it is zero or not finite, and else 0.
    """

    gradient: Tensor
    divisor: Tensor
    skips: Tensor

    def apply(self) -> None:
        """Divide the gradient. That of a skipped step, whose divisor is NaN, becomes zero."""
        self.gradient.div_(self.divisor).nan_to_num_(0)


class Clipper:
    """Decides on clipping and skipping on the device, so that the host need not wait for a norm."""

    def __init__(self, config: TrainerConfig, norms: list[float], device: torch.device) -> None:
        self.config = config
        unknown = [math.nan] * (NORM_HISTORY - len(norms))
        self.recent_norms = torch.tensor(unknown + norms, dtype=torch.float64, device=device)

    def judge(self, gradient: Tensor, norm: Tensor, scale: float) -> Clipping:
        """gradient: times the loss scale. norm: float64 [], without it."""
        # On a zero gradient, Muon and LAMB would repeat their last update in full.
        is_useful = norm.isfinite() & (norm > 0)
        limit = torch.full_like(norm, self.config.clip_norm or math.inf)
        if self.config.clip_percentile:
            recent = self.recent_norms
            usual = recent.nanquantile(self.config.clip_percentile / 100)
            limit = limit.minimum(usual).where(recent[-NORMS_BEFORE_PERCENTILE].isfinite(), limit)
            self.recent_norms = torch.cat([recent[1:], norm[None]]).where(is_useful, recent)
        divisor = (norm / limit).masked_fill(norm <= limit, 1) * scale
        divisor = divisor.masked_fill(~is_useful, math.nan)
        return Clipping(gradient, divisor.float(), (~is_useful).float())
