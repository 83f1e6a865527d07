import pytest
import torch
from small_models import LIKE_BART, LIKE_LLAMA, LIKE_T5, network, shaken, windows
from torch.testing import assert_close

from mtgraph.accelerate import accelerate, store_by_column
from mtgraph.training.objective import cross_entropy


@pytest.mark.parametrize("settings", [{}, LIKE_T5, LIKE_BART, LIKE_LLAMA])
def test_the_fast_paths_give_the_plain_networks_loss_and_gradients(settings):
    model = shaken(network("window", backend="torch", fast=False, **settings))
    batch, names = model.batch(windows([(50, 60), (60, 50)])), list(model.state_dict())

    def results():
        loss = cross_entropy(model, batch, 0.1).total
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    plain, kinds = results(), set(map(type, model.modules()))
    assert kinds != set(map(type, accelerate(model).modules()))
    assert_close(results(), plain, atol=2e-3, rtol=1e-3)
    assert list(model.state_dict()) == names


@torch.no_grad()
def test_large_matrices_stored_by_column_give_the_same_logits():
    model = network("dense", 8192, "torch", ff_dim=8192, encoder_layers=1, decoder_layers=1)
    batch = model.batch(windows([(5, 7)]))
    expected = model.logits(model.label_states(batch))
    store_by_column(model)
    assert model.output_matrix.stride(0) == 1
    assert model.decoder_layers[0].feed_forward.output.weight.stride(0) == 1
    torch.testing.assert_close(
        model.logits(model.label_states(batch)), expected, atol=1e-4, rtol=1e-4
    )
