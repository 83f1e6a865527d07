import json
import subprocess
import sys
from itertools import pairwise

import pytest

from mtgraph.data.formats.readers import read_side
from mtgraph.errors import UserError
from mtgraph.evaluation.metrics import score


def sacrebleu(references, hypothesis, *flags):
    command = [sys.executable, "-m", "sacrebleu", *references, "-i", hypothesis, "-w", "6", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.slow
def test_a_published_output_gets_sacrebleus_own_figures(corpora, tmp_path):
    folder = corpora / "ted-zh-en-han"
    paths = tmp_path / "IWSLT15.TED.tst.tc.en", tmp_path / "TED_zh-en_HA-enc-dec.en"
    for path in paths:  # The talks of 2010 come first.
        path.write_bytes(b"".join((folder / path.name).read_bytes().splitlines(True)[:1570]))
    references, hypotheses = (read_side(path, "en").lines for path in paths)
    starts = list(map(int, (folder / "IWSLT15.TED.tst2010.zh-en.doc").read_text().split()))
    ours = score(hypotheses, references, "en", starts)
    bleu, chrf = sacrebleu(paths[:1], paths[1], "-m", "bleu", "chrf")
    assert (round(ours["bleu"], 6), ours["signature"]) == (bleu["score"], bleu["signature"])
    assert (round(ours["chrf"], 6), ours["chrf_signature"]) == (chrf["score"], chrf["signature"])
    for name, lines in [("ref", references), ("hyp", hypotheses)]:
        talks = [" ".join(lines[a:b]) for a, b in pairwise([*starts, len(lines)])]
        (tmp_path / name).write_text("\n".join(talks), "utf-8")
    theirs = sacrebleu([tmp_path / "ref"], tmp_path / "hyp")
    assert round(ours["document_bleu"], 6) == theirs["score"]


def test_several_references_get_sacrebleus_own_figures(tmp_path):
    texts = {
        "hyp": ["the cat sat on a mat .", "a b", "he reads the old book"],
        "a": ["the cat sat on the mat .", "a b c d e f", "she reads an old book"],
        "b": ["a cat sits on a mat .", "", "he reads the book"],
    }
    for name, lines in texts.items():
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
    ours = score(texts["hyp"], [texts["a"], texts["b"]], "en", [0, 1, 2])
    bleu, chrf = sacrebleu([tmp_path / "a", tmp_path / "b"], tmp_path / "hyp", "-m", "bleu", "chrf")
    assert (round(ours["bleu"], 6), ours["signature"]) == (bleu["score"], bleu["signature"])
    assert (round(ours["chrf"], 6), ours["chrf_signature"]) == (chrf["score"], chrf["signature"])
    assert ours["document_bleu"] == ours["bleu"] > score(texts["hyp"], texts["a"], "en")["bleu"]
    with pytest.raises(UserError, match="3 translations cannot be scored against 2"):
        score(texts["hyp"], [texts["a"], texts["b"][:2]], "en")


def test_only_the_lowercased_score_forgives_case():
    scores = score(["A B C D"], ["a b c d"], "en")
    assert (scores["bleu"], scores["lowercased_bleu"]) == (0, pytest.approx(100))


def test_document_bleu_forgives_words_in_the_neighbouring_sentence():
    scores = score(["a b c d e", "f g h"], ["a b c", "d e f g h"], "en", [0])
    assert scores["bleu"] < 70
    assert scores["document_bleu"] == pytest.approx(100)
