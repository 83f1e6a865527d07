"""`--context N`: a sentence reads the last N sentences of its document, and nothing else."""

from itertools import chain, pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from small_models import LIKE_LLAMA, PROMPTED, VOCABULARY, network, shaken, windows

from mtgraph.data.windows import Window, sliding_ranges
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.tokenizers.protocol import Framing

KINDS = {
    "encoder-decoder": ({}, Framing()),
    "source context": ({"target_context": False}, Framing()),
    "decoder-only": (LIKE_LLAMA | {"encoder_layers": 0}, PROMPTED),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sentence_is_translated_and_scored_after_the_last_two_alone(kind):
    settings, framing = KINDS[kind]
    vocabulary = mock.Mock(forbidden=torch.arange(VOCABULARY) == 2)
    engine = Engine(
        [shaken(network("dense", **settings))],
        framing,
        vocabulary=vocabulary,
        context=999,
        earlier=2,
    )
    documents = [w.source for w in windows([(3, 0), (1, 0), (2, 0), (4, 0), (2, 0)], [(2, 0)] * 2)]
    options = Options(beam=1, length_penalty=0, min_length=2, max_length_extra=2)
    found = engine.generate([[Sentence(s.tolist()) for s in d] for d in documents], options)
    source, target = list(chain(*documents)), [np.array(own[0].ids) for own in found]

    def scores(bounds):
        return engine.score([Window(source[a:c], target[a:c], b - a) for a, b, c in bounds], 99)

    expected = scores([(first, n, n + 1) for n, first in enumerate([0, 0, 0, 1, 2, 5, 5])])
    assert [own[0].score for own in found] == pytest.approx(expected, abs=1e-4)
    assert scores(engine.windows(documents, [3] * 7)) == pytest.approx(expected, abs=1e-4)
    assert scores([(0, 4, 5)]) != pytest.approx(expected[4:5], abs=1e-3)


def test_the_last_sentences_are_those_that_fit_and_a_decoder_reads_a_shared_start_once():
    random = np.random.default_rng(0)
    for _ in range(100):
        lengths, starts = random.integers(1, 9, 12), np.array([0, random.integers(1, 12)])
        context, earlier = int(random.choice([0, 15, 99])), int(random.choice([1, 3, 20]))
        expected = [
            next(
                first
                for first in range(max(start, n - earlier), n + 1)
                if first == n or sum(lengths[first : n + 1] + 1) <= context
            )
            for start, stop in pairwise([*starts, 12])
            for n in range(start, stop)
        ]
        for may_share in (False, True):
            spans = sliding_ranges(lengths, starts, context, 0, earlier, may_share)
            assert [first for first, start, stop in spans for _ in range(start, stop)] == expected
            assert len(spans) == (len(set(expected)) if may_share else 12)
