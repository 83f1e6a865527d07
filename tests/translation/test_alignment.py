from dataclasses import replace

import numpy as np
import pytest
import torch
from small_models import LIKE_T5, LINES, TAGGED, network, saved_model, shaken, windows

import mtgraph
from mtgraph.analysis.attention_plot import mean_weights
from mtgraph.data.synthetic import toy
from mtgraph.translation import alignment
from mtgraph.translation.translator import Translator


def test_the_nouns_of_toy_are_linked_to_their_translations(toy_run):
    sources, targets = (
        (toy_run / f"test.{x}").read_text("utf-8").splitlines() for x in ("src", "ref")
    )
    nouns, right = {german: english for english, german, _ in toy.ANIMATES + toy.THINGS}, []
    found = mtgraph.load(toy_run).align(sources, targets)
    for source, target, links in zip(sources, targets, found, strict=True):
        read, written = source.rstrip(".").split(), target.rstrip(".").split()
        assert [j for _, j in links] == list(range(len(written)))
        right += [read[i] == nouns[written[j]] for i, j in links if written[j] in nouns]
    assert len(right) == 400 and np.mean(right) > 0.9


@pytest.mark.parametrize("target_context", [True, False])
@torch.no_grad()
def test_the_weights_are_those_between_a_sentences_own_tokens(target_context):
    settings = {"running_text": True, "cross_context": 1, "target_context": target_context}
    model = shaken(network("bpt", **LIKE_T5 | settings, spans="pooled", decoder_layers=1))
    examples = windows([(5, 7), (9, 4), (2, 13)], [(1, 1)])
    examples[0].context = 1
    batch = model.batch(examples, TAGGED)
    every = mean_weights(model, batch)[2]
    found = alignment.read([model], examples, 1, TAGGED)
    assert [own.shape for own in found] == [(4, 9), (13, 2), (1, 1)]
    for own, rows, columns in zip(
        found, batch.target.words[-3:], batch.source.words[1:], strict=True
    ):
        np.testing.assert_allclose(own, every[slice(*rows - 1), slice(*columns)], atol=1e-5)


@pytest.mark.parametrize("context", [0, 40])
def test_every_target_word_is_linked_whatever_the_line_and_the_batch(context):
    translator = Translator(replace(saved_model(context=context), sentence_tokens=0))
    translator.model.decoding.max_source_tokens = 20
    sources = [" A\u00a0dog ☃ ", "", "No.", "It rains. No.", "A dog runs, " * 9, "x" * 70, *LINES]
    targets = [" Ein  Hund", "Ja", " ", "Es regnet sehr. Nein nie.", "Ein Hund " * 9, "y", *LINES]
    (found,) = translator.align_documents([sources], [targets])
    for source, target, links in zip(sources, targets, found, strict=True):
        assert [j for _, j in links] == list(range(len(target.split()) if source else 0))
        assert all(0 <= i < len(source.split()) for i, _ in links)
    assert [i < 2 for i, _ in found[3]] == [True] * 3 + [False] * 2
    translator.batch_tokens = 1
    assert translator.align_documents([LINES, sources], [LINES, targets])[1] == found


def test_without_spaces_each_character_is_a_word():
    (links,) = Translator(replace(saved_model(), target_lang="zh")).align(LINES[:1], ["狗在 跑"])
    assert [j for _, j in links] == [0, 1, 2]
