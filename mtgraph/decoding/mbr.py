"""Minimum-Bayes-risk choice: the candidate that agrees most with all of them."""

from collections import Counter
from collections.abc import Sequence


def rank_by_agreement(candidates: Sequence[str]) -> list[int]:
    """Indices, by falling mean chrF against every candidate. Ties keep their order."""
    from sacrebleu.metrics import CHRF  # Here, so that plain translation starts sooner.

    counts, chrf = Counter(candidates), CHRF()
    agreement = {
        text: sum(n * chrf.sentence_score(text, [other]).score for other, n in counts.items())
        for text in counts
    }
    return sorted(range(len(candidates)), key=lambda index: -agreement[candidates[index]])
