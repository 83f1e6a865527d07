"""Where systems differ: by length, by position in the document, and by word frequency."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from mtgraph.analysis.compare import Row, Table
from mtgraph.evaluation.test_sets import ScoredSet
from mtgraph.metrics.metric import Metric
from mtgraph.metrics.tokenization import bleu_metric, script_tokenizer

# Each bucket's lowest value.
LENGTHS = (1, 11, 21, 31, 41, 61)
POSITIONS = (1, 2, 3, 5, 9, 17, 33)
FREQUENCIES = (0, 1, 2, 5, 10, 100, 1000)


@dataclass
class Breakdown:
    """A score of each row on each bucket that is not empty, as the mean over its runs.

    sizes: by a bucket's label, how many of `unit` it holds. scores: [rows, buckets].
    """

    score: str
    style: str
    by: str
    unit: str
    sizes: dict[str, int]
    scores: list[list[float]]


def breakdowns(table: Table, frequencies: Path | None) -> dict[str, list[Breakdown]]:
    """By their headings. frequencies: the text in which words are counted, if not the reference."""
    if not (test := table.test_set):
        return {}
    rows, where = table.scored_rows, frequencies.name if frequencies else "the reference"
    text: Sequence[str] = test.read_target(frequencies).lines if frequencies else test.references[0]
    found = {
        "By length": [by_length(test, rows, metric) for metric in table.metrics],
        "By word frequency": [by_frequency(test, rows, count_words(test, text), where)],
    }
    if test.document_starts:
        found["By position in the document"] = [by_position(test, rows, m) for m in table.metrics]
    return found


def by_length(test: ScoredSet, rows: list[Row], metric: Metric) -> Breakdown:
    is_spaced = script_tokenizer(test.languages[0], test.sources) in ("13a", "ko-mecab")
    words = [line.split() for line in test.sources]
    lengths = [len(own) if is_spaced else sum(map(len, own)) for own in words]
    by = f"source length in {'words' if is_spaced else 'characters'}"
    return _by_sentences(rows, metric, by, lengths, LENGTHS)


def by_position(test: ScoredSet, rows: list[Row], metric: Metric) -> Breakdown:
    positions = []
    for start, stop in pairwise([*(test.document_starts or [0]), len(test.sources)]):
        is_sentence = np.array([bool(line.strip()) for line in test.sources[start:stop]], int)
        positions += (is_sentence.cumsum() * is_sentence).tolist()
    return _by_sentences(rows, metric, "position in the document", positions, POSITIONS)


def count_words(test: ScoredSet, lines: Iterable[str]) -> Counter[str]:
    tokenize = bleu_metric(test.tokenize).tokenizer
    return Counter(word for line in lines for word in tokenize(line).split())


def by_frequency(test: ScoredSet, rows: list[Row], counts: Counter[str], where: str) -> Breakdown:
    """The F-measure of a bucket's words. A word is right if the first reference has it too."""
    tokenize = bleu_metric(test.tokenize).tokenizer

    def bags(lines: Sequence[str]) -> list[Counter[str]]:
        return [Counter(tokenize(line).split()) for line in lines]

    def totals(sentences: Iterable[Counter[str]]) -> np.ndarray:
        buckets = [_bucket(counts[w], FREQUENCIES) for bag in sentences for w in bag.elements()]
        return np.bincount(np.array(buckets, int), minlength=len(FREQUENCIES))

    wanted = bags(test.references[0])
    sizes = totals(wanted)
    used = np.flatnonzero(sizes)

    def f_measures(lines: Sequence[str]) -> np.ndarray:
        written = bags(lines)
        right = totals(ours & theirs for ours, theirs in zip(written, wanted, strict=True))
        return 200 * right[used] / (totals(written) + sizes)[used]

    scores = [
        np.mean([f_measures(lines) for lines in outputs_of(row, test)], 0).tolist() for row in rows
    ]
    labels = {label(int(bucket), FREQUENCIES): int(sizes[bucket]) for bucket in used}
    return Breakdown("word F-measure", ".1f", f"frequency in {where}", "words", labels, scores)


def outputs_of(row: Row, test: ScoredSet) -> list[Sequence[str]]:
    return [run.outputs[test].lines for run in row.finished if test in run.outputs]


def _by_sentences(
    rows: list[Row], metric: Metric, by: str, values: list[int], edges: Sequence[int]
) -> Breakdown:
    """Blank lines have the value 0, and so are in no bucket."""
    buckets = np.array([_bucket(value, edges) for value in values])
    members = {label(n, edges): buckets == n for n in range(len(edges)) if n in buckets}
    scores = [
        [
            fmean(metric.score(s[own]) for s in row.statistics[metric.title])
            for own in members.values()
        ]
        for row in rows
    ]
    sizes = {name: int(own.sum()) for name, own in members.items()}
    return Breakdown(metric.title, metric.style, by, "sentences", sizes, scores)


def _bucket(value: int, edges: Sequence[int]) -> int:
    return bisect_right(edges, value) - 1


def label(bucket: int, edges: Sequence[int]) -> str:
    if bucket == len(edges) - 1:
        return f"{edges[bucket]}+"
    low, high = edges[bucket], edges[bucket + 1] - 1
    return str(low) if low == high else f"{low}–{high}"
