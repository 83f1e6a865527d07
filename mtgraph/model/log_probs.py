"""From the decoder's states to log-probabilities, in chunks, so that all logits never exist."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Logits held at once: a CPU wants them to stay in its cache, a GPU wants few, large launches.
CPU_CHUNK, GPU_CHUNK, MIN_CHUNK_ROWS = 2**21, 2**26, 256
# The columns of `Head.log_probs`: that of the label, the sum of all, and the highest.
LABEL, SUM, BEST = range(3)

# States [tokens, dim], the output matrix [vocabulary, dim] and its bias [vocabulary].
Inputs = tuple[Tensor, Tensor, Tensor | None]


class Head(nn.Module):
    """The output projection and its softmax. It is given its matrix, which is usually shared."""

    def __init__(self, cap: float = 0.0) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, states: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """The logits: [tokens, vocabulary]."""
        logits = self.linear(states, matrix, bias)
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def log_probs(self, inputs: Inputs, labels: Tensor) -> Tensor:
        """[tokens, 3], with a gradient for LABEL and SUM. Backward computes the logits again."""
        return _LogProbs.apply(self, labels, *inputs)

    def weighted_sum(
        self, inputs: Inputs, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(log_probs[:, :2] * weights).sum(), and without a gradient the labels' log_probs.

        Weights that are known beforehand spare the second computation of the logits.
        """
        return _WeightedSum.apply(self, labels, weights, *inputs)

    def in_chunks(
        self, inputs: Inputs, labels: Tensor, weights: Tensor | None, needs: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The log_probs, and the gradient of their weighted sum for each input that `needs` it."""
        states, matrix, bias = inputs
        grads = [
            torch.zeros_like(x) if x is not None and need else None
            for x, need in zip(inputs, needs, strict=True)
        ]
        size, log_probs = chunk_rows(len(matrix), states.device), []
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            logits = self(states[rows], matrix, bias)
            slopes = 1 - (logits / self.cap).square() if self.cap and any(needs) else None
            own, grad = self.softmax(
                logits, labels[rows], None if weights is None else weights[rows]
            )
            log_probs.append(own)
            if slopes is not None:
                grad *= slopes
            if grads[0] is not None:
                self.add_matmul(grads[0][rows], grad, matrix)
            if grads[1] is not None:
                self.add_matmul(grads[1], grad.T, states[rows])
            if grads[2] is not None:
                grads[2] += grad.sum(0)
        return torch.cat(log_probs), grads

    def softmax(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The log_probs, and given `weights` the logits' gradient, which then replaces BEST."""
        every = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        columns = [every.gather(1, labels[:, None])[:, 0], every.sum(1)]
        if weights is None:
            return torch.stack([*columns, every.amax(1)], 1), every
        of_label, of_each = weights[:, :1], weights[:, 1:]
        grad = every.exp_().mul_(-of_label - logits.shape[1] * of_each).add_(of_each)
        grad.scatter_(1, labels[:, None], grad.gather(1, labels[:, None]) + of_label)
        return torch.stack(columns, 1), grad

    def linear(self, states: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(states, matrix, bias)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        total += left @ right


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    return max(MIN_CHUNK_ROWS, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) // vocabulary)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, labels: Tensor, *inputs: Any) -> Tensor:
        kind = labels.device.type
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.head = head
        ctx.save_for_backward(labels, *inputs)
        return head.in_chunks(inputs, labels, None, [False] * 3)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        labels, *inputs = ctx.saved_tensors
        with torch.autocast(*ctx.autocast):
            _, grads = ctx.head.in_chunks(inputs, labels, grad[:, :BEST], ctx.needs_input_grad[2:])
        return None, None, *grads


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, labels: Tensor, weights: Tensor, *inputs: Any) -> Any:
        log_probs, grads = head.in_chunks(inputs, labels, weights, ctx.needs_input_grad[3:])
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(of_labels := log_probs[:, LABEL])
        return (log_probs[:, :BEST] * weights).sum(), of_labels

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(x if x is None else x * scale for x in ctx.saved_tensors)
