"""A forced prefix, and a glossary."""

import os
import random
import re
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch
from small_models import LINES, network, saved_model

import mtgraph
from mtgraph.data.windows import Window
from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import Search, Task
from mtgraph.decoding.terms import WORD_END, Constraints, Term
from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.translator import Translator

SOURCE, WORDS, JOINING = [4, 5, 6, 4], [4, 5, 6], 6


def has_word(term, text):
    return re.search(rf"(?<!\w){re.escape(term)}(?!\w)", text) is not None


def obeys(ids, constraints):
    def stands_at(form, at):
        return ids[at : at + len(form)] == form and ids[at + len(form) :][:1] != [JOINING]

    prefix = [token for token in constraints.prefix if token != WORD_END]
    starts = (
        stands_at(prefix, 0) if WORD_END in constraints.prefix else ids[: len(prefix)] == prefix
    )
    return starts and all(
        any(stands_at(form, at) for form in term.forms.values() for at in range(len(ids)))
        for term in constraints.terms
    )


def term(*forms):
    return Term({str(form): form for form in forms})


@torch.no_grad()
def search(model, cases, limits, width, n_best=1):
    decoder = Decoder(model, [[SOURCE]] * len(cases))
    speller = mock.Mock(forbidden=torch.arange(7) < 3, joins=torch.arange(7) == JOINING)
    tasks = [Task(n, SOURCE, limits[n], own) for n, own in enumerate(cases)]
    return Search([decoder], speller, tasks, Options(beam=width, n_best=n_best)).run()


def test_a_wide_beam_finds_the_best_translations_that_obey():
    model = network("bpt", 7, tie="none", decoder_layers=1)
    cases = [
        Constraints([5, 6]),
        Constraints([5, WORD_END], [term([4, 6])]),
        Constraints(terms=[term([5, 6], [4, 6, 6])]),
        Constraints([4], [term([4, 6]), term([5])]),
    ]
    every = [list(ids) for n in range(1, 6) for ids in product(WORDS, repeat=n)]
    totals = Engine([model], Framing(), None).score(
        [Window([SOURCE], [ids]) for ids in every], 10**4
    )
    scored = [(t * 6 / (len(ids) + 6), ids) for t, ids in zip(totals, every, strict=True)]
    for own, found in zip(cases, search(model, cases, [6] * 4, 400, n_best=5), strict=True):
        best = sorted((pair for pair in scored if obeys(pair[1], own)), reverse=True)[:5]
        assert [h[:2] for h in found] == [
            (ids, pytest.approx(score, abs=1e-4)) for score, ids in best
        ]


def test_the_narrowest_beam_writes_every_term_in_the_fewest_steps():
    """With three tokens, terms overlap and begin alike in every way."""
    rng, model = random.Random(0), network("dense", 7, tie="none", decoder_layers=1)

    def forms():
        return [[rng.choice([4, 5]), *rng.choices(WORDS, k=rng.randrange(4))] for _ in "ab"]

    cases = [Constraints(terms=[term(*forms()) for _ in range(1 + n % 6)]) for n in range(200)]
    found = search(model, cases, [own.term_tokens + 1 for own in cases], 2)
    assert all(obeys(best.ids, own) for (best,), own in zip(found, cases, strict=True))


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
    for n in 0, 2:  # The place of a wrong word is a near tie, which rounding may decide.
        assert has_word("König", found[n][0].text) and "König" not in free[n][0].text
    ((forced,),) = translator.candidates([lines[:1]], prefix="Ein", length_penalty=0)[0]
    assert forced.text == "Ein Hund findet eine Lampe."
    assert [forced.score] == pytest.approx(translator.score(lines[:1], [forced.text]), abs=1e-4)
    (drawn,) = translator.candidates([lines[:1]], prefix="Ein ", sample=True, n_best=9)[0]
    assert len(drawn) == 9 and all(re.match(r"Ein\b", text) for text, _ in drawn)
    (best,) = translator.candidates([lines[:1]], glossary={"dog": "Hund"}, n_best=9)[0]
    assert len(set(best)) == 9 and all(has_word("Hund", text) for text, _ in best)


def test_a_target_without_spaces_gets_none_before_a_term():
    translator = Translator(replace(saved_model(), target_lang="zh"))
    ((found,),) = [translator.speller.terms(Glossary({"dog": "狗"}, "en", "zh"), LINES[0])]
    assert translator.model.subwords.target.pieces(found.forms["狗"]) == [
        "<0xE7>",
        "<0x8B>",
        "<0x97>",
    ]
    assert "狗" in translator.translate(LINES[:1], glossary={"dog": "狗"})[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("A dog, a dog's dogs and hotdog", [("hund",)]),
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
    assert Glossary(entries, "en", "de").terms(line) == expected


def test_a_source_without_spaces_is_matched_anywhere():
    assert Glossary({"狗": "dog", "热狗": "wurst"}, "zh", "en").terms("小狗吃热狗") == [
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
    found = Glossary(tmp_path / name, "en", "de").terms("A dog eats a hot dog")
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
        ({"glossary": {"dog": "Hund"}, "sample": True}, "needs beam search"),
    ],
)
def test_impossible_constraints_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        Translator(saved_model()).translate([LINES[0], ""], **options)


def test_a_glossary_in_a_pipe_is_refused_and_not_read_as_empty(tmp_path):
    os.mkfifo(tmp_path / "terms")
    with pytest.raises(UserError, match="terms is a pipe"):
        Glossary(tmp_path / "terms", "en", "de")
