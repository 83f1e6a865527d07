"""The memory that a training step takes on each device, and the sharding that makes it fit."""

import logging
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtgraph import memory
from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.errors import UserError
from mtgraph.model.batch import Batch, Side
from mtgraph.model.log_probs import chunk_rows
from mtgraph.model.transformer import Transformer
from mtgraph.training.launch import PROCESS_BYTES

log = logging.getLogger(__name__)
GIB = 2**30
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


@dataclass(frozen=True)
class Planner:
    """network: may be on the meta device. micro_batches: those of a step.

    capacity: bytes that each process can use. node: the processes on one machine.
    """

    config: RunConfig
    network: Transformer
    micro_batches: list[Batch]
    device: str
    autocasts: bool
    capacity: float
    processes: int
    node: int

    def sizes(self) -> list[int]:
        """The numbers of processes that may share a copy, the fastest first."""
        trainer = self.config.trainer
        named = min(trainer.shard_size or self.processes, self.processes)
        if trainer.sharding == "none" or why_no_sharding(self.config):
            return [1]
        if self.processes % named:
            raise UserError(
                f"trainer.shard_size={named} does not divide {self.processes} processes. Change it."
            )
        if trainer.sharding == "fsdp":
            return [named]
        is_even = not (trainer.shard_size or self.processes % self.node)
        return sorted({1, self.node if is_even else named, named})

    def choose(self) -> int:
        """If none fits, the first where smaller micro-batches would."""
        fits = [n for n in self.sizes() if sum(self.footprint(n)) <= self.capacity]
        fits += [n for n in self.sizes() if sum(self.footprint(n)[:-1]) <= self.capacity]
        return [*fits, self.sizes()[-1]][0]

    def footprint(self, size: int) -> Footprint:
        """With a copy divided among `size` processes."""
        network, config = self.network, self.config
        weights, trained = _bytes(network.parameters())
        layers = [
            _bytes(m.parameters()) for m in (*network.encoder_layers, *network.decoder_layers)
        ]
        of_layers = [sum(column) for column in zip(*layers, strict=True)]
        # A layer comes with a buffer and the next one, and gradients are copied to be sent.
        gathered = weights - of_layers[0] + 2 * (trained - of_layers[1])
        gathered += 3 * max(layers)[0] + 3 * max(layers)[1]
        tensors = OPTIMIZER_TENSORS[config.optimizer.name] + config.trainer.ema
        activations = max(map(self._activations, self.micro_batches))
        if self.autocasts and size == 1 and network.has_fixed_weights:
            activations += (max(layers)[0] if config.trainer.recompute else of_layers[0]) / 2
        shares = weights / size, trained / size, tensors * trained / size
        return Footprint(*shares, gathered * (size > 1), activations)

    def remedies(self, size: int) -> list[str]:
        """What to change so that it takes less."""
        config, footprint = self.config, self.footprint(size)
        trainer, found = config.trainer, []
        if footprint.activations > 0.1 * sum(footprint):
            found += ["trainer.recompute=true"] * (not trainer.recompute)
            found += [f"trainer.micro_batch_tokens={max(trainer.micro_batch_tokens // 2, 1)}"]
        if obstacle := why_no_sharding(config):
            found += [f"sharding with {obstacle[1]}"]
        elif size < self.processes:
            found += ["trainer.sharding=fsdp trainer.shard_size=null"]
        found += ["trainer.ema=false"] * trainer.ema
        found += ["finetune.lora_rank=16"] * bool(
            config.init_from and not config.finetune.lora_rank
        )
        return [*found, "more processes"]

    def verdict(self, size: int) -> tuple[bool, str]:
        needed = sum(self.footprint(size))
        how = f"Sharded over {size}, each" if size > 1 else "With a whole copy, each"
        text = f"{how} process needs about {needed / GIB:,.1f} of {self.capacity / GIB:,.1f} GiB."
        if needed <= self.capacity:
            return True, text
        return False, f"{text} That does not fit. Try {', or '.join(self.remedies(size))}."

    def _activations(self, batch: Batch) -> float:
        """What the forward pass keeps for the backward pass, and what the loss takes beside it."""
        model, trainer, matrix = (
            self.network.config,
            self.config.trainer,
            self.network.output_matrix,
        )
        half, source = 2 if self.autocasts else 4, batch.source.graph.tokens if batch.source else 0
        queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
        # For each row: a norm's input and output, and then the sublayer's own tensors.
        norm = model.dim * (4 * (1 + (model.norm == "both")) + half + bool(model.dropout))
        copies = 1 + (model.relative_positions == "rotary") + bool(model.qk_norm)
        attention = norm + half * (copies * (queries + keys) + keys + queries)
        hidden = 3 if model.gated else 1 if model.activation == "relu" else 2
        feed_forward = norm + model.ff_dim * half * (hidden + bool(model.activation_dropout))
        cross = batch.target.graph.tokens * (norm + 2 * half * queries) + source * 2 * half * keys

        def stack(side: Side | None, count: int, more: float) -> tuple[float, float]:
            """One layer's bytes, and those of all."""
            rows = side.graph.nodes if side else 0
            one = rows * (attention + feed_forward) + more
            return one, count * (rows * model.dim * 4 if trainer.recompute else one)

        encoder = stack(batch.source, model.encoder_layers, 0)
        decoder = stack(batch.target, model.decoder_layers, cross * bool(source))
        logits = min(len(batch.labels), chunk_rows(len(matrix), torch.device(self.device)))
        loss = 8 * logits * len(matrix) + 2 * matrix.nbytes * matrix.requires_grad
        kept = (encoder[1] + decoder[1]) * (2 if trainer.r_drop else 1)
        return kept + max(loss, encoder[0], decoder[0]) + trainer.recompute * decoder[0]


def choose_sharding(planner: Planner) -> int:
    """The processes that share a copy. The config then says what `auto` came to."""
    size, trainer = planner.choose(), planner.config.trainer
    fits, verdict = planner.verdict(size)
    if size > 1 and trainer.sharding == "auto":
        whole = sum(planner.footprint(1)) / GIB
        log.info(f"A whole copy would need {whole:,.1f} GiB, so trainer.sharding is fsdp.")
    if size > 1 or not fits:
        log.log(logging.INFO if fits else logging.WARNING, verdict)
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
        return (
            GPU_SHARE * torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        )
    return min(memory.machine_limit() / node, memory.process_limit()) - PROCESS_BYTES


def hardware_of(world: World) -> tuple[float, int, int]:
    """The last three fields of a `Planner`, the same on all ranks."""
    hosts = world.gather(socket.gethostname())
    own = capacity_of(world.device.type, hosts.count(hosts[world.rank]))
    return min(world.gather(own)), world.size, hosts.count(hosts[0])


def _bytes(weights: Iterable[Tensor]) -> tuple[int, int]:
    """Of all, and of those that train."""
    sizes = [(weight.nbytes, weight.requires_grad) for weight in weights]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
