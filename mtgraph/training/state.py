"""Everything that a training step changes, and how it goes into and out of a checkpoint."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtgraph import storage
from mtgraph.config.run import RunConfig
from mtgraph.distributed.sharding import Sharding
from mtgraph.model import lora, stored
from mtgraph.model.folder import FROZEN, WEIGHTS, read_description
from mtgraph.model.tensor_files import Rows, Weights, stored_checksum
from mtgraph.model.transformer import Transformer
from mtgraph.runs import checkpoints
from mtgraph.runs.progress import Progress
from mtgraph.training.optimizers import build_optimizer, pack_state, restore_state
from mtgraph.training.stability import Stability

# The running average moves by EMA_PACE / step, so it spans about the last tenth of the run.
EMA_PACE = 10


class TrainingState:
    """The network in training, its optimizer, its running average and the run's counters.

    trained, frozen, average: this rank's rows. Every rank must call each method that saves.
    """

    def __init__(self, config: RunConfig, network: Transformer, sharding: Sharding) -> None:
        self.config, self.network, self.sharding = config, network, sharding
        self.world, self.run, self.run_dir = sharding.world, sharding.run, Path(config.run_dir)
        self.optimizer = build_optimizer(config.optimizer, network, sharding)
        self.progress, self.stability = Progress(), Stability()
        # A weight that a user's layer ties stands under each of its names, as in a state_dict.
        self.named = dict(network.named_parameters(remove_duplicate=False))
        local = {name: sharding.local(w) for name, w in self.named.items()}
        self.trained = {name: w.detach() for name, w in local.items() if w.requires_grad}
        self.frozen = {name: w.detach() for name, w in local.items() if not w.requires_grad}
        self.average = {name: w.clone() for name, w in self.trained.items() if config.trainer.ema}

    def update_average(self, step: int, skips: Tensor) -> None:
        """average += pace * (weight - average), as SGD's fused kernel, which can skip a step."""
        if self.average:
            torch._fused_sgd_(
                list(self.average.values()),
                list(self.trained.values()),
                momentum_buffer_list=[],
                lr=-min(1.0, EMA_PACE / step),
                weight_decay=-1.0,
                momentum=0.0,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                found_inf=skips,
            )

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the running average, if there is one, change places with the weights."""

        def swap(names: Iterable[str]) -> None:
            for name in names:
                held = self.trained[name].clone()
                self.trained[name].copy_(self.average[name])
                self.average[name].copy_(held)

        swap(self.average)
        try:
            yield
        finally:
            swap(reversed(self.average))

    def save(self, model: stored.TranslationModel, record: dict[str, Any]) -> None:
        """Write a checkpoint. The frozen weights are written once, beside all checkpoints."""
        world, run_dir, partial = self.world, self.run_dir, {}
        if self.frozen:
            if not world.on_rank_zero(lambda: len(checkpoints.list_checkpoints(run_dir))):
                self._write(run_dir / FROZEN, self.frozen)
            total = world.on_rank_zero(lambda: stored_checksum(run_dir / FROZEN))
            partial = {"partial": {"frozen": total, "lora_scale": self.config.finetune.lora_scale}}
        buffers = {k: v for k, v in self.network.state_dict().items() if k not in self.named}
        moments, optimizer = pack_state(self.optimizer)
        tensors = {f"optimizer/{key}": tensor for key, tensor in moments.items()}
        tensors |= {f"raw/{name}": self.trained[name] for name in self.average}
        counters = {"progress": asdict(self.progress), "stability": asdict(self.stability)}
        record = counters | {"optimizer": optimizer} | record
        sums: dict[str, str] = {}
        new = checkpoints.new(run_dir, self.progress.step, record, sums)
        with world.shared_folder(new) as folder:
            sums |= self._write(folder / WEIGHTS, buffers | self.trained | self.average)
            sums |= self._write(folder / checkpoints.TRAINING_TENSORS, tensors)
            world.on_rank_zero(lambda: stored.save_description(folder, model, **partial))

    def load(self, folder: Path) -> None:
        """The rest of a whole checkpoint, whose model the network and the average now hold."""
        record, description = checkpoints.read_record(folder), read_description(folder)
        tensors = stored.open_part(folder / checkpoints.TRAINING_TENSORS, description, check=False)
        self.sharding.load(self.network, _under("raw/", tensors))
        moments = {key: t[self._rows(key)] for key, t in _under("optimizer/", tensors).items()}
        restore_state(self.optimizer, moments, record["optimizer"])
        self.progress = Progress.from_dict(record["progress"])
        self.stability = Stability(**record["stability"])

    def mean_of(self, steps: list[int], check: bool) -> Weights:
        """The weights of a plain network that is the mean of these checkpoints."""
        folders = [checkpoints.folder_of(self.run_dir, step) for step in steps]
        return stored.average_weights(folders, check and self.world.is_rank_zero)

    def save_model(self, model: stored.TranslationModel, steps: list[int]) -> None:
        """Make the run's model/ from these checkpoints, a tensor at a time."""
        path = self.run_dir / "model"
        exists = self.world.on_rank_zero(path.is_dir)
        place = nullcontext(path) if exists else storage.atomic_folder(path)
        with self.world.shared_folder(place) as folder:
            self.sharding.write(folder / WEIGHTS, self.mean_of(steps, check=False), {})
            self.world.on_rank_zero(lambda: stored.save_description(folder, model))

    def load_model(self, steps: list[int]) -> None:
        """Let the network compute what the mean of these checkpoints does. Training is over."""
        if len(steps) > 1:  # The mean has the adapters merged in.
            self.sharding.load(self.network, self.mean_of(steps, check=True))
            for name in filter(lambda name: name.endswith(lora.UP), self.named):
                (self.trained | self.frozen)[name].zero_()
        else:
            folder = checkpoints.folder_of(self.run_dir, steps[0])
            weights = stored.open_unmerged(folder, read_description(folder), self.world.rank == 0)
            self.sharding.load(self.network, weights)

    def _rows(self, key: str) -> Rows:
        """Of a weight, or of what belongs to it, such as optimizer/mean/NAME."""
        return self.sharding.rows(self.named.get(key.rpartition("/")[2]))

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
        return self.sharding.write(path, tensors, {key: self._rows(key) for key in tensors})


def _under(prefix: str, tensors: Weights) -> Weights:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
