"""Beam-5 decoding of a finished run's test set, in target tokens a second.

On a GPU it compares the precisions. On a CPU it compares int8, and Sockeye and CTranslate2 if they
are installed. The peers get untrained models of the same shape and vocabulary. Each of their
sentences is held to the length of our translation, in batches of one length, so they spend no step
beyond it.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import ceil
from operator import eq
from pathlib import Path
from timeit import timeit

import torch
from measuring import matmul_flops, peer_task, ratios, run_peer, spread
from omegaconf import OmegaConf

import mtgraph
from mtgraph.cli.hydra.compose import validate
from mtgraph.data.formats.lines import read_lines
from mtgraph.data.prepare import prepare
from mtgraph.evaluation.metrics import score
from mtgraph.memory import reuse_freed_memory

BEAM = 5
GPU_LINES = 4096  # As many as `translate` takes at once. A smaller test set is repeated.


def seconds_to_first_line(run: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "mtgraph", "translate", run, "-i", run / "test.src"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        seconds = time.perf_counter() - started
        process.terminate()
    return seconds


def peer_seconds(run: Path, peers: Path, outputs: list[str], folder: Path) -> dict[str, Callable]:
    """For each peer, a function that times it once."""
    config = validate(OmegaConf.load(run / "config.yaml"))
    data = prepare(config.dataset, Path(config.cache_dir))
    subwords, groups = data.subwords, defaultdict(list)
    lengths = [len(ids) for ids in subwords.target.encode(outputs)]
    for ids, length in zip(subwords.source.encode(data.test.source_text()), lengths, strict=True):
        groups[length].append(list(map(str, ids)))
    pieces = ["<blank>", "<unk>", "<s>", "</s>", *map(str, range(4, len(subwords.target)))]
    task = peer_task(config, data, folder)
    task |= {"beam": BEAM, "groups": sorted(groups.items()), "pieces": pieces}

    def seconds(name: str) -> float:
        result = run_peer(peers, name, task)
        if abs(result["tokens"] / sum(lengths) - 1) > 0.01:
            raise SystemExit(f"{name} wrote {result['tokens']} tokens, not {sum(lengths)}.")
        return result["seconds"]

    return {name: partial(seconds, name) for name in ("sockeye", "ctranslate2")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args()
    reuse_freed_memory()  # As the commands do.
    sources, references = (list(read_lines(flags.run / f"test.{x}")) for x in ("src", "ref"))
    first = mtgraph.load(flags.run, device=flags.device)
    if flags.device == "cpu":
        matmul_flops()
        ours = {"mtgraph": first, "mtgraph int8": mtgraph.load(flags.run, int8=True)}
    else:
        print(torch.cuda.get_device_name(flags.device))
        sources *= ceil(GPU_LINES / len(sources))
        exact = mtgraph.load(flags.run, device=flags.device, precision="fp32")
        ours = {f"mtgraph {one.precision}": one for one in (first, exact)}
    outputs = {name: translator.translate(sources, beam=BEAM) for name, translator in ours.items()}
    default = next(iter(ours))

    timers = {
        name: partial(
            timeit, partial(translator.translate, sources, beam=BEAM), gc.enable, number=1
        )
        for name, translator in ours.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        if flags.device == "cpu" and flags.peers.exists():
            timers |= peer_seconds(flags.run, flags.peers, outputs[default], Path(folder))
        elif flags.device == "cpu":
            print(f"{flags.peers} holds no peers. scripts/peers/install adds them.")
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(flags.rounds)]

    tokens = sum(map(len, first.model.subwords.target.encode(outputs[default])))
    print(f"{len(sources)} sentences, {tokens} target tokens")
    for name in timers:
        own, base = ([seconds[key] for seconds in rounds] for key in (name, default))
        print(
            f"{name}: {spread(own)} s, {spread([tokens / s for s in own], ',.0f')} tokens a "
            f"second, {ratios(own, base)} times the time of {default}"
        )
    for name, lines in outputs.items():
        bleu = score(lines[: len(references)], references, first.model.target_lang)["bleu"]
        same = sum(map(eq, lines, outputs[default])) / len(lines)
        print(f"{name}: BLEU {bleu:.2f}, {same:.1%} of the lines as from {default}")
    if flags.device == "cpu":
        waits = [seconds_to_first_line(flags.run) for _ in range(flags.rounds)]
        print(f"translate prints its first line after {spread(waits)} s")


if __name__ == "__main__":
    main()
