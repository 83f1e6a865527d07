"""How much faster several one-thread processes train than one.

    python scripts/benchmark_scaling.py dataset=multi30k trainer.micro_batch_tokens=1024

Both take the same steps, in turn. Each run is stopped after the steps that are timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WARM_UP_STEPS = 3


def tokens_per_second(processes: int, steps: int, overrides: list[str]) -> float:
    """By the clock, so the building of batches and all waiting count too."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run_dir={folder}", f"trainer.nproc={processes}", "trainer.log_every=1"]
        command = [sys.executable, "-m", "mtgraph", *overrides, *settings, "wandb.mode=disabled"]
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as run:
            assert run.stderr
            log = []
            for line in run.stderr:
                log.append(line)
                if line.startswith(f"step {WARM_UP_STEPS + steps} "):
                    run.terminate()
        if run.returncode not in (0, 143):
            sys.exit("".join(log))
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    first, *timed = [row for row in rows if row["split"] == "train"][WARM_UP_STEPS - 1 :][
        : steps + 1
    ]
    return sum(row["tokens"] for row in timed) / (timed[-1]["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    ratios = []
    for _ in range(arguments.repeats):
        one, many = (
            tokens_per_second(count, arguments.steps, arguments.overrides)
            for count in (1, arguments.processes)
        )
        ratios.append(many / one)
        print(f"1 process: {one:,.0f} tokens/s, {arguments.processes}: {many:,.0f}", flush=True)
    print(f"Speed-up: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
