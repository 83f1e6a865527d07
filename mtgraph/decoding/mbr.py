"""Minimum-Bayes-risk choice: the candidate that agrees most with all of them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

CHARACTER_ORDER, BETA = 6, 2  # chrF's defaults


def rank_by_agreement(candidates: Sequence[str]) -> list[int]:
    """Indices, by falling mean chrF against every candidate. Ties keep their order."""
    counts = Counter(candidates)
    sums = (chrf_matrix(list(counts)) * list(counts.values())).sum(1)
    agreement = dict(zip(counts, sums.round(8), strict=True))
    return sorted(range(len(candidates)), key=lambda index: -agreement[candidates[index]])


def chrf_matrix(texts: Sequence[str]) -> np.ndarray:
    """sacreBLEU's sentence chrF of every pair: [hypothesis, reference].

    sacreBLEU scores one pair at a time, which takes minutes for a thousand candidates.
    """
    texts = ["".join(text.split()) for text in texts]
    precisions, orders = np.zeros((len(texts), len(texts))), np.zeros((len(texts),) * 2, np.int8)
    for order in range(1, CHARACTER_ORDER + 1):
        matches = _shared_ngrams(texts, order)
        totals = matches.diagonal()
        precisions += matches / np.maximum(totals, 1)[:, None]
        orders += np.outer(totals > 0, totals > 0)
    precisions /= np.maximum(orders, 1)
    recalls = precisions.T
    return 100 * (1 + BETA**2) * precisions * recalls / (BETA**2 * precisions + recalls).clip(1e-16)


def _shared_ngrams(texts: Sequence[str], order: int) -> np.ndarray:
    """[texts, texts]. Each repeat of an n-gram has a column of its own, which clips the counts."""
    from scipy.sparse import csr_array  # Here, so that plain translation starts sooner.

    column_of: dict[tuple[str, int], int] = {}
    columns, bounds = [], [0]
    for text in texts:
        ngrams = Counter(text[start : start + order] for start in range(len(text) - order + 1))
        repeats = [(ngram, repeat) for ngram, count in ngrams.items() for repeat in range(count)]
        columns += [column_of.setdefault(key, len(column_of)) for key in repeats]
        bounds.append(len(columns))
    shape = len(texts), len(column_of) + 1
    holds = csr_array((np.ones(len(columns), np.int32), columns, bounds), shape)
    return (holds @ holds.T).toarray()
