"""Projections that keep no copy of their matrix between the forward and the backward pass.

torch would keep each matrix as it was cast for the matmul. Over all layers that is a whole copy of
the model, which is what sharding and frozen weights in half precision are there to avoid.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.kernels.cpu.linear import linear
from mtgraph.model.layers import Projection
from mtgraph.model.tensor_files import Weights
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import empty


class CastProjection(Projection):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(kind := input.device.type):
            input = input.to(torch.get_autocast_dtype(kind))
        return _Linear.apply(input, self.weight, self.bias)


def keep_frozen_half(network: Transformer, weights: Weights) -> None:
    """Leave room in half precision for each frozen matrix that has it among `weights`."""
    for name, module in _projections(network).items():
        stored = weights.get(f"{name}.weight", module.weight)
        if stored.dtype.itemsize == 2 and module.weight.is_meta and not module.weight.requires_grad:
            empty(module.weight, "meta", stored.dtype)
            module.__class__, network.has_fixed_weights = CastProjection, False


def cast_at_each_use(network: Transformer) -> None:
    for module in _projections(network).values():
        module.__class__ = CastProjection


def _projections(network: Transformer) -> dict[str, Projection]:
    """Without a user's subclasses, whose `forward` must stay."""
    found = ((name, m) for name, m in network.named_modules() if isinstance(m, Projection))
    return {name: m for name, m in found if type(m).__module__.startswith("mtgraph.")}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return linear(rows, weight.to(rows.dtype), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        flat = grad.reshape(-1, len(weight))
        return (
            linear(grad, weight.to(grad.dtype).T, None) if needs[0] else None,
            linear(flat.T, rows.reshape(-1, weight.shape[1]).T, None) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
        )
