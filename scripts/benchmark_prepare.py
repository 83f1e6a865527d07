"""Time and memory of `mtgraph prepare`, and of a later run's first step, on a WMT-sized corpus.

    python scripts/benchmark_prepare.py --pairs 450000 4500000

The corpus is generated: a million word forms a language with Zipf frequencies, and sentences of
WMT14's mean length. Each command runs in a fresh process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

MEAN_WORDS = {"en": 23.0, "de": 21.5}
SYLLABLES = {
    "en": [c + v for c in [*"bcdfghlmnprstwy", "th", "st", ""] for v in [*"aeiou", "er", "in"]],
    "de": [c + v for c in [*"bdfghklmnrstwz", "sch", "ch"] for v in [*"aeiuü", "en", "ei", "ung"]],
}
WORD_FORMS = 10**6
BLOCK = 50_000


def lexicon(lang: str) -> np.ndarray:
    """Words by falling frequency. Frequent ones are short, as in real text."""
    rng = np.random.default_rng(list(lang.encode()))
    syllables = np.array(SYLLABLES[lang], object)
    lengths = 1 + np.log10(np.arange(1, WORD_FORMS + 1)) * rng.uniform(0.2, 0.9, WORD_FORMS)
    words = np.full(WORD_FORMS, "", object)
    for position in range(int(lengths.max()) + 1):
        growing = np.flatnonzero(lengths > position + 0.5)
        words[growing] += rng.choice(syllables, len(growing))
    return words


def write_corpus(folder: Path, sizes: dict[str, int]) -> None:
    folder.mkdir()
    for lang, mean in MEAN_WORDS.items():
        words, rng = lexicon(lang), np.random.default_rng([1, *lang.encode()])
        shared = np.random.default_rng(0)  # gives both languages the same relative lengths
        for split, size in sizes.items():
            with (folder / f"{split}.{lang}").open("w", encoding="utf-8") as file:
                for start in range(0, size, BLOCK):
                    relative = shared.gamma(3, 1 / 3, min(BLOCK, size - start))
                    ends = np.cumsum(1 + (relative * (mean - 0.5)).astype(int))
                    # Log-uniform ranks would be Zipf; the beta thins the tail, as in real text.
                    ranks = (WORD_FORMS ** rng.beta(1, 1.3, ends[-1])).astype(int) - 1
                    drawn, bounds = words[ranks].tolist(), ends.tolist()
                    spans = zip([0, *bounds], bounds, strict=False)
                    file.writelines(" ".join(drawn[a:b]) + ".\n" for a, b in spans)


def measure(arguments: list[str], log: Path, until: Path | None = None) -> tuple[float, float]:
    """Seconds until the command ends or first writes `until`, and its peak memory in GiB."""
    with log.open("w") as output:
        start = time.perf_counter()
        command = [sys.executable, "-m", "mtgraph", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if until and until.exists() and until.stat().st_size:
                os.kill(process.pid, 9)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
    if ended[1] and not (until and until.exists() and until.stat().st_size):
        sys.exit(log.read_text())
    return seconds, ended[2].ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def benchmark(pairs: int, folder: Path) -> None:
    corpus, log = folder / "corpus", folder / "log"
    with ProcessPoolExecutor(1) as pool:  # a child would inherit this process's peak memory
        pool.submit(write_corpus, corpus, {"train": pairs, "dev": 3000, "test": 3003}).result()
    megabytes = sum(path.stat().st_size for path in corpus.iterdir()) / 1e6
    print(f"{pairs:,} pairs, {megabytes:,.0f} MB", flush=True)
    data = ["dataset=custom", "dataset.vocab_size=32000", f"dataset.path='{corpus}'"]
    data.append(f"cache_dir='{folder / 'cache'}'")
    run = [f"run_dir='{folder / 'run'}'", "trainer.log_every=1", "wandb.mode=disabled"]
    for name, arguments, until in [
        ("prepare", ["prepare", *data], None),
        ("prepare again", ["prepare", *data], None),
        ("first step", [*data, *run], folder / "run" / "metrics.jsonl"),
    ]:
        seconds, memory = measure(arguments, log, until)
        if name == "prepare":
            print(log.read_text())
        print(f"{name:<14}{seconds:7.1f} s{memory:6.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    for pairs in parser.parse_args().pairs:
        with tempfile.TemporaryDirectory() as folder:
            benchmark(pairs, Path(folder))


if __name__ == "__main__":
    main()
