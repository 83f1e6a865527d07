"""Everything that a training step changes, and how it goes into and out of a checkpoint."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.model.folder import FROZEN, WEIGHTS
from mtgraph.model.lora import merge_adapters
from mtgraph.model.stored import TranslationModel, read_part, save_description
from mtgraph.model.tensor_files import checksum, write_tensors
from mtgraph.model.transformer import Transformer
from mtgraph.runs import checkpoints
from mtgraph.runs.progress import Progress
from mtgraph.training.optimizers import build_optimizer, pack_state, restore_state
from mtgraph.training.stability import Stability

# The running average moves by EMA_PACE / step, so it spans about the last tenth of the run.
EMA_PACE = 10


class TrainingState:
    """The network in training, its optimizer, its running average and the run's counters."""

    def __init__(self, config: RunConfig, network: Transformer, world: World) -> None:
        self.config, self.network = config, network
        self.optimizer = build_optimizer(config.optimizer, network, world)
        self.progress, self.stability = Progress(), Stability()
        # A weight that a user's layer ties stands under each of its names, as in a state_dict.
        named = dict(network.named_parameters(remove_duplicate=False))
        self.trained = {name: w.detach() for name, w in named.items() if w.requires_grad}
        self.frozen = {name: w.detach() for name, w in named.items() if not w.requires_grad}
        self.average = {name: w.clone() for name, w in self.trained.items() if config.trainer.ema}

    def update_average(self, step: int, skips: Tensor) -> None:
        if self.average:
            paces = [min(1.0, EMA_PACE / step) * (1 - skips)] * len(self.average)
            torch._foreach_lerp_(list(self.average.values()), list(self.trained.values()), paces)

    def eval_weights(self) -> dict[str, Tensor]:
        """What is scored and translates: the running average if there is one, with LoRA merged."""
        weights = self.network.state_dict() | self.average
        return merge_adapters(weights, self.config.finetune.lora_scale)

    def save(self, run_dir: Path, model: TranslationModel, record: dict[str, Any]) -> None:
        """Write a checkpoint. The frozen weights are written once, beside all checkpoints."""
        partial = {}
        if self.frozen:
            scale = self.config.finetune.lora_scale
            partial = {"partial": {"frozen": self._frozen_checksum, "lora_scale": scale}}
            if not checkpoints.list_checkpoints(run_dir):
                write_tensors(run_dir / FROZEN, self.frozen)
        weights = {k: v for k, v in self.network.state_dict().items() if k not in self.frozen}
        moments, optimizer = pack_state(self.optimizer)
        tensors = {f"optimizer/{key}": tensor for key, tensor in moments.items()}
        tensors |= {f"raw/{name}": self.trained[name] for name in self.average}
        counters = {"progress": asdict(self.progress), "stability": asdict(self.stability)}
        record = counters | {"optimizer": optimizer} | record
        with checkpoints.new(run_dir, self.progress.step, record) as folder:
            write_tensors(folder / WEIGHTS, weights | self.average)
            save_description(folder, model, **partial)
            write_tensors(folder / checkpoints.TRAINING_TENSORS, tensors)

    def load(self, folder: Path, record: dict[str, Any], description: dict[str, Any]) -> None:
        """All but the frozen weights."""
        weights = read_part(folder / WEIGHTS, description)
        for name, tensor in self.average.items():
            tensor.copy_(weights[name])
        tensors = read_part(folder / checkpoints.TRAINING_TENSORS, description)
        self.network.load_state_dict(self.frozen | weights | _under("raw/", tensors))
        restore_state(self.optimizer, _under("optimizer/", tensors), record["optimizer"])
        self.progress = Progress.from_dict(record["progress"])
        self.stability = Stability(**record["stability"])
        if self.frozen:  # Their file stays as it was written, perhaps in an earlier format.
            self._frozen_checksum = description["partial"]["frozen"]

    @cached_property
    def _frozen_checksum(self) -> str:
        return checksum({name: tensor.cpu() for name, tensor in self.frozen.items()})


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
