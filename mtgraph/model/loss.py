"""The output projection and the label-smoothed loss in one, so the full logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        dtype = torch.promote_types(matrix.dtype, torch.float32)
        nll, spread, correct = (states.new_zeros((), dtype=dtype) for _ in range(3))
        states_grad, matrix_grad = torch.empty_like(states), torch.zeros_like(matrix)
        size = chunk_rows(len(matrix), states.device)
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            chunk, label = states[rows], labels[rows, None]
            log_probs = (chunk @ matrix.T).log_softmax(1, dtype=dtype)
            nll -= log_probs.gather(1, label).sum()
            spread -= log_probs.sum()
            if learn:
                grad = log_probs.exp_().sub_(others)
                grad.scatter_(1, label, grad.gather(1, label) - surplus)
                states_grad[rows] = grad @ matrix
                matrix_grad += grad.T @ chunk
            else:
                correct += (log_probs.argmax(1, keepdim=True) == label).sum()
        ctx.save_for_backward(states_grad, matrix_grad)
        ctx.mark_non_differentiable(nll, correct)
        return surplus * nll + others * spread, nll, correct

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, matrix_grad = ctx.saved_tensors
        return states_grad * scale, matrix_grad * scale, None, None, None
