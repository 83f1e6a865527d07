"""Kill a training run with KILL again and again, and compare it with one that was left alone.

    python scripts/kill_run.py [--kills 50] [--seed 0] [OVERRIDES]

The kills fall on start-up, steps, evaluations, saves and the final test. Each attempt is the
ordinary command in a fork of this process, which has imported torch once for all of them.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import mtgraph.cli.train
import mtgraph.training.run

STEPS_PER_KILL = 8
SETTINGS = [
    *("model.dropout=0.1", "trainer.ema=true", "trainer.clip_percentile=90"),
    *("trainer.batch_tokens=256", "trainer.micro_batch_tokens=128", "wandb.mode=disabled"),
    *("trainer.log_every=1", "trainer.save_every=3", "trainer.eval_every=25"),
]
TIMINGS = ("seconds", "tokens_per_second")


def start(run_dir: Path, overrides: list[str]) -> BaseProcess:
    def attempt() -> None:
        with run_dir.with_suffix(".log").open("a") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        sys.argv = ["mtgraph", *SETTINGS, *overrides, f"run_dir={run_dir}"]
        sys.exit(mtgraph.cli.main())

    process = multiprocessing.get_context("fork").Process(target=attempt)
    process.start()
    return process


def end(process: BaseProcess, run_dir: Path) -> None:
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"The run failed:\n{run_dir.with_suffix('.log').read_text()[-3000:]}")


def rows(run_dir: Path) -> list[dict]:
    path = run_dir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def kill_once(run_dir: Path, overrides: list[str], step: int, rng: random.Random) -> str:
    """Kill at a random moment before or soon after `step`; returns what was hit."""
    process, started = start(run_dir, overrides), time.time()
    metrics = run_dir / "metrics.jsonl"

    def wait_for(condition: Callable[[], object], pause: float) -> None:
        while process.is_alive() and not condition():
            time.sleep(pause)

    def is_training() -> bool:
        return metrics.exists() and metrics.stat().st_mtime > started

    def is_saving() -> bool:
        return is_training() and any(run_dir.glob("checkpoints/.*.partial"))

    moment = rng.choices(["start-up", "step", "save"], [1, 2, 2])[0]
    if moment == "start-up":
        time.sleep(rng.uniform(0, 0.6))
    else:
        wait_for(lambda: is_training() and any(row["step"] >= step for row in rows(run_dir)), 0.02)
        if moment == "save":
            wait_for(is_saving, 0.0005)
        time.sleep(rng.uniform(0, 0.005 if moment == "save" else 0.1))
    process.kill()
    end(process, run_dir)
    if process.exitcode == 0:
        return "too late"
    return "during a save" if is_saving() else "elsewhere" if is_training() else "during start-up"


def outcome(run_dir: Path, steps: int) -> dict[str, object]:
    last = f"checkpoints/step-{steps:08d}"
    files = [f"{last}/model.safetensors", f"{last}/training.safetensors"]
    files += ["model/model.safetensors", *sorted(path.name for path in run_dir.glob("test*.hyp"))]
    metrics = [{k: v for k, v in row.items() if k not in TIMINGS} for row in rows(run_dir)]
    return {name: (run_dir / name).read_bytes() for name in files} | {"metrics.jsonl": metrics}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    rng, steps = random.Random(arguments.seed), STEPS_PER_KILL * (arguments.kills + 2)
    overrides = [*arguments.overrides, f"trainer.max_steps={steps}"]
    # The last kill comes after the last step, while the model is chosen and tested.
    targets = sorted(rng.randrange(steps - 20) for _ in range(arguments.kills - 1))
    with tempfile.TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        end(start(calm, overrides), calm)
        hits = Counter(kill_once(killed, overrides, step, rng) for step in [*targets, steps])
        end(start(killed, overrides), killed)
        expected, found = outcome(calm, steps), outcome(killed, steps)
    print(f"{steps} steps. Kills: " + ", ".join(f"{n} {when}" for when, n in sorted(hits.items())))
    for name in expected:
        print(f"{name}: {'identical' if found.get(name) == expected[name] else 'DIFFERENT'}")
    return int(found != expected)


if __name__ == "__main__":
    sys.exit(main())
