"""Records what a release does, for tests/test_release.py. Run it with that release installed.

The files beside it are of commit 30cee49. Never record them again: later code must match them.
"""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
CORPUS = HERE.parent / "stored/format-1/corpus"
SMALL = [
    *("model.encoder_layers=2", "model.decoder_layers=2", "model.dim=16", "model.ff_dim=32"),
    *("model.heads=2", "model.dropout=0.1", "model.attention_dropout=0.1", "decoding.beam=3"),
    *("trainer.batch_tokens=256", "trainer.micro_batch_tokens=128", "trainer.max_steps=30"),
    *("trainer.log_every=1", "trainer.eval_every=15", "trainer.save_every=10"),
    *("optimizer.warmup_steps=10", "decoding.max_length_ratio=1", "wandb.mode=disabled"),
]
SENTENCES = ["dataset.name=custom", "dataset.path=corpus", "dataset.vocab_size=400"]
CASES = {
    "bpt": ["graph.k=2"],
    "dense": ["graph=dense", "model.positions=both", "model.norm=post", "model.tie=none"],
    "window": ["graph=window", "graph.size=2", "trainer.r_drop=1", "trainer.clip_percentile=50"],
    "strided": ["graph=strided", "graph.size=1", "graph.stride=3", "dataset.joint_vocab=false"],
    "lamb": ["optimizer=lamb", "trainer.subword_sampling=0.2"],
    "muon": ["optimizer=muon", "trainer.ema=true"],
    "documents": ["dataset.path=documents", "dataset.documents=blank", "dataset.context=48"],
    "init_from": ["init_from=stopped", "graph=window"],
}


def overrides(case):
    return [*SMALL, *SENTENCES, *CASES[case], f"run_dir={case}"]


def lay_out(folder):
    """The corpus, and the same with a document border after every third sentence."""
    shutil.copytree(CORPUS, folder / "corpus")
    (folder / "documents").mkdir()
    for file in CORPUS.iterdir():
        lines = file.read_text("utf-8").splitlines()
        documents = ["\n".join(lines[i : i + 3]) for i in range(0, len(lines), 3)]
        (folder / "documents" / file.name).write_text("\n\n".join(documents) + "\n", "utf-8")


def outcome(run_dir):
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    return {
        "train": [row["loss"] for row in rows if row["split"] == "train"],
        "dev": [row["loss"] for row in rows if row["split"] == "dev"],
        "translations": (run_dir / "test.hyp").read_text("utf-8").splitlines(),
    }


def record(folder):
    lay_out(folder)
    command = [sys.executable, "-m", "mtgraph"]
    process = subprocess.Popen([*command, *overrides("muon")], cwd=folder)
    while not (folder / "muon/checkpoints/step-00000010").exists():
        time.sleep(0.001)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM
    # Without what speaks of the machine that this ran on, and with the last checkpoint only.
    leave_out = shutil.ignore_patterns("provenance.jsonl", ".lock", "config.yaml", "step-*10")
    for copy in (HERE / "stopped", folder / "stopped"):
        shutil.copytree(folder / "muon", copy, ignore=leave_out)
    subprocess.run(
        [*command, *overrides("init_from"), "trainer.max_steps=10"], cwd=folder, check=True
    )
    only_checkpoint = shutil.ignore_patterns(
        ".*", "*.yaml", "prov*", "test.*", "results.json", "model"
    )
    shutil.copytree(folder / "init_from", HERE / "stopped_init_from", ignore=only_checkpoint)
    for file in HERE.glob("stopped*/checkpoints/*/training.json"):
        file.write_text(file.read_text().replace(f"{folder}/", ""))
    for case in CASES:
        subprocess.run([*command, *overrides(case)], cwd=folder, check=True)
    outcomes = {case: outcome(folder / case) for case in CASES}
    text = json.dumps(outcomes, indent=1, ensure_ascii=False)
    (HERE / "outcomes.json").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
