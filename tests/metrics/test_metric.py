import re
from pathlib import Path

import pytest
import sacrebleu

from mtgraph.errors import UserError
from mtgraph.metrics import metric_named

PAGE = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text("utf-8")
exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], OWN := {})
HYPOTHESES = ["the cat sat on a mat .", "a b", "", "he reads the old book"]
REFERENCES = [
    ["the cat sat on the mat .", "a b c d e f", "no", "she reads an old book"],
    ["a cat sits on a mat .", "", "not at all", "he reads the book"],
]


def own(monkeypatch, function):
    monkeypatch.setattr(sacrebleu, "mine", function, raising=False)
    return metric_named("sacrebleu.mine", "en")


@pytest.mark.parametrize(
    ("name", "of_sentence"),
    [
        ("bleu", sacrebleu.sentence_bleu),
        ("chrf", sacrebleu.sentence_chrf),
        ("chrf++", lambda *texts: sacrebleu.sentence_chrf(*texts, word_order=2)),
        ("ter", sacrebleu.sentence_ter),
    ],
)
def test_the_scores_of_single_sentences_are_sacrebleus(name, of_sentence):
    metric = metric_named(name, "en")
    found = metric.sentence_scores(metric.statistics(HYPOTHESES, HYPOTHESES, REFERENCES))
    rows = zip(HYPOTHESES, *REFERENCES, strict=True)
    assert found.tolist() == [of_sentence(line, theirs).score for line, *theirs in rows]


@pytest.mark.parametrize("language", ["zh", "tgt"])
def test_ter_counts_chinese_characters(language):
    metric = metric_named("ter", language, ["我们在这里"])
    assert metric.score(metric.statistics([""], ["我们在那里"], [["我们在这里"]])) == 20
    assert "asian:yes" in metric.signature(1)


def test_an_own_function_is_averaged_over_the_closest_references(monkeypatch):
    metric = own(monkeypatch, OWN["length_gap"])
    statistics = metric.statistics(HYPOTHESES, HYPOTHESES, REFERENCES)
    assert metric.sentence_scores(statistics).tolist() == [0, 4, 1, 0]
    assert (metric.score(statistics), metric.sign, metric.fingerprint) == (1.25, -1, None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sources, hypotheses: [], "must take the argument `references`"),
        (lambda sources, hypotheses, references: 0.5, "for each of its 4 hypotheses.*0.5"),
        (lambda sources, hypotheses, references: "1234", "a finite number"),
        (lambda sources, hypotheses, references: [1, 2, 3, None], "a finite number"),
        (lambda sources, hypotheses, references: [float("nan")] * 4, "a finite number"),
        (lambda sources, hypotheses, references: [1 / 0], "test_metric.py, line .*ZeroDivision"),
    ],
)
def test_a_faulty_function_is_named(monkeypatch, function, message):
    with pytest.raises(UserError, match=f"The metric sacrebleu.mine .*{message}"):
        own(monkeypatch, function).statistics(HYPOTHESES, HYPOTHESES, REFERENCES[:1])


@pytest.mark.parametrize(
    ("name", "message"), [("blue", "Did you mean bleu"), ("no.such", "cannot be imported")]
)
def test_an_unknown_metric_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        metric_named(name, "en")
