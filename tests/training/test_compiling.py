"""Compiled layers against plain ones. Inductor itself runs in test_trainer.py, and on a GPU."""

import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from small_models import LIKE_GEMMA, LIKE_T5, PROMPTED, network, shaken, windows
from torch.testing import assert_close

from mtgraph.attention import Handle, attend
from mtgraph.config.training import TrainerConfig
from mtgraph.model.layers import Projection
from mtgraph.model.lora import add_adapter
from mtgraph.model.transformer import sublayers
from mtgraph.tokenizers.protocol import Framing
from mtgraph.training import compiling
from mtgraph.training.casting import cast_at_each_use
from mtgraph.training.compiling import CompiledLayers
from mtgraph.training.objective import cross_entropy

pytestmark = pytest.mark.slow
# With the graphs that each compiles. Learned spans are added by the first layer and dropped by the
# last, which makes two for each stack.
MODELS = {
    "pooled": ("bpt", {"spans": "pooled"}, 2),
    "learned": ("bpt", LIKE_T5 | {"head_dim": 16}, 4),
    "no encoder": ("dense", LIKE_GEMMA, 1),  # With LoRA.
}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def model_of(name, **more):
    graph, settings, _ = MODELS[name]
    shape = {"encoder_layers": 2, "decoder_layers": 2, "dropout": 0.2, "attention_dropout": 0.1}
    model = network(graph, **shape | settings | more).train()
    for linear in sublayers(model, Projection) * (name == "no encoder"):
        add_adapter(linear, 2, 1.0)
    return shaken(model)


def results(model, step):
    """The loss and gradients on a batch of random shape."""
    random = np.random.default_rng(step)
    shapes = random.integers(4, 20, (random.integers(1, 5), 1, 2))
    framing = Framing() if model.config.encoder_layers else PROMPTED
    batch = model.batch(windows(*shapes, seed=step), framing).to(model.device)
    torch.manual_seed(step)
    with torch.autocast(model.device.type, torch.bfloat16, model.device.type == "cuda"):
        loss = cross_entropy(model, batch, 0.1).total
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("name", MODELS)
def test_200_steps_of_changing_shapes_compile_each_kind_of_layer_once(name):
    def counting(graph, _):
        graphs.append(graph)
        return graph

    plain, model, graphs = model_of(name), model_of(name), []
    model.decoder_layers.recompute = name == "learned"
    layers = CompiledLayers(model, counting)
    for step in range(200):
        found = results(model, step)
        if step % 20 == 0:
            assert_close(found, results(plain, step), atol=1e-3, rtol=1e-3)
    assert all(layers.verdicts.values()) and len(graphs) == MODELS[name][2]
    assert all("mtgraph.attend" in graph.code for graph in graphs)


def test_a_layer_that_casts_at_each_use_keeps_no_cast():
    model, saved = network("dense", encoder_layers=0, decoder_layers=1, ff_dim=40).train(), []
    cast_at_each_use(model)
    layers, batch = CompiledLayers(model, "aot_eager"), model.batch(windows([(4, 5)]), PROMPTED)
    noting = torch.autograd.graph.saved_tensors_hooks(saved.append, id)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), noting:
        model.label_states(batch)
    assert all(layers.verdicts.values())
    assert {x.dtype for x in saved if sorted(x.shape) == [32, 40]} == {torch.float32}


def test_a_wrong_compiler_is_left_with_one_warning(messages):
    def without_gradient(graph, _):
        return lambda *inputs: [x.detach() + 0 * x for x in graph(*inputs)]

    plain, model = (model_of("no encoder") for _ in range(2))
    layers = CompiledLayers(model, without_gradient)
    assert_close(results(model, 0), results(plain, 0), atol=0, rtol=0)
    assert not any(layers.verdicts.values()) and messages.text.count("is off by") == 1


@pytest.mark.parametrize("seconds", [[1, 2], [2, 1]])
def test_unasked_the_layers_run_compiled_only_if_that_is_faster(seconds):
    layers = CompiledLayers(model := model_of("no encoder"), "eager", must_win=True)
    layers.function = compiling._with_sizes
    with mock.patch.object(compiling, "seconds_of", side_effect=seconds):
        results(model, 0)
    assert list(layers.verdicts.values()) == [seconds == [1, 2]] * 2


@pytest.mark.parametrize(
    ("settings", "device", "dim", "calls"),
    [
        ({"compile": True}, "cpu", 32, [{}]),
        ({}, "cuda", 1024, [{"must_win": True}]),
        ({}, "cpu", 1024, []),
        ({}, "cuda", 512, []),
        ({"deterministic": True}, "cuda", 1024, []),
        ({"compile": False}, "cuda", 1024, []),
    ],
)
def test_the_default_is_to_try_it_for_a_wide_model_on_a_gpu(settings, device, dim, calls):
    model = mock.Mock(config=mock.Mock(dim=dim, targets=[]))
    with mock.patch.object(compiling, "CompiledLayers") as made:
        compiling.compile_layers(model, TrainerConfig(**settings), torch.device(device))
    assert [call.kwargs for call in made.call_args_list] == calls


@pytest.mark.parametrize("backend", ["numba", "torch", "sdpa"])
def test_the_operator_keeps_its_edges_until_backward_and_no_longer(backend):
    edges = network("dense").batch(windows([(4, 2)], [(2, 2)])).source.graph.edges
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(8, 2, 16)] * 3 + [(11, 16)]]
    found = []
    for own in edges, Handle.of(edges, 8, torch.device("cpu")):
        torch.manual_seed(0)
        found.append(attend(*inputs[:3], own, inputs[3], 0.3, backend, scale=0.7).square().sum())
    kept = weakref.ref(edges if backend == "sdpa" else edges.listed)
    del edges, own
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in found))
    del found[0]
    assert kept() is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Inductor's kernels need a real GPU")
@pytest.mark.parametrize("name", ["pooled", "no encoder"])
def test_inductor_compiles_once_and_gives_the_plain_results_on_a_gpu(name):
    plain, model = (model_of(name, dim=128, ff_dim=256).cuda() for _ in range(2))
    layers = CompiledLayers(model)
    results(model, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for step in range(200):
            for ours, expected in zip(results(model, step), results(plain, step), strict=True):
                assert (ours - expected).norm() < 0.1 * expected.norm()
    assert not layers.is_off
