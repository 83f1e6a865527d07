"""Linear layers, on our own matrix product where that is faster than torch's.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. The choice
goes by the processor and not by a timing, so that runs stay repeatable.
"""

from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mtgraph.kernels.cpu.matmul import matmul
from mtgraph.kernels.cpu.simd import FEATURES

MIN_ROWS = 96  # Fewer do not repay the copy that our product makes of the weights.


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
    return (_Linear.apply if prefers_matmul(rows) else functional.linear)(rows, weight, bias)


def prefers_matmul(rows: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and is_amd_with_avx512()
        and rows.is_cpu
        and rows.dtype == torch.float32
        and rows.ndim == 2
        and len(rows) >= MIN_ROWS
        and not torch.is_autocast_enabled("cpu")
    )


@cache
def is_amd_with_avx512() -> bool:
    return get_host_cpu_name().startswith("znver") and "avx512f" in FEATURES


class _Linear(torch.autograd.Function):
    """rows @ weight.T + bias and its gradients, by `matmul`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return matmul(rows, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(grad, weight) if needs[0] else None,
            matmul(grad.T, rows) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
