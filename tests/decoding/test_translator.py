import pytest
import torch
from small_models import GRAPHS, LINES, saved_model, subwords

import mtgraph
from mtgraph.decoding import pieces
from mtgraph.decoding.mbr import rank_by_agreement
from mtgraph.decoding.quantization import Int8Linear, quantize
from mtgraph.decoding.translator import Translator
from mtgraph.errors import UserError


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 4}, {"sample": True, "top_k": 9}])
def test_batching_does_not_change_a_translation(graph, options):
    translator = Translator(saved_model(graph, context=40))
    documents = [LINES, LINES[2:3], LINES[::-1][:3]]
    alone = [translator.translate_documents([d], batch_tokens=1, **options)[0] for d in documents]
    assert translator.translate_documents(documents, **options) == alone
    alone = [translator.translate([line], **options)[0] for line in LINES]
    assert translator.translate(LINES, **options) == alone
    assert len(set(alone)) > 1


def test_every_line_gets_one_line(caplog):
    lines = ["", "No.", " \t", "<s> </s> ▁ \u2028 ☃", "A dog runs. " * 40, "x" * 300, ""]
    for context in (0, 40):
        translator = Translator(saved_model(context=context, max_source_tokens=50))
        for found in translator.translate(lines), translator.translate_documents([[], lines])[1]:
            assert [bool(line) for line in found] == [bool(line.strip()) for line in lines]
            assert not any("\n" in line or "\r" in line for line in found)
    assert "Line 5 has" in caplog.text
    assert translator.translate([]) == []
    assert translator.score(["No.\r\n"], ["No.\n"]) == translator.score(["No."], ["No."])
    with pytest.raises(TypeError, match="list of lines"):
        translator.translate("No.")


@pytest.mark.parametrize("text", ["A dog runs. " * 9 + "No.", "a dog " * 30 + "x", "雪" * 40])
def test_pieces_lose_nothing_and_end_where_text_can(text):
    vocabulary = subwords().source
    (ids,) = vocabulary.encode([text])
    parts = pieces.cut(ids, 20, vocabulary)
    assert [token for part in parts for token in part] == ids
    assert max(map(len, parts)) <= 20
    texts = vocabulary.decode(parts)
    assert (" " if " " in text else "").join(texts) == text
    assert all(part.endswith(".") for part in texts) == text.endswith(".")


def test_context_reaches_a_sentence_only_within_its_window():
    first, other, last = LINES[0], LINES[4], LINES[2]
    for context, is_reached in [(100, True), (6, False), (0, False)]:
        translator = Translator(saved_model(context=context))
        sources = [[first, last], [other, last], [first, last]]
        targets = [[first, last], [first, last], [other, last]]
        base, *changed = (scores[1] for scores in translator.score_documents(sources, targets))
        assert [abs(score - base) > 1e-4 for score in changed] == [is_reached] * 2


def test_n_best_scores_are_those_of_scoring_the_pairs(toy_run):
    translator = mtgraph.load(toy_run)
    source = (toy_run / "test.src").read_text("utf-8").splitlines()[0]
    ((found,),) = translator.candidates([[source]], n_best=3, length_penalty=0)
    assert len({candidate.text for candidate in found}) == 3
    assert found[0].score > found[1].score > found[2].score
    expected = [pytest.approx(found[0].score, abs=1e-4), None]
    assert translator.score([source, ""], [found[0].text, ""]) == expected


def test_mbr_chooses_the_typical_candidate():
    assert rank_by_agreement(["Katze", "ein Hund", "ein Hase", "ein Hund"])[::3] == [1, 0]
    translator, options = Translator(saved_model()), {"sample": True, "n_best": 6}
    for line in LINES:
        texts = [candidate.text for candidate in translator.candidates([[line]], **options)[0][0]]
        assert translator.translate([line], mbr=True, **options) == [
            texts[rank_by_agreement(texts)[0]]
        ]


def test_an_ensemble_of_one_model_twice_is_that_model():
    model = saved_model(context=40)
    expected = Translator(model).translate_documents([LINES])
    assert Translator(model, model).translate_documents([LINES]) == expected
    assert (
        Translator(model, saved_model("dense", 40, seed=1)).translate_documents([LINES]) != expected
    )
    with pytest.raises(UserError, match="ensemble"):
        Translator(model, saved_model(context=0))


def test_int8_is_close_and_ignores_the_batch():
    torch.manual_seed(0)
    weight, inputs = torch.randn(24, 64), torch.randn(9, 64) * torch.logspace(-2, 2, 9)[:, None]
    linear, exact = Int8Linear(weight), inputs @ weight.T
    assert ((linear(inputs) - exact).norm(dim=1) < 0.03 * exact.norm(dim=1)).all()
    assert torch.equal(linear(inputs[2:3]), linear(inputs)[2:3])
    model = saved_model()
    expected = Translator(model).score(LINES, LINES)
    quantize(model.network)
    assert expected != Translator(model).score(LINES, LINES) == pytest.approx(expected, rel=0.01)


def test_translating_leaves_a_training_network_in_training():
    model = saved_model()
    expected = Translator(model).translate(LINES)
    model.network.train()
    assert Translator(model).translate(LINES) == expected
    assert model.network.training


@pytest.mark.parametrize(
    "options", [{"beam": 0}, {"top_k": 3}, {"sample": True, "top_p": 2}, {"mbr": True}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(UserError, match="is not possible"):
        Translator(saved_model()).translate(LINES, **options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_gpu_translates_as_the_cpu_does(graph):
    model = saved_model(graph, context=40)
    expected = Translator(model).translate_documents([LINES])
    model.network.cuda()
    assert Translator(model).translate_documents([LINES]) == expected
