"""The search that stays on the device, against the CPU's search."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from small_models import (
    GRAPHS,
    LIKE_BART,
    LIKE_T5,
    LINES,
    TAGGED,
    network,
    saved_model,
    shaken,
    windows,
)
from stand_in import counting, on_stand_in

import mtgraph
from mtgraph.decoding import gpu, lane_search
from mtgraph.decoding.incremental import Ensemble, IncrementalDecoder
from mtgraph.decoding.lane_search import STRETCH, LaneSearch, Task
from mtgraph.decoding.lanes import LaneDecoder
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import beam_search, sample
from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation.constraints import Constraints
from mtgraph.translation.translator import Translator

POOLED = {"spans": "pooled", "running_text": True}
MODELS = {
    "ours": ({"positions": "both"}, Framing()),
    "bart": (LIKE_BART, TAGGED),
    "running text": (LIKE_T5 | POOLED | {"head_dim": 16, "cross_context": 1}, TAGGED),
    "source context": (POOLED | {"target_context": False}, Framing()),
}
SEARCHES = [
    Options(beam=1),
    Options(beam=4, length_penalty=0),
    Options(beam=12, n_best=5, length_penalty=2),  # Wider than the vocabulary.
    Options(sample=True, n_best=3, top_p=0.9, temperature=2),
]
SHALLOW = {"encoder_layers": 1, "decoder_layers": 2}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_lanes_find_what_the_plain_search_does(graph, kind, monkeypatch):
    """In documents, and with sentences that end between two looks of the host."""
    monkeypatch.setattr(lane_search, "CPU_STRETCH", 3)
    settings, framing = MODELS[kind]
    graphs = [graph, "window"][: 1 + (kind == "ours")]
    models = [shaken(network(g, 10, **settings | SHALLOW | {"tie": "none"})) for g in graphs]
    sources = [
        w.source for w in windows([(5, 1), (9, 1)] * 2, [(1, 1)], [(3, 1)] * 4, vocabulary=10)
    ]
    decoder = Ensemble([IncrementalDecoder(model, sources, 1, framing) for model in models])
    speller = mock.Mock(forbidden=torch.arange(10) == 2)
    for turn, options in enumerate(SEARCHES):
        active = [w for w, own in enumerate(sources) if turn < len(own)]
        own, limits = [sources[w][turn] for w in active], np.array([11, 2, 7])[active]
        decoder.begin(active, limits)
        arguments = decoder, limits, speller.forbidden, options
        expected = sample(*arguments, own) if options.sample else beam_search(*arguments)
        tasks = [Task(*task, Constraints()) for task in zip(active, own, limits, strict=True)]
        found = LaneSearch(decoder, tasks, options.width, speller, options).run()
        assert found == [[(h.ids, pytest.approx(h.score, abs=1e-4)) for h in e] for e in expected]
        decoder.commit(active, [hypotheses[0].ids for hypotheses in found])


def on_gpu(model, precision="auto"):
    """With plain attention, since Triton's interpreter would take minutes."""
    model.network.cuda()
    for module in model.network.modules():
        if hasattr(module, "backend"):
            module.backend = "torch"
    return Translator(model, precision=precision)


def shallow_model(graph="bpt", context=0, **settings):
    model = saved_model(graph, context)
    size = len(model.subwords.target)
    return replace(model, network=network(graph, size, **SHALLOW | settings | {"tie": "none"}))


@on_stand_in
def test_a_step_neither_waits_nor_uploads():
    cases = [
        (shallow_model(), {}),
        (shallow_model("dense"), {"sample": True, "n_best": 2, "top_k": 5}),
        (shallow_model(context=40, **LIKE_T5 | POOLED), {"beam": 2}),
        (shallow_model("window"), {"prefix": "A ", "glossary": {"dog": "cat"}, "beam": 2}),
    ]
    for model, options in cases:
        expected = Translator(model).translate_documents([LINES[::2]], **options)
        translator, run, step, searches = (
            on_gpu(model, "fp32"),
            LaneSearch.run,
            LaneSearch._step,
            [],
        )

        def counted_step(search, length, step=step):
            with counting() as counts:
                choice = step(search, length)
            assert not counts.waits and not counts.uploads, counts
            search.steps = length
            return choice

        def counted_run(search, run=run, searches=searches):
            with counting() as counts:
                found = run(search)
            searches.append((search.steps, counts))
            return found

        with mock.patch.multiple(LaneSearch, run=counted_run, _step=counted_step):
            assert translator.translate_documents([LINES[::2]], **options) == expected
        assert STRETCH >= 4 and max(steps for steps, _ in searches) > STRETCH
        for steps, counts in searches:
            looks = -(-steps // STRETCH)
            assert counts.waits.total() == looks, counts
            assert looks <= counts.uploads.total() < 2 * looks and not counts.unpinned, counts


@on_stand_in
def test_a_gpu_searches_in_half_precision_and_falls_back_on_an_overflow():
    for settings, precision, dtype in (
        ({}, "fp16", torch.float16),
        (LIKE_T5, "bf16", torch.bfloat16),
    ):
        model, seen = shallow_model(**settings), set()
        expected = Translator(model).candidates([LINES[:1]], beam=2)[0][0][0]
        exact = Translator(model).score(LINES[:1], LINES[:1])
        translator, layer = on_gpu(model), model.network.decoder_layers[0].feed_forward
        hook = layer.output.register_forward_hook(lambda _, __, out, s=seen: s.add(out.dtype))
        found = translator.candidates([LINES[:1]], beam=2)[0][0][0]
        assert (translator.precision, seen) == (precision, {dtype})
        assert found.score == pytest.approx(expected.score, rel=0.05)
        hook.remove()
        assert translator.score(LINES[:1], LINES[:1]) == pytest.approx(exact, abs=1e-3)

    layer.output.weight.data *= 1e6
    expected = Translator(model, precision="fp32").translate(LINES[2:3])
    translator = Translator(model, precision="fp16")
    with mock.patch.object(gpu, "log") as log:
        assert translator.translate(LINES[2:3]) == expected
    assert translator.precision == "fp32" and "overflows in fp16" in log.warning.call_args[0][0]
    layer.output.weight.data *= torch.nan
    for options in {}, {"sample": True}:
        with pytest.raises(UserError, match="not numbers"):
            translator.translate(LINES[2:3], **options)


@on_stand_in
def test_a_gpu_takes_larger_batches_and_halves_those_that_do_not_fit():
    model, sizes, plan = shallow_model(), [], LaneDecoder.plan
    model.decoding = replace(model.decoding, batch_tokens=20, beam=1, max_length_ratio=0)
    expected, translator = Translator(model).translate(LINES), on_gpu(model, "fp32")

    def small_memory(decoder, sentences, steps):
        sizes.append(len(sentences))
        if len(sentences) > 3:
            raise torch.OutOfMemoryError
        plan(decoder, sentences, steps)

    with mock.patch.object(LaneDecoder, "plan", small_memory):
        assert translator.translate(LINES) == expected
        assert sizes == [5, 2, 3]
        translator.batch_tokens = 1
        assert translator.translate(LINES[:2]) == expected[:2]
        assert sizes[3:] == [1, 1]


def test_a_precision_that_cannot_run_is_refused(toy_run):
    for precision, message in ("bf16", "on a GPU only"), ("fp61", "Did you mean fp16"):
        with pytest.raises(UserError, match=message):
            mtgraph.load(toy_run, device="cpu", precision=precision)
