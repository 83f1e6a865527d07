"""Decoding speed on a finished run's test set, or of any model on --source and --reference.

On a GPU it compares the precisions. On a CPU it compares fp32 and int8 with the peers, if they are
installed. CTranslate2 loads our export, which needs graph=dense, and first tries several batch
sizes and both ways to share the threads. Sockeye loads no export, so it gets an untrained model of
a run's shape, and each sentence is held to the length of our translation.
"""

import argparse
import gc
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from math import ceil
from operator import eq
from pathlib import Path
from unittest.mock import patch

import torch
from measuring import matmul_flops, peer_task, ratios, run_peer, spread
from omegaconf import OmegaConf
from sentencepiece import SentencePieceProcessor

import mtgraph
from mtgraph.cli.hydra.compose import validate
from mtgraph.convert.exporting import export_model
from mtgraph.data.formats.readers import read_side
from mtgraph.data.prepare import prepare
from mtgraph.decoding import decoder, search
from mtgraph.evaluation.metrics import score
from mtgraph.kernels import cuda_graphs
from mtgraph.memory import reuse_freed_memory
from mtgraph.translation.translator import Translator

GPU_LINES = 4096  # As many as `translate` takes at once. A smaller test set is repeated.
# Translates the lines, all at once or else one by one. Gives seconds and any real translations.
Decoder = Callable[[list[str], bool], tuple[float, list[str]]]


def ours(translator: Translator, beam: int, lines: list[str], singly: bool) -> tuple:
    translator.translate(lines[:3], beam=beam)
    calls, started = [[line] for line in lines] if singly else [lines], time.perf_counter()
    found = [text for call in calls for text in translator.translate(call, beam=beam)]
    return time.perf_counter() - started, found


@patch.multiple(decoder, GRAPH_ROWS=0, REPLAY_ROWS=0)
@patch.multiple(search, GRAPH_ROWS=0, FEW_LANES=0)
def without_replay(decode: Decoder, lines: list[str], singly: bool) -> tuple:
    return decode(lines, singly)


def ctranslate2(flags: argparse.Namespace, lines: list[str], folder: Path) -> dict[str, Decoder]:
    """Its time leaves out the tokenizer's, which ours includes."""
    model, threads = mtgraph.load(flags.run, device="cpu").model, torch.get_num_threads()
    export_model(model, "ctranslate2", folder, None)
    source, target = (
        SentencePieceProcessor(str(folder / f"{x}.spm")) for x in ("source", "target")
    )

    def decode(settings: dict, lines: list[str], singly: bool) -> tuple:
        sentences = source.encode([model.subwords.task + line for line in lines], out_type=str)
        task = {"folder": str(folder), "threads": threads, "beam": flags.beam} | settings
        task |= {"sentences": sentences} | ({"batch": 1, "workers": 1} if singly else {})
        result = run_peer(flags.peers, "ctranslate2", task)
        return result["seconds"], target.decode(result["pieces"])

    decoders = {}
    for name, kind in ("fp32", "float32"), ("int8", "int8"):
        if name in flags.precisions:
            choices = product(flags.their_batches, {1, threads})
            tried = [{"type": kind, "batch": size, "workers": count} for size, count in choices]
            best = min(tried, key=lambda settings: decode(settings, lines, False)[0])
            print(f"CTranslate2 is fastest with {best}")
            decoders[f"CTranslate2 {name}"] = partial(decode, best)
    return decoders


def sockeye(flags: argparse.Namespace, first: Decoder, folder: Path) -> Decoder:
    config = validate(OmegaConf.load(flags.run / "config.yaml"))
    data = prepare(config.dataset, Path(config.cache_dir))
    task, subwords = peer_task(config, data, folder) | {"beam": flags.beam}, data.subwords

    def decode(lines: list[str], _singly: bool) -> tuple:
        lengths, groups = (
            list(map(len, subwords.target.encode(first(lines, False)[1]))),
            defaultdict(list),
        )
        for ids, length in zip(subwords.source.encode(lines), lengths, strict=True):
            groups[length].append(list(map(str, ids)))
        result = run_peer(flags.peers, "sockeye", task | {"groups": sorted(groups.items())})
        if abs(result["tokens"] / sum(lengths) - 1) > 0.01:
            raise SystemExit(f"Sockeye wrote {result['tokens']} tokens, not {sum(lengths)}.")
        return result["seconds"], []

    return decode


def race(decoders: dict[str, Decoder], lines: list[str], singly: bool, rounds: int) -> tuple:
    """Each decoder's seconds in every round, and its translations."""
    seconds, outputs = defaultdict(list), {}
    for name, decode in [*decoders.items()] * rounds:
        taken, outputs[name] = decode(lines, singly)
        seconds[name].append(taken)
    return seconds, outputs


def times_ours(name: str, seconds: dict[str, list[float]]) -> str:
    """A peer is set against mtgraph at its own precision, and mtgraph against its first row."""
    twin = name.replace("CTranslate2", "mtgraph")
    base = twin if twin != name else next(iter(seconds))
    return f"{ratios(seconds[name], seconds[base])} times the time of {base}"


def seconds_to_first_line(run: Path, source: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "mtgraph", "translate", run, "-i", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        seconds = time.perf_counter() - started
        process.terminate()
    return seconds


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", type=Path)
    add("others", type=Path, nargs="*", help="more models, which only mtgraph decodes")
    add("--source", type=Path)
    add("--reference", type=Path)
    add("--sentences", type=int, help="a random sample of this many")
    add("--singly", type=int, default=16, help="sentences that are also timed one by one")
    add("--without-replay", action="store_true", help="also with no CUDA graphs or CPU tapes")
    add("--beam", type=int, default=5)
    add("--precisions", nargs="+", choices=["fp32", "int8"], default=["fp32", "int8"])
    add("--their-batches", type=int, nargs="+", default=[8, 16, 32, 128], metavar="SENTENCES")
    add("--peers", type=Path, default=Path(".venv-peers"))
    add("--rounds", type=int, default=3)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    reuse_freed_memory()  # As the commands do.
    first = mtgraph.load(flags.run, device=flags.device)
    source_lang, target_lang = first.model.source_lang, first.model.target_lang
    sources = read_side(flags.source or flags.run / "test.src", source_lang).lines
    references = read_side(flags.reference or flags.run / "test.ref", target_lang).lines
    pairs = list(zip(sources, references, strict=True))
    pairs = random.Random(0).sample(pairs, min(len(pairs), flags.sentences or len(pairs)))
    sources, references = map(list, zip(*pairs, strict=True))

    if is_cpu := flags.device == "cpu":
        matmul_flops()
        load = partial(mtgraph.load, device="cpu")
        own = {f"mtgraph {p}": load(flags.run, int8=p == "int8") for p in flags.precisions}
        own |= {f"mtgraph fp32, {other}": load(other) for other in flags.others}
    else:
        print(torch.cuda.get_device_name(flags.device))
        sources *= ceil(GPU_LINES / len(sources))
        exact = mtgraph.load(flags.run, device=flags.device, precision="fp32")
        own = {f"mtgraph {one.precision}": one for one in (first, exact)}
    decoders = {name: partial(ours, one, flags.beam) for name, one in own.items()}
    default = next(iter(own))
    if flags.without_replay:
        decoders[f"{default}, no replay"] = partial(without_replay, decoders[default])
    gc.freeze()  # The commands do this too.

    with tempfile.TemporaryDirectory() as folder:
        if is_cpu and not flags.peers.exists():
            print(f"{flags.peers} holds no peers. scripts/peers/install adds them.")
        elif is_cpu:
            if first.model.network.topology.is_complete:
                decoders |= ctranslate2(flags, sources, Path(folder, "export"))
            if not first.model.origin and (flags.run / "config.yaml").exists():
                decoders["Sockeye"] = sockeye(flags, decoders[default], Path(folder))
        seconds, outputs = race(decoders, sources, False, flags.rounds)
        decoders.pop("Sockeye", None)
        few = sources[: flags.singly]
        waits, _ = race(decoders, few, True, flags.rounds if few else 0)

    print(f"{len(sources)} sentences at beam {flags.beam}")
    for name, lines in outputs.items():
        tokens = sum(map(len, first.model.subwords.target.encode(lines or outputs[default])))
        rates = spread([tokens / taken for taken in seconds[name]], ",.0f")
        print(f"{name}: {spread(seconds[name])} s, {rates} tokens a second")
        print(f"  {times_ours(name, seconds)}")
        if lines:
            bleu = score(lines[: len(references)], references, target_lang)["bleu"]
            same = sum(map(eq, lines, outputs[default])) / len(lines)
            print(f"  BLEU {bleu:.2f}, {same:.1%} of the lines as from {default}")
        if name in waits:
            each = spread([1000 * taken / len(few) for taken in waits[name]], ".0f")
            print(f"  one sentence at a time: {each} ms, {times_ours(name, waits)}")
    if is_cpu and not flags.source:
        waits = [seconds_to_first_line(flags.run, flags.run / "test.src") for _ in range(3)]
        print(f"translate prints its first line after {spread(waits)} s")
    if cuda_graphs.failures:
        raise SystemExit(f"A CUDA graph failed: {cuda_graphs.failures[0]}")


if __name__ == "__main__":
    main()
