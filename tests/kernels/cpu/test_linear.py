from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from mtgraph.kernels.cpu import linear, threads
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.kernels.cpu.matmul import matmul, multiply
from mtgraph.model import loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_our_product_and_torchs(function, inputs):
    """The output and the gradients of each. Fails unless ours ran in the first alone."""
    results = []
    for is_amd in (True, False):
        with (
            mock.patch.object(linear, "is_amd_with_avx512", return_value=is_amd),
            mock.patch.object(threads, "run", wraps=threads.run) as run,
        ):
            output = function()
            results.append([output, *torch.autograd.grad(output.square().mean(), inputs)])
        assert any(call.args[0] is multiply for call in run.call_args_list) == is_amd
    return results


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 300, 64), (13, 129, 200), (2051, 17, 65)])
@pytest.mark.parametrize("count", [1, 3])
def test_the_product_of_any_layout_equals_torchs(shape, count, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda _: count)
    monkeypatch.setattr(threads.numba, "set_num_threads", lambda _: None)
    rows, depth, width = shape
    a, b, c = torch.randn(rows, depth), torch.randn(depth, width), torch.randn(rows, width)
    exact, ours = (a.double() @ b.double()).float(), matmul(a, b)
    assert_close(ours, exact, atol=1e-4, rtol=1e-5)
    assert torch.equal(matmul(a.T.contiguous().T, b.T.contiguous().T), ours)
    assert torch.equal(matmul(a[-1:], b), ours[-1:])
    assert_close(matmul(a, b, c[0]), exact + c[0], atol=1e-4, rtol=1e-5)
    expected = exact + c
    matmul(a, b, c, out=c)
    assert_close(c, expected, atol=1e-4, rtol=1e-5)
    with pytest.raises(ValueError, match="does not fit"):
        matmul(a, torch.ones(depth + 1, 2))


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 24), (200, 70), (7, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_projection_equals_the_plain_product(inputs, outputs, is_transposed):
    projection = Projection(inputs, outputs, bias=is_transposed)
    for weight in projection.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    rows = torch.randn(inputs, 257).T if is_transposed else torch.randn(257, inputs)
    rows.requires_grad_()
    fast, plain = by_our_product_and_torchs(
        lambda: projection(rows).relu_(), [rows, *projection.parameters()]
    )
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)


def test_the_loss_equals_that_of_plain_products(monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 256)
    states, matrix = torch.randn(600, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    labels = torch.randint(50, [600])
    fast, plain = by_our_product_and_torchs(
        lambda: loss.projected_loss(states, matrix, labels, 0.1).total / 600, [states, matrix]
    )
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)


def test_autocast_still_lowers_the_precision(monkeypatch):
    monkeypatch.setattr(linear, "is_amd_with_avx512", lambda: True)
    with torch.autocast("cpu", torch.bfloat16):
        assert Projection(8, 8)(torch.randn(300, 8)).dtype == torch.bfloat16
