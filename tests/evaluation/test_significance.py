import numpy as np
import pytest
from scipy import stats

from mtgraph.evaluation.significance import accuracy_interval, mcnemar, ratio_interval


@pytest.mark.parametrize(("hits", "items"), [(0, 1), (1, 1), (3, 20), (1050, 1500), (600, 600)])
def test_the_interval_of_an_accuracy_is_wilsons(hits, items):
    expected = stats.binomtest(hits, items).proportion_ci(method="wilson")
    assert accuracy_interval(100 * hits / items, items) == pytest.approx(
        [100 * e for e in expected]
    )


@pytest.mark.parametrize(("won", "lost"), [(1, 0), (5, 5), (6, 16), (121, 59), (3000, 3100)])
def test_mcnemars_test_is_the_binomial_test_of_the_disagreements(won, lost):
    pairs = [(True, False)] * won + [(False, True)] * lost + [(True, True), (False, False)] * 7
    expected = stats.binomtest(won, won + lost).pvalue
    assert mcnemar(*zip(*pairs, strict=True)) == pytest.approx(expected)


def test_equal_answers_do_not_differ():
    assert mcnemar([True, False], [True, False]) == 1


def test_the_interval_of_a_ratio_is_close_to_the_bootstraps():
    random = np.random.default_rng(0)
    sizes = random.integers(2, 60, 400)
    values = random.normal(0.3 * sizes, 2)
    resampled = random.integers(400, size=(4000, 400))
    expected = np.quantile(values[resampled].sum(1) / sizes[resampled].sum(1), [0.025, 0.975])
    assert ratio_interval(values, sizes) == pytest.approx(expected, abs=0.04 * np.ptp(expected))
    of_mean = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert ratio_interval(values, np.ones(400)) == pytest.approx(of_mean)
    assert ratio_interval([1], [1]) is None
