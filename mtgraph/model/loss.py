"""The output projection and the label-smoothed loss in one, so the full logits never exist."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtgraph.kernels.cpu.linear import own_product
from mtgraph.kernels.cpu.loss import loss_and_gradient

# Logits held at once: a CPU wants them to stay in its cache, a GPU wants few, large launches.
CPU_CHUNK = 2**21
GPU_CHUNK = 2**26
MIN_CHUNK_ROWS = 256


class Loss(NamedTuple):
    """Sums over the target tokens. `correct` is counted only where no gradient is taken."""

    total: Tensor
    nll: Tensor
    correct: Tensor


def projected_loss(
    states: Tensor, matrix: Tensor, labels: Tensor, smoothing: float, bias: Tensor | None = None
) -> Loss:
    """states: [tokens, dim]. matrix: [vocabulary, dim]. labels: [tokens]. bias: [vocabulary].

    The label gets 1 - smoothing, and the rest is spread evenly over the other entries. So with
    others = smoothing / (vocabulary - 1) and surplus = 1 - smoothing - others, a token's loss is
    -surplus * log p[label] - others * sum(log p).
    """
    learn = torch.is_grad_enabled()
    return Loss(*_ProjectedLoss.apply(states, matrix, bias, labels, smoothing, learn))


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(MIN_CHUNK_ROWS, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // vocabulary)


class _ProjectedLoss(torch.autograd.Function):
    """The loss as an autograd function. Forward takes the gradients too, a chunk at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        learn: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        others = smoothing / (len(matrix) - 1)
        surplus = 1 - smoothing - others
        sums = states.new_zeros(2, dtype=torch.promote_types(matrix.dtype, torch.float32))
        correct = sums.new_zeros(())
        states_grad = torch.empty_like(states)
        # A frozen matrix spares one of the three products.
        matrix_grad = matrix.new_zeros(matrix.shape) if learn and matrix.requires_grad else None
        bias_grad = None if bias is None else torch.zeros_like(bias)
        size = chunk_rows(len(matrix), states.device)
        ours = own_product(states)
        product: Callable[..., Tensor] = ours or torch.mm
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            logits = product(states[rows], matrix.T)
            if bias is not None:
                logits += bias
            if not learn:
                correct += (logits.argmax(1) == labels[rows]).sum()
            is_fused = logits.is_cpu and logits.dtype == torch.float32
            chunk_sums, grad = (loss_and_gradient if is_fused else _plain)(
                logits, labels[rows], others, surplus
            )
            sums += chunk_sums
            if learn:
                states_grad[rows] = product(grad, matrix)
                if matrix_grad is not None and ours:
                    ours(grad.T, states[rows], matrix_grad, out=matrix_grad)
                elif matrix_grad is not None and is_fused:
                    matrix_grad.addmm_(grad.T, states[rows])  # Spares a copy of the whole matrix.
                elif matrix_grad is not None:
                    matrix_grad += product(grad.T, states[rows])
                if bias_grad is not None:
                    bias_grad += grad.sum(0)
        nll, spread = sums.unbind()
        ctx.save_for_backward(states_grad, matrix_grad, bias_grad)
        ctx.mark_non_differentiable(nll, correct)
        return surplus * nll + others * spread, nll, correct

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if grad is None else grad * scale for grad in ctx.saved_tensors)
        return *grads, None, None, None


def _plain(logits: Tensor, labels: Tensor, others: float, surplus: float) -> tuple[Tensor, Tensor]:
    """The sums of -log p over the labels and over all entries, and the gradient of the logits."""
    log_probs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    sums = -torch.stack([log_probs.gather(1, labels[:, None]).sum(), log_probs.sum()])
    grad = log_probs.exp_().sub_(others)
    return sums, grad.scatter_(1, labels[:, None], grad.gather(1, labels[:, None]) - surplus)
