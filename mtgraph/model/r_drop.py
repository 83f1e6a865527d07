"""R-Drop (Liang et al. 2021): two dropout masks should give the same prediction."""

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from mtgraph.model.loss import Loss, chunk_rows, projected_loss


def r_drop_loss(
    passes: list[Tensor],
    matrix: Tensor,
    labels: Tensor,
    smoothing: float,
    weight: float,
    bias: Tensor | None = None,
) -> Loss:
    """passes: two of [tokens, dim]. Their mean loss, plus `weight` times the mean of both KLs."""
    both = projected_loss(torch.cat(passes), matrix, labels.repeat(2), smoothing, bias)
    chunks = (states.split(chunk_rows(len(matrix), matrix.device)) for states in passes)
    divergence = sum(
        checkpoint(_divergence, first, second, matrix, bias, use_reentrant=False)
        for first, second in zip(*chunks, strict=True)
    )
    return Loss(both.total / 2 + weight * divergence, both.nll / 2, both.correct / 2)


def _divergence(first: Tensor, second: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """(KL(p, q) + KL(q, p)) / 2. The normalisers cancel, since p - q sums to zero."""
    a, b = (linear(states, matrix, bias).float() for states in (first, second))
    return ((a.softmax(1) - b.softmax(1)) * (a - b)).sum() / 2
