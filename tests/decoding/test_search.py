from collections import Counter
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from small_models import network

from mtgraph.data.windows import Window
from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import FREE, WORD_END, Search, Task
from mtgraph.model.batch import make_batch
from mtgraph.tokenizers.protocol import BOS, EOS, Framing

SOURCES = [[4, 5, 6, 4], [6], [5, 5]]
VOCABULARY = mock.Mock(forbidden=torch.arange(7) < EOS, joins=torch.arange(7) == 6)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def search(models, limits, options):
    decoders = [Decoder(model, [[source] for source in SOURCES]) for model in models]
    tasks = [Task(n, SOURCES[n], limit) for n, limit in enumerate(limits)]
    return Search(decoders, VOCABULARY, tasks, options).run()


def scripted(decoder, limit, options, *forced):
    return Search([decoder], VOCABULARY, [Task(0, [4], limit, *forced)], options).run()[0]


def log_probs(models, windows):
    return Engine(models, Framing(), vocabulary=VOCABULARY).score(windows, 1000)


def mean_probability_totals(models, source, targets):
    """Each target's log-probability, from full forward passes and no code of the search."""
    windows = [Window([source], [ids]) for ids in targets]
    probabilities = []
    for model in models:
        batch = make_batch(windows, model.topology)
        every = model.logits(model.label_states(batch)).softmax(1)
        probabilities.append(every[torch.arange(len(every)), batch.labels])
    of_tokens = torch.stack(probabilities).mean(0).log()
    return [float(own.sum()) for own in of_tokens.split([len(ids) + 1 for ids in targets])]


class Scripted:
    """A decoder whose probabilities of the ids 3 (EOS) to 6 depend on the prefix alone."""

    owners = ()
    framing, network = Framing(), mock.Mock(device=torch.device("cpu"))

    def __init__(self, probabilities):
        self.probabilities, self.prefixes, self.rows_computed = probabilities, [()], 0

    def begin(self, windows, limits):
        return np.array([BOS])

    def admit(self, sentences):
        pass

    def step(self, tokens):
        self.prefixes = [(*p, t) for p, t in zip(self.prefixes, tokens.tolist(), strict=True)]
        self.rows_computed += len(tokens)
        return torch.tensor([[0, 0, 0, *self.probabilities(p[1:])] for p in self.prefixes]).log()

    def select(self, rows, owners):
        self.prefixes = [self.prefixes[row] for row in rows]


@pytest.mark.parametrize("alpha", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("graphs", [["bpt"], ["dense"], ["bpt", "window"]])
@pytest.mark.parametrize("n_best", [1, 4])
def test_a_wide_beam_equals_exhaustive_search(alpha, graphs, n_best):
    models = [network(graph, 7, seed=seed, tie="none") for seed, graph in enumerate(graphs)]
    limits, options = np.array([5, 3, 4]), Options(beam=400, length_penalty=alpha, n_best=n_best)
    found = search(models, limits, options)
    for source, limit, hypotheses in zip(SOURCES, limits, found, strict=True):
        every = [list(ids) for n in range(1, limit) for ids in product([4, 5, 6], repeat=n)]
        totals = mean_probability_totals(models, source, every)
        scores = [
            t / ((5 + len(ids) + 1) / 6) ** alpha for t, ids in zip(totals, every, strict=True)
        ]
        best = sorted(zip(scores, every, strict=True), reverse=True)[:n_best]
        assert [h.ids for h in hypotheses] == [ids for _, ids in best]
        assert [h.score for h in hypotheses] == pytest.approx([s for s, _ in best], abs=1e-4)


def test_an_ensemble_scores_by_the_mean_of_its_probabilities():
    models = [network(graph, 7, seed=n, tie="none") for n, graph in enumerate(["bpt", "dense"])]
    targets = [[4, 5, 6], [6], [5, 5, 5, 4]]
    found = log_probs(models, [Window([SOURCES[0]], [ids]) for ids in targets])
    assert found == pytest.approx(mean_probability_totals(models, SOURCES[0], targets), abs=1e-4)


@pytest.mark.parametrize(("ngram", "least"), [(1, 0), (2, 0), (2, 5), (3, 4), (0, 3)])
def test_blocked_repeats_and_a_least_length_equal_exhaustive_search(ngram, least):
    def is_allowed(ids):
        ngrams = [tuple(ids[n : n + ngram]) for n in range(len(ids) - ngram + 1) if ngram]
        return len(ids) >= least and len(set(ngrams)) == len(ngrams)

    models = [network("dense", 7, tie="none", decoder_layers=1)]
    options = Options(beam=300, n_best=9, length_penalty=0, no_repeat_ngram=ngram, min_length=least)
    (found,) = search(models, [6], options)
    every = [list(ids) for n in range(1, 6) for ids in product([4, 5, 6], repeat=n)]
    every = list(filter(is_allowed, every))
    best = sorted(zip(mean_probability_totals(models, SOURCES[0], every), every, strict=True))
    assert [h.ids for h in found] == [ids for _, ids in best[::-1][:9]]


def test_a_wide_beam_finds_the_best_translations_with_the_forced_tokens():
    models = [network("bpt", 7, tie="none", decoder_layers=1)]
    every = [list(ids) for n in range(1, 6) for ids in product([4, 5, 6], repeat=n)]
    ranked = sorted(zip(mean_probability_totals(models, [4], every), every, strict=True))[::-1]
    for forced, obeys in [
        ([5, 6], lambda ids: ids[:2] == [5, 6]),
        ([5, WORD_END], lambda ids: ids[0] == 5 and ids[1:2] != [6]),
        ([FREE, 6, 4], lambda ids: ids[1:3] == [6, 4]),
    ]:
        options = Options(beam=300, n_best=5, length_penalty=0)
        found = scripted(Decoder(models[0], [[[4]]]), 6, options, forced)
        expected = [ids for _, ids in ranked if obeys(ids)]
        assert [h.ids for h in found] == expected[:5]


def test_a_prefix_may_repeat_and_only_the_limit_cuts():
    options = Options(beam=1, no_repeat_ngram=1)
    for limit, expected in (9, ([4, 4, 5, 6], False)), (4, ([4, 4, 5], True)):
        decoder = Scripted(lambda _: [0.1, 0.4, 0.3, 0.2])
        ((ids, _, is_cut),) = scripted(decoder, limit, options, [4, 4])
        assert (ids, is_cut) == expected


def test_poor_short_hypotheses_do_not_end_the_search_and_the_best_one_does(monkeypatch):
    monkeypatch.setattr("mtgraph.decoding.search.FEW_LANES", 0)
    decoder = Scripted(lambda p: [0.02, 0.97, 0.005, 0.005] if len(p) < 9 else [0.97, *[0.01] * 3])
    (best,) = scripted(decoder, 30, Options(beam=3))
    assert best.ids == [4] * 9
    assert decoder.rows_computed < 20


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [4 / 38, 25 / 38, 9 / 38]),
        ({"temperature": 1e-320}, [0, 1, 0]),
        ({"top_k": 2}, [0, 0.625, 0.375]),
        ({"top_p": 0.7}, [0, 0.625, 0.375]),
        ({"top_p": 0.4}, [0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, expected):
    decoder = Scripted(lambda prefix: [0.5, 0.1, 0.25, 0.15])
    options = Options(sample=True, n_best=3000, **settings)
    drawn = scripted(decoder, 2, options)
    counts = Counter(tuple(hypothesis.ids) for hypothesis in drawn)
    assert set(counts) == {(4 + n,) for n, share in enumerate(expected) if share}
    assert [counts[(token,)] / 3000 for token in (4, 5, 6)] == pytest.approx(expected, abs=0.03)


def test_a_samples_score_is_the_models_own():
    models, limits = [network("bpt", 7, tie="none")], np.array([9, 3, 6])
    options = Options(sample=True, n_best=5, temperature=2, length_penalty=0)
    found = search(models, limits, options)
    for source, drawn in zip(SOURCES, found, strict=True):
        expected = log_probs(models, [Window([source], [h.ids]) for h in drawn])
        assert [h.score for h in drawn] == pytest.approx(expected, abs=1e-4)
