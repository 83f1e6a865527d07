"""Minimum-Bayes-risk choice: the candidate that agrees most with all of them.

sacreBLEU scores one pair at a time, which takes minutes for a thousand candidates. So for its
n-gram metrics, one sparse matmul counts the matches of all pairs.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mtgraph.metrics.metric import Metric, SacreMetric


def rank_by_agreement(candidates: Sequence[str], metric: Metric, source: str = "") -> list[int]:
    """Indices, by mean score against every candidate, the best first. Ties keep their order."""
    counts = Counter(candidates)
    sums = (score_pairs(metric, source, list(counts)) * list(counts.values())).sum(1)
    agreement = dict(zip(counts, metric.sign * sums.round(8), strict=True))
    return sorted(range(len(candidates)), key=lambda index: -agreement[candidates[index]])


def score_pairs(metric: Metric, source: str, texts: Sequence[str]) -> np.ndarray:
    """The sentence score of every pair: [hypothesis, reference]."""
    if isinstance(metric, SacreMetric) and metric.name != "ter":
        return (_bleu_of_pairs if metric.name == "bleu" else _chrf_of_pairs)(metric, texts)
    return metric.pair_scores(source, texts)


def _chrf_of_pairs(metric: SacreMetric, texts: Sequence[str]) -> np.ndarray:
    chrf = metric.scorer
    characters = ["".join(text.split()) for text in texts]
    words = [tuple(chrf._remove_punctuation(text)) for text in texts]
    precisions, orders = np.zeros((len(texts), len(texts))), np.zeros((len(texts),) * 2, np.int8)
    for units, longest in (characters, chrf.char_order), (words, chrf.word_order):
        for order in range(1, longest + 1):
            matches = _shared_ngrams(units, order)
            totals = matches.diagonal()
            precisions += matches / np.maximum(totals, 1)[:, None]
            orders += np.outer(totals > 0, totals > 0)
    precisions /= np.maximum(orders, 1)
    recalls, weight = precisions.T, chrf.beta**2
    return 100 * (1 + weight) * precisions * recalls / (weight * precisions + recalls).clip(1e-16)


def _bleu_of_pairs(metric: SacreMetric, texts: Sequence[str]) -> np.ndarray:
    bleu = metric.scorer
    words = [tuple(bleu._preprocess_segment(text).split()) for text in texts]
    matches = [_shared_ngrams(words, order + 1) for order in range(bleu.max_ngram_order)]
    totals = [own.diagonal()[:, None] for own in matches]
    # sacreBLEU's statistics: both lengths, then the matches and the totals of each order.
    statistics = np.stack(np.broadcast_arrays(totals[0], totals[0].T, *matches, *totals), -1)
    return np.array([metric.sentence_scores(row) for row in statistics])


def _shared_ngrams(texts: Sequence[Sequence[str]], order: int) -> np.ndarray:
    """[texts, texts]. Each repeat of an n-gram has a column of its own, which clips the counts."""
    from scipy.sparse import csr_array  # Here, so that plain translation starts sooner.

    column_of: dict[tuple[Sequence[str], int], int] = {}
    columns, bounds = [], [0]
    for text in texts:
        ngrams = Counter(text[start : start + order] for start in range(len(text) - order + 1))
        repeats = [(ngram, repeat) for ngram, count in ngrams.items() for repeat in range(count)]
        columns += [column_of.setdefault(key, len(column_of)) for key in repeats]
        bounds.append(len(columns))
    shape = len(texts), len(column_of) + 1
    holds = csr_array((np.ones(len(columns), np.int32), columns, bounds), shape)
    return (holds @ holds.T).toarray()
