"""The learning rate, a pure function of the step."""

import math

from mtgraph.config.run import RunConfig
from mtgraph.config.training import OptimizerConfig
from mtgraph.errors import UserError


def learning_rate(config: OptimizerConfig, dim: int, step: int, last: float) -> float:
    """Warm up linearly, hold, then decay. Steps count from 1.

    A polynomial decay makes its last and smallest update at step `last`.
    """
    peak = config.peak_rate or config.factor * (dim * config.warmup_steps) ** -0.5
    decay_start = config.warmup_steps + config.hold_steps
    if step <= decay_start:
        return peak * min(1.0, step / config.warmup_steps)
    if config.decay_power is None:
        return peak * (decay_start / step) ** 0.5
    steps_left = max(0, last + 1 - step)
    return peak * (steps_left / (steps_left + step - decay_start)) ** config.decay_power


def last_step(config: RunConfig, steps_per_epoch: int) -> float:
    """Where the limits on steps and epochs end the run; infinite if there are none."""
    trainer, optimizer = config.trainer, config.optimizer
    limits = trainer.max_steps, (trainer.max_epochs or 0) * steps_per_epoch, optimizer.decay_steps
    last = min(limit or math.inf for limit in limits)
    if optimizer.decay_power and math.isinf(last):
        raise UserError(
            "optimizer.decay_power needs an end to decay towards. Set optimizer.decay_steps, "
            "trainer.max_steps or trainer.max_epochs."
        )
    return last
