"""Decoder-only models of random weights on the Triton kernels, against the CPU."""

from types import SimpleNamespace

import pytest
import torch
from small_models import LIKE_GEMMA, LIKE_LLAMA, PROMPTED, VOCABULARY, network, shaken, windows
from stand_in import on_gpu

from mtgraph.attention import backends_used, dispatch
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.kernels.torch_settings import float32_matmuls
from mtgraph.kernels.triton import trial

MODELS = {"llama": LIKE_LLAMA | {"encoder_layers": 0}, "gemma": LIKE_GEMMA | {"head_dim": 256}}


def models(family):
    # The stand-in cannot pass `tiles` its named tuples, so interpreted.py has a model for that.
    backend = "triton" if trial.is_interpreted() else "auto"
    settings = MODELS[family] | {"decoder_layers": 2}
    plain, ours = (shaken(network("dense", backend=b, **settings)) for b in ("torch", backend))
    return plain, ours.cuda()


def assert_fused(backends):
    assert not dispatch.failures and not trial.failures, (dispatch.failures, trial.failures)
    assert backends and backends <= {"tiles", "triton"}
    assert {name for name, *_ in trial.kernels} == {"rotate", "swiglu"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
@on_gpu
def test_gradients_in_half_precision_are_the_cpus(family):
    def gradients(model):
        batch = model.batch(windows([(2, 3)], [(1, 1)]), PROMPTED).planned().to(model.device)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).sum()
        return torch.cat([x.cpu().flatten() for x in torch.autograd.grad(loss, model.parameters())])

    plain, ours = models(family)
    expected = gradients(plain)
    with backends_used() as backends:
        assert (gradients(ours) - expected).norm() < 0.1 * expected.norm()
    assert_fused(backends)


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
@on_gpu
def test_a_search_finds_what_the_cpus_does(family):
    def search(model):
        vocabulary = SimpleNamespace(forbidden=torch.arange(VOCABULARY) == 2)
        options = Options(beam=1, min_length=2, max_length_ratio=1, max_length_extra=1)
        with float32_matmuls():
            return Engine([model], PROMPTED, vocabulary=vocabulary).generate(
                [[Sentence([9, 12])]], options
            )

    plain, ours = models(family)
    ((expected,),) = search(plain)
    with backends_used() as backends:
        ((found,),) = search(ours)
    assert (found.ids, found.score) == (expected.ids, pytest.approx(expected.score, abs=1e-3))
    assert_fused(backends)
