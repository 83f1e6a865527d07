"""What each of the CPU's fast paths gains: a model's time without it, over its time with all.

    python scripts/benchmark_kernels.py t5 --source val.en --target val.de

Training is a forward and a backward pass, in fp32 and, where that is the default, in bf16.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import matmul_flops, ratios
from torch import nn

from mtgraph import memory
from mtgraph.accelerate import accelerate, store_by_column
from mtgraph.data.formats.readers import read_side
from mtgraph.data.windows import Window
from mtgraph.decoding import decoder, search
from mtgraph.kernels.cpu import linear, top_k
from mtgraph.model.layers import Activation, Dropout, FeedForward, Projection
from mtgraph.model.log_probs import Head
from mtgraph.model.positions import Rotate
from mtgraph.model.stored import TranslationModel, load_model
from mtgraph.training.objective import cross_entropy
from mtgraph.translation.translator import Translator

# By name: the plain classes that then stay, or what is patched out.
MODULES = {
    "matmul": [Projection, FeedForward],
    "ReLU's zeros": [FeedForward],
    "RMS norm": [nn.RMSNorm],
    "dropout": [Dropout],
    "RoPE": [Rotate],
    "SwiGLU": [Activation],
    "head": [Head],
}
PATCHES = {
    "top-k": (search, "best_log_probs", top_k.plain_best_log_probs),
    "replay": (decoder, "REPLAY_ROWS", 0),
}


@contextmanager
def without(name: str, model: TranslationModel) -> Iterator[TranslationModel]:
    classes = {module: type(module) for module in model.network.modules()}
    with ExitStack() as undo:
        accelerate(model.network, MODULES.get(name, ()))
        if name in PATCHES:
            undo.enter_context(mock.patch.object(*PATCHES[name]))
        yield model
    for module, plain in classes.items():
        module.__class__ = plain


def train(windows: list[Window], in_bf16: bool, model: TranslationModel) -> None:
    with linear.bf16_inputs(in_bf16):
        batch = model.network.batch(windows, model.subwords.framing)
        cross_entropy(model.network.train(), batch, 0.1).total.backward()


def decode(calls: list[list[str]], model: TranslationModel) -> None:
    translator = Translator(model)
    for lines in calls:
        translator.translate(lines, beam=4)


def compare(
    title: str, model: TranslationModel, work: Callable, names: list[str], rounds: int
) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in ["", *names]}
    for name in [*seconds] * (rounds + 1):
        with without(name, model):
            started = time.perf_counter()
            work(model)
            seconds[name].append(time.perf_counter() - started)
    print(f"{title}: {min(seconds['']):.3f} s")
    for name in names:  # The first round may compile.
        print(f"  without {name}: {ratios(seconds[name][1:], seconds[''][1:])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--target", type=Path, required=True)
    parser.add_argument("--sentences", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    memory.reuse_freed_memory()
    matmul_flops()
    model = load_model(flags.run)
    sources = read_side(flags.source, model.source_lang).lines[: flags.sentences]
    targets = read_side(flags.target, model.target_lang).lines[: flags.sentences]
    pairs = zip(
        model.subwords.source.encode(sources), model.subwords.target.encode(targets), strict=True
    )
    windows = [Window([np.array(source)], [np.array(target)]) for source, target in pairs]

    race = partial(compare, model=model, rounds=flags.rounds)
    for in_bf16 in sorted({False, linear.gains_from_bf16_inputs()}):
        race(
            f"Training in {'bf16' if in_bf16 else 'fp32'}",
            work=partial(train, windows, in_bf16),
            names=[*MODULES],
        )
    store_by_column(model.network.eval())
    race(
        "Decoding in a batch",
        work=partial(decode, [sources]),
        names=["matmul", "ReLU's zeros", "RMS norm", "top-k"],
    )
    race(
        "Decoding singly",
        work=partial(decode, [[line] for line in sources[:4]]),
        names=["ReLU's zeros", "RMS norm", "replay"],
    )


if __name__ == "__main__":
    main()
