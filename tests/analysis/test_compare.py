import csv
import json
import random
import subprocess
import sys
from statistics import fmean, stdev

import pytest
import yaml
from command_line import call
from filelock import FileLock

from mtgraph.analysis.compare import compare
from mtgraph.analysis.runs import find_runs
from mtgraph.evaluation.metrics import score

WORDS = random.Random(0)
REFERENCES = [" ".join(WORDS.choices("abcdefghijkl", k=9)) for _ in range(60)]


@pytest.fixture
def add_run(tmp_path):
    """Writes a run whose translations have a share of wrong words. Returns its BLEU."""

    def add(name, errors=None, seed=1, references=REFERENCES, **config):
        folder = tmp_path / name
        (folder / "checkpoints").mkdir(parents=True)
        dataset = {"name": "toy", "source_lang": "en", "target_lang": "de"}
        config = {"dataset": dataset, "seed": seed, "run_dir": str(folder)} | config
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "metrics.jsonl").write_text('{"step": 1, "split": "train", "loss": 2}\n{"st')
        if errors is None:
            return None
        noise = random.Random(name)
        lines = [
            " ".join("<script>" if noise.random() < errors else word for word in line.split())
            for line in references
        ]
        for suffix, text in [("src", references), ("ref", references), ("hyp", lines)]:
            (folder / f"test.{suffix}").write_text("".join(f"{line}\n" for line in text))
        test = score(lines, references, "de")
        sizes = dict.fromkeys(["steps", "parameters", "tokens_per_second", "peak_memory_bytes"], 9)
        results = {"format_version": 1, "test": test, "dev": {"bleu": 1.0}} | sizes
        (folder / "results.json").write_text(json.dumps(results))
        return test["bleu"]

    return add


def test_rows_are_settings_with_their_seeds_and_significance(add_run, tmp_path, capfd):
    dense, bpt = {"_target_": "dense", "reach": 1}, {"_target_": "bpt", "clip": 2}
    for seed in (1, 2):
        add_run(f"a{seed}", 0.2, seed, graph=dense)
        add_run(f"c{seed}", 0.35 if seed == 1 else 0.05, seed, graph=bpt | {"k": 1})
    better = [add_run(f"b{seed}", 0.03, seed, graph=bpt | {"k": 4}) for seed in (1, 2)]
    best, mixed, baseline = csv.DictReader(
        call(capfd, "compare", tmp_path, "--format", "csv").out.splitlines()
    )
    assert list(best)[:4] == ["test set", "graph", "graph.k", "runs"]
    assert (best["graph.k"], baseline["graph.k"], baseline["p"]) == ("4", "", "baseline")
    assert (float(best["BLEU"]), float(best["BLEU deviation"])) == (fmean(better), stdev(better))
    assert (best["p"], mixed["p"]) == ("0.001, 0.001 *", "0.001, 0.001")
    for name in ("graph.k=4", tmp_path / "b2"):
        assert compare(find_runs([tmp_path]), str(name))[0].rows[0].is_baseline


def test_the_p_value_is_sacrebleus_own(add_run, tmp_path):
    add_run("a", 0.2, init_from="a")
    add_run("b", 0.19, init_from="b")
    ((p_value,),) = [row.p_values for row in compare(find_runs([tmp_path]))[0].rows if row.p_values]
    systems = [tmp_path / name / "test.hyp" for name in "ab"]
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        tmp_path / "a/test.ref",
        "--paired-bs",
        "-i",
        *systems,
    ]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert p_value == theirs[1]["BLEU"]["p_value"] > 0.01


def test_equal_outputs_are_not_significantly_different(add_run, tmp_path):
    add_run("a", 0, init_from="a")
    add_run("b", 0, init_from="b")
    assert compare(find_runs([tmp_path]))[0].rows[1].p_values == [1]


def test_unfinished_runs_are_marked_and_other_test_sets_stand_apart(add_run, tmp_path):
    for seed, name in enumerate(["done", "failed", "running", "stopped"]):
        add_run(name, 0.1 if name == "done" else None, seed)
    (tmp_path / "failed/error.txt").write_text("Out of memory")
    add_run("other", 0.1, references=REFERENCES[1:], dataset={"name": "toy", "test": "new"})
    with FileLock(tmp_path / "running/.lock"):
        first, second = compare(find_runs([tmp_path, tmp_path / "done"]))
    assert [row.status for row in first.rows] == ["1, 1 failed, 1 running, 1 stopped"]
    assert "59 test sentences" in second.title


def test_users_text_stays_text_in_every_format(add_run, tmp_path, capfd):
    add_run("a", 0.1, init_from="=1+<b>|50%_\\x$")
    add_run("b", 0.2, init_from="plain")

    def shown(style):
        return call(
            capfd, "compare", tmp_path, "--format", style, "--html", tmp_path / "p.html"
        ).out

    assert ",'=1+<b>" in shown("csv")
    assert r"=1+\<b\>\|50%\_\\x\$" in shown("markdown")
    assert r"\textless{}b\textgreater{}\textbar{}50\%\_\textbackslash{}x\$" in shown("latex")
    page = (tmp_path / "p.html").read_text("utf-8")
    assert all(text in page for text in ("&lt;b&gt;", "&lt;script&gt;", "data:image/svg+xml"))
    assert not any(text in page for text in ("<b>", "<script", "http"))


def test_changed_translations_are_refused(add_run, tmp_path, capfd):
    add_run("a", 0.1)
    (tmp_path / "a/test.ref").write_text("one line\n")
    assert "test.ref is missing or was changed" in call(capfd, "compare", tmp_path, expect=1).err


def test_other_corpora_are_not_seeds_and_a_baseline_is_named_as_typed(add_run, tmp_path, capfd):
    add_run("unfinished")
    for name in ("small", "large"):
        add_run(name, 0.1)
        path = tmp_path / name / "results.json"
        more = {"checksums": {"train.en": name}, "overrides": [f"model={name}"]}
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    (table,) = compare(find_runs([tmp_path]), "model=small")
    assert [len(row.runs) for row in table.rows] == [1, 1, 1]
    assert [row.runs[0].folder.name for row in table.rows if row.is_baseline] == ["small"]
    printed = call(capfd, "compare", tmp_path, "--baseline", tmp_path / "unfinished", expect=1)
    assert "no finished run" in printed.err
