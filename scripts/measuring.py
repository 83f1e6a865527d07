"""What the benchmarks of training and decoding share."""

import json
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from mtgraph import memory
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData
from mtgraph.distributed.ranks import Rank
from mtgraph.distributed.signals import Signals
from mtgraph.distributed.world import join
from mtgraph.kernels.cpu.bf16 import bf16_matmul
from mtgraph.kernels.cpu.linear import gains_from_bf16_inputs, is_amd_with_avx512
from mtgraph.kernels.cpu.matmul import matmul
from mtgraph.training.loader import Shard
from mtgraph.training.setup import set_up
from mtgraph.training.trainer import Trainer

PEER_SCRIPTS = Path(__file__).parent / "peers"


def matmul_flops() -> float:
    """The machine's fp32 rate on a large product, which is also printed."""
    return _flops(torch.mm, "fp32 matmul")


def matmul_limits() -> dict[str, float]:
    """The highest such rate, ours or torch's, in each precision that suits this processor."""
    limits = {"fp32": max(matmul_flops(), _flops(matmul, "ours") if is_amd_with_avx512() else 0.0)}
    if gains_from_bf16_inputs():
        limits["bf16"] = _flops(bf16_matmul, "ours in bf16")
    return limits


def _flops(product: Callable, name: str) -> float:
    matrix = torch.randn(2048, 2048)
    rate = 2 * 2048**3 / min(timeit.repeat(lambda: product(matrix, matrix), number=1, repeat=8))
    print(f"{rate / 1e9:.0f} GFLOP/s of {name} on {torch.get_num_threads()} threads")
    return rate


def spread(values: list[float], style: str = ".2f") -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratios(ours: list[float], theirs: list[float]) -> str:
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


@contextmanager
def running_trainer(config: RunConfig) -> Iterator[Trainer]:
    """A trainer at its first step, in a run folder that is then thrown away."""
    memory.reuse_freed_memory()
    with tempfile.TemporaryDirectory() as config.run_dir, join(Rank()) as world:
        Path(config.run_dir, "checkpoints").mkdir()
        yield set_up(config, world, Signals(is_rank_zero=True))


def training_speed(config: RunConfig, warm_up: int, steps: int) -> float:
    with running_trainer(config) as trainer, closing(trainer.loader.shards(0, 0)) as shards:
        speed_of_steps(trainer, shards, warm_up)
        return speed_of_steps(trainer, shards, steps)


def speed_of_steps(trainer: Trainer, shards: Iterator[Shard], steps: int) -> float:
    """Real target tokens a second of the trainer's own steps, batch building included."""
    started, tokens = time.perf_counter(), 0
    for shard in islice(shards, steps):
        trainer.step(shard, 1e-4)
        tokens += shard.global_tokens
    trainer.sync_metrics()
    return tokens / (time.perf_counter() - started)


def peer_task(config: RunConfig, data: PreparedData, folder: Path) -> dict:
    """Our model's shape, our batch size, and the corpus in our subwords."""
    task = {
        "model": asdict(config.model),
        "batch_tokens": config.trainer.batch_tokens,
        "threads": torch.get_num_threads(),
    }
    for name, split, count in [("train", data.train, len(data.train)), ("dev", data.dev, 16)]:
        task[name] = [str(folder / f"{name}.{side}") for side in ("source", "target")]
        for path, side in zip(task[name], (split.source, split.target), strict=True):
            lines = (" ".join(map(str, side[index].tolist())) + "\n" for index in range(count))
            Path(path).write_text("".join(lines))
    return task


def run_peer(environment: Path, name: str, task: dict) -> dict:
    python = environment / "bin" / "python"
    if not python.exists():
        raise SystemExit(f"{environment} holds no peers. Run scripts/peers/install.")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(task, file)
        file.flush()
        command = [python, PEER_SCRIPTS / f"{name}_peer.py", file.name]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])
