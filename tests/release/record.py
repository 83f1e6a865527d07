"""Records what a release does. Run `record.py FORMAT` with that format's release installed.

Format 1, for tests/test_release.py, is of commit 30cee49 and lies beside this file. Format 2, for
tests/test_format_2.py, is of commit c620754 and lies in format-2/. Never record them again: later
code must match them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from itertools import chain, zip_longest
from pathlib import Path

import mtgraph

HERE = Path(__file__).resolve().parent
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
COMMAND = [sys.executable, "-m", "mtgraph"]

FORMAT_2 = HERE / "format-2"
BRIEF = [
    *("trainer.batch_tokens=192", "trainer.micro_batch_tokens=96", "trainer.max_steps=12"),
    *("trainer.log_every=1", "trainer.eval_every=6", "trainer.save_every=4", "decoding.beam=3"),
    *("trainer.average_last=2", "dataset.name=custom", "wandb.mode=disabled"),
]
TUNED = ["dataset.path=corpus", "optimizer.peak_rate=0.001", "optimizer.warmup_steps=2"]
T5, BART = (["init_from=" + name, *TUNED] for name in ("t5", "bart"))
SCRATCH = [*SMALL[:7], *SENTENCES[1:], "optimizer.warmup_steps=10"]
SCRATCH += ["optimizer.peak_rate=0.01", "trainer.max_steps=40", "trainer.eval_every=20"]
WINDOWS = ["dataset.path=documents", "dataset.documents=blank", "dataset.context=40"]
CONTEXT = ["experiment=context", *WINDOWS, "dataset.overlap=0.4", "trainer.min_context=16"]
CASES_2 = {
    "t5_tuned": T5,
    "bart_tuned": BART,
    "t5_context": [*T5, *CONTEXT, "graph=bpt", "graph.k=1"],
    "t5_dense_context": [*T5, *CONTEXT, "graph=dense", "model.cross_context=1"],
    "bart_context": [*BART, *CONTEXT, "graph=bpt", "graph.k=1", "model.target_context=false"],
    "learned_spans": [*SCRATCH, *WINDOWS, "model.spans=learned", "graph.k=1", "dataset.overlap=1"],
    "cross_context": [*SCRATCH, *WINDOWS, "model.spans=pooled", "model.cross_context=1"],
    "lora": [*T5, "finetune.lora_rank=2"],
    "r_drop": [*BART, "trainer.r_drop=1"],
    "own_loss": [*T5, "loss._target_=release.own_parts.focal", "loss.gamma=2"],
    "own_layers": [
        *(*SCRATCH, "model.spans=learned", "graph.k=1", "optimizer.peak_rate=0.02"),
        "model.encoder_layer._target_=release.own_parts.Macaron",
        "model.decoder_layer._target_=release.own_parts.Adapted",
    ],
}
STOPPED_2 = ["t5_context", "lora"]
FOLDER = "<folder>"  # Stands for the working folder in a stored run.
TRUST = ["release.own_parts.Macaron", "release.own_parts.Adapted"]
DRAWS = {"sample": True, "n_best": 3, "seed": 5}
SEARCHES = {
    "greedy": {"beam": 1},
    "beam": {"beam": 4, "n_best": 4},
    "length_penalty": {"beam": 4, "n_best": 2, "length_penalty": 2.0, "length_offset": 0.0},
    "top_k": DRAWS | {"top_k": 4, "temperature": 0.8},
    "top_p": DRAWS | {"top_p": 0.8},
    "mbr": {"beam": 3, "n_best": 3, "mbr": True},
    "prefix": {"beam": 3, "n_best": 2, "prefix": "Manchmal "},
    "open_prefix": {"beam": 3, "n_best": 2, "prefix": "Ein"},
}


def overrides(case):
    if case in CASES_2:
        return [*BRIEF, *CASES_2[case], f"run_dir={case}"]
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


def lines_of(lang, *splits):
    files = (CORPUS / f"{split}.{lang}" for split in splits)
    return [line for file in files for line in file.read_text("utf-8").splitlines()]


def answers(*runs, **options):
    """The scores of the references, and the n-best lists, of two documents."""
    translator = mtgraph.load(*runs, device="cpu", trust=TRUST)
    sources, targets = ([lines_of(lang, "dev"), lines_of(lang, "test")] for lang in ("en", "de"))
    found = list(chain(*translator.candidates(sources, **options)))
    return {
        "scores": list(chain(*translator.score_documents(sources, targets))),
        "n_best": [[candidate.text for candidate in line] for line in found],
        "n_best_scores": [[candidate.score for candidate in line] for line in found],
    }


def uncut_answers(*runs, **options):
    """With None for each line that the length limit shapes: later releases search those again."""
    found, longer = answers(*runs, **options), answers(*runs, **options, max_length_extra=30)
    for line, scores in enumerate(longer["n_best_scores"]):
        pairs = zip_longest(scores, found["n_best_scores"][line], fillvalue=0)
        if any(abs(a - b) > 1e-5 for a, b in pairs):
            found["n_best"][line] = found["n_best_scores"][line] = None
    return found


def last_checkpoint(run_dir):
    return max((run_dir / "checkpoints").glob("step-*"))


def outcomes_of(run_dir, answer=answers):
    """A run's model may be the one that it started from, so its last checkpoint answers too."""
    curves = {key: values for key, values in outcome(run_dir).items() if key != "translations"}
    return {
        run_dir.name: curves | answer(run_dir, beam=1),
        f"{run_dir.name} checkpoint": answer(last_checkpoint(run_dir), n_best=2),
    }


def stop(folder, case, step):
    """Begin a run, and send it TERM once it has saved `step`."""
    process = subprocess.Popen([*COMMAND, *overrides(case)], cwd=folder)
    while not (folder / case / f"checkpoints/step-{step:08}").exists():
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM


def record_format_1(folder):
    stop(folder, "muon", 10)
    # Without what speaks of the machine that this ran on, and with the last checkpoint only.
    leave_out = shutil.ignore_patterns("provenance.jsonl", ".lock", "config.yaml", "step-*10")
    for copy in (HERE / "stopped", folder / "stopped"):
        shutil.copytree(folder / "muon", copy, ignore=leave_out)
    subprocess.run(
        [*COMMAND, *overrides("init_from"), "trainer.max_steps=10"], cwd=folder, check=True
    )
    only_checkpoint = shutil.ignore_patterns(
        ".*", "*.yaml", "prov*", "test.*", "results.json", "model"
    )
    shutil.copytree(folder / "init_from", HERE / "stopped_init_from", ignore=only_checkpoint)
    for file in HERE.glob("stopped*/checkpoints/*/training.json"):
        file.write_text(file.read_text().replace(f"{folder}/", ""))
    for case in CASES:
        subprocess.run([*COMMAND, *overrides(case)], cwd=folder, check=True)
    write(HERE / "outcomes.json", {case: outcome(folder / case) for case in CASES})


def record_format_2(folder):
    from release.pretrain import pretrain

    for lang in ("en", "de"):
        assert not {*lines_of(lang, "train")} & {*lines_of(lang, "dev", "test")}
    for family in ("t5", "bart"):
        if not (FORMAT_2 / family).exists():
            pretrain(family, folder / f"hf_{family}")
            languages = ["--source-lang", "en", "--target-lang", "de"]
            subprocess.run(
                [*COMMAND, "import", f"hf_{family}", "-o", family, *languages], check=True
            )
            copy_portably(folder, family)
        shutil.copytree(FORMAT_2 / family, folder / family, dirs_exist_ok=True)
    outcomes = {}
    for case in CASES_2:
        mtgraph.train(*overrides(case))
        outcomes |= outcomes_of(folder / case, uncut_answers)
    for name, options in SEARCHES.items():
        answer = answers if "sample" in options else uncut_answers  # Draws depend on the limit.
        outcomes |= {f"{run} {name}": answer(run, **options) for run in ("t5", "bart")}
    outcomes["ensemble"] = uncut_answers("t5", last_checkpoint(folder / "t5_tuned"), n_best=3)
    write(FORMAT_2 / "outcomes.json", outcomes)
    for case in STOPPED_2:
        shutil.rmtree(case)
        record_stopped(folder, case)


def record_stopped(folder, case):
    """With the last checkpoint and the best one, which is that of step 0."""
    stop(folder, case, 4)
    for between in sorted((folder / case / "checkpoints").glob("step-*"))[1:-1]:
        shutil.rmtree(between)
    copy_portably(folder, case)


def copy_portably(folder, name):
    """Into format-2/, without what speaks of the machine that this ran on."""
    leave_out = shutil.ignore_patterns("provenance.jsonl", ".*", "*.log")
    shutil.copytree(folder / name, FORMAT_2 / name, ignore=leave_out)
    replace_in(FORMAT_2 / name, str(folder), FOLDER)


def replace_in(run_dir, old, new, json_files="*.json"):
    """In the run's text files, whose checksums then are as the release would have written them."""
    for file in [*run_dir.rglob(json_files), *run_dir.rglob("*.yaml")]:
        if old not in (text := file.read_text("utf-8")):
            continue
        text = text.replace(old, new)
        if file.suffix == ".json" and (stale := (content := json.loads(text)).pop("crc32", None)):
            text = text.replace(stale, f"{zlib.crc32(json.dumps(content).encode()):08x}")
        file.write_text(text, "utf-8")


def write(path, outcomes):
    """With a line for each list, and no more digits than a float has."""
    rounded = json.loads(json.dumps(outcomes), parse_float=lambda text: round(float(text), 6))
    text = (
        json.dumps(rounded, ensure_ascii=False).replace('], "', '],\n  "').replace("}, ", "},\n ")
    )
    path.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        lay_out(Path(scratch))
        {"1": record_format_1, "2": record_format_2}[sys.argv[1]](Path(scratch))
