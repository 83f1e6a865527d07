import json
import subprocess
import sys
from itertools import pairwise

import pytest

from mtgraph.data.formats.readers import read_side
from mtgraph.errors import UserError
from mtgraph.evaluation.metrics import score
from mtgraph.evaluation.test_sets import read_test_set, translate_in_context


def sacrebleu(reference, hypothesis, *flags):
    command = [sys.executable, "-m", "sacrebleu", reference, "-i", hypothesis, "-w", "6", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    "system",
    [
        "HA-enc-dec",
        *(
            pytest.param(s, marks=pytest.mark.slow)
            for s in ("baseline", "cache", "HA-enc", "HA-dec")
        ),
    ],
)
def test_published_outputs_get_sacrebleus_own_figures(corpora, tmp_path, system):
    folder = corpora / "ted-zh-en-han"
    paths = folder / "IWSLT15.TED.tst.tc.en", folder / f"TED_zh-en_{system}.en"
    references, hypotheses = (read_side(path, "en").lines for path in paths)
    starts = [
        offset + int(line)
        for year, offset in zip(range(2010, 2014), (0, 1570, 2815, 4212), strict=True)
        for line in (folder / f"IWSLT15.TED.tst{year}.zh-en.doc").read_text().split()
    ]
    ours = score(hypotheses, references, "en", starts)
    bleu, chrf = sacrebleu(*paths, "-m", "bleu", "chrf")
    assert (round(ours["bleu"], 6), ours["signature"]) == (bleu["score"], bleu["signature"])
    assert (round(ours["chrf"], 6), ours["chrf_signature"]) == (chrf["score"], chrf["signature"])
    for name, lines in [("ref", references), ("hyp", hypotheses)]:
        talks = [" ".join(lines[a:b]) for a, b in pairwise([*starts, len(lines)])]
        (tmp_path / name).write_text("\n".join(talks), "utf-8")
    assert round(ours["document_bleu"], 6) == sacrebleu(tmp_path / "ref", tmp_path / "hyp")["score"]


@pytest.mark.parametrize(
    ("language", "tokenizer"), [("zh", "zh"), ("zho-CN", "zh"), ("ja", "char")]
)
def test_a_script_without_spaces_gets_its_tokeniser(language, tokenizer):
    scores = score(["我们今天去学校了"], ["我们今天去公园了"], language)
    assert f"tok:{tokenizer}|" in scores["signature"]
    assert scores["bleu"] == pytest.approx(100 * (6 / 8 * 4 / 7 * 3 / 6 * 2 / 5) ** 0.25)


def test_document_bleu_forgives_words_in_the_neighbouring_sentence():
    scores = score(["a b c d e", "f g h"], ["a b c", "d e f g h"], "en", [0])
    assert scores["bleu"] < 70
    assert scores["document_bleu"] == pytest.approx(100)


def test_blank_lines_must_separate_the_same_documents_on_both_sides(tmp_path):
    source, reference = tmp_path / "source", tmp_path / "reference"
    source.write_text("a\nb\n\n\nc\n")
    reference.write_text("A\nB\n\n\nC\n")
    assert read_test_set(source, reference, "en", "de", True)[2] == [0, 4]
    assert read_test_set(source, reference, "en", "de", False)[2] is None
    reference.write_text("A\n\nB\n\nC\n")
    with pytest.raises(UserError, match="line 3"):
        read_test_set(source, reference, "en", "de", True)


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("own", ["a1", "a1a2", "a1a2a3", "b1", "b1b2"]),
        ("none", ["a1", "a2", "a3", "b1", "b2"]),
        ("other", ["a1", "a2", "a3", "a1b1", "a2b2"]),
    ],
)
def test_each_sentence_gets_the_context_asked_for(context, expected):
    class Echo:
        def translate(self, lines):
            return lines

        def translate_documents(self, documents):
            return [["".join(d[: n + 1]) for n in range(len(d))] for d in documents]

    assert translate_in_context(Echo(), ["a1", "a2", "a3", "b1", "b2"], [0, 3], context) == expected
