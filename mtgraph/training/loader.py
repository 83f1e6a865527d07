"""This rank's micro-batches, step after step."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from mtgraph.config.training import TrainerConfig
from mtgraph.data.sampler import BatchPlan
from mtgraph.data.store import Split
from mtgraph.distributed.world import World
from mtgraph.graphs.upload import PinnedBatch
from mtgraph.model.batch import Batch, mask_words
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing
from mtgraph.tokenizers.sampling import SubwordSampler


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass. `bounds`: [windows, 3], as `window_ranges` gives them.

    `place` seeds its dropout: its index in the step and, if memory ran out, which half it is.
    """

    epoch: int
    place: tuple[int, ...]
    bounds: np.ndarray
    pinned: PinnedBatch[Batch]

    @property
    def batch(self) -> Batch:
        """On the host."""
        return self.pinned.record


@dataclass(frozen=True)
class Shard:
    """One rank's micro-batches of a step, and the target tokens of the whole step."""

    micro_batches: list[MicroBatch]
    global_tokens: int
    ends_epoch: bool


@dataclass
class Loader:
    """Builds this rank's share of each step of the batch plan."""

    split: Split
    plan: BatchPlan
    network: Transformer
    framing: Framing
    world: World
    config: TrainerConfig
    sampler: SubwordSampler | None = None

    def shards(self, epoch: int, start: int) -> Generator[Shard, None, None]:
        """Without end, from step `start` of `epoch`. A GPU's next is built while it works."""
        shards = self._build(epoch, start)
        if self.world.device.type == "cpu":
            # No core is free, and contending for the GIL costs more than the building does.
            yield from shards
            return
        with ThreadPoolExecutor(1) as builder:
            coming = builder.submit(next, shards)
            while True:
                shard = coming.result()
                coming = builder.submit(next, shards)
                yield shard

    def halves(self, whole: MicroBatch) -> list[MicroBatch]:
        if len(whole.bounds) == 1:
            return [whole]
        halves = enumerate(np.array_split(whole.bounds, 2))
        return [
            self._micro_batch(whole.epoch, (*whole.place, half), bounds) for half, bounds in halves
        ]

    def _build(self, first_epoch: int, start: int) -> Iterator[Shard]:
        for epoch in itertools.count(first_epoch):
            steps = self.plan.epoch(epoch)
            for position in range(start if epoch == first_epoch else 0, len(steps)):
                step = steps[position]
                mine = self.world.shard(list(enumerate(step.micro_batches)))
                micro_batches = [
                    self._micro_batch(epoch, (index,), bounds) for index, bounds in mine
                ]
                yield Shard(micro_batches, int(step.target_tokens), position == len(steps) - 1)

    def _micro_batch(self, epoch: int, place: tuple[int, ...], bounds: np.ndarray) -> MicroBatch:
        windows = self.split.windows(bounds)
        if self.sampler:
            # Only the source, so that the plan's counts of target tokens stay true.
            for window, first in zip(windows, bounds[:, 0], strict=True):
                random = np.random.default_rng([self.plan.seed, epoch, first])
                window.source = [self.sampler.sample(ids, random) for ids in window.source]
                if window.annotations:
                    window.annotations = [
                        replace(annotation, offsets=self.sampler.offsets(ids))
                        for annotation, ids in zip(window.annotations, window.source, strict=True)
                    ]
        batch = self.network.batch(windows, self.framing, self.config.context_weight > 0)
        if self.config.word_masking:
            random = np.random.default_rng([self.plan.seed, epoch, *bounds.ravel()])
            batch = mask_words(batch, self.config.word_masking, random)
        return MicroBatch(epoch, place, bounds, PinnedBatch(batch, self.world.device))
