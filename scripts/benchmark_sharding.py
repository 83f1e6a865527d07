"""The peak memory of a process, with sharding and without, against the estimate.

    python scripts/benchmark_sharding.py [--processes 4] [OVERRIDES]

One run of a random model of 505M parameters is started sharded, resumed sharded, and resumed in one
plain process. Each time it takes a step, saves, and scores a dev and a test line. That needs 13 GiB
of memory and 14 GiB of disk, but no quiet machine.
"""

import argparse
import json
import logging
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil

from mtgraph.cli.hydra.compose import compose
from mtgraph.config.run import Job, RunConfig
from mtgraph.data.synthetic import toy
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.supervisor import supervise
from mtgraph.training.run import run_rank

SETTINGS = """dataset.name=custom dataset.vocab_size=500 wandb.mode=disabled
model.dim=1280 model.ff_dim=5120 model.heads=20 model.encoder_layers=11 model.decoder_layers=11
trainer.batch_tokens=64 trainer.micro_batch_tokens=20 trainer.ema=false trainer.keep_last=1
decoding.beam=1 decoding.max_length_ratio=0 decoding.max_length_extra=1"""


def run(config: RunConfig, me: Rank) -> int:
    """Returns the bytes of the idle process: one that has only imported what it needs."""
    if me.size > 1:
        import_module("mtgraph.distributed.fsdp")
    idle = psutil.Process().memory_info().rss
    run_rank(config, Job(), me, Signals(me.number == 0))
    return idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("overrides", nargs="*")
    flags, peaks = parser.parse_args(), []
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus")).mkdir()
        for name, text in toy.generate().items():
            lines = text.splitlines(keepends=True)[: 200 if name.startswith("train") else 1]
            (corpus / name).write_text("".join(lines), "utf-8")
        places = [f"dataset.path={corpus}", f"run_dir={folder}/run", f"cache_dir={folder}/cache"]
        ways = {"sharded": flags.processes, "resumed": flags.processes, "plain": 1}
        for step, (way, count) in enumerate(ways.items(), 1):
            own = [f"trainer.max_steps={step}", "trainer.sharding=fsdp"]
            config = compose([*SETTINGS.split(), *places, *own, *flags.overrides])
            idle = supervise(partial(run, config), count)
            results = json.loads(Path(config.run_dir, "results.json").read_text())
            peaks.append(results["peak_memory_bytes"] - idle)
            estimate, peak = results["estimated_memory_bytes"] / 2**30, peaks[-1] / 2**30
            print(
                f"{way:8} {results['parameters']:,} parameters on {count}: {peak:.2f} "
                f"GiB above idle, estimated {estimate:.2f} ({estimate / peak - 1:+.0%})",
                flush=True,
            )
    print(f"The highest rank has {max(peaks[:2]) / peaks[2]:.0%} of the plain process's peak.")


if __name__ == "__main__":
    main()
