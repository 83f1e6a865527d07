"""A GPU searches in half precision and large batches, and falls back where either fails."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch

from mtgraph.errors import UserError, suggest
from mtgraph.model.transformer import Transformer

log = logging.getLogger(__name__)

Item = TypeVar("Item")
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A GPU takes this many times the model's `batch_tokens`. With fewer it waits for Python.
GPU_BATCHES = 8


class NotNumbersError(UserError):
    """The search met scores of NaN."""

    def __init__(self) -> None:
        super().__init__("The model's scores are not numbers. Use an earlier checkpoint.")


def batch_scale(device: torch.device) -> int:
    return GPU_BATCHES if device.type == "cuda" else 1


def search_precision(wish: str, networks: Sequence[Transformer]) -> str:
    """fp16 rounds eight times as finely as bf16, but T5's states outgrow its range."""
    device = networks[0].device
    if wish not in ("auto", *PRECISIONS):
        raise UserError(f"There is no precision {wish}. {suggest(wish, ['auto', *PRECISIONS])}")
    if device.type != "cuda" and wish not in ("auto", "fp32"):
        raise UserError(f"{wish} runs on a GPU only, not on {device}. Leave out the precision.")
    if wish != "auto":
        return wish
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if all(network.config.scale_attention for network in networks):  # T5 alone does not.
        return "fp16" if generation >= 7 else "fp32"
    return "bf16" if generation >= 8 else "fp32"


def search_safely(search: Callable[[list[Item]], None], batch: list[Item], precision: str) -> str:
    """Search in halves if memory runs out, and in fp32 on an overflow. Returns the precision."""
    try:
        with (
            torch.autocast("cuda", PRECISIONS[precision]) if precision != "fp32" else nullcontext()
        ):
            search(batch)
        return precision
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise
        parts = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    except NotNumbersError:
        if precision == "fp32":
            raise
        log.warning(f"The model overflows in {precision}, so the search goes on in fp32.")
        parts, precision = [batch], "fp32"
    for part in parts:  # Only here has the error let go of the first try's memory.
        precision = search_safely(search, part, precision)
    return precision
