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
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        nn.init.xavier_uniform_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        if self.training and prefers_onednn(input):
            return _Linear.apply(input, self.weight)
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
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        count, rows = len(rows), padded(rows)
        ctx.save_for_backward(rows, weight)
        # Unlike a slice, this is no view, so it may be changed in place.
        return onednn_product(rows, weight.T).resize_(count, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        count, grad = len(grad), padded(grad)
        return onednn_product(grad, weight)[:count], onednn_product(grad.T, rows)
