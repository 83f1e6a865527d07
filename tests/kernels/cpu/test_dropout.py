import pytest
import torch

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.kernels.dropout_mask import DropoutMask, scramble


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("one_thread", [False, True])
def test_output_and_gradients_equal_the_plain_formula(
    one_thread, dtype, with_residual, monkeypatch
):
    if one_thread:
        monkeypatch.setattr(cpu, "thread_count", lambda _: 1)
    x = torch.randn(129, 1001).to(dtype).T.requires_grad_()
    residual = torch.randn(x.shape, requires_grad=True) if with_residual else None
    torch.manual_seed(0)
    ours = dropout(x, 0.3, residual)
    torch.manual_seed(0)
    plain = DropoutMask.draw(0.3).apply(x.float().reshape(-1, 1)).view(x.shape)
    plain = plain + residual if with_residual else plain.to(dtype)
    torch.testing.assert_close(ours, plain)
    inputs, grad = (x, residual) if with_residual else (x,), torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (ours, plain)))


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_is_met_and_the_mean_is_kept(p):
    torch.manual_seed(0)
    out = dropout(torch.ones(1_000_000), p)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.002)
    assert out.mean() == pytest.approx(1, abs=0.01)


def test_masks_are_uncorrelated_between_neighbours_and_between_close_seeds():
    counters = torch.arange(200_000)
    shifts = [(0, 0), (1, 0), (128, 0), (512, 0), (0, 1), (1, 1), (0, 2), (0, 128)]
    masks = torch.stack([scramble(counters + shift, seed) < 2**30 for shift, seed in shifts])
    assert (masks.float().corrcoef() - torch.eye(len(masks))).abs().max() < 0.01


def test_a_rate_of_zero_draws_nothing():
    x, state = torch.ones(5), torch.get_rng_state()
    assert dropout(x, 0.0) is x
    assert torch.equal(dropout(x, 0.0, x), 2 * x)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_residual_of_another_shape_is_broadcast():
    assert dropout(torch.ones(50, 4), 0.5, torch.full((4,), 10.0)).unique().tolist() == [10, 12]


def test_it_can_be_compiled():
    out = torch.compile(dropout, backend="aot_eager")(torch.ones(100), 0.5, torch.ones(100))
    assert out.unique().tolist() == [1, 3]


@pytest.mark.parametrize("p", [-0.1, 1.0])
def test_an_impossible_rate_is_refused(p):
    with pytest.raises(ValueError, match="dropout rate"):
        dropout(torch.ones(3), p)
