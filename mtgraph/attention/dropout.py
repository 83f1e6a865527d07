"""Dropout."""

from torch import Tensor
from torch.nn import functional


def dropout(x: Tensor, p: float, residual: Tensor | None = None) -> Tensor:
    """`residual + dropout(x)`. Pass p = 0 when not training."""
    dropped = functional.dropout(x, p) if p else x
    return dropped if residual is None else residual + dropped
