"""A forced prefix, and a glossary."""

import os
import re
from dataclasses import replace

import pytest
from small_models import LINES, saved_model

import mtgraph
from mtgraph.data.synthetic import toy
from mtgraph.errors import UserError
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.translator import Translator


def has_word(term, text):
    return re.search(rf"(?<!\w){re.escape(term)}(?!\w)", text) is not None


def forms(glossary, line):
    return [term.forms for term in glossary.terms(line)]


@pytest.mark.parametrize("context", [0, 40])
def test_prefixes_and_terms_hold_whatever_the_batch(context):
    """Also in a line that is copied, one of two sentences, and one that is cut within a term."""
    translator = Translator(replace(saved_model(context=context), sentence_tokens=0))
    translator.model.decoding.max_source_tokens = 12
    glossary = {"dog": "Hund", "rains": "es regnet", "€": "Euro", "house near the river": "雪"}
    documents = [[LINES[0], "", f"{LINES[0]} {LINES[4]}"], ["5 €", LINES[1], LINES[2]]]
    prefixes = [["Der H", "", "Ja, "], ["", "", "Nein. Nie"]]
    terms = [["Hund"], [], ["Hund", "es regnet"], ["Euro"], ["雪"], []]
    options = {"glossary": glossary, "beam": 2}
    found = translator.translate_documents(documents, prefix=prefixes, **options)
    for text, prefix, own in zip(sum(found, []), sum(prefixes, []), terms, strict=True):  # noqa: RUF017
        assert text.startswith(prefix.strip()) and all(has_word(term, text) for term in own)
    assert found[0][1] == ""
    alone = translator.translate_documents(
        documents[:1], prefix=prefixes[:1], batch_tokens=1, **options
    )
    assert alone == found[:1]


def test_constraints_change_only_what_they_must(toy_run):
    translator = mtgraph.load(toy_run)
    lines = ["The dog finds a lamp.", "The cat sees a ball.", "Today the dog finds a lamp."]
    free = translator.candidates([lines])[0]
    glossary = {"dog": "König", "cat": ["Maus", "Katze"]}
    found = translator.candidates([lines], glossary=glossary)[0]
    assert found[1] == free[1]
    for n in 0, 2:
        new, old = (set(side[n][0].text.split()) for side in (found, free))
        assert new - old == {"König"} and "Hund" in old - new and len(old - new) <= 2
    (edited,) = translator.candidates([lines[:1]], glossary=glossary, length_penalty=0)[0][0]
    assert [edited.score] == pytest.approx(translator.score(lines[:1], [edited.text]), abs=1e-4)
    ((forced,),) = translator.candidates([lines[:1]], prefix="Ein", length_penalty=0)[0]
    assert forced.text == "Ein Hund findet eine Lampe."
    assert [forced.score] == pytest.approx(translator.score(lines[:1], [forced.text]), abs=1e-4)
    (drawn,) = translator.candidates([lines[:1]], prefix="Ein ", sample=True, n_best=9)[0]
    assert len(drawn) == 9 and all(re.match(r"Ein\b", text) for text, _ in drawn)
    (best,) = translator.candidates([lines[:1]], glossary={"dog": "Hund"}, n_best=9)[0]
    assert len(set(best)) == len(best) > 3 and all(has_word("Hund", text) for text, _ in best)


def test_a_target_without_spaces_gets_none_before_a_term():
    translator = Translator(replace(saved_model(), target_lang="zh"))
    (free,), (found,) = (translator.translate(LINES[:1], glossary=g) for g in (None, {"dog": "狗"}))
    assert "狗" in found and found.count(" ") <= free.count(" ")


def test_a_term_takes_the_place_of_the_models_word_each_time(toy_run):
    translator = mtgraph.load(toy_run)
    lines = (toy_run / "test.src").read_text("utf-8").splitlines()[:40]
    lines += ["The dog sees the dog.", "A cat finds a cat."]
    glossary = {english: f"Neu{n}" for n, (english, _, _) in enumerate(toy.ANIMATES)}
    expected = translator.translate(lines)
    for n, (_, german, _) in enumerate(toy.ANIMATES):
        expected = [re.sub(rf"\b{german}\b", f"Neu{n}", line) for line in expected]
    found = translator.translate(lines, glossary=glossary)
    terms = [[sorted(re.findall(r"Neu\d+", line)) for line in side] for side in (found, expected)]
    assert terms[0] == terms[1] and sum(map(bool, terms[0])) > 30
    # The place is the model's choice, and its weights vary with the processor that trained it.
    assert sum(a == b for a, b in zip(found, expected, strict=True)) >= 0.85 * len(lines)


def test_a_line_that_is_one_term_gives_that_term():
    glossary = {"print preview": "Seitenansicht", "quit": "beenden"}
    found = Translator(saved_model()).translate(["Print preview", " Quit!"], glossary=glossary)
    assert found == ["Seitenansicht", "Beenden!"]


def test_a_glossary_that_matches_nothing_is_reported():
    def warnings(glossary):
        ((found,),) = Translator(saved_model()).translations([LINES[:1]], glossary=glossary)
        return [warning.message for warning in found.warnings if warning.kind == "glossary"]

    assert not warnings({"dog": "Hund"})
    assert "swap its columns" in warnings({"Hund": "dog"})[0]
    assert "only as whole words" in warnings({"cat": "Katze"})[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A dog, a dog's dogs and hotdog", [("hund",)] * 2),
        ("A hot\u00a0 dog stand", [("Wurst",)]),
        ("A Dog", [("hund", "Hund")]),
        ("“dog”", [("hund", "Hund")]),
        ("Tell us of the US", [("USA", "Staaten")]),
        ("In May it may", [("Mai",), ("darf",)]),
        ("A cafe\u0301 at 5 o’clock", [("Café",), ("Uhr",)]),
        ("एक किताब", []),
    ],
)
def test_terms_are_whole_words_and_the_longest_wins(line, expected):
    entries = {"dog": "hund", "hot dog": "Wurst", "dog stand": "x", "US": ["USA", "Staaten"]}
    entries |= {"may": "darf", "May": "Mai", "café": "Cafe\u0301", "o'clock": "Uhr", "क": "x"}
    assert forms(Glossary(entries, "en", "de"), line) == expected


def test_a_source_without_spaces_is_matched_anywhere():
    assert forms(Glossary({"狗": "dog", "热狗": "wurst"}, "zh", "en"), "小狗吃热狗") == [
        ("dog",),
        ("wurst",),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.tsv", "dog\tHund\n\nhot dog\tWurst\ndog\tRüde\n"),
        ("terms.txt", "\ufeffdog \t Hund\r\nhot dog\tWurst\r\ndog\tRüde"),
        ("terms.csv", "note;German;English\nx;Hund;dog\n;Wurst;hot dog\n;Rüde;dog\n;;\n"),
    ],
)
def test_a_glossary_file_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    found = forms(Glossary(tmp_path / name, "en", "de"), "A dog eats a hot dog")
    assert found == [("Hund", "Rüde"), ("Wurst",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": ["a"]}, "2 lines, but 1 prefixes"),
        ({"prefix": ["a", "b"]}, "Line 2 is blank"),
        ({"prefix": "a\nb"}, r"cannot write '\\n' in the prefix of line 1"),
        ({"prefix": "a\tb"}, "UTF-8 text without tabs"),
        ({"prefix": "K\udcf6nig"}, "UTF-8 text without tabs"),
        ({"glossary": {"dog": " "}}, "entry 'dog': a term or its translation is missing"),
        ({"glossary": {"dog": None}}, "is missing"),
        ({"glossary": {"dog": "x" * 201}}, "over 200 characters"),
        ({"glossary": {"dog": list("abcdefghi")}}, "over 8 translations"),
        ({"glossary": "absent.tsv"}, "Cannot read absent.tsv"),
    ],
)
def test_impossible_constraints_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        Translator(saved_model()).translate([LINES[0], ""], **options)


def test_a_glossary_in_a_pipe_is_refused_and_not_read_as_empty(tmp_path):
    os.mkfifo(tmp_path / "terms")
    with pytest.raises(UserError, match="terms is a pipe"):
        Glossary(tmp_path / "terms", "en", "de")
