"""The learning rate, a pure function of the step."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from mtgraph.config.run import RunConfig
from mtgraph.config.training import OptimizerConfig
from mtgraph.errors import UserError
from mtgraph.targets import Target, reported


def build_schedule(config: RunConfig, last: float) -> Callable[[int], float]:
    """From the step, which counts from 1, to its rate. `last` is the run's `last_step`."""
    optimizer, dim = config.optimizer, config.model.dim
    end = optimizer.decay_steps or last
    target = schedule_target(config.schedule) if config.schedule else None
    if math.isinf(end) and ("last_step" in target.takes if target else optimizer.decay_power):
        raise UserError(
            f"{target or 'optimizer.decay_power'} needs an end to decay towards. Set "
            "trainer.max_steps or trainer.max_epochs."
        )
    if target is None:
        return partial(learning_rate, optimizer, dim, last=end)

    def own_rate(step: int) -> float:
        given = {"peak_rate": optimizer.peak(dim), "warmup_steps": optimizer.warmup_steps}
        with reported(target):
            rate = target(step=step, last_step=end, **given)
        if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
            raise UserError(f"{target} gave {rate!r} at step {step}. Return a float, 0 or more.")
        return float(rate)

    for step in {1, 2, min(optimizer.warmup_steps + 1, end), min(end, 10**6)}:
        own_rate(int(step))
    return own_rate


def schedule_target(config: dict[str, Any]) -> Target:
    return Target("schedule", config, ["step"], ["last_step", "peak_rate", "warmup_steps"])


def learning_rate(config: OptimizerConfig, dim: int, step: int, last: float) -> float:
    """Warm up linearly, hold, then decay.

    A polynomial decay makes its last and smallest update at step `last`.
    """
    peak, decay_start = config.peak(dim), config.warmup_steps + config.hold_steps
    if step <= decay_start:
        return peak * min(1.0, step / config.warmup_steps)
    if config.decay_power is None:
        return peak * (decay_start / step) ** 0.5
    steps_left = max(0, last + 1 - step)
    return peak * (steps_left / (steps_left + step - decay_start)) ** config.decay_power


def last_step(config: RunConfig, steps_in_all_epochs: int | None) -> float:
    """Where the limits on steps and epochs end the run; infinite if there are none."""
    limits = config.trainer.max_steps, steps_in_all_epochs, config.optimizer.decay_steps
    return min(limit or math.inf for limit in limits)
