import pytest
import torch
from small_models import saved_model

from mtgraph.evaluation import kept
from mtgraph.evaluation.stored_scores import last_scores
from mtgraph.translation.translator import Translator

PAIRS = [(("No.", "A dog runs."), ("No.", "It rains today."))]


@pytest.fixture
def is_scored(tmp_path):
    def check(*models, pairs=PAIRS):
        translator, calls = Translator(*models), []
        score = translator.score_documents
        translator.score_documents = lambda *sides: calls.append(1) or score(*sides)
        assert last_scores(translator, pairs, tmp_path) == [score(*zip(*pairs, strict=True))[0][-1]]
        return bool(calls)

    return check


def test_stored_scores_serve_only_the_same_model_text_and_code(is_scored, monkeypatch):
    model = saved_model(context=99)
    assert is_scored(model) and not is_scored(saved_model(context=99))
    assert is_scored(saved_model("bpt", context=0)) and is_scored(saved_model("bpt4", context=99))
    assert is_scored(model, saved_model(context=99, seed=1))
    assert is_scored(model, pairs=[(PAIRS[0][0], ("Yes.", "It rains today."))])
    with torch.no_grad():
        model.network.output_matrix[7, 7] += 1e-3
    assert is_scored(model) and not is_scored(model)
    monkeypatch.setattr(kept, "_CODE", ["edited"])
    assert is_scored(model)


def test_a_model_with_outside_code_is_scored_each_time(is_scored):
    assert is_scored(saved_model("sentences")) and is_scored(saved_model("sentences"))


@pytest.mark.parametrize("damage", [lambda text: text[:9], lambda text: text.replace("-", "-1")])
def test_damaged_scores_are_made_again(is_scored, tmp_path, damage):
    is_scored(saved_model())
    (path,) = tmp_path.glob("scores/*")
    path.write_text(damage(path.read_text()))
    assert is_scored(saved_model()) and not is_scored(saved_model())


def test_scores_that_depend_on_a_parser_are_not_kept(tmp_path):
    translator = Translator(saved_model())
    translator.networks[0].topology.reads_annotations = True
    translator.score_documents = lambda *_: [[0.0, -1.0]]
    assert (last_scores(translator, PAIRS, tmp_path), list(tmp_path.iterdir())) == ([-1], [])
