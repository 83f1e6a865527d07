import pytest
import torch
from torch.testing import assert_close

from mtgraph.kernels.cpu import elementwise
from mtgraph.model.positions import Rotate


def results(function, *inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), [x for x in inputs if x.requires_grad])]


@pytest.mark.parametrize(("rows", "size"), [(0, 2), (1, 2), (7, 38), (300, 256)])
def test_outputs_and_gradients_equal_torchs(rows, size):
    generator = torch.Generator().manual_seed(0)
    x, rotation = (torch.randn(rows, *s, generator=generator) for s in [(9, size), (2, size // 2)])
    gate, up = x.requires_grad_()[:, :6].chunk(2, 1)  # Views with strides, as a layer has.
    assert_close(results(elementwise.rotate, up, rotation), results(Rotate(), up, rotation))
    ours, plain = (
        results(function, 40 * gate**3, up / 40)
        for function in (elementwise.swiglu, lambda a, b: torch.nn.functional.silu(a) * b)
    )
    assert_close(ours, plain, atol=2e-2, rtol=1e-3)
    assert_close(ours[0], plain[0])


def test_nan_stays_nan_and_other_shapes_are_refused():
    assert elementwise.swiglu(torch.tensor([torch.nan]), torch.ones(1)).isnan()
    with pytest.raises(ValueError, match="does not fit"):
        elementwise.swiglu(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match="does not fit"):
        elementwise.rotate(torch.ones(2, 1, 4), torch.ones(1, 2, 2))
