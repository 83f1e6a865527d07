"""Beam-5 decoding of a finished run's test set, against Sockeye and CTranslate2.

The peers get untrained models of the same shape and vocabulary. Each of their sentences is held
to the length of our translation, in batches of one length, so they spend no step beyond it.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from measuring import matmul_flops, peer_task, ratios, run_peer, spread
from omegaconf import OmegaConf

import mtgraph
from mtgraph.cli.hydra.compose import validate
from mtgraph.data.prepare import prepare
from mtgraph.evaluation.metrics import score
from mtgraph.memory import reuse_freed_memory

BEAM = 5


def seconds_to_first_line(run: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "mtgraph", "translate", run, "-i", run / "test.src"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        seconds = time.perf_counter() - started
        process.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    matmul_flops()
    reuse_freed_memory()  # As the commands do.
    config = validate(OmegaConf.load(flags.run / "config.yaml"))
    data = prepare(config.dataset, Path(config.cache_dir))
    sources, subwords = data.test.source_text(), data.subwords
    ours = {
        "mtgraph": mtgraph.load(flags.run, device="cpu"),
        "mtgraph int8": mtgraph.load(flags.run, int8=True),
    }
    outputs = {name: translator.translate(sources, beam=BEAM) for name, translator in ours.items()}

    groups = defaultdict(list)
    lengths = [len(ids) for ids in subwords.target.encode(outputs["mtgraph"])]
    for ids, length in zip(subwords.source.encode(sources), lengths, strict=True):
        groups[length].append(list(map(str, ids)))
    pieces = ["<blank>", "<unk>", "<s>", "</s>", *map(str, range(4, len(subwords.target)))]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        task = peer_task(config, data, Path(folder))
        task |= {"beam": BEAM, "groups": sorted(groups.items()), "pieces": pieces}
        for _ in range(flags.rounds):
            for name, translator in ours.items():
                started = time.perf_counter()
                translator.translate(sources, beam=BEAM)
                seconds[name].append(time.perf_counter() - started)
            for name in ("sockeye", "ctranslate2"):
                result = run_peer(flags.peers, name, task)
                if abs(result["tokens"] / sum(lengths) - 1) > 0.01:
                    raise SystemExit(f"{name} wrote {result['tokens']} tokens, not {sum(lengths)}.")
                seconds[name].append(result["seconds"])

    print(f"{len(sources)} sentences, {sum(lengths)} target tokens")
    for name, own in seconds.items():
        print(f"{name}: {spread(own)} s, {ratios(own, seconds['mtgraph'])} times mtgraph's time")
    for name, lines in outputs.items():
        bleu = score(lines, data.test.reference_text(), config.dataset.target_lang)["bleu"]
        print(f"{name}: BLEU {bleu:.2f}")
    waits = [seconds_to_first_line(flags.run) for _ in range(flags.rounds)]
    print(f"translate prints its first line after {spread(waits)} s")


if __name__ == "__main__":
    main()
