"""From stored models to a Translator on a device."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.accelerate import accelerate, quantize, store_by_column
from mtgraph.errors import UserError
from mtgraph.model.layers import Projection
from mtgraph.model.stored import load_model
from mtgraph.model.transformer import Transformer
from mtgraph.translation.translator import Translator


class HalfProjection(Projection):
    """Its matrix stays in half precision, and is widened only while it is used in fp32."""

    def forward(self, input: Tensor) -> Tensor:
        is_cast = torch.is_autocast_enabled(input.device.type)
        return functional.linear(input, self.weight if is_cast else self.weight.float(), self.bias)


def load_translator(
    runs: Sequence[str | PathLike[str]],
    device: str | None,
    int8: bool,
    trust: Collection[str],
    parser: str | None = None,
    precision: str = "auto",
) -> Translator:
    place = _device(device or ("cuda" if torch.cuda.is_available() and not int8 else "cpu"))
    if int8 and place.type != "cpu":
        raise UserError(f"int8 runs on the CPU only, not on {place}. Leave out one of the two.")
    trusted = [trust] if isinstance(trust, str) else trust
    models = [load_model(Path(run).expanduser(), trusted, place.type == "cuda") for run in runs]
    for model in models:
        accelerate(keep_matrices_half(model.network.to(place)))
        model.parser = parser or model.parser
        if int8:
            quantize(model.network, model.subwords.framing)
        elif place.type == "cpu":
            store_by_column(model.network)
    return Translator(*models, precision=precision)


def keep_matrices_half(network: Transformer) -> Transformer:
    """Put all weights in fp32 but the layers' matrices, so that the states stay in fp32."""
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.dtype in (torch.float16, torch.bfloat16):
                if isinstance(module, Projection) and name == "weight":
                    module.__class__ = HalfProjection
                else:
                    weight.data = weight.data.float()
    return network


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"There is no device {name} here. Use cpu, or cuda with a GPU.") from None
