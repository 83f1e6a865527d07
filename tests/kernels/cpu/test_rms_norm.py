import pytest
import torch
from torch.testing import assert_close

from mtgraph.accelerate import FastRMSNorm as RMSNorm
from mtgraph.kernels.cpu import threads as cpu


def results(norm, x, forward):
    out = forward(norm, x)
    return [out, *torch.autograd.grad(out.sin().sum(), [x, norm.weight])]


@pytest.mark.parametrize(
    ("rows", "dim", "size"), [(1, 1, 1), (0, 8, 1), (7, 37, 1e-2), (200, 512, 1e4)]
)
def test_output_and_gradients_equal_torchs(rows, dim, size, monkeypatch):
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
