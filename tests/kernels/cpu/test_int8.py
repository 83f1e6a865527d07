import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from mtgraph.kernels.cpu import int8
from mtgraph.kernels.cpu.int8 import Int8Linear


def random_case(rows, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs) * torch.logspace(-2, 2, rows)[:, None]
    return x, torch.randn(outputs, inputs), torch.randn(outputs)


@pytest.mark.parametrize(("width", "mixed", "lanes"), [(7, 1, 1), (96, 2, 16), (512, 32, 16)])
def test_rows_are_mixed_and_rounded_to_the_nearest_level(width, mixed, lanes):
    x, gains = (tensor.numpy() for tensor in random_case(5, width, 1)[:2])
    rounded, scales = int8.rounded_rows(x, gains[0])
    across = np.kron(scipy.linalg.hadamard(mixed), np.eye(width // mixed // lanes))
    hadamard = np.kron(across, scipy.linalg.hadamard(lanes)) / (mixed * lanes) ** 0.5
    levels = (x * gains) @ hadamard / scales[:, None]
    assert np.allclose(np.abs(levels).max(1), 127)
    padded = np.pad(levels, ((0, 0), (0, rounded.shape[1] - width)))
    assert np.abs(rounded.astype(int) - int8.SHIFT - padded).max() < 0.501


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 70), (500, 128, 129)])
def test_the_product_is_that_of_the_rounded_numbers_and_ignores_the_batch(shape):
    x, weight, bias = random_case(*shape)
    linear = Int8Linear(weight, bias)
    sides = (x, linear.gains, False), (weight, 1 / linear.gains, int8.IN_PAIRS)
    parts = (int8.rounded_rows(rows.numpy(), *more) for rows, *more in sides)
    a, b = (torch.tensor((q.astype(float) - int8.SHIFT) * scales[:, None]) for q, scales in parts)
    found, exact = linear(x), x @ weight.T
    assert_close(found, (a @ b.T + bias).float(), atol=1e-4, rtol=1e-5)
    assert ((found - bias - exact).norm(dim=1) < 0.02 * exact.norm(dim=1)).all()
    assert torch.equal(linear(x[-1:]), found[-1:])
    assert torch.equal(linear(x[:, None]), found[:, None])


def test_the_largest_inputs_and_weights_do_not_overflow():
    signs = torch.tensor([[1.0] * 24, [-1.0] * 24, [1.0, -1.0] * 12])  # Too few to be mixed.
    assert_close(Int8Linear(signs, None)(signs), signs @ signs.T, atol=0, rtol=0.01)


def test_a_huge_input_with_tiny_weights_costs_no_precision():
    x, weight, _ = random_case(9, 128, 64)
    x[:, 3] *= 1000
    weight[:, 3] /= 1000
    weight[:, 4] = 0
    weight[:, 5] *= 1e-25  # As weight decay leaves a dead unit.
    exact = x @ weight.T
    assert (Int8Linear(weight, None)(x) - exact).norm() < 0.02 * exact.norm()


def test_huge_inputs_whose_sizes_are_known_cost_less_precision():
    x, weight, _ = random_case(9, 128, 64)
    x[:, 3] *= 300
    errors = [
        (Int8Linear(weight, None, sizes)(x) - x @ weight.T).norm()
        for sizes in (None, x.norm(dim=0))
    ]
    assert errors[1] < errors[0] / 5


def test_zeros_stay_zero_and_a_nan_is_not_hidden():
    x, weight, _ = random_case(2, 32, 8)
    x[0], x[1, 5] = 0, torch.nan
    found = Int8Linear(weight, None)(x)
    assert not found[0].any() and found[1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "avx2 fma", "avx2 fma avx512f avx512bw"])
def test_other_instructions_give_right_products_too(features):
    if not set(features.split()) <= int8.FEATURES:
        pytest.skip(f"This processor lacks one of {features}")
    program = f"""
import test_int8 as t
from mtgraph.kernels.cpu.bf16 import bf16_matmul
from mtgraph.kernels.cpu.matmul import matmul
assert not t.int8.HAS_VNNI and t.int8.IN_PAIRS == {bool(features)}
t.test_the_product_is_that_of_the_rounded_numbers_and_ignores_the_batch((20, 320, 70))
t.test_the_largest_inputs_and_weights_do_not_overflow()
x, w, b = t.random_case(20, 320, 70)
t.assert_close(matmul(x, w.T, b), x @ w.T + b, atol=5e-3, rtol=1e-5)
rounded = x.bfloat16().float() @ w.T.bfloat16().float()
t.assert_close(bf16_matmul(x, w.T, b), rounded + b, atol=5e-3, rtol=1e-5)
"""
    named = ",".join(f"+{feature}" for feature in features.split())
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": named}
    subprocess.run([sys.executable, "-c", program], env=env, cwd=Path(__file__).parent, check=True)
