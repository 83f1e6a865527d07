"""A metric as figures for each sentence, whose sums give the score of any set of sentences.

So a text is measured once, for its score, for a bootstrap and for the scores of its parts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from mtgraph.errors import UserError
from mtgraph.targets import Target, reported

Lines = Sequence[str]
Streams = Sequence[Lines]  # [references, lines], as sacreBLEU takes them


class Metric(ABC):
    """name: as users type it. title: as tables print it. sign: 1, or -1 if lower is better."""

    name: str
    title: str
    sign = 1
    unit = 1  # 100 if it is in percent.
    style = ".2f"

    @abstractmethod
    def statistics(self, sources: Lines, hypotheses: Lines, references: Streams) -> np.ndarray:
        """[lines, figures]"""

    @abstractmethod
    def of_sums(self, sums: Any) -> float:
        """The score of the sentences whose statistics add up to `sums`."""

    @abstractmethod
    def signature(self, references: int) -> str: ...

    @property
    def fingerprint(self) -> Any:
        """All that decides the statistics besides the text. None if that cannot be known."""
        return None

    def score(self, statistics: np.ndarray) -> float:
        return self.of_sums(statistics.sum(0).tolist())

    def sentence_scores(self, statistics: np.ndarray) -> np.ndarray:
        return np.array([self.of_sums(own) for own in statistics.tolist()])

    def check_finite(self, scores: np.ndarray, sources: Lines) -> None:
        if not (is_finite := np.isfinite(scores)).all():
            source = sources[int(is_finite.argmin())]
            raise UserError(f"The metric {self.name} gave no finite score for {source[:80]!r}.")

    def pair_scores(self, source: str, texts: Lines) -> np.ndarray:
        """Each translation of `source` against each of them: [hypothesis, reference]."""
        hypotheses = [text for text in texts for _ in texts]
        sources, references = [source] * len(hypotheses), [list(texts) * len(texts)]
        scores = self.sentence_scores(self.statistics(sources, hypotheses, references))
        return scores.reshape(len(texts), len(texts))


class SacreMetric(Metric):
    """One of sacreBLEU's, through the two methods that its own significance tests call."""

    unit = 100

    def __init__(self, name: str, title: str, scorer: Any, sign: int = 1) -> None:
        self.name, self.title, self.scorer, self.sign = name, title, scorer, sign

    def statistics(self, sources: Lines, hypotheses: Lines, references: Streams) -> np.ndarray:
        return np.array(self.scorer._extract_corpus_statistics(hypotheses, references), float)

    def of_sums(self, sums: Any) -> float:
        return self.scorer._compute_score_from_stats(sums).score

    def signature(self, references: int) -> str:
        self.scorer.num_refs = references
        return str(self.scorer.get_signature())

    @property
    def fingerprint(self) -> Any:
        return self.title, self.signature(1)

    def sentence_scores(self, statistics: np.ndarray) -> np.ndarray:
        # As in `sentence_bleu`: a sentence of three words has no 4-grams to miss.
        lenient = copy(self.scorer)
        lenient.effective_order = True
        return np.array([lenient._compute_score_from_stats(s).score for s in statistics.tolist()])


class BleuAndChrf(Metric):
    """Their mean. As a reward, BLEU alone shortens translations, and chrF lengthens them."""

    name, title, unit = "bleu+chrf", "BLEU+chrF", 100

    def __init__(self, bleu: SacreMetric, chrf: SacreMetric) -> None:
        self.bleu, self.chrf, self.cut = bleu, chrf, 2 + 2 * bleu.scorer.max_ngram_order

    def statistics(self, sources: Lines, hypotheses: Lines, references: Streams) -> np.ndarray:
        both = self.bleu, self.chrf
        return np.hstack([own.statistics(sources, hypotheses, references) for own in both])

    def of_sums(self, sums: Any) -> float:
        return (self.bleu.of_sums(sums[: self.cut]) + self.chrf.of_sums(sums[self.cut :])) / 2

    def sentence_scores(self, statistics: np.ndarray) -> np.ndarray:
        bleu, chrf = np.hsplit(statistics, [self.cut])
        return (self.bleu.sentence_scores(bleu) + self.chrf.sentence_scores(chrf)) / 2

    def signature(self, references: int) -> str:
        return f"{self.bleu.signature(references)} {self.chrf.signature(references)}"

    @property
    def fingerprint(self) -> Any:
        return self.bleu.fingerprint, self.chrf.fingerprint


class SentenceMean(Metric):
    """The mean of a score for each sentence. Of several references, the closest one counts."""

    style = ".4f"

    @abstractmethod
    def measure(self, sources: Lines, hypotheses: Lines, references: Lines) -> list[float]: ...

    def statistics(self, sources: Lines, hypotheses: Lines, references: Streams) -> np.ndarray:
        lines, texts = [], []
        for line, own in enumerate(zip(*references, strict=True)):
            # A blank stands where a sentence has fewer references than others.
            for text in list(filter(str.strip, own)) or own[:1]:
                lines.append(line)
                texts.append(text)
        repeated = [sources[n] for n in lines]
        scores = self.measure(repeated, [hypotheses[n] for n in lines], texts)
        self.check_finite(np.array(scores), repeated)
        best = np.full(len(hypotheses), -np.inf)
        np.maximum.at(best, lines, self.sign * np.array(scores))
        return np.stack([self.sign * best, np.ones_like(best)], 1)

    def of_sums(self, sums: Any) -> float:
        return float(sums[0] / sums[1])


class OwnFunction(SentenceMean):
    """A user's `module.function(sources, hypotheses, references)`."""

    def __init__(self, name: str) -> None:
        self.name = self.title = name
        arguments = "sources", "hypotheses", "references"
        self.target = _Function("metric", {"_target_": name}, arguments)
        self.sign = -1 if getattr(self.target.function, "lower_is_better", False) else 1

    def measure(self, sources: Lines, hypotheses: Lines, references: Lines) -> list[float]:
        with reported(self.target):
            returned = self.target(sources=sources, hypotheses=hypotheses, references=references)
            is_one_number = isinstance(returned, str) or not np.iterable(returned)
            values = [] if is_one_number else list(returned)
        try:
            scores = [float(value) for value in values]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(hypotheses) or not all(map(math.isfinite, scores)):
            raise UserError(
                f"{self.target} must return a finite number for each of its {len(hypotheses)} "
                f"hypotheses, in a list. It returned {str(returned)[:60]}"
            )
        return scores

    def signature(self, references: int) -> str:
        return f"nrefs:{references}|function:{self.name}"


class _Function(Target):
    def __str__(self) -> str:
        return f"The metric {self.name}"
