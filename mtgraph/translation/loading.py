"""From stored models to a Translator on a device."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

import torch

from mtgraph.decoding.quantization import quantize
from mtgraph.errors import UserError
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.model.stored import load_model
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.translation.translator import Translator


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
    models = [load_model(Path(run).expanduser(), trusted) for run in runs]
    for model in models:
        model.network.to(place)
        model.parser = parser or model.parser
        if int8:
            quantize(model.network)
        elif place.type == "cpu":
            store_by_column(model.network)
    return Translator(*models, precision=precision)


def store_by_column(network: Transformer) -> None:
    """Lay out the decoder's matrices as a CPU multiplies them fastest by a few rows."""
    layers = sublayers(network.decoder_layers, Projection)
    for matrix in network.output_matrix, *(layer.weight for layer in layers):
        if matrix.numel() >= 2**18:  # Smaller ones stay in the cache, and gain nothing.
            matrix.data = matrix.data.T.contiguous().T


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"There is no device {name} here. Use cpu, or cuda with a GPU.") from None
