"""How time and memory grow with the length of documents. Each case gets a process of its own.

training: one whole step on 8,192 tokens a side, as one window or as sixteen.
context: the same as one window, for t5-small on the graph of experiment=context and on `dense`.
decoding RUN: one document of 200 and of 2,000 sentences from a finished run's test set.
"""

import argparse
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from measuring import matmul_flops, ratios, spread

import mtgraph
from mtgraph.accelerate import accelerate
from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import RunConfig
from mtgraph.convert.importing import import_model
from mtgraph.data.windows import Window
from mtgraph.graphs.topology import Topology
from mtgraph.memory import peak_memory, reuse_freed_memory
from mtgraph.model.transformer import Transformer
from mtgraph.training.objective import cross_entropy
from mtgraph.training.optimizers import build_optimizer, take_step

TOKENS, SENTENCE, VOCABULARY = 8192, 32, 8000


def peak_gib() -> float:
    return peak_memory()["cpu"] / 2**30


def build(config: RunConfig) -> Transformer:
    if not config.init_from:
        return Transformer(config.model, Topology(config.graph), VOCABULARY, VOCABULARY)
    start = import_model(config.init_from.removeprefix("hf:"), "en", "de").network
    topology = Topology(config.graph)
    shape = replace(start.config, spans=config.model.spans, running_text=config.model.running_text)
    size = len(start.target_embedding)
    network = Transformer(shape, start.topology if topology.is_complete else topology, size, size)
    network.load_state_dict(start.state_dict(), strict=False)
    return network


def training_step(overrides: list[str], window: int) -> tuple[float, float]:
    """Seconds of a run's second step, and the memory needed beyond the model and its optimizer."""
    reuse_freed_memory()
    config, random = compose(overrides), np.random.default_rng(0)
    network = accelerate(build(config))
    optimizer = build_optimizer(config.optimizer, network)

    def step(windows: int, length: int) -> None:
        ids = random.integers(4, VOCABULARY, (windows, 2, length // SENTENCE, SENTENCE - 1))
        batch = network.batch([Window(list(s), list(t)) for s, t in ids])
        network.zero_grad(set_to_none=False)
        (cross_entropy(network, batch, 0.1).total / batch.target_tokens).backward()
        take_step(optimizer, 1e-4)

    step(1, 2 * SENTENCE)
    before = peak_gib()
    step(TOKENS // window, window)  # This also pays for imports, graphs and fresh memory.
    started = time.perf_counter()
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
    parser.add_argument("what", choices=["training", "context", "decoding"])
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
    if flags.what == "context":
        recipe = ["experiment=context", "init_from=hf:google-t5/t5-small", "optimizer=noam"]
        cases = {"bpt_k32": (recipe, TOKENS), "dense": ([*recipe, "graph=dense"], TOKENS)}
        measure(training_step, cases, flags.rounds)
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
