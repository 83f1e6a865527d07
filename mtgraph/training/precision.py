"""The number formats of a training step, and what `trainer.precision=auto` chooses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.kernels.cpu.linear import bf16_inputs, gains_from_bf16_inputs
from mtgraph.kernels.torch_settings import float32_matmuls
from mtgraph.runs import checkpoints

log = logging.getLogger(__name__)
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MIN_BF16_DIM = 128  # On a CPU, the matmuls of a narrower model hardly repay the rounding.


@dataclass(frozen=True)
class Precision:
    """name: fp32, bf16 or fp16.

    tf32: a GPU takes the matmuls that stay in fp32 in TF32.
    factors_only: a CPU rounds just the inputs of the linear layers, in place of autocast.
    """

    name: str = "fp32"
    tf32: bool = False
    factors_only: bool = False

    def __str__(self) -> str:
        return self.name + " with TF32" * self.tf32 + " matmuls" * self.factors_only

    def autocast(self, device: torch.device) -> torch.autocast:
        """For a forward pass."""
        dtype = None if self.factors_only and device.type == "cpu" else HALF_TYPES.get(self.name)
        # A cast that the loss cached, where autograd is off, would cut R-Drop's gradient.
        return torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)

    @contextmanager
    def matmuls(self) -> Iterator[None]:
        """For a forward and a backward pass. Evaluation stays outside, and so in true fp32."""
        with float32_matmuls(self.tf32), bf16_inputs(self.factors_only):
            yield


def is_fast_in_bf16(device: torch.device, config: RunConfig) -> bool:
    if device.type == "cpu":  # torch.compile cannot see into our matmuls.
        suits = config.model.dim >= MIN_BF16_DIM and not config.trainer.compile
        return suits and gains_from_bf16_inputs()
    # Before Ampere, GPUs only emulate bf16, and lack TF32.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def choose_precision(config: RunConfig, world: World, checkpoint: Path | None) -> Precision:
    """The same on all ranks. A run keeps that of its checkpoint, unless another is named."""
    wish = config.trainer.precision
    is_fast = all(world.gather(is_fast_in_bf16(world.device, config)))
    if checkpoint:
        kept = Precision(
            **world.on_rank_zero(lambda: checkpoints.read_record(checkpoint)["precision"])
        )
        if wish == "auto" and (kept.name == "bf16") != is_fast and kept.name != "fp16":
            other = "bf16" if is_fast else "fp32"
            log.info(f"The run keeps its {kept.name}. trainer.precision={other} may be faster.")
        if wish in ("auto", kept.name):
            return kept
    name = wish if wish != "auto" else "bf16" if is_fast else "fp32"
    if world.device.type == "cpu":
        return Precision(name, factors_only=name == "bf16" and is_fast)
    return Precision(name, tf32=name != "fp32" and is_fast)
