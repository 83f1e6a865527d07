"""RMS norm in one pass. On a CPU, torch's own is six operations, and twice that for a gradient."""

# mypy: allow-untyped-defs
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mtgraph.kernels.cpu import threads as cpu

# The gain's gradient is summed over this many rows at a time, whatever the number of threads.
GROUP = 64
vectorised = register_jitable(fastmath={"reassoc", "contract"}, **cpu.OPTIONS)


def rms_norm(x: Tensor, gain: Tensor, eps: float | None) -> Tensor:
    """As torch's, whose place the kernel takes for float32 on a CPU."""
    is_fused = (
        x.is_cpu
        and x.ndim == 2
        and eps
        and gain is not None
        and x.dtype == gain.dtype == torch.float32
    )
    if torch.compiler.is_compiling() or not is_fused or x.shape[1:] != gain.shape:
        return functional.rms_norm(x, x.shape[-1:] if gain is None else gain.shape, gain, eps)
    if torch.is_grad_enabled():
        return NumbaRMSNorm.apply(x.contiguous(), gain, eps)
    return torch.from_numpy(normalised(cpu.shared(x.contiguous()), cpu.shared(gain), eps)[0])


def normalised(x: np.ndarray, gain: np.ndarray, eps: Any) -> tuple[np.ndarray, np.ndarray]:
    """The normalised rows, and the factor that each was scaled by."""
    out, scales = np.empty_like(x), np.empty(len(x), np.float32)
    cpu.run(normalise, cpu.thread_count(x.size), 1, x, gain, scales, out, np.float32(eps))
    return out, scales


class NumbaRMSNorm(torch.autograd.Function):
    """The autograd function of the kernel. x: [rows, dim]. gain: [dim]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, scales = map(torch.from_numpy, normalised(cpu.array(x), cpu.array(gain), eps))
        ctx.save_for_backward(x, gain, scales)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scales = ctx.saved_tensors
        dx, dgains = torch.empty_like(x), x.new_zeros(-(-len(x) // GROUP), len(gain))
        arrays = map(cpu.array, (x, gain, scales, grad.contiguous(), dx, dgains))
        cpu.run(differentiate, cpu.thread_count(x.numel()), 1, *arrays)
        return dx, torch.from_numpy(dgains.numpy().sum(0)), None


@vectorised
def normalise(thread, threads, _, x, gain, scales, out, eps):
    for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
        row, result, squares = x[i], out[i], np.float32(0)
        for j in range(len(row)):
            squares += row[j] * row[j]
        scales[i] = scale = np.float32(1) / np.sqrt(squares / np.float32(len(row)) + eps)
        for j in range(len(row)):
            result[j] = row[j] * scale * gain[j]


@vectorised
def differentiate(thread, threads, _, x, gain, scales, grad, dx, dgains):
    for group in range(thread * len(dgains) // threads, (thread + 1) * len(dgains) // threads):
        dgain = dgains[group]
        for i in range(group * GROUP, min(len(x), (group + 1) * GROUP)):
            row, incoming, result, scale = x[i], grad[i], dx[i], scales[i]
            along = np.float32(0)  # The part of the gradient that lies along the row cancels.
            for j in range(len(row)):
                along += incoming[j] * gain[j] * row[j]
            along *= scale * scale / np.float32(len(row))
            for j in range(len(row)):
                result[j] = (incoming[j] * gain[j] - row[j] * along) * scale
                dgain[j] += incoming[j] * row[j] * scale
