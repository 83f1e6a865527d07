"""Lost sentences, loops, the table of positions, and the warnings about them."""

from dataclasses import replace

import pytest
import torch
from small_models import LIKE_BART, LINES, network, saved_model

import mtgraph
from mtgraph.analysis.attention_plot import draw_attention
from mtgraph.errors import UserError
from mtgraph.translation.request import LineWarning, summarize
from mtgraph.translation.translator import Translator


def test_a_line_that_lost_a_sentence_is_translated_again(toy_run, caplog):
    translator, sentences = mtgraph.load(toy_run), ["The dog finds a lamp.", "The cat sees a ball."]
    translator.model.sentence_tokens = None
    line, expected = " ".join(sentences), " ".join(translator.translate(sentences))
    assert translator.translate([line], repair=False)[0].count(".") == 1
    assert translator.translate([line]) == [expected]
    assert not caplog.text


def test_inference_mode_changes_no_translation(toy_run):
    outside, lines = mtgraph.load(toy_run), ["The dog finds a lamp."]
    with torch.inference_mode():
        found = [translator.translate(lines) for translator in (outside, mtgraph.load(toy_run))]
    assert found == [outside.translate(lines)] * 2


def test_a_loop_is_searched_again_and_a_cut_is_reported_as_a_value(caplog):
    translator = Translator(saved_model(max_length_extra=20))
    looped, mended = (
        translator.translations([["", LINES[0]]], [7, 8], repair=repair)[0][1]
        for repair in (False, True)
    )
    for found, repeats in (looped, True), (mended, False):
        ((_, ids),) = found.pieces
        trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
        assert (len(set(trigrams)) < len(trigrams)) == repeats
    assert [warning[:2] for warning in looped.warnings] == [(8, "cut")]
    assert not caplog.text
    translator.translate([LINES[0]] * 9, repair=False)
    assert len(caplog.records) == 1 and "line 1 was cut" in caplog.text


def test_warnings_of_one_kind_make_one_message():
    warnings = [LineWarning(n, "cut", f"Line {n}.") for n in range(9, 0, -1)]
    assert summarize([*warnings, LineWarning(4, "pieces", "Long.")]) == [
        "Line 1. The same goes for lines 2, 3, 4, 5, 6 and 3 more.",
        "Long.",
    ]


@pytest.mark.parametrize(("context", "overlap"), [(0, 0), (200, 0), (200, 0.5)])
@pytest.mark.parametrize("running_text", [False, True])
def test_no_position_lies_past_a_learned_table(context, overlap, running_text, monkeypatch):
    settings = LIKE_BART | {"max_positions": 16, "running_text": running_text, "decoder_layers": 1}
    model = replace(saved_model(context=context, max_length_ratio=1, beam=2), overlap=overlap)
    model.network = network("dense", len(model.subwords.target), **settings)
    translator, highest = Translator(model), []
    embed = model.network._embed

    def watched(side, *more):
        highest.append(int(side.positions.max()))
        return embed(side, *more)

    monkeypatch.setattr(model.network, "_embed", watched)
    long, short = "A dog runs, " * 5, ["No.", "A dog runs."] * 3
    (found,) = translator.translate_documents([[*short, long]], glossary={"dog": "Hund"})
    assert found[-1].count("Hund") == 5
    assert all(translator.score_documents([short], [short])[0])
    assert len(translator.align([long], [long])[0]) == 15
    assert max(highest) == 15
    for pair, side in ((long, "No."), "source"), (("No.", long), "target"):
        with pytest.raises(UserError, match=f"Line 2 cannot be scored: its {side} has"):
            translator.score(["", pair[0]], ["", pair[1]])


def test_attention_is_drawn_for_the_piece_that_was_translated(tmp_path):
    translator = Translator(replace(saved_model(), sentence_tokens=0))
    draw_attention(translator, ["12", "A dog runs. 😀 It rains. A dog runs?"], tmp_path / "a.svg")
    assert ">&lt;0x3F&gt;<" not in (tmp_path / "a.svg").read_text("utf-8")
    draw_attention(translator, ["A dog runs?"], tmp_path / "a.svg")
    assert ">&lt;0x3F&gt;<" in (tmp_path / "a.svg").read_text("utf-8")
