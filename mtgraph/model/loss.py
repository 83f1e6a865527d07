"""The output projection and the label-smoothed loss in one, so the full logits never exist."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.linear import onednn_product, prefers_onednn
from mtgraph.kernels.cpu.simd import exp

# Logits held at once: a CPU wants them to stay in its cache, a GPU wants few, large launches.
CPU_CHUNK = 2**21
GPU_CHUNK = 2**26
MIN_CHUNK_ROWS = 256


class Loss(NamedTuple):
    """Sums over the target tokens. `correct` is counted only where no gradient is taken."""

    total: Tensor
    nll: Tensor
    correct: Tensor


def projected_loss(states: Tensor, matrix: Tensor, labels: Tensor, smoothing: float) -> Loss:
    """states: [tokens, dim]. matrix: [vocabulary, dim]. labels: [tokens].

    The label gets 1 - smoothing, and the rest is spread evenly over the other entries.
    """
    return Loss(*_ProjectedLoss.apply(states, matrix, labels, smoothing, torch.is_grad_enabled()))


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(MIN_CHUNK_ROWS, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // vocabulary)


class _ProjectedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand; backward only scales it."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, matrix: Tensor, labels: Tensor, smoothing: float, learn: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        others = smoothing / (len(matrix) - 1)
        surplus = 1 - smoothing - others
        sums = states.new_zeros(2, dtype=torch.promote_types(matrix.dtype, torch.float32))
        correct = sums.new_zeros(())
        states_grad, matrix_grad = torch.empty_like(states), torch.zeros_like(matrix)
        size = chunk_rows(len(matrix), states.device)
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            # Only whole chunks, as they all have one shape.
            is_whole = learn and start + size <= len(states)
            product = onednn_product if is_whole and prefers_onednn(states) else torch.mm
            logits = product(states[rows], matrix.T)
            if not learn:
                correct += (logits.argmax(1) == labels[rows]).sum()
            is_fused = logits.is_cpu and logits.dtype == torch.float32
            chunk_sums, grad = (_fused if is_fused else _plain)(
                logits, labels[rows], others, surplus
            )
            sums += chunk_sums
            if learn:
                states_grad[rows] = product(grad, matrix)
                matrix_grad += product(grad.T, states[rows])
        nll, spread = sums.unbind()
        ctx.save_for_backward(states_grad, matrix_grad)
        ctx.mark_non_differentiable(nll, correct)
        return surplus * nll + others * spread, nll, correct

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, matrix_grad = ctx.saved_tensors
        return states_grad * scale, matrix_grad * scale, None, None, None


def _plain(logits: Tensor, labels: Tensor, others: float, surplus: float) -> tuple[Tensor, Tensor]:
    """The sums of -log p over the labels and over all entries, and the gradient of the logits."""
    log_probs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    sums = -torch.stack([log_probs.gather(1, labels[:, None]).sum(), log_probs.sum()])
    grad = log_probs.exp_().sub_(others)
    return sums, grad.scatter_(1, labels[:, None], grad.gather(1, labels[:, None]) - surplus)


def _fused(logits: Tensor, labels: Tensor, others: float, surplus: float) -> tuple[Tensor, Tensor]:
    """`_plain` in two passes over each row, which becomes its own gradient."""
    sums = torch.empty(len(logits), 2)
    arrays = (tensor.numpy() for tensor in (logits, logits.amax(1), labels.contiguous(), sums))
    weights = np.float32(others), np.float32(surplus)
    cpu.run(_rows_to_gradients, cpu.thread_count(logits.numel()), 1, *arrays, *weights)
    return sums.sum(0), logits


@register_jitable(fastmath={"reassoc", "contract"}, **cpu.OPTIONS)
def _rows_to_gradients(
    thread: int,
    threads: int,
    _vector: Any,
    logits: np.ndarray,
    maxima: np.ndarray,
    labels: np.ndarray,
    sums: np.ndarray,
    others: np.float32,
    surplus: np.float32,
) -> None:
    for index in range(len(logits) * thread // threads, len(logits) * (thread + 1) // threads):
        row, highest = logits[index], maxima[index]
        of_label = row[labels[index]] - highest
        of_all = mass = np.float32(0)
        for entry in range(len(row)):
            shifted = row[entry] - highest
            weight = exp(shifted)
            row[entry] = weight
            of_all += shifted
            mass += weight
        sums[index, 0] = np.log(mass) - of_label
        sums[index, 1] = np.log(mass) * len(row) - of_all
        scale = np.float32(1) / mass
        for entry in range(len(row)):
            row[entry] = row[entry] * scale - others
        row[labels[index]] -= surplus
