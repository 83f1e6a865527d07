"""The matrix products of training, by oneDNN where that is faster than torch's default.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. The choice
goes by the processor and not by a timing, so that runs stay repeatable.
"""

from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor, nn

MIN_ROWS = 256  # With fewer, oneDNN's cost for each call outweighs its speed.
SIZES_PER_DOUBLING = 16


class Projection(nn.Linear):
    """A linear layer with Xavier initialisation, on the faster of torch's two CPU libraries."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.weight)
        if bias:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        if self.training and prefers_onednn(input):
            product = _Linear.apply(input, self.weight)
            return product if self.bias is None else product.add_(self.bias)
        return super().forward(input)


def prefers_onednn(rows: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and rows.is_cpu
        and rows.dtype == torch.float32
        and len(rows) >= MIN_ROWS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and is_amd_with_avx512()
    )


@cache
def is_amd_with_avx512() -> bool:
    return (
        get_host_cpu_name().startswith("znver")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def padded(rows: Tensor) -> Tensor:
    """With rows of zeros up to one of a few sizes, since oneDNN compiles code for each shape."""
    unit = max(1, 2 ** (len(rows).bit_length() - 1) // SIZES_PER_DOUBLING)
    missing = -len(rows) % unit
    if missing:
        rows = torch.cat([rows, rows.new_zeros(missing, rows.shape[1])])
    return rows.contiguous()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, with no gradient."""
    if left.is_contiguous() or len(left) <= right.shape[1]:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    # A transposed left side gets copied, so let it be the smaller one.
    return onednn_product(right.T, left.T).T


class _Linear(torch.autograd.Function):
    """rows @ weight.T and its gradients, by oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        count, rows = len(rows), padded(rows)
        ctx.save_for_backward(rows, weight)
        # Unlike a slice, this is no view, so it may be changed in place.
        return onednn_product(rows, weight.T).resize_(count, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        count, grad = len(grad), padded(grad)
        weight_grad = onednn_product(grad.T, rows) if ctx.needs_input_grad[1] else None
        return onednn_product(grad, weight)[:count], weight_grad
