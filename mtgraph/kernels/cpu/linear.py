"""Linear layers, on our own matrix products where those are faster than torch's.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. The choice
goes by the processor and not by a timing, so that runs stay repeatable.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mtgraph.kernels.cpu.bf16 import HAS_BF16, bf16_matmul
from mtgraph.kernels.cpu.matmul import matmul
from mtgraph.kernels.cpu.simd import FEATURES

MIN_ROWS = 96  # Fewer do not repay the copy that our product makes of the weights.
_in_bf16 = ContextVar("in_bf16", default=False)


class Projection(nn.Linear):
    """A linear layer with Xavier initialisation."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.weight)
        if bias:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        return linear(input, self.weight, self.bias)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if product := own_product(rows):
        return _Linear.apply(rows, weight, bias, product)
    return functional.linear(rows, weight, bias)


def own_product(rows: Tensor) -> Callable[..., Tensor] | None:
    """The product of ours that should take these rows, if any."""
    if (
        torch.compiler.is_compiling()
        or not (rows.is_cpu and rows.dtype == torch.float32 and rows.ndim == 2 and rows.numel())
        or torch.is_autocast_enabled("cpu")
    ):
        return None
    if _in_bf16.get():
        return bf16_matmul
    return matmul if is_amd_with_avx512() and len(rows) >= MIN_ROWS else None


@contextmanager
def bf16_factors(enabled: bool = True) -> Iterator[None]:
    """Let this thread's linear layers round their factors to bf16."""
    token = _in_bf16.set(enabled)
    try:
        yield
    finally:
        _in_bf16.reset(token)


def gains_from_bf16_factors() -> bool:
    """Only AMD's instruction has been shown to gain. Intel's fast bf16 is in its AMX units."""
    return HAS_BF16 and is_amd_with_avx512()


@cache
def is_amd_with_avx512() -> bool:
    return get_host_cpu_name().startswith("znver") and "avx512f" in FEATURES


class _Linear(torch.autograd.Function):
    """rows @ weight.T + bias and its gradients, by `product`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, product: Any
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.product = product
        return product(rows, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            ctx.product(grad, weight) if needs[0] else None,
            ctx.product(grad.T, rows) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
        )
