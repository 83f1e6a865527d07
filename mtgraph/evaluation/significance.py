"""Confidence intervals, and paired tests between two systems on the same test items."""

import os
from collections.abc import Sequence
from itertools import product
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from mtgraph.metrics.metric import Metric

SIGNIFICANCE_LEVEL = 0.05
RESAMPLES = 1000
# A 95% interval reaches this many standard errors to each side.
Z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)


def accuracy_interval(percent: float, items: int) -> list[float]:
    """Wilson's interval, in percent. scipy's takes no mean over seeds, which is no whole count."""
    share, weight = percent / 100, Z**2 / items
    reach = sqrt(weight * share * (1 - share) + weight**2 / 4)
    ends = (100 * (share + weight / 2 + sign * reach) / (1 + weight) for sign in (-1, 1))
    return [min(max(end, 0.0), 100.0) for end in ends]


def ratio_error(values: ArrayLike, sizes: ArrayLike) -> float | None:
    """The standard error of sum(values) / sum(sizes), by the delta method. One value has none."""
    values, sizes = np.asarray(values, float), np.asarray(sizes, float)
    if len(values) < 2:
        return None
    residuals = values - values.sum() / sizes.sum() * sizes
    return float(residuals.std(ddof=1) * sqrt(len(values)) / sizes.sum())


def ratio_interval(values: ArrayLike, sizes: ArrayLike) -> list[float] | None:
    ratio, error = float(np.sum(values) / np.sum(sizes)), ratio_error(values, sizes)
    return None if error is None else [ratio - Z * error, ratio + Z * error]


def ratio_p(values: ArrayLike, sizes: ArrayLike) -> float | None:
    """The two-sided p-value that goes with that interval: could the ratio be 0?"""
    ratio, error = float(np.sum(values) / np.sum(sizes)), ratio_error(values, sizes)
    if not error:
        return None if error is None else float(not ratio)
    return 2 * NormalDist().cdf(-abs(ratio) / error)


def mcnemar(hits: Sequence[bool], others: Sequence[bool]) -> float:
    """The exact two-sided p-value: could a fair coin split the items that only one gets right?"""
    from scipy.special import bdtr  # Here, as it is slow to import.

    winners = [hit for hit, other in zip(hits, others, strict=True) if hit != other]
    fewer = min(winners.count(True), winners.count(False))
    return min(1.0, 2 * float(bdtr(fewer, len(winners), 0.5)))


def paired_bootstrap(metric: Metric, ours: np.ndarray, theirs: np.ndarray) -> float:
    """The p-value of `sacrebleu --paired-bs`, from two systems' statistics: [lines, figures].

    sacreBLEU's own test takes only its own metrics, and measures both texts again for each pair.
    This has its draws and its precision.
    """
    gap = abs(metric.score(ours) - metric.score(theirs))
    if not gap:  # For two equal outputs, sacreBLEU would report its smallest p-value.
        return 1.0
    seed, lines = os.environ.get("SACREBLEU_SEED", "12345"), len(ours)
    random = np.random.default_rng(int(seed) if seed.isdecimal() else None)
    gaps = np.empty(RESAMPLES)
    for resample in range(RESAMPLES):
        counts = np.bincount(random.choice(lines, lines), minlength=lines).astype(float)
        first, second = (metric.of_sums((counts @ s).astype(np.float32)) for s in (ours, theirs))
        gaps[resample] = abs(first - second)
    return (int((gaps - gaps.mean() > gap).sum()) + 1) / (RESAMPLES + 1)


def paired_randomization(metric: Metric, ours: np.ndarray, theirs: np.ndarray) -> float:
    """The p-value of swapping the two systems' lines at random (Riezler and Maxwell 2005).

    It holds for any number of lines. A bootstrap of a few documents finds any gap significant.
    """
    if 2 ** len(ours) <= RESAMPLES:
        swaps = np.array(list(product((False, True), repeat=len(ours))))
    else:
        swaps = np.random.default_rng(0).integers(2, size=(RESAMPLES + 1, len(ours)), dtype=bool)
        swaps[0] = False  # The gap that was seen counts as one of the draws.
    sums, changes = (ours.sum(0), theirs.sum(0)), theirs - ours
    moved = (own @ changes for own in swaps)
    gaps = np.array([abs(metric.of_sums(sums[0] + x) - metric.of_sums(sums[1] - x)) for x in moved])
    return float((gaps >= gaps[0]).mean())


def describe_interval(interval: Sequence[float] | None, style: str) -> str:
    return f"{interval[0]:{style}} to {interval[1]:{style}}" if interval else "unknown"


def describe_p(p: float | None) -> str:
    return "" if p is None else "p < 0.001" if p < 0.0005 else f"p = {p:.3f}"
