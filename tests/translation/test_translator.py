from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from small_models import GRAPHS, LIKE_BART, LINES, network, saved_model, shaken, windows

import mtgraph
from mtgraph.accelerate import quantize
from mtgraph.config.model import DECODING_LIMITS
from mtgraph.errors import UserError
from mtgraph.model.batch import make_batch
from mtgraph.tokenizers.subwords import train_subwords
from mtgraph.translation.translator import Translator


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
    lines = ["", "No.", " \t", "<s> </s> ▁ \u2028 ☃", "A dog runs, " * 40, "x" * 300, ""]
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


@pytest.mark.parametrize(("sentence_tokens", "most_whole"), [(0, 1), (20, 2), (None, 3)])
def test_a_paragraph_beyond_the_training_lines_goes_sentence_by_sentence(
    caplog, sentence_tokens, most_whole
):
    translator = Translator(replace(saved_model(), sentence_tokens=sentence_tokens))
    translate = partial(translator.translate, repair=False)
    sentences = ["A dog runs.", "It rains today.", LINES[3], LINES[1], "A cat runs."]
    alone = translate(sentences)
    for count in range(2, 6):
        caplog.clear()
        line = " ".join(sentences[:count])
        is_cut = translate(["", line])[1] == " ".join(alone[:count])
        assert is_cut == (count > most_whole) == ("Line 2 has several sentences" in caplog.text)
    assert translate([line], sentence_tokens=999) != [" ".join(alone)]


def test_unseen_characters_are_read_as_plain_ones_in_sources_only():
    translator, odd = Translator(saved_model()), " A\u00a0dog\u200b \uff52uns."
    assert translator.candidates([[odd]]) == translator.candidates([["A dog runs."]])
    plain, odd_source, odd_target = translator.score(
        [LINES[0], odd, LINES[0]], [LINES[0], LINES[0], odd]
    )
    assert odd_source == pytest.approx(plain) != odd_target


def test_a_line_with_no_letters_is_copied_unless_such_lines_are_the_task():
    lines, model = ["...", "12\u00a0345", " 😀", "\u200b", "-"], saved_model(context=40)
    assert Translator(model).translate(lines) == lines
    assert Translator(model).translate_documents([["No.", *lines]])[0][1:] == lines
    assert Translator(replace(model, reads_letterless=True)).translate(["3 1"]) != ["3 1"]
    digits = train_subwords(["3 1 4"], ["three one four"], len(model.subwords.target), joint=False)
    on_digits = replace(model, subwords=replace(model.subwords, source=digits.source))
    assert Translator(on_digits).translate(["3 1"]) != ["3 1"]


def test_context_reaches_a_sentence_only_within_its_window():
    first, other, last = LINES[0], LINES[4], LINES[2]
    for context, is_reached in [(100, True), (6, False), (0, False)]:
        translator = Translator(saved_model(context=context))
        sources = [[first, last], [other, last], [first, last]]
        targets = [[first, last], [first, last], [other, last]]
        base, *changed = (scores[1] for scores in translator.score_documents(sources, targets))
        assert [abs(score - base) > 1e-4 for score in changed] == [is_reached] * 2


@pytest.mark.parametrize("target_context", [True, False])
@pytest.mark.parametrize("overlap", [0.3, 1.0])
def test_overlapping_windows_are_searched_as_they_are_scored(overlap, target_context):
    settings = {"spans": "pooled", "running_text": True, "target_context": target_context}
    model = replace(saved_model(context=45), overlap=overlap)
    model.network = shaken(network("bpt", len(model.subwords.target), tie="none", **settings))
    # Ids as text, since a random model's pieces would not be cut the same way again.
    encode, words = (
        model.subwords.source.encode,
        SimpleNamespace(source=model.subwords.source, framing=model.subwords.framing),
    )
    words.is_prompted = False
    words.target = mock.MagicMock(
        decode=lambda sentences: [" ".join(map(str, ids)) for ids in sentences],
        encode=lambda lines: [list(map(int, line.split())) for line in lines],
        forbidden=model.subwords.target.forbidden,
        unknown=None,
    )
    words.target.__len__.return_value = len(model.subwords.target)
    model.subwords, documents = words, [LINES * 2, LINES[:1], LINES[::-1]]
    translator = Translator(model)
    assert len(translator.engine.windows(list(map(encode, documents)), [1] * 16)) > 5

    found = translator.candidates(documents, length_penalty=0, batch_tokens=30)
    texts = [[candidates[0].text for candidates in document] for document in found]
    scores = [[candidates[0].score for candidates in document] for document in found]
    expected = translator.score_documents(documents, texts)
    assert scores == [pytest.approx(document, abs=1e-3) for document in expected]
    assert texts == translator.translate_documents(documents, length_penalty=0)
    # The same line, at the start of a document and inside one.
    assert abs(scores[0][0] - scores[0][5]) > 1e-4


def test_n_best_scores_are_those_of_scoring_the_pairs(toy_run):
    translator = mtgraph.load(toy_run)
    source = (toy_run / "test.src").read_text("utf-8").splitlines()[0]
    ((found,),) = translator.candidates([[source]], n_best=3, length_penalty=0)
    assert len({candidate.text for candidate in found}) == 3
    assert found[0].score > found[1].score > found[2].score
    expected = [pytest.approx(found[0].score, abs=1e-4), None]
    assert translator.score([source, ""], [found[0].text, ""]) == expected


def test_an_ensemble_of_one_model_twice_is_that_model():
    model = saved_model(context=40)
    expected = Translator(model).translate_documents([LINES])
    assert Translator(model, model).translate_documents([LINES]) == expected
    assert (
        Translator(model, saved_model("dense", 40, seed=1)).translate_documents([LINES]) != expected
    )
    with pytest.raises(UserError, match="ensemble"):
        Translator(model, saved_model(context=0))


def test_int8_gives_close_scores():
    model = saved_model()
    expected = Translator(model).score(LINES, LINES)
    quantize(model.network)
    assert expected != Translator(model).score(LINES, LINES) == pytest.approx(expected, rel=0.01)


def test_int8_keeps_the_biases():
    model = network("dense", **LIKE_BART)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight)
    batch = make_batch(windows([(5, 7)]), model.topology)
    with torch.no_grad():
        expected = model.logits(model.label_states(batch)).log_softmax(1)
        quantize(model)
        error = (model.logits(model.label_states(batch)).log_softmax(1) - expected).abs().max()
    assert 0 < error < 0.15  # Rounding gives up to 0.06, and each bias is about 1.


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


@pytest.mark.parametrize("key", [*DECODING_LIMITS, "n_best"])
def test_an_absurd_size_is_refused_with_its_key_and_limit(key):
    with pytest.raises(UserError, match=rf"{key}={10**16} is not possible. The limit is \d"):
        Translator(saved_model()).translate(LINES, **{key: 10**16})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_gpu_translates_as_the_cpu_does(graph):
    model = saved_model(graph, context=40)
    expected = Translator(model).translate_documents([LINES])
    model.network.cuda()
    assert Translator(model, precision="fp32").translate_documents([LINES]) == expected
