from dataclasses import replace

import numpy as np
import pytest
import torch
from small_models import LIKE_T5, TAGGED, network, shaken, windows
from torch.testing import assert_close

from mtgraph.data.windows import Window
from mtgraph.model.batch import mask_words

WINDOW = Window([[10, 11], [12], [13, 14]], [[15, 16], [17], [18, 19]], context=1)


def read_by(batch, token):
    first, stop = batch.cross.offsets[token : token + 2]
    return batch.source.ids[batch.cross.sources[first:stop]].tolist()


def test_running_text_frames_the_window_once_and_still_ends_each_sentence():
    batch = network(running_text=True).batch([WINDOW], TAGGED)
    assert batch.source.ids.tolist() == [5, 6, 10, 11, 12, 13, 14, 1, 7]
    assert batch.target.ids.tolist() == [1, 8, 9, 15, 16, 16, 17, 17, 18, 19]
    assert batch.labelled_rows.tolist() == [5, 6, 7, 8, 9]
    assert batch.labels.tolist() == [17, 1, 18, 19, 1]
    assert [read_by(batch, token) for token in (4, 5)] == [[5, 6, 10, 11, 1, 7], [5, 6, 12, 1, 7]]


def test_cross_context_adds_the_sentences_before_and_starts_nearly_unread():
    narrow, wide = (network(running_text=True, cross_context=n) for n in (0, 1))
    wide.load_state_dict(narrow.state_dict(), strict=False)
    batch = wide.batch([WINDOW], TAGGED)
    assert sorted(read_by(batch, 9)) == [1, 5, 6, 7, 12, 13, 14]
    before = narrow.label_states(narrow.batch([WINDOW], TAGGED))
    assert 0 < (wide.label_states(batch) - before).abs().max() < 0.05


def test_without_target_context_only_the_source_of_other_sentences_counts():
    model = shaken(network(running_text=True, target_context=False))
    changed = [
        replace(WINDOW, **{side: [[4, 4], [4], getattr(WINDOW, side)[2]]})
        for side in ("target", "source")
    ]
    before, target, source = (model.label_states(model.batch([w]))[-3:] for w in (WINDOW, *changed))
    assert_close(target, before)
    assert not source.allclose(before, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{}, {"target_context": False}, LIKE_T5 | {"spans": "pooled", "running_text": True}],
)
def test_a_window_with_its_own_tags_is_read_as_in_a_batch_of_those(settings):
    model = shaken(network(**settings))
    framings = [
        TAGGED,
        replace(TAGGED, source_prefix=(4, 5, 6, 7), start=9),
        replace(TAGGED, source_prefix=()),
    ]
    plain = windows([(3, 4), (9, 2)], [(12, 2), (1, 3), (4, 4)], [(20, 6)])
    alone = [model.label_states(model.batch([w], f)) for w, f in zip(plain, framings, strict=True)]
    mixed = [replace(w, framing=f) for w, f in zip(plain, framings, strict=True)]
    assert_close(model.label_states(model.batch(mixed, TAGGED)), torch.cat(alone))


def test_a_masked_word_is_hidden_and_no_special_token_is():
    model = network()
    batch = mask_words(model.batch(windows([(300, 2), (100, 2)])), 0.25, np.random.default_rng(0))
    masked = batch.source.masked
    assert 70 < masked.sum() < 130
    assert (batch.source.ids[masked] >= 4).all()
    before = model.label_states(batch)
    batch.source.ids[masked] = 4
    assert torch.equal(model.label_states(batch), before)
