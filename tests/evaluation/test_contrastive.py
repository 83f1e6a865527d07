import json
from collections import Counter

import pytest
from small_models import LINES, saved_model

from mtgraph.errors import UserError
from mtgraph.evaluation.contrastive import answer, evaluate_contrastive
from mtgraph.evaluation.contrastive_sets import Item, read_items
from mtgraph.translation.translator import Translator


@pytest.fixture
def written(tmp_path):
    def write(content, encoding="utf-8"):
        (tmp_path / "set.json").write_text(json.dumps(content), encoding)
        return tmp_path / "set.json"

    return write


@pytest.mark.parametrize(
    ("name", "count", "sentences"),
    [
        ("discevalmt-en-fr/anaphora.json", 200, 2),
        ("discevalmt-en-fr/lexical-choice.json", 200, 2),
        ("voita-en-ru/deixis_test.json", 2500, 4),
        ("voita-en-ru/ellipsis_infl.json", 500, 4),
        ("voita-en-ru/ellipsis_vp.json", 500, 4),
        ("voita-en-ru/lex_cohesion_test.json", 1500, 4),
    ],
)
def test_the_public_sets_are_read_whole(corpora, name, count, sentences):
    assert Counter(len(item.source) for item in read_items(corpora / name)) == {sentences: count}


def test_a_sentence_model_is_at_chance_on_a_balanced_public_set(corpora):
    path = corpora / "discevalmt-en-fr/lexical-choice.json"
    assert evaluate_contrastive(Translator(saved_model()), path)["accuracy"] == pytest.approx(
        50, abs=2
    )


def test_contrapro_gets_its_context_from_two_files(written, tmp_path):
    def entry(errors, distance):
        texts = {"src segment": "It is.", "ref segment": "Er ist.", "ante distance": distance}
        rivals = [{"contrastive": text} for text in errors]
        return texts | {"src pronoun": "It", "ref pronoun": "Er", "errors": rivals}

    path = written([entry(["Sie ist.", "Es ist."], 1), entry(["Es ist."], 2)], "utf-8-sig")
    files = tmp_path / "context.en", tmp_path / "context.de"
    files[0].write_text("\ndog\n" * 3 + "tree\nsun\n" * 2)
    files[1].write_text("\nHund\n" * 3 + "Baum\nSonne\n" * 2)
    assert read_items(path, files) == [
        Item(["dog", "It is."], [["Hund", f"{p} ist."] for p in ("Er", "Sie", "Es")], "it:er", 1),
        Item(
            ["tree", "sun", "It is."],
            [["Baum", "Sonne", f"{p} ist."] for p in ("Er", "Es")],
            "it:er",
            2,
        ),
    ]
    files[1].write_text("Hund\n")
    with pytest.raises(UserError, match="10 and 1 lines"):
        read_items(path, files)


def test_accuracy_by_phenomenon_and_distance_and_a_tie_is_a_miss(written):
    short, long = "No.", LINES[1]  # A random model prefers whatever is shorter.
    cases = [([long, short], 1, "a", 1), ([long, short], 0, "a", 2), ([short, short], 0, "b", 2)]
    keys = ("dst", "true_ind", "phenomenon", "ctx_dist")
    path = written([{"src": "No.", **dict(zip(keys, case, strict=True))} for case in cases])
    result = evaluate_contrastive(Translator(saved_model()), path)
    assert result["accuracy"] == pytest.approx(100 / 3)
    assert {k: v["accuracy"] for k, v in result["by_phenomenon"].items()} == {"a": 50, "b": 0}
    assert {k: v["accuracy"] for k, v in result["by_distance"].items()} == {"1": 100, "2": 0}


@pytest.mark.parametrize(
    ("context", "room", "expected"),
    [("own", 99, "abx cdy"), ("own", 7, "bx dy"), ("none", 99, "x y"), ("other", 99, "cdx aby")],
)
def test_the_model_reads_the_context_asked_for(written, context, room, expected):
    texts = [" _eos ".join(letters) for letters in ("abx", "cdy")]
    path = written([{"src": text, "dst": [text, text + "!"], "true_ind": 0} for text in texts])
    translator, seen = Translator(saved_model(context=room)), []
    score = translator.score_documents
    translator.score_documents = lambda sources, targets: (
        seen.extend(sources) or score(sources, targets)
    )
    evaluate_contrastive(translator, path, context)
    assert " ".join("".join(source) for source in seen[::2]) == expected


@pytest.mark.parametrize("index", [1, 1.0, "1"])
def test_the_right_candidate_comes_first_however_its_number_is_saved(written, index):
    (item,) = read_items(written([{"src": "a", "dst": ["b", "c"], "true_ind": index}]))
    assert item.candidates == [["c"], ["b"]]


@pytest.mark.parametrize(
    "entry",
    [
        {"src": "a", "dst": ["b", "c"]},
        {"src": "a", "dst": ["b", "c"], "true_ind": -1},
        {"src": "a", "dst": ["b"], "true_ind": 0},
        {"src": "a", "dst": "bc", "true_ind": 0},
        {"src": "a _eos b", "dst": ["b", "c"], "true_ind": 0},
        {"src": "a", "dst": ["b", "c"], "true_ind": 0, "ctx_dist": float("inf")},
        {"translation": {}},
        7,
    ],
)
def test_a_faulty_item_is_named(written, entry):
    with pytest.raises(UserError, match=r"set\.json, item 2"):
        read_items(written([{"src": "a", "dst": ["b", "c"], "true_ind": 0}, entry]))


def test_another_items_context_is_never_an_empty_one():
    items = [Item([*c, "x"], [[*c, "y"], [*c, "z"]], "", None) for c in ["a", "b", *[""] * 9]]
    answers = answer(Translator(saved_model(context=99)), items, "other")
    assert [own.item.source for own in answers[:2]] == [["b", "x"], ["a", "x"]]


def test_numbered_blocks_are_read_in_the_order_of_their_numbers(written):
    blocks = {n: {"src": [n], "trg": [{"correct": ["a"], "incorrect": ["b"]}]} for n in ("10", "9")}
    assert [item.source for item in read_items(written(blocks))] == [["9"], ["10"]]
