from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from mtgraph.accelerate import FastHead
from mtgraph.accelerate import FastProjection as Projection
from mtgraph.kernels.cpu import linear, threads
from mtgraph.kernels.cpu.bf16 import bf16_matmul
from mtgraph.kernels.cpu.linear import bf16_inputs
from mtgraph.kernels.cpu.matmul import matmul, multiply
from mtgraph.model import log_probs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_bf16(x):
    return x.bfloat16().float()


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
@pytest.mark.parametrize(("matmul", "rounded"), [(matmul, torch.clone), (bf16_matmul, in_bf16)])
def test_the_product_of_any_layout_equals_torchs(shape, count, matmul, rounded, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda _: count)
    monkeypatch.setattr(threads.numba, "set_num_threads", lambda _: None)
    rows, depth, width = shape
    a, b, c = torch.randn(rows, depth), torch.randn(depth, width), torch.randn(rows, width)
    exact, ours = (rounded(a).double() @ rounded(b).double()).float(), matmul(a, b)
    assert_close(ours, exact, atol=1e-4, rtol=1e-5)
    assert torch.equal(matmul(a.T.contiguous().T, b.T.contiguous().T), ours)
    assert torch.equal(matmul(a.repeat_interleave(2, 1)[:, ::2], b.repeat(1, 2)[:, :width]), ours)
    assert torch.equal(matmul(a[-1:], b), ours[-1:])
    assert_close(matmul(a, b, c[0]), exact + c[0], atol=1e-4, rtol=1e-5)
    expected = exact + c
    matmul(a, b, c, out=c)
    assert_close(c, expected, atol=1e-4, rtol=1e-5)
    with pytest.raises(ValueError, match="does not fit"):
        matmul(a, torch.ones(depth + 1, 2))


def test_bf16_rounds_ties_to_even_and_keeps_what_is_not_finite():
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7F800001]
    x = torch.tensor(bits, dtype=torch.int32).view(torch.float32)[:, None]
    x = torch.cat([x, -x])
    assert_close(bf16_matmul(x, torch.ones(1, 1)), in_bf16(x), atol=0, rtol=0, equal_nan=True)


def test_with_bf16_inputs_a_projection_rounds_those_of_all_three_products():
    projection, rows = Projection(33, 70, bias=True), torch.randn(9, 33, requires_grad=True)
    (weight, bias), grad = projection.parameters(), torch.randn(9, 70)
    with bf16_inputs():
        output = projection(rows)
    x, w, g = map(in_bf16, (rows, weight, grad))
    assert_close(
        [output, *torch.autograd.grad(output, [rows, weight, bias], grad)],
        [x @ w.T + bias, g @ w, g.T @ x, grad.sum(0)],
    )
    assert_close(projection(rows), rows @ weight.T + bias)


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
    monkeypatch.setattr(log_probs, "chunk_rows", lambda *_: 256)
    states, matrix = torch.randn(600, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    labels, weights = torch.randint(50, [600]), torch.tensor([[-0.9, -0.002]] * 600) / 600

    def loss():
        return FastHead().weighted_sum((states, matrix, None), labels, weights)[0]

    fast, plain = by_our_product_and_torchs(loss, [states, matrix])
    assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    with bf16_inputs():
        mean = loss()
    rounded = [mean, *torch.autograd.grad(mean.square(), [states, matrix])]
    errors = [(a - b).norm() / b.norm() for a, b in zip(rounded, plain, strict=True)]
    assert 1e-4 < max(errors) < 1e-2


def test_autocast_still_lowers_the_precision(monkeypatch):
    monkeypatch.setattr(linear, "is_amd_with_avx512", lambda: True)
    with torch.autocast("cpu", torch.bfloat16):
        assert Projection(8, 8)(torch.randn(300, 8)).dtype == torch.bfloat16
