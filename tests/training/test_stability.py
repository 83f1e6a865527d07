import math

import numpy as np
import pytest
import torch

from mtgraph.config.training import TrainerConfig
from mtgraph.training.stability import (
    NORM_HISTORY,
    STEPS_BEFORE_DOUBLING_SCALE,
    Clipper,
    DivergedError,
    Stability,
)


def clipped(clipper, norm, scale=1):
    """What is left of a gradient of this true norm, and whether its step is skipped."""
    gradient = torch.tensor([0.6, 0.8]) * norm * scale
    clipping = clipper.judge(gradient, torch.tensor(norm, dtype=torch.float64), scale)
    clipping.apply()
    return gradient.norm().item(), bool(clipping.skips)


def clipper(norms=(), **settings):
    return Clipper(TrainerConfig(**settings), [*norms], torch.device("cpu"))


def test_fixed_clipping_only_shortens_and_undoes_the_loss_scale():
    found = [clipped(clipper(clip_norm=2), norm, scale=8)[0] for norm in (0, 1, 8)]
    assert found == pytest.approx([0, 1, 2])
    assert clipped(clipper(clip_norm=None), 1e6) == (pytest.approx(1e6), False)


def test_a_zero_gradient_is_skipped_and_sets_no_limit():
    ours, stability = clipper(clip_percentile=50), Stability()
    for _ in range(20):
        assert clipped(ours, 0) == (0, True)
        stability.count(ours.config, 0)
    assert clipped(ours, 1) == (pytest.approx(1), False) and stability == Stability()


@pytest.mark.parametrize("ceiling", [None, 1.5])
def test_percentile_clipping_equals_its_formula_also_after_a_resume(ceiling):
    norms = np.random.default_rng(0).lognormal(size=NORM_HISTORY + 50)
    norms[[3, 20, 500]] = math.nan, math.inf, math.nan
    settings, stability, seen = {"clip_norm": ceiling, "clip_percentile": 70}, Stability(), []
    ours = clipper(**settings)
    for step, norm in enumerate(norms.tolist()):
        if step in (7, NORM_HISTORY + 20):
            ours = clipper(stability.recent_norms, **settings)
        usual = np.percentile(seen[-NORM_HISTORY:], 70) if len(seen) >= 10 else math.inf
        expected = min(norm, usual, ceiling or math.inf) if math.isfinite(norm) else 0
        assert clipped(ours, norm) == (pytest.approx(expected), not math.isfinite(norm))
        stability.count(ours.config, norm)
        seen += [norm] * math.isfinite(norm)


def test_fp16_scale_halves_on_overflow_and_doubles_after_calm():
    config, stability = TrainerConfig(precision="fp16"), Stability(fp16_scale=8)
    stability.count(config, math.inf)
    for _ in range(STEPS_BEFORE_DOUBLING_SCALE):
        assert stability.loss_scale(config) == 4
        stability.count(config, 1)
    assert stability.loss_scale(config) == 8


def test_overflows_count_as_divergence_only_once_the_scale_is_spent():
    config, stability = TrainerConfig(precision="fp16"), Stability()
    for _ in range(15 + 9):
        stability.count(config, math.nan)
        stability.check(1)
    stability.count(config, math.nan)
    with pytest.raises(DivergedError):
        stability.check(1)
