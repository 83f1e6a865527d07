import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch
from small_models import (
    GRAPHS,
    LIKE_BART,
    LIKE_GEMMA,
    LIKE_T5,
    LINES,
    PROMPTED,
    TAGGED,
    network,
    saved_model,
    shaken,
    windows,
)
from stand_in import counting, on_stand_in

import mtgraph
from mtgraph.accelerate import FastCache
from mtgraph.data.windows import Window
from mtgraph.decoding import engine
from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.engine import Engine, in_batches
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.decoding.search import STRETCH, Search
from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation.translator import Translator

POOLED = {"spans": "pooled", "running_text": True}
MODELS = {
    "ours": ({"positions": "both"}, Framing()),
    "bart": (LIKE_BART, TAGGED),
    "running text": (LIKE_T5 | POOLED | {"head_dim": 16, "cross_context": 1}, TAGGED),
    "source context": (POOLED | {"target_context": False}, Framing()),
    "no encoder": (LIKE_GEMMA | {"max_positions": 50}, PROMPTED),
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
def test_a_host_that_looks_seldom_finds_the_same_and_scores_are_the_full_passes(
    graph, kind, monkeypatch
):
    """In documents, and with sentences that end between two looks."""
    settings, framing = MODELS[kind]
    graphs = [graph, "window"][: 1 + (kind == "ours")]
    models = [shaken(network(g, 10, **SHALLOW | {"tie": "inputs"} | settings)) for g in graphs]
    shapes = [(5, 1), (8, 1), (2, 1), (3, 1)], [(1, 1)], [(3, 1)] * 2
    sources = [[ids.tolist() for ids in w.source] for w in windows(*shapes, vocabulary=10)]
    documents = [list(map(Sentence, own)) for own in sources]
    translator = Engine(
        models, framing, vocabulary=mock.Mock(forbidden=torch.arange(10) == 2), context=99
    )
    for options in SEARCHES:
        options = replace(options, max_length_ratio=1, max_length_extra=1)
        monkeypatch.setitem(STRETCH, "cpu", 1)
        expected = translator.generate(documents, options)
        monkeypatch.setitem(STRETCH, "cpu", 3)
        assert translator.generate(documents, options) == [
            [h._replace(score=pytest.approx(h.score, abs=1e-4)) for h in own] for own in expected
        ]
        chosen = iter(own[0].ids for own in expected)
        totals = translator.score([Window(own, [next(chosen) for _ in own]) for own in sources], 99)
        scores = [best.score * options.penalty(len(best.ids) + 1) for best, *_ in expected]
        assert scores == pytest.approx(totals, abs=1e-3)


def prompted_engine(framing=PROMPTED, **settings):
    """And a list that gains the number of tokens of each pass through its decoder."""
    model, fed = shaken(network("dense", 12, **LIKE_GEMMA | {"tie": "inputs"} | settings)), []
    model.decoder_layers.register_forward_pre_hook(lambda _, given: fed.append(len(given[0])))
    return Engine(
        [model], framing, vocabulary=mock.Mock(forbidden=torch.arange(12) == 2), context=999
    ), fed


def sentences(*lengths):
    return [
        Sentence(ids.tolist())
        for ids in windows([(n, 1) for n in lengths], vocabulary=12)[0].source
    ]


def test_no_token_of_a_document_or_of_a_shared_prompt_is_computed_twice(monkeypatch):
    monkeypatch.setattr("mtgraph.decoding.decoder.REPLAY_ROWS", 0)  # It would skip the hook.
    (prompted, fed), lines = prompted_engine(), sentences(4, 2, 6, 3, 5)
    documents = [lines[:3], [lines[3]._replace(ids=[11, *lines[3].ids]), lines[4]]]
    found = iter(prompted.generate(documents, Options(beam=1)))
    pairs = [Window([s.ids for s in own], [next(found)[0].ids for _ in own]) for own in documents]
    alone = [len(prompted.networks[0].batch([pair], PROMPTED).target.ids) for pair in pairs]
    assert sum(fed) == sum(alone) - len(PROMPTED.opening + PROMPTED.source_prefix)


@pytest.mark.parametrize("options", [*SEARCHES, Options(beam=2, min_length=3, no_repeat_ngram=2)])
def test_finished_sentences_make_room_for_others(options, monkeypatch):
    (prompted, _), capacities, begin = prompted_engine(), [], Decoder.begin
    monkeypatch.setattr(Decoder, "begin", lambda d, *a: capacities.append(d.cache) or begin(d, *a))
    documents = [[sentence] for sentence in sentences(*[2, 5, 3, 4] * 6)]
    options = replace(options, max_length_ratio=1, max_length_extra=2)
    expected = prompted.generate(documents, options)
    assert prompted.generate(documents, replace(options, batch_tokens=4 * options.cost([5]))) == [
        [h._replace(score=pytest.approx(h.score, abs=1e-4)) for h in own] for own in expected
    ]
    whole, refilled = (cache.capacity for cache in capacities)
    assert refilled < 0.7 * whole


def test_a_call_leaves_no_cache_behind():
    prompted, _ = prompted_engine()
    gc.collect()
    gc.disable()  # Or it would break a cycle that holds one.
    try:
        prompted.generate([sentences(4, 2)], Options(min_length=5))
        assert not any(type(held) is FastCache for held in gc.get_objects())
    finally:
        gc.enable()


def test_a_stop_token_ends_a_translation_and_leaves_its_text():
    documents, options = [sentences(4)], Options(beam=1, min_length=4)
    ((free,),) = prompted_engine()[0].generate(documents, options)
    stop = next(token for token in free.ids if token != free.ids[0])
    stopping, _ = prompted_engine(replace(PROMPTED, stops=((stop, (3, 3)),)))
    ((found,),) = stopping.generate(documents, replace(options, min_length=0))
    assert found.ids == [*free.ids[: free.ids.index(stop)], 3, 3]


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
    return replace(model, network=network(graph, size, **SHALLOW | {"tie": "inputs"} | settings))


@on_stand_in
def test_a_step_does_not_wait():
    cases = [
        (shallow_model(), {}),
        (shallow_model("dense"), {"sample": True, "n_best": 2, "top_k": 5}),
        (shallow_model(context=40, **LIKE_T5 | POOLED), {"beam": 2, "no_repeat_ngram": 2}),
        (
            shallow_model("dense", **LIKE_GEMMA | {"decoder_layers": 1}),
            {"beam": 2, "batch_tokens": 30},
        ),
        (shallow_model("window"), {"prefix": "A ", "glossary": {"dog": "cat"}, "beam": 2}),
    ]
    for model, options in cases:
        expected = Translator(model).translate_documents([LINES[::2]], **options)
        translator, run, step, searches = (
            on_gpu(model, "fp32"),
            Search.run,
            Search._step,
            [],
        )

        translator.translate(LINES[:1], beam=1, max_length_ratio=0)  # The kernels' trials do wait.

        def counted_step(search, step=step):
            with counting() as counts:
                choice = step(search)
            assert not counts.waits, counts
            search.steps = getattr(search, "steps", 0) + 1
            return choice

        def counted_run(search, run=run, searches=searches):
            with counting() as counts:
                found = run(search)
            searches.append((search.steps, counts))
            return found

        with mock.patch.multiple(Search, run=counted_run, _step=counted_step):
            assert translator.translate_documents([LINES[::2]], **options) == expected
        assert max(steps for steps, _ in searches) > STRETCH["cuda"] >= 4
        for steps, counts in searches:
            looks = -(-steps // STRETCH["cuda"])
            assert counts.waits.total() == looks, counts
            assert not counts.unpinned, counts


@on_stand_in
def test_a_gpu_searches_in_half_precision_and_falls_back_on_an_overflow():
    for settings, precision, dtype in (
        ({}, "fp16", torch.float16),
        (LIKE_T5, "bf16", torch.bfloat16),
    ):
        model, seen = shallow_model(**settings), set()
        model.origin = {"family": "t5"} if settings else None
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
    with mock.patch.object(engine, "log") as log:
        assert translator.translate(LINES[2:3]) == expected
    assert translator.precision == "fp16" and "overflows in fp16" in log.warning.call_args[0][0]
    layer.output.weight.data *= torch.nan
    for options in {}, {"sample": True}:
        with pytest.raises(UserError, match="produced NaN"):
            translator.translate(LINES[2:3], **options)


@on_stand_in
def test_a_gpu_takes_larger_batches_and_halves_those_that_do_not_fit():
    model, sizes, begin = shallow_model(), [], Decoder.begin
    model.decoding = replace(model.decoding, batch_tokens=20, beam=1, max_length_ratio=0)
    expected, translator = Translator(model).translate(LINES), on_gpu(model, "fp32")

    def small_memory(decoder, sentences, steps):
        sizes.append(len(sentences))
        if len(sentences) > 3:
            raise torch.OutOfMemoryError
        return begin(decoder, sentences, steps)

    with mock.patch.object(Decoder, "begin", small_memory):
        assert translator.translate(LINES) == expected
        assert sizes == [5, 2, 3]
        translator.batch_tokens = 1
        assert translator.translate(LINES[:2]) == expected[:2]
        assert sizes[3:] == [1, 1]


def test_a_precision_that_cannot_run_is_refused(toy_run):
    for precision, message in ("bf16", "on a GPU only"), ("fp61", "Did you mean fp16"):
        with pytest.raises(UserError, match=message):
            mtgraph.load(toy_run, device="cpu", precision=precision)


def test_batches_fill_the_budget_longest_first_and_results_keep_the_items_order():
    items, batches = ["bb", "a", "eeeeeee", "ccc", "d"], []

    def work(batch):
        batches.append(batch)
        return [item.upper() for item in batch]

    assert in_batches(work, items, list(map(len, items)), 5) == [item.upper() for item in items]
    assert batches == [["eeeeeee"], ["ccc", "bb"], ["a", "d"]]
    assert in_batches(work, [], [], 5) == []
