"""Dropout. On a CPU, torch's own spends more time on its mask than a small model on its matmuls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.dropout_mask import DropoutMask, scramble


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`. Pass p = 0 when not training."""
    if p and (torch.compiler.is_compiling() or not x.is_cpu or x.dtype == torch.float64):
        x = functional.dropout(x, p)
    elif (
        p and residual is not None and (residual.shape, residual.dtype) == (x.shape, torch.float32)
    ):
        return HashedDropout.apply(x, residual, DropoutMask.draw(p))
    elif p:
        x = HashedDropout.apply(x, None, DropoutMask.draw(p)).to(x.dtype)
    return x if residual is None else residual + x


class HashedDropout(torch.autograd.Function):
    """Dropout and the residual sum in one pass. Backward makes the mask again from its seed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, dropout_mask: DropoutMask) -> Tensor:
        ctx.dropout_mask = dropout_mask
        out = torch.empty(x.shape, dtype=torch.float32)
        flat = cpu.array(x.reshape(-1))
        base = flat[:0] if residual is None else cpu.array(residual.reshape(-1))
        args = flat, base, dropout_mask.seed, dropout_mask.threshold, np.float32(dropout_mask.scale)
        cpu.run(drop, cpu.thread_count(len(flat)), 1, *args, out.view(-1).numpy())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (
            HashedDropout.apply(grad, None, ctx.dropout_mask),
            grad if ctx.needs_input_grad[1] else None,
            None,
        )


@cpu.jitable
def drop(thread, threads, _, x, residual, seed, threshold, scale, out):  # type: ignore[no-untyped-def]
    for i in range(
        np.uint64(thread * len(x) // threads), np.uint64((thread + 1) * len(x) // threads)
    ):
        kept = scramble(np.int64(i), seed) >= threshold
        value = x[i] * (scale if kept else np.float32(0))
        out[i] = residual[i] + value if len(residual) else value
