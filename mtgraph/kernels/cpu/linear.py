"""Linear layers, on our own matmuls where those are faster than torch's.

torch gives float32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. The choice
goes by the processor and not by a timing, so that runs stay repeatable.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mtgraph.kernels.cpu.bf16 import HAS_BF16, bf16_matmul
from mtgraph.kernels.cpu.matmul import matmul
from mtgraph.kernels.cpu.simd import FEATURES

MIN_ROWS = 96  # Fewer do not repay transposing the weights, unless they are stored by column.
_in_bf16 = ContextVar("in_bf16", default=False)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (ours := own_matmul(rows, 1 if weight.stride(0) == 1 else MIN_ROWS)):
        return functional.linear(rows, weight, bias)
    if torch.is_grad_enabled():
        return _Linear.apply(rows, weight, bias, ours)
    return ours(rows, weight.T, bias)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, with no gradient, and on a CPU with no temporary."""
    if (ours := own_matmul(left)) and total.is_contiguous():
        ours(left, right, total, out=total)
    elif (
        total.is_cpu
        and left.dtype == right.dtype == total.dtype
        and not torch.is_autocast_enabled("cpu")
    ):
        total.addmm_(left, right)
    else:
        total += left @ right


def own_matmul(rows: Tensor, least: int = MIN_ROWS) -> Callable[..., Tensor] | None:
    """The matmul of ours that should take these rows, if any."""
    is_in_bf16 = not torch.compiler.is_compiling() and _in_bf16.get()
    if (
        torch.compiler.is_compiling()
        or not (is_in_bf16 or (is_amd_with_avx512() and rows.shape[0] >= least))
        or not (rows.is_cpu and rows.dtype == torch.float32 and rows.ndim == 2 and rows.numel())
        or torch.is_autocast_enabled("cpu")
    ):
        return None
    return bf16_matmul if is_in_bf16 else matmul


@contextmanager
def bf16_inputs(enabled: bool = True) -> Iterator[None]:
    """Let this thread's linear layers round their inputs to bf16."""
    token = _in_bf16.set(enabled)
    try:
        yield
    finally:
        _in_bf16.reset(token)


def gains_from_bf16_inputs() -> bool:
    """Only AMD's instruction has been shown to gain. Intel's fast bf16 is in its AMX units."""
    return HAS_BF16 and is_amd_with_avx512()


@cache
def is_amd_with_avx512() -> bool:
    return get_host_cpu_name().startswith("znver") and "avx512f" in FEATURES


class _Linear(torch.autograd.Function):
    """rows @ weight.T + bias and its gradients, by `matmul`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, matmul: Any) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.matmul = matmul
        return matmul(rows, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            ctx.matmul(grad, weight) if needs[0] else None,
            ctx.matmul(grad.T, rows) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
        )
