"""The memory that a training step takes on each device, and the sharding that makes it fit."""

import logging
import socket
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from mtgraph import memory
from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.errors import UserError
from mtgraph.model.batch import Batch
from mtgraph.model.log_probs import chunk_rows
from mtgraph.model.transformer import Transformer
from mtgraph.training.objective import is_sequence_level
from mtgraph.training.precision import Precision

log = logging.getLogger(__name__)
GIB = 2**30
LARGE_BYTES = 4 * GIB  # From here on, a CPU's memory counts for more than its page faults.
GPU_SHARE = 0.9  # The rest goes to CUDA, NCCL and the gaps between tensors.
# Tensors of a weight's size in an update. LAMB and Muon hold two of theirs only for a moment.
OPTIMIZER_TENSORS = {"noam": 2, "lamb": 4, "muon": 4}


class Footprint(NamedTuple):
    """Bytes on one device.

    optimizer: with the running average. gathered: the whole tables and layers that FSDP has in use.
    """

    weights: float
    gradients: float
    optimizer: float
    gathered: float
    activations: float


class Hardware(NamedTuple):
    """capacity: the bytes that each process can use. node: the processes on one machine."""

    device: str
    autocasts: bool
    capacity: float
    processes: int
    node: int


@dataclass(frozen=True)
class Estimator:
    """network: may be on the meta device. micro_batches: those of a step."""

    config: RunConfig
    network: Transformer
    micro_batches: list[Batch]
    hardware: Hardware

    def choose(self) -> int:
        """The fewest processes to share a copy that fit, or that would with less activations."""
        trainer, (_, _, capacity, processes, node) = self.config.trainer, self.hardware
        named = min(trainer.shard_size or processes, processes)
        if trainer.sharding == "none" or why_no_sharding(self.config):
            return 1
        if processes % named:
            raise UserError(f"trainer.shard_size must divide the {processes} processes. Change it.")
        sizes = [1, *[node] * (not trainer.shard_size and processes % node == 0)]
        sizes = [*sizes, named] if trainer.sharding == "auto" else [named]
        fits = [size for size in sizes if sum(self.footprint(size)) <= capacity]
        fits += [size for size in sizes if sum(self.footprint(size)[:-1]) <= capacity]
        return [*fits, named][0]

    def footprint(self, size: int) -> Footprint:
        """With a copy divided among `size` processes."""
        network, trainer = self.network, self.config.trainer
        layers = [*network.encoder_layers, *network.decoder_layers]
        whole, each = _bytes(network), np.array([_bytes(layer) for layer in layers])
        # A layer comes with a buffer and the next one, and gradients are copied to be sent.
        gathered = (whole - each.sum(0)) @ [1, 2] + each.max(0) @ [3, 3] if size > 1 else 0
        activations = max(map(self._activations, self.micro_batches))
        if self.hardware.autocasts and size == 1 and network.has_fixed_weights:
            activations += (each.max(0) if trainer.recompute else each.sum(0))[0] / 2  # The casts.
        weights, trained = whole / size
        tensors = OPTIMIZER_TENSORS[self.config.optimizer.name] + trainer.ema
        return Footprint(weights, trained, tensors * trained, gathered, activations)

    def verdict(self, size: int) -> tuple[bool, str]:
        """Whether it fits, and a text that says so or what to change."""
        config, trainer, footprint = self.config, self.config.trainer, self.footprint(size)
        needed, capacity = sum(footprint) / GIB, self.hardware.capacity / GIB
        how = f"Sharded over {size}" if size > 1 else "With a whole copy"
        text = f"{how}, each process needs about {needed:,.1f} of its {capacity:,.1f} GiB."
        if needed <= capacity:
            return True, text
        obstacle, is_heavy = why_no_sharding(config), footprint.activations > 0.1 * sum(footprint)
        remedies = {
            "trainer.recompute=true": is_heavy and not trainer.recompute,
            "a lower trainer.micro_batch_tokens": is_heavy,
            "trainer.ema=false": trainer.ema,
            "finetune.lora_rank=16": config.init_from and not config.finetune.lora_rank,
            f"sharding with {obstacle[1]}" if obstacle else "sharding over more processes": True,
        }
        useful = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
        return False, f"{text} That does not fit. Try {useful}."

    def _activations(self, batch: Batch) -> float:
        """What the forward pass keeps for the backward pass, and what that takes beside it."""
        model, trainer = self.network.config, self.config.trainer
        number = 2 if self.hardware.autocasts else 4
        queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
        # For each row of a sublayer: its norm's input and output, a mask, and its own tensors.
        norm = model.dim * (4 * (1 + (model.norm == "both")) + number + bool(model.dropout))
        copies = 1 + (model.relative_positions == "rotary") + bool(model.qk_norm)
        hidden = 3 if model.gated else 1 if model.activation == "relu" else 2
        row = 2 * norm + number * ((copies + 1) * (queries + keys))
        row += number * model.ff_dim * (hidden + bool(model.activation_dropout))
        rows = np.array([side.graph.nodes if side else 0 for side in (batch.source, batch.target)])
        layer = rows * row
        if batch.source:
            layer[1] += rows @ [2 * number * keys, norm + 2 * number * queries]
        each = rows * model.dim * 4 if trainer.recompute else layer
        kept = each @ [model.encoder_layers, model.decoder_layers] + trainer.recompute * layer.max()
        passes = 2 if trainer.r_drop else 1
        if is_sequence_level(self.config):
            passes = (self.config.loss or {}).get("samples", 2)
        matrix, device = self.network.output_matrix, torch.device(self.hardware.device)
        logits = len(matrix) * min(passes * len(batch.labels), chunk_rows(len(matrix), device))
        loss = 8 * logits + 2 * matrix.nbytes * matrix.requires_grad
        return float(passes * kept + max(loss, layer.max()))


def choose_sharding(estimator: Estimator) -> int:
    """The processes that share a copy. The config then says what `auto` came to."""
    size, trainer = estimator.choose(), estimator.config.trainer
    (fits, verdict), least = estimator.verdict(size), estimator.footprint(size)
    if least.weights + least.gradients + least.optimizer / 2 > estimator.hardware.capacity:
        raise UserError(verdict)  # Short of this, the estimate may be too careful.
    if size > 1 and trainer.sharding == "auto":
        whole = sum(estimator.footprint(1)) / GIB
        log.info(f"A whole copy would need {whole:,.1f} GiB, so trainer.sharding is fsdp.")
    if size > 1 or not fits:
        log.log(logging.INFO if fits else logging.WARNING, verdict)
    if estimator.hardware.device == "cpu" and (size > 1 or sum(least[:-1]) > LARGE_BYTES):
        memory.return_freed_memory()  # Or the gaps between freed tensors add up to a whole model.
    trainer.sharding, trainer.shard_size = ("fsdp", size) if size > 1 else ("none", None)
    return size


def why_no_sharding(config: RunConfig) -> tuple[str, str] | None:
    """The obstacle, and what to use instead."""
    if config.optimizer.custom or config.optimizer.name == "muon":
        name = "Your own optimizer may need" if config.optimizer.custom else "Muon needs"
        return f"{name} whole matrices", "optimizer=noam or optimizer=lamb"
    if torch.__version__ < "2.13":
        return f"torch {torch.__version__} is too old", "torch 2.13"
    return None


def capacity_of(device: str, node: int) -> float:
    if device == "cuda":
        return GPU_SHARE * torch.cuda.get_device_properties().total_memory
    return min(memory.machine_limit() / node, memory.process_limit()) - memory.PROCESS_BYTES


def hardware_of(world: World, precision: Precision) -> Hardware:
    """The same on all ranks."""
    autocasts = precision.name != "fp32" and not precision.factors_only
    hosts = world.gather(socket.gethostname())
    own = capacity_of(world.device.type, hosts.count(hosts[world.rank]))
    capacity, node = min(world.gather(own)), hosts.count(hosts[0])
    return Hardware(world.device.type, autocasts, capacity, world.size, node)


def _bytes(module: nn.Module) -> np.ndarray:
    """Of all its weights, and of those that train."""
    sizes = [(w.nbytes, w.nbytes * w.requires_grad) for w in module.parameters()]
    return np.sum([(0, 0), *sizes], 0)
