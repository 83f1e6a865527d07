import pytest
import sacrebleu
from small_models import LINES, saved_model

from mtgraph.errors import UserError
from mtgraph.metrics import metric_named
from mtgraph.translation.mbr import rank_by_agreement, score_pairs
from mtgraph.translation.translator import Translator

OF_SENTENCE = {
    "bleu": sacrebleu.sentence_bleu,
    "chrf": sacrebleu.sentence_chrf,
    "chrf++": lambda *texts: sacrebleu.sentence_chrf(*texts, word_order=2),
    "ter": sacrebleu.sentence_ter,
}


@pytest.mark.parametrize("name", OF_SENTENCE)
def test_every_pair_is_scored_as_by_sacrebleu(name):
    texts = [*LINES, "A dog runs, a dog runs.", "", "a", "aaaa aaaa", "(aaa) b", "雪が 降る", "雪"]
    expected = [[OF_SENTENCE[name](a, [b]).score for b in texts] for a in texts]
    found = score_pairs(metric_named(name, "en"), "", texts)
    assert found.tolist() == [pytest.approx(row, abs=1e-9) for row in expected]


@pytest.mark.parametrize("name", OF_SENTENCE)
def test_the_typical_candidate_comes_first(name):
    candidates = ["Katze", "ein Hund", "ein Hase", "ein Hund"]
    assert rank_by_agreement(candidates, metric_named(name, "de"))[:2] == [1, 3]


def test_a_translator_chooses_by_chrf_or_by_an_own_function(monkeypatch):
    def length_gap(sources, hypotheses, references):
        return [abs(len(s) - len(h)) for s, h in zip(sources, hypotheses, strict=True)]

    length_gap.lower_is_better = True
    monkeypatch.setattr(sacrebleu, "length_gap", length_gap, raising=False)
    translator, options = Translator(saved_model()), {"sample": True, "n_best": 6}
    drawn = translator.candidates([[line] for line in LINES], **options)
    texts = [[candidate.text for candidate in own] for (own,) in drawn]
    by_chrf = [own[rank_by_agreement(own, metric_named("chrf", "de"))[0]] for own in texts]
    by_length = [
        min(own, key=lambda text: abs(len(text) - len(line)))
        for line, own in zip(LINES, texts, strict=True)
    ]
    assert translator.translate(LINES, mbr=True, **options) == by_chrf != by_length
    options["mbr_metric"] = "sacrebleu.length_gap"
    assert translator.translate(LINES, mbr=True, **options) == by_length
    with pytest.raises(UserError, match="Ask for `mbr` too"):
        translator.translate(LINES, **options)
