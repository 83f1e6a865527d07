"""How time and memory grow with the length of documents. Each case gets a process of its own.

training: one whole step on 8,192 tokens a side, as one window or as sixteen.
decoding RUN: one document of 200 and of 2,000 sentences from a finished run's test set.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from measuring import matmul_flops, ratios, spread

import mtgraph
from mtgraph.cli.hydra.compose import compose
from mtgraph.data.windows import Window
from mtgraph.distributed.world import World
from mtgraph.graphs.topology import Topology
from mtgraph.memory import peak_memory, reuse_freed_memory
from mtgraph.model.batch import make_batch
from mtgraph.model.transformer import Transformer
from mtgraph.training.optimizers import build_optimizer, take_step

TOKENS, SENTENCE, VOCABULARY = 8192, 32, 8000


def peak_gib() -> float:
    return peak_memory()["cpu"] / 2**30


def training_step(overrides: list[str], window: int) -> tuple[float, float]:
    """Seconds, and the memory that the step needs beyond the model and its optimizer."""
    reuse_freed_memory()
    config, random = compose(overrides), np.random.default_rng(0)
    network = Transformer(config.model, Topology(config.graph), VOCABULARY, VOCABULARY)
    optimizer = build_optimizer(config.optimizer, network, World())

    def step(windows: int, length: int) -> None:
        ids = random.integers(4, VOCABULARY, (windows, 2, length // SENTENCE, SENTENCE - 1))
        batch = make_batch([Window(list(s), list(t)) for s, t in ids], network.topology)
        network.zero_grad(set_to_none=False)
        (network(batch, 0.1).total / batch.target_tokens).backward()
        take_step(optimizer, 1e-4)

    step(1, 2 * SENTENCE)
    started, before = time.perf_counter(), peak_gib()
    step(TOKENS // window, window)
    return time.perf_counter() - started, peak_gib() - before


def decoding(run: Path, sentences: int) -> tuple[float, float]:
    """Seconds, and the peak memory of the whole process."""
    lines = (run / "test.src").read_text("utf-8").split("\n")[:-1]
    translator = mtgraph.load(run, device="cpu")
    translator.translate_documents([lines[:10]])
    started = time.perf_counter()
    (output,) = translator.translate_documents([list(islice(cycle(lines), sentences))])
    assert len(output) == sentences
    return time.perf_counter() - started, peak_gib()


def measure(function: Callable, cases: dict[str, tuple], rounds: int) -> None:
    seconds, memory = defaultdict(list), defaultdict(list)
    for name, arguments in [*cases.items()] * rounds:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            taken, held = process.apply(function, arguments)
        seconds[name].append(taken)
        memory[name].append(held)
    first = next(iter(cases))
    for name in cases:
        print(
            f"{name}: {spread(seconds[name])} s, {spread(memory[name])} GiB; against the first, "
            f"time {ratios(seconds[name], seconds[first])}, "
            f"memory {ratios(memory[name], memory[first])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["training", "decoding"])
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("--model", default="base")
    parser.add_argument("--rounds", type=int, default=2)
    flags = parser.parse_args()
    if flags.what == "decoding" and not flags.run:
        parser.error("decoding needs a run")
    torch.manual_seed(0)
    matmul_flops()
    if flags.what == "decoding":
        measure(decoding, {f"{n} sentences": (flags.run, n) for n in (200, 2000)}, flags.rounds)
        return
    model = [f"model={flags.model}", "optimizer=noam"]
    cases = {
        "bpt, 8192": ([*model, "graph=bpt"], 8192),
        "bpt, 512": ([*model, "graph=bpt"], 512),
        "dense, 8192": ([*model, "graph=dense"], 8192),
        "dense with absolute positions, 8192": (
            [*model, "graph=dense", "model.positions=absolute"],
            8192,
        ),
    }
    measure(training_step, cases, flags.rounds)


if __name__ == "__main__":
    main()
