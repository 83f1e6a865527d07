import pytest
import torch
from torch.testing import assert_close

from mtgraph.kernels.cpu import linear as products
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.model import loss

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="This torch has no oneDNN"
)


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "is_amd_with_avx512", lambda: True)
    torch.manual_seed(0)


def with_and_without_onednn(function, inputs):
    """The output and the gradients of each. Fails unless oneDNN ran in the first alone."""
    results = []
    for enabled in (True, False):
        with (
            torch.backends.mkldnn.flags(enabled, allow_tf32=None),
            torch.profiler.profile() as profile,
        ):
            output = function()
            results.append([output, *torch.autograd.grad(output.square().mean(), inputs)])
        assert any("_linear_pointwise" in event.name for event in profile.events()) == enabled
    return results


@pytest.mark.parametrize("count", [256, 257, 1000])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 24), (24, 8), (7, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_projection_equals_the_plain_product(count, inputs, outputs, is_transposed):
    projection = Projection(inputs, outputs, bias=is_transposed)
    for weight in projection.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    rows = torch.randn(inputs, count).T if is_transposed else torch.randn(count, inputs)
    rows.requires_grad_()
    fast, plain = with_and_without_onednn(
        lambda: projection(rows).relu_(), [rows, *projection.parameters()]
    )
    assert_close(fast, plain)


def test_the_loss_equals_that_of_plain_products(monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 256)
    states, matrix = torch.randn(600, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    labels = torch.randint(50, [600])
    fast, plain = with_and_without_onednn(
        lambda: loss.projected_loss(states, matrix, labels, 0.1).total / 600, [states, matrix]
    )
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)


def test_padding_is_slight_and_leaves_few_shapes():
    sizes = {count: len(products.padded(torch.empty(count, 1))) for count in range(1024, 2049)}
    assert all(count <= size <= count * 17 / 16 for count, size in sizes.items())
    assert len(set(sizes.values())) == 17


def test_autocast_still_lowers_the_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert Projection(8, 8)(torch.randn(300, 8)).dtype == torch.bfloat16
