"""Operations that torch does in many passes over their rows, each fused into one.

They are RoPE, SwiGLU, RMS norm, dropout with its residual sum, and log-softmax with its gradient.
"""

# mypy: allow-untyped-defs

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.matmul import inlined
from mtgraph.kernels.cpu.simd import exp
from mtgraph.kernels.dropout_mask import DropoutMask, scramble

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


# The gain's gradient is summed over this many rows at a time, whatever the number of threads.
GROUP = 64
vectorised = register_jitable(fastmath={"reassoc", "contract"}, **cpu.OPTIONS)


def rms_norm(x: Tensor, gain: Tensor, eps: float | None) -> Tensor:
    """As torch's, whose place the kernel takes for float32 on a CPU."""
    if not (eps and gain is not None and x.shape[1:] == gain.shape and suits(x, gain)):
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


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`. Pass p = 0 when not training."""
    if p and (not x.is_cpu or x.dtype == torch.float64):
        x = functional.dropout(x, p)
    elif p and torch.compiler.is_compiling():  # The kernel's mask, in operations that compile.
        bits = scramble(torch.arange(x.numel()).view(x.shape), torch.randint(2**31, ()))
        x = x * (bits >= int(p * 2**31)) * (1 / (1 - p))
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


def softmax(logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `Head.softmax`. logits: float32 [rows, vocabulary]. weights: [rows, 2]."""
    log_probs = torch.empty(len(logits), 3)
    weights = log_probs[:0] if weights is None else weights.float().contiguous()
    tensors = logits, logits.amax(1), labels.contiguous(), weights, log_probs
    cpu.run(_softmax, cpu.thread_count(logits.numel()), 1, *(x.numpy() for x in tensors))
    return log_probs, logits


@vectorised
def _softmax(thread, threads, _, logits, maxima, labels, weights, log_probs):
    for i in range(len(logits) * thread // threads, len(logits) * (thread + 1) // threads):
        row, highest = logits[i], maxima[i]
        of_label = row[labels[i]] - highest
        of_all = mass = np.float32(0)
        for entry in range(len(row)):
            shifted = row[entry] - highest
            row[entry] = weight = exp(shifted)
            of_all += shifted
            mass += weight
        log_probs[i, 2] = best = -np.log(mass)
        log_probs[i, 0], log_probs[i, 1] = of_label + best, of_all + best * len(row)
        if len(weights):
            of_each = weights[i, 1]
            scale = -(weights[i, 0] + np.float32(len(row)) * of_each) / mass
            for entry in range(len(row)):
                row[entry] = row[entry] * scale + of_each
            row[labels[i]] += weights[i, 0]
