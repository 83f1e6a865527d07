"""How much faster several one-thread processes train than one.

    python scripts/benchmark_scaling.py dataset=multi30k trainer.micro_batch_tokens=1024

Each step of the run is taken three ways in turn, so that a change in the machine's speed hits all
alike: by one process, by all together, and by each for itself. The last shows what the machine
allows, since busy cores slow each other down.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import RunConfig
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.supervisor import supervise
from mtgraph.distributed.world import World, join
from mtgraph.memory import reuse_freed_memory
from mtgraph.training.setup import set_up

WARM_UP_STEPS = 2


def measure(config: RunConfig, steps: int, me: Rank) -> dict[str, list[float]]:
    """Each step's target tokens a second, from building its batches to the end of the update."""
    reuse_freed_memory()
    with join(me) as world:
        torch.set_num_threads(1)
        worlds = {"together": world, "alone": World(), "side by side": World()}
        trainers = {way: set_up(config, one, Signals(False)) for way, one in worlds.items()}
        feeds = {way: trainer.loader.shards(0, 0) for way, trainer in trainers.items()}
        rates: dict[str, list[float]] = {way: [] for way in worlds}
        for _ in range(WARM_UP_STEPS + steps):
            for way, trainer in trainers.items():
                started, tokens = time.perf_counter(), 0
                if world.is_rank_zero or way != "alone":
                    shard = next(feeds[way])
                    trainer.step(shard, 1e-4)
                    trainer.sync_metrics()
                    tokens = shard.global_tokens
                world.max([0.0])  # As the training loop does.
                copies = world.size if way == "side by side" else 1
                rates[way].append(copies * tokens / (time.perf_counter() - started))
        return {way: values[WARM_UP_STEPS:] for way, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    config = compose(arguments.overrides)
    with tempfile.TemporaryDirectory() as config.run_dir:
        Path(config.run_dir, "checkpoints").mkdir()
        rates = supervise(partial(measure, config, arguments.steps), arguments.processes)
    for way, values in rates.items():
        ratios = [value / alone for value, alone in zip(values, rates["alone"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"{way:12} {statistics.median(values):8,.0f} tokens/s  "
            f"{middle:.2f}× (quartiles {low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    main()
