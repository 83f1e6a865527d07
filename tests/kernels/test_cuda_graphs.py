"""Decoding with CUDA graphs, against the CPU. The stand-in replays a list of calls."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from small_models import LIKE_LLAMA, PROMPTED, VOCABULARY, network, shaken
from stand_in import counting, on_gpu, on_stand_in

from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.kernels import cuda_graphs
from mtgraph.kernels.torch_settings import float32_matmuls
from mtgraph.kernels.triton.trial import is_interpreted
from mtgraph.tokenizers.protocol import Framing

MODELS = {
    "pooled spans": ("bpt", {"spans": "pooled"}),
    "learned spans": ("bpt", {}),
    "no encoder": ("dense", LIKE_LLAMA | {"encoder_layers": 0, "activation": "gelu", "heads": 2}),
}
DOCUMENTS = [[Sentence([9, 12, 5]), Sentence([7])], [Sentence([6, 7, 8, 9, 4, 5])]]


def model_of(name, backend="torch"):
    graph, settings = MODELS[name]
    settings = {"encoder_layers": 1, "decoder_layers": 1} | settings | {"layer_windows": []}
    return shaken(network(graph, backend=backend, **settings))


def search(model, documents=DOCUMENTS, beam=2):
    vocabulary = SimpleNamespace(forbidden=torch.arange(VOCABULARY) == 2)
    options = Options(beam=beam, min_length=5, max_length_ratio=1, max_length_extra=6)
    framing = Framing() if model.config.encoder_layers else PROMPTED
    with float32_matmuls():
        found = Engine([model], framing, vocabulary=vocabulary, context=40).generate(
            documents, options
        )
    return [(best.ids, pytest.approx(best.score, abs=1e-3)) for best, *_ in found]


@contextmanager
def spy(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@on_gpu
def test_most_steps_are_replayed_and_find_what_the_cpu_does(name):
    expected, model = (
        search(model_of(name)),
        model_of(name, "torch" if is_interpreted() else "auto"),
    )
    with spy(Decoder, "step") as steps, spy(cuda_graphs.Graph, "play") as replays:
        assert search(model.cuda()) == expected
    assert not cuda_graphs.failures and replays.call_count > steps.call_count / 3


@pytest.mark.gpu
@on_gpu
def test_a_sentence_that_is_done_keeps_its_rows():
    documents = [[Sentence([9, 12, 5], forced=(7, PROMPTED.end))], [Sentence([6, 7])]]
    with spy(Decoder, "step") as steps:
        found = search(model_of("no encoder").cuda(), documents)
    assert found == search(model_of("no encoder"), documents)
    assert steps.call_count > 4 and {len(call.args[1]) for call in steps.call_args_list} == {4}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@on_gpu
def test_both_back_ends_leave_out_the_room_after_the_last_edge(backend):
    task = [[Sentence([9])]], 1
    with spy(cuda_graphs.Graph, "play") as replays:
        found = search(model_of("pooled spans", backend).cuda(), *task)
    assert found == search(model_of("pooled spans"), *task)
    assert replays.called and not cuda_graphs.failures


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["capture_begin", "replay"])
@on_gpu
def test_after_a_graph_that_fails_or_is_wrong_decoding_goes_on_without(fault):
    def refuse(*_, **__):
        raise RuntimeError("not permitted")

    model = model_of("pooled spans")
    expected = search(model)
    with (
        mock.patch.object(
            torch.cuda.CUDAGraph, fault, (lambda _: None) if fault == "replay" else refuse
        ),
        mock.patch.multiple(cuda_graphs, failures=[], logger=mock.Mock()),
    ):
        assert search(model.cuda()) == expected
        assert len(cuda_graphs.failures) == cuda_graphs.logger.warning.call_count == 1


@on_stand_in
def test_a_search_casts_frozen_weights_as_seldom_as_others():
    def operations(model):
        vocabulary = SimpleNamespace(forbidden=torch.arange(VOCABULARY) == 2)
        engine = Engine([model], Framing(), vocabulary=vocabulary, precision="fp16")
        with counting() as counts:
            engine.generate([[Sentence([9])]], Options(beam=1, max_length_extra=2))
        return counts.operations.total()

    frozen = model_of("pooled spans").cuda().requires_grad_(False)
    assert operations(frozen) == operations(model_of("pooled spans").cuda())
    assert not any(weight.requires_grad for weight in frozen.parameters())
