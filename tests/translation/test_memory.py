"""Translating and scoring with a translation memory, and on graph=recall."""

import json
from dataclasses import replace

import numpy as np
import pytest
import small_models
from command_line import call
from small_models import LIKE_BART, LIKE_T5, LINES, network, saved_model, shaken
from small_runs import train

import mtgraph
from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.translation.translator import Translator

MEMORY = [("A dog runs fast.", "Ein Hund."), ("Two cats sleep.", "Zwei Katzen.")]
DOCUMENT = [LINES[0], LINES[2], LINES[3], "", LINES[4], "No dog runs.", "A cat sleeps on the wall."]
MODELS = {
    "t5": ("recall", LIKE_T5 | {"running_text": True}),
    "table": ("recall", LIKE_BART | {"max_positions": 40}),
    "decoder": ("dense", {"encoder_layers": 0, "relative": "rotary"}),
}


@pytest.fixture
def memory(tmp_path):
    (tmp_path / "tm.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in MEMORY))
    return tmp_path / "tm.tsv"


@pytest.fixture(params=MODELS)
def translator(request, monkeypatch):
    monkeypatch.setitem(small_models.GRAPHS, "recall", {"_target_": "mtgraph.graphs.recall"})
    model, (graph, settings) = saved_model(context=10**9, beam=2), MODELS[request.param]
    random = shaken(network(graph, len(model.subwords.target), **settings))
    return Translator(replace(model, network=random))


def test_a_line_is_translated_after_just_the_pairs_that_it_reports(translator, memory):
    translator, model = translator.with_memory(memory), translator.model
    options = {"repair": False, "length_penalty": 0, "sentence_tokens": 99}
    found = translator.translations([DOCUMENT, LINES[:2]], **options)[0]
    assert {pair.origin for line in found for pair in line.retrieved} == {"memory", "document"}
    assert found[0].retrieved[0][:2] == ("memory", 1) and found[0].retrieved[0][3:] == MEMORY[0]
    for line in filter(lambda line: line.pieces, found):
        pairs = [
            model.subwords.source.encode(MEMORY[pair.number - 1])
            if pair.origin == "memory"
            else (found[pair.number - 1].pieces[0][0].ids, found[pair.number - 1].pieces[0][1])
            for pair in line.retrieved
        ]
        pairs.append((line.pieces[0][0].ids, line.pieces[0][1]))
        sides = ([np.array(pair[side], int) for pair in pairs] for side in (0, 1))
        (score,) = translator.engine.score([Window(*sides, context=len(pairs) - 1)], 999)
        assert line.candidates[0].score == pytest.approx(score, abs=1e-3)
    alone = translator.translations([DOCUMENT], batch_tokens=1, **options)[0]
    assert [line.pieces for line in alone] == [line.pieces for line in found]


def test_a_memory_counts_only_where_it_matches_and_holds_no_reference(translator, memory, tmp_path):
    (tmp_path / "empty.tsv").write_text("")
    (tmp_path / "other.tsv").write_text("en\tde\n12345 67890\t98765\n")
    remembering, documents = translator.with_memory(memory), [DOCUMENT[:3]]
    held_out = remembering.without_references([["Ein Hund. ", "x"], ["y", "Zwei Katzen."]])
    scores = translator.score_documents(documents, documents)
    assert remembering.score_documents(documents, documents) != scores
    plain = translator.candidates(documents)
    for own in (
        held_out,
        *(translator.with_memory(tmp_path / n) for n in ("empty.tsv", "other.tsv")),
    ):
        assert own.score_documents(documents, documents) == scores
        assert own.candidates(documents) == plain


def test_a_sentence_model_is_told_how_to_learn_it(memory):
    with pytest.raises(UserError, match="experiment=memory"):
        Translator(saved_model()).translate(LINES, memory=memory)


@pytest.mark.slow
def test_a_run_learns_with_its_corpus_as_the_memory(cache, tmp_path, capfd):
    run, corpus = tmp_path / "run", cache / "corpus"
    results = train(run, cache, "experiment=memory", max_steps=2)
    memory, source = next(corpus.glob("train*en")), run / "test.src"
    printed = call(capfd, "translate", run, "-i", source, "--memory", memory, "--retrieved").out
    texts, records = zip(*(line.split("\t") for line in printed.splitlines()), strict=True)
    assert list(texts) == (run / "test.hyp").read_text("utf-8").splitlines()
    pairs = [pair for record in records for pair in json.loads(record)]
    known = memory.read_text("utf-8").splitlines()
    assert pairs and all(pair["source"] == known[pair["number"] - 1] for pair in pairs)
    lines = source.read_text("utf-8").splitlines()
    assert mtgraph.load(run, memory=memory).translate(lines) == list(texts)
    assert mtgraph.load(run).score(lines, texts) != mtgraph.load(run, memory=memory).score(
        lines, texts
    )
    other = next(corpus.glob("train*de"))
    refused = call(capfd, "translate", run, "-i", source, "--memory", memory, "-o", other, expect=1)
    assert "input" in refused.err and results["steps"] == 2
