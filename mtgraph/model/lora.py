"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + scale * B A, and only A and B learn."""

from functools import partial

import torch
from torch import Tensor, nn

from mtgraph.model.tensor_files import LazyTensor, Rows, Weights

DOWN, UP = ".lora_a", ".lora_b"


def add_adapter(linear: nn.Linear, rank: int, scale: float) -> None:
    """A: [rank, inputs]. B: [outputs, rank], which starts at zero and so changes nothing."""
    bound = linear.in_features**-0.5
    linear.lora_a = nn.Parameter(torch.empty(rank, linear.in_features).uniform_(-bound, bound))
    linear.lora_b = nn.Parameter(torch.zeros(linear.out_features, rank))
    linear.register_forward_hook(partial(_add_update, scale))


def merge_adapters(weights: Weights, scale: float) -> Weights:
    """The weights of a plain network that computes the same. A merged matrix is in fp32."""

    def read(module: str, rows: Rows) -> Tensor:
        up, down = weights[module + UP][rows], weights[module + DOWN][...]
        return torch.addmm(weights[f"{module}.weight"][rows].to(up.dtype), up, down, alpha=scale)

    merged = {name: tensor for name, tensor in weights.items() if not name.endswith((DOWN, UP))}
    for module in [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]:
        shape, dtype = weights[f"{module}.weight"].shape, weights[module + UP].dtype
        merged[f"{module}.weight"] = LazyTensor(shape, dtype, partial(read, module))
    return merged


def _add_update(scale: float, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    reduced = nn.functional.linear(inputs[0], linear.get_parameter("lora_a")) * scale
    return output + nn.functional.linear(reduced, linear.get_parameter("lora_b"))
