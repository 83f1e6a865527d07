"""Confidence intervals, and paired tests between two systems on the same test items."""

import logging
from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
from sacrebleu.significance import PairedTest

from mtgraph.metrics.tokenization import bleu_metric, tokenizer_in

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


def ratio_interval(values: ArrayLike, sizes: ArrayLike) -> list[float] | None:
    """The normal interval of sum(values) / sum(sizes), by the delta method. One value has none."""
    values, sizes = np.asarray(values, float), np.asarray(sizes, float)
    if len(values) < 2:
        return None
    ratio = values.sum() / sizes.sum()
    error = (values - ratio * sizes).std(ddof=1) * sqrt(len(values)) / sizes.sum()
    return [float(ratio - Z * error), float(ratio + Z * error)]


def mcnemar(hits: Sequence[bool], others: Sequence[bool]) -> float:
    """The exact two-sided p-value: could a fair coin split the items that only one gets right?"""
    from scipy.special import bdtr  # Here, as it is slow to import.

    winners = [hit for hit, other in zip(hits, others, strict=True) if hit != other]
    fewer = min(winners.count(True), winners.count(False))
    return min(1.0, 2 * float(bdtr(fewer, len(winners), 0.5)))


def paired_bootstrap(
    lines: Sequence[str],
    baseline: Sequence[str],
    references: Sequence[Sequence[str]],
    signature: str,
) -> float:
    """sacreBLEU's p-value for the difference in BLEU, with the tokeniser of `signature`."""
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    systems = [("baseline", baseline), ("system", lines)]
    metrics = {"BLEU": bleu_metric(tokenizer_in(signature))}
    _, scores = PairedTest(systems, metrics, references, "bs", RESAMPLES)()  # type: ignore[arg-type]
    theirs, ours = scores["BLEU"]
    # For two equal outputs, sacreBLEU would report its smallest p-value.
    return 1.0 if ours.score == theirs.score else float(ours.p_value)  # type: ignore[union-attr,arg-type]


def describe_interval(interval: Sequence[float] | None, style: str) -> str:
    return f"{interval[0]:{style}} to {interval[1]:{style}}" if interval else "unknown"


def describe_p(p: float) -> str:
    return "p < 0.001" if p < 0.0005 else f"p = {p:.3f}"
