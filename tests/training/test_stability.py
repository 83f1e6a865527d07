import math

import pytest

from mtgraph.config.training import TrainerConfig
from mtgraph.training.stability import STEPS_BEFORE_DOUBLING_SCALE, DivergedError, Stability


def test_fixed_clipping_only_shortens():
    config = TrainerConfig(clip_norm=2)
    assert [Stability().clip_factor(config, norm) for norm in (0, 1, 8)] == [1, 1, 0.25]
    assert Stability().clip_factor(TrainerConfig(clip_norm=None), 1e6) == 1


@pytest.mark.parametrize(("ceiling", "limit"), [(None, 6), (4, 4)])
def test_percentile_clipping_stays_under_its_ceiling(ceiling, limit):
    config, stability = TrainerConfig(clip_norm=ceiling, clip_percentile=50), Stability()
    for norm in range(1, 12):
        stability.clip_factor(config, norm)
    assert stability.clip_factor(config, 100) == pytest.approx(limit / 100)


def test_fp16_scale_halves_on_overflow_and_doubles_after_calm():
    config, stability = TrainerConfig(precision="fp16"), Stability(fp16_scale=8)
    assert stability.clip_factor(config, math.inf) is None
    assert stability.clip_factor(config, 1) == 1 / 4
    for _ in range(STEPS_BEFORE_DOUBLING_SCALE - 1):
        assert stability.clip_factor(config, 1) == 1 / 4
    assert stability.clip_factor(config, 1) == 1 / 8


def test_overflows_count_as_divergence_only_once_the_scale_is_spent():
    config, stability = TrainerConfig(precision="fp16"), Stability()
    for _ in range(15 + 9):
        stability.clip_factor(config, math.nan)
        stability.check(1)
    stability.clip_factor(config, math.nan)
    with pytest.raises(DivergedError):
        stability.check(1)
