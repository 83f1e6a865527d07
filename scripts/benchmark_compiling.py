"""Training with `trainer.compile` against without: speed, losses, and on a GPU the launches.

The default is `tiny` on Multi30k in fp32 on a CPU, and `big` in bf16 on a GPU. To rehearse:
dataset=toy model=micro --rounds 1 --steps 2
"""

import argparse
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from logging.handlers import BufferingHandler

import torch
from measuring import ratios, running_trainer, speed_of_steps, spread
from torch.profiler import DeviceType, profile

from mtgraph.cli.hydra.compose import compose
from mtgraph.training.loader import Shard
from mtgraph.training.trainer import Trainer

COMMON = ["dataset=multi30k", "optimizer=noam", "trainer.ema=false"]
ON_CPU = ["trainer.precision=fp32"]
ON_GPU = ["model=big", "trainer.batch_tokens=4096", "trainer.micro_batch_tokens=4096"]
LOSS_TOLERANCE = 0.01


def launches(trainer: Trainer, shards: Iterator[Shard]) -> int:
    """The kernels, copies and fills that the GPU runs in a step."""
    with profile() as recorded:
        speed_of_steps(trainer, shards, 1)
    return sum(event.device_type == DeviceType.CUDA for event in recorded.events())


def graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as dataset.path=DIR")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    flags, has_gpu = parser.parse_args(), torch.cuda.is_available()
    settings = [*COMMON, *(ON_GPU if has_gpu else ON_CPU), *flags.overrides]
    logging.getLogger("mtgraph.training.compiling").addHandler(warnings := BufferingHandler(99))
    with ExitStack() as stack:
        cases, speeds = {}, defaultdict(list)
        for name in "plain", "compiled":
            config = compose([*settings, f"trainer.compile={name == 'compiled'}"])
            trainer = stack.enter_context(running_trainer(config))
            cases[name] = trainer, stack.enter_context(closing(trainer.loader.shards(0, 0)))
            started = time.perf_counter()
            speed_of_steps(*cases[name], 1)
            print(f"{name}: the first step takes {time.perf_counter() - started:.0f} s", flush=True)
        if warnings.buffer:  # Its trial failed, so both cases are plain.
            raise SystemExit(warnings.buffer[0].getMessage())
        at_first = graphs()
        for name, case in [*cases.items()] * flags.rounds:
            speeds[name].append(speed_of_steps(*case, flags.steps))
        losses = []
        for name, (trainer, shards) in cases.items():
            losses.append(trainer.progress.total.loss / trainer.progress.total.tokens)
            line = f"{name}: {spread(speeds[name], ',.0f')} target tokens/s, loss {losses[-1]:.5f}"
            print(line + (f", {launches(trainer, shards):,} launches a step" if has_gpu else ""))
    print(
        f"Compiled is {ratios(speeds['compiled'], speeds['plain'])} times as fast in "
        f"{trainer.precision}. It made {at_first} graphs in the first step, and "
        f"{graphs() - at_first} later."
    )
    if graphs() > at_first or not math.isclose(*losses, rel_tol=LOSS_TOLERANCE):
        raise SystemExit("It compiled again, or the losses differ.")


if __name__ == "__main__":
    main()
