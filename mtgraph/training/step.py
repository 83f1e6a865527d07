"""One step: gradients of the global batch, summed over micro-batches and ranks, then an update."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mtgraph.config.run import RunConfig
from mtgraph.distributed.all_reduce import Gradients
from mtgraph.errors import UserError
from mtgraph.training.loader import Feed, MicroBatch, Shard
from mtgraph.training.state import State, Tally

log = logging.getLogger(__name__)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Stepper:
    config: RunConfig
    state: State
    feed: Feed

    def __post_init__(self) -> None:
        network = self.state.network
        self.world = self.feed.world
        self.gradients = Gradients(network, self.world)
        self.has_split = False
        self.norm = 0.0
        if self.config.trainer.compile:
            for layer in [*network.encoder_layers, *network.decoder_layers]:
                layer.compile(dynamic=True)

    def step(self, shard: Shard, rate: float) -> Tally:
        trainer, stability = self.config.trainer, self.state.stability
        step, scale = self.state.progress.step + 1, stability.loss_scale(trainer)
        losses = self.compute_gradients(shard, step, scale)
        # The step's one wait for the device.
        loss, nll, norm = torch.cat([losses, self.gradients.norm()[None]]).tolist()
        self.norm = norm / scale
        factor = stability.admit(trainer, self.norm)
        if factor is None:
            if scale == 1:
                log.warning("Skipping step %d: its gradient is not finite.", step)
            stability.check(step)
            return Tally()
        if factor != 1:
            self.gradients.flat.mul_(factor)
        self.state.update(rate, step)
        return Tally(loss, nll, shard.global_tokens)

    def compute_gradients(self, shard: Shard, step: int, scale: float) -> Tensor:
        """Leave `scale` times the gradient of the mean loss in `.grad`; returns sums [loss, nll].

        If memory runs out, part of a gradient has been added already, so the shard starts again.
        """
        micro_batches = shard.micro_batches
        self.state.network.train()
        while (
            losses := self._accumulate(micro_batches, step, scale / shard.global_tokens)
        ) is None:
            micro_batches = [half for whole in micro_batches for half in self.feed.halves(whole)]
        self.gradients.reduce()
        return self.world.sum(losses)

    def _accumulate(self, batches: list[MicroBatch], step: int, weight: float) -> Tensor | None:
        self.gradients.zero()
        losses = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for micro_batch in batches:
            try:
                losses += self._backward(micro_batch, step, weight, micro_batch is batches[-1])
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                self._note_out_of_memory(micro_batch)
                return None
        return losses

    def _backward(self, micro_batch: MicroBatch, step: int, weight: float, last: bool) -> Tensor:
        trainer, device = self.config.trainer, self.world.device
        seed_dropout(device, self.config.seed, step, *micro_batch.place)
        dtype = DTYPES.get(trainer.precision)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = self.state.network(
                micro_batch.batch.to(device), trainer.label_smoothing, trainer.r_drop
            )
        self.gradients.backward(loss.total * weight, last)
        return torch.stack([loss.total.detach(), loss.nll.detach()])

    def _note_out_of_memory(self, micro_batch: MicroBatch) -> None:
        if len(micro_batch.spans) == 1:
            raise UserError(
                f"Out of memory on a single window of {micro_batch.batch.target_tokens} target "
                "tokens. Try trainer.recompute=true, a smaller model or a lower dataset.context."
            )
        if not self.has_split:
            log.warning(
                "Out of memory: splitting micro-batches whenever that happens. A lower "
                "trainer.micro_batch_tokens would be faster, and exactly repeatable."
            )
        self.has_split = True


def seed_dropout(device: torch.device, *place: int) -> None:
    """Make the masks depend on a micro-batch's place in the run, and not on who computes it."""
    seed = int(np.random.SeedSequence([len(place), *place]).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _is_out_of_memory(error: BaseException) -> bool:
    on_cpu = "can't allocate memory" in str(error) or "bad_alloc" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
