"""This rank's micro-batches, step after step."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from mtgraph.data.sampler import BatchPlan
from mtgraph.data.store import Split
from mtgraph.distributed.world import World
from mtgraph.graphs.topology import Topology
from mtgraph.model.batch import Batch, make_batch
from mtgraph.tokenizers.sampling import SubwordSampler


@dataclass(frozen=True)
class MicroBatch:
    """`place` is its index in the global batch, then which half it is of each split."""

    epoch: int
    place: tuple[int, ...]
    spans: np.ndarray
    batch: Batch


@dataclass(frozen=True)
class Shard:
    micro_batches: list[MicroBatch]
    global_tokens: int
    ends_epoch: bool


@dataclass
class Feed:
    split: Split
    plan: BatchPlan
    topology: Topology
    world: World
    sampler: SubwordSampler | None = None

    def shards(self, epoch: int, start: int) -> Generator[Shard, None, None]:
        """Endless, from step `start` of `epoch`. Each is built while a GPU works on the last."""
        shards = self._build(epoch, start)
        if self.world.device.type == "cpu":
            # No core is free, and contending for the GIL costs more than the building does.
            yield from shards
        with ThreadPoolExecutor(1) as builder:
            coming = builder.submit(next, shards)
            while True:
                shard = coming.result()
                coming = builder.submit(next, shards)
                yield shard

    def halves(self, whole: MicroBatch) -> list[MicroBatch]:
        if len(whole.spans) == 1:
            return [whole]
        halves = enumerate(np.array_split(whole.spans, 2))
        return [
            self._micro_batch(whole.epoch, (*whole.place, half), spans) for half, spans in halves
        ]

    def _build(self, first_epoch: int, start: int) -> Iterator[Shard]:
        for epoch in itertools.count(first_epoch):
            steps = self.plan.epoch(epoch)
            for position in range(start if epoch == first_epoch else 0, len(steps)):
                step = steps[position]
                mine = self.world.shard(list(enumerate(step.micro_batches)))
                micro_batches = [self._micro_batch(epoch, (index,), spans) for index, spans in mine]
                yield Shard(micro_batches, int(step.target_tokens), position == len(steps) - 1)

    def _micro_batch(self, epoch: int, place: tuple[int, ...], spans: np.ndarray) -> MicroBatch:
        windows = self.split.windows(spans)
        if self.sampler:
            # Only the source, so that the plan's counts of target tokens stay true.
            for window, first in zip(windows, spans[:, 0], strict=True):
                random = np.random.default_rng([self.plan.seed, epoch, first])
                window.source = [self.sampler.sample(ids, random) for ids in window.source]
        return MicroBatch(epoch, place, spans, make_batch(windows, self.topology))
