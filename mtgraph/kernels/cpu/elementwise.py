"""RoPE and SwiGLU in one pass each, for float32. In torch they are seven operations and two."""

# mypy: allow-untyped-defs
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.matmul import inlined
from mtgraph.kernels.cpu.simd import exp

ONE = np.float32(1)


def suits(*tensors: Tensor) -> bool:
    is_plain = all(x.is_cpu and x.dtype is torch.float32 for x in tensors)
    return is_plain and not torch.compiler.is_compiling()


def rotate(x: Tensor, rotation: Tensor, direction: float = 1.0) -> Tensor:
    """x: [tokens, heads, head size]. rotation: [tokens, 2, head size / 2], cosines and sines."""
    if rotation.shape != (len(x), 2, x.shape[2] / 2):  # The kernel would read outside it.
        raise ValueError(f"A rotation of {list(rotation.shape)} does not fit {list(x.shape)}.")
    if x.requires_grad and torch.is_grad_enabled():
        return _Rotate.apply(x, rotation, direction)
    out = np.empty(x.shape, np.float32)
    arguments = cpu.array(x), cpu.array(rotation), np.float32(direction), out
    cpu.run(_rotate, cpu.thread_count(out.size), 1, *arguments)
    return torch.from_numpy(out)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two of one shape."""
    if gate.shape != up.shape:
        raise ValueError(f"A gate of {list(gate.shape)} does not fit {list(up.shape)}.")
    if torch.is_grad_enabled():
        return _SwiGLU.apply(gate, up)
    out = np.empty(gate.shape, np.float32)
    cpu.run(_swiglu, cpu.thread_count(out.size), 1, _flat(gate), _flat(up), out.reshape(-1))
    return torch.from_numpy(out)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Tensor, direction: float) -> Tensor:
        ctx.rotation, ctx.direction = rotation, direction
        return rotate(x, rotation, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rotate(grad, ctx.rotation, -ctx.direction), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        arrays = map(_flat, (*ctx.saved_tensors, grad, *grads))
        cpu.run(_swiglu_gradients, cpu.thread_count(grad.numel()), 1, *arrays)
        return grads


def _flat(x: Tensor) -> np.ndarray:
    return cpu.shared(x.contiguous()).reshape(-1)


@cpu.jitable
def _rotate(thread, threads, _, x, rotation, direction, out):
    half = rotation.shape[2]
    for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
        cos, sin = rotation[i, 0], rotation[i, 1]
        for head in range(x.shape[1]):
            row, result = x[i, head], out[i, head]
            for j in range(np.uint64(half)):
                k, turn = j + np.uint64(half), sin[j] * direction
                first, second = row[j], row[k]
                result[j], result[k] = (
                    first * cos[j] - second * turn,
                    second * cos[j] + first * turn,
                )


@inlined
def _share(thread, threads, x):
    return range(np.uint64(thread * len(x) // threads), np.uint64((thread + 1) * len(x) // threads))


@inlined
def _sigmoid(x):
    small = exp(-abs(x))
    return (small if x < 0 else ONE) / (ONE + small)


@cpu.jitable
def _swiglu(thread, threads, _, gate, up, out):
    for i in _share(thread, threads, out):
        out[i] = gate[i] * _sigmoid(gate[i]) * up[i]


@cpu.jitable
def _swiglu_gradients(thread, threads, _, gate, up, grad, dgate, dup):
    for i in _share(thread, threads, grad):
        x, share = gate[i], _sigmoid(gate[i])
        dup[i] = grad[i] * x * share
        dgate[i] = grad[i] * up[i] * share * (ONE + x * (ONE - share))
