"""From stored models to a Translator on a device."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

import torch

from mtgraph.accelerate import accelerate, quantize, store_by_column
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model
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
        accelerate(model.network).to(place)
        model.parser = parser or model.parser
        if int8:
            quantize(model.network)
        elif place.type == "cpu":
            store_by_column(model.network)
    return Translator(*models, precision=precision)


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"There is no device {name} here. Use cpu, or cuda with a GPU.") from None
