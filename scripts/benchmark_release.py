"""This checkout's speed against another's, in turns: training, and decoding in batches and singly.

    git worktree add ../release c620754
    python scripts/benchmark_release.py ../release --data multi30k --tiny runs/tiny --t5 t5

Both models must be of a format that both checkouts open. Each timing is a new process, which uses
only the interface that the manual shows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import mtgraph

HERE = Path(__file__).resolve().parents[1]


def training(overrides: list[str], steps: int) -> float:
    """Seconds for 1,000 target tokens, in the median step."""
    with tempfile.TemporaryDirectory() as folder:
        limits = [f"trainer.max_steps={steps}", "trainer.log_every=1", "decoding.beam=1"]
        mtgraph.train(*overrides, *limits, f"run_dir={folder}", "wandb.mode=disabled")
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    return 1000 / median(row["tokens_per_second"] for row in rows if row["split"] == "train")


def decoding(
    model: str, lines: list[str], int8: bool, singly: int, repair: bool = True
) -> list[float]:
    """Seconds for all lines at once, and for one line of the first few."""
    mtgraph.memory.reuse_freed_memory()  # As the commands do.
    translator = mtgraph.load(model, device="cpu", int8=int8)
    is_ours = Path(mtgraph.__file__).is_relative_to(HERE)  # c620754 has no repairs to turn off.
    translate = partial(translator.translate, beam=4, **({"repair": repair} if is_ours else {}))
    translate(lines[:8])
    started = time.perf_counter()
    translate(lines)
    between = time.perf_counter()
    for line in lines[:singly]:
        translate([line])
    return [between - started, (time.perf_counter() - between) / singly]


def in_checkout(checkout: Path, function: str, *arguments: object) -> list[float]:
    done = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps([function, arguments]),
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{checkout} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    return result if isinstance(result, list) else [result]


def main() -> None:
    from measuring import matmul_flops, ratios

    from mtgraph.data.formats.readers import read_side

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="Multi30k's folder")
    parser.add_argument("--tiny", required=True, help="a run of dataset=multi30k")
    parser.add_argument("--t5", required=True, help="t5-small, imported for en-de")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    matmul_flops()

    with tempfile.TemporaryDirectory() as corpus:
        for lang in ("en", "de"):  # The dev and test sets are small, since only steps are timed.
            for split, name, count in ("train", "train", 29_000), ("dev", "val", 2):
                lines = read_side(flags.data / f"{name}.{lang}.gz", lang).lines[:count]
                Path(corpus, f"{split}.{lang}").write_text("\n".join(lines) + "\n", "utf-8")
        data = ["dataset=custom", f"dataset.path={corpus}", "dataset.source_lang=en"]
        data += ["dataset.target_lang=de", f"cache_dir={corpus}/cache"]
        tuned = [*data, f"init_from={flags.t5}", "trainer.batch_tokens=1024"]
        tuned += ["finetune.add_characters=false"]  # The same vocabulary on both sides.
        lines = read_side(flags.data / "val.en.gz", "en").lines
        cases = {
            "training tiny": ("training", [*data, "model=tiny"], 30),
            "training t5-small": ("training", tuned, 7),
            "decoding tiny": ("decoding", flags.tiny, lines, False, 50),
            "decoding tiny, no repairs": ("decoding", flags.tiny, lines, False, 50, False),
            "decoding t5-small": ("decoding", flags.t5, lines[:200], False, 12),
            "decoding t5-small in 8 bits": ("decoding", flags.t5, lines[:400], True, 30),
        }
        for name in (name for name in cases if flags.only in name):
            turns = [in_checkout(c, *cases[name]) for c in [HERE, flags.other] * flags.rounds]
            for kind, seconds in zip(["", ", singly"], zip(*turns, strict=True), strict=False):
                ours, theirs = seconds[::2], seconds[1::2]
                times = f"{median(ours):.4f} s against {median(theirs):.4f}"
                print(f"{name}{kind}: {times}, {ratios(theirs, ours)} times as fast", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        main()
    else:
        import mtgraph.memory

        name, given = json.load(sys.stdin)
        print(json.dumps({"training": training, "decoding": decoding}[name](*given)))
