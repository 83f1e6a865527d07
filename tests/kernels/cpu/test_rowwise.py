import pytest
import torch
from torch.testing import assert_close

from mtgraph.accelerate import FastRMSNorm as RMSNorm
from mtgraph.kernels.cpu import rowwise
from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.rowwise import dropout
from mtgraph.kernels.dropout_mask import DropoutMask, scramble
from mtgraph.model.positions import Rotate


def outputs_of(function, *inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), [x for x in inputs if x.requires_grad])]


@pytest.mark.parametrize(("rows", "size"), [(0, 2), (1, 2), (7, 38), (300, 256)])
def test_rope_and_swiglu_equal_torchs(rows, size):
    generator = torch.Generator().manual_seed(0)
    x, rotation = (torch.randn(rows, *s, generator=generator) for s in [(9, size), (2, size // 2)])
    gate, up = x.requires_grad_()[:, :6].chunk(2, 1)  # Views with strides, as a layer has.
    assert_close(outputs_of(rowwise.rotate, up, rotation), outputs_of(Rotate(), up, rotation))
    ours, plain = (
        outputs_of(function, 40 * gate**3, up / 40)
        for function in (rowwise.swiglu, lambda a, b: torch.nn.functional.silu(a) * b)
    )
    assert_close(ours, plain, atol=2e-2, rtol=1e-3)
    assert_close(ours[0], plain[0])


def test_nan_stays_nan_and_other_shapes_are_refused():
    assert rowwise.swiglu(torch.tensor([torch.nan]), torch.ones(1)).isnan()
    with pytest.raises(ValueError, match="does not fit"):
        rowwise.swiglu(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match="does not fit"):
        rowwise.rotate(torch.ones(2, 1, 4), torch.ones(1, 2, 2))


def results(norm, x, forward):
    out = forward(norm, x)
    return [out, *torch.autograd.grad(out.sin().sum(), [x, norm.weight])]


@pytest.mark.parametrize(
    ("rows", "dim", "size"), [(1, 1, 1), (0, 8, 1), (7, 37, 1e-2), (200, 512, 1e4)]
)
def test_rms_norm_equals_torchs(rows, dim, size, monkeypatch):
    torch.manual_seed(0)
    norm, x = RMSNorm(dim, 1e-4), (size * torch.randn(dim, rows)).T.requires_grad_()
    torch.nn.init.normal_(norm.weight)
    ours = results(norm, x, RMSNorm.forward)
    assert "NumbaRMSNorm" in ours[0].grad_fn.name()
    for one, plain in zip(ours, results(norm, x, torch.nn.RMSNorm.forward), strict=True):
        assert_close(
            one, plain, rtol=1e-4, atol=1e-5 * max([1 / size, *plain.flatten().abs().tolist()])
        )
    monkeypatch.setattr(cpu, "thread_count", lambda _: min(2, cpu.numba.config.NUMBA_NUM_THREADS))
    assert_close(results(norm, x, RMSNorm.forward), ours, rtol=0, atol=0)


def test_rows_of_another_width_are_refused():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        RMSNorm(4, 1e-6)(torch.ones(2, 5))


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("one_thread", [False, True])
def test_dropout_equals_the_plain_formula(one_thread, dtype, with_residual, monkeypatch):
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
