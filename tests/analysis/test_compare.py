import base64
import csv
import json
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from urllib.parse import unquote

import pytest
import yaml
from command_line import call, run
from filelock import FileLock
from small_models import saved_model

from mtgraph.analysis.compare import compare
from mtgraph.analysis.page import as_html
from mtgraph.analysis.runs import find_runs
from mtgraph.evaluation.metrics import score
from mtgraph.model.stored import save_model
from mtgraph.translation.translator import Translator

WORDS = random.Random(0)
REFERENCES = [" ".join(WORDS.choices("abcdefghijkl", k=9)) for _ in range(60)]
SECOND = [line.replace("a", "<script>") for line in REFERENCES]


def change_results(folder, change):
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps(results | change(results)))


@pytest.fixture
def add_run(tmp_path):
    """Writes a run whose translations have a share of wrong words. Returns its BLEU."""

    def add(name, errors=None, seed=1, references=REFERENCES, more=(), tokenize=None, **config):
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
        further = [(f"ref{number}", stream) for number, stream in enumerate(more, 2)]
        for suffix, text in [("src", references), ("ref", references), ("hyp", lines), *further]:
            (folder / f"test.{suffix}").write_text("".join(f"{line}\n" for line in text))
        test = score(lines, [references, *more], "de", tokenize=tokenize)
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


def test_the_p_value_is_sacrebleus_own_with_the_runs_references_and_tokeniser(add_run, tmp_path):
    add_run("a", 0.2, more=[SECOND], tokenize="char", init_from="a")
    add_run("b", 0.19, more=[SECOND], tokenize="char", init_from="b")
    rows = compare(find_runs([tmp_path]))[0].rows
    (p_value,) = [p for row in rows for p in row.tests["BLEU"].p_values]
    files = [*tmp_path.glob("a/test.ref*"), "-i", tmp_path / "a/test.hyp", tmp_path / "b/test.hyp"]
    command = [sys.executable, "-m", "sacrebleu", "--paired-bs", "-tok", "char", *files]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert p_value == theirs[1]["BLEU"]["p_value"] > 0.01


def test_equal_outputs_are_not_significantly_different(add_run, tmp_path):
    add_run("a", 0, init_from="a")
    add_run("b", 0, init_from="b")
    assert compare(find_runs([tmp_path]))[0].rows[1].tests["BLEU"].p_values == [1]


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

    def shown(style, *flags):
        return call(capfd, "compare", tmp_path, "--format", style, "--metrics=bleu", *flags).out

    assert ",'=1+<b>" in shown("csv", "--html", tmp_path / "p.html")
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
        more = {"checksums": {"train.en": name}, "overrides": [f"model={name}"]}
        change_results(tmp_path / name, lambda _, more=more: more)
    (table,) = compare(find_runs([tmp_path]), "model=small")
    assert [len(row.runs) for row in table.rows] == [1, 1, 1]
    assert [row.runs[0].folder.name for row in table.rows if row.is_baseline] == ["small"]
    printed = call(capfd, "compare", tmp_path, "--baseline", tmp_path / "unfinished", expect=1)
    assert "no finished run" in printed.err


def test_runs_with_other_second_references_stand_apart(add_run, tmp_path):
    for name, more in [("a", []), ("b", [SECOND]), ("c", [SECOND]), ("d", [SECOND[::-1]])]:
        add_run(name, 0.1, more=more, init_from=name)
    assert [len(table.rows) for table in compare(find_runs([tmp_path]))] == [1, 2, 1]


def test_each_of_a_runs_test_sets_has_a_table_after_the_pooled_one(add_run, tmp_path):
    add_run("a", 0.1)
    lines = (tmp_path / "a/test.hyp").read_text().splitlines()
    spans = {"news": slice(25), "chats": slice(25, 60)}
    parts = {name: score(lines[own], REFERENCES[own], "de") for name, own in spans.items()}
    change_results(tmp_path / "a", lambda results: {"test": results["test"] | {"parts": parts}})
    change_results(tmp_path / "a", lambda _: {"test_document_starts": {"": [*range(26), 40]}})
    pooled, *tables = compare(find_runs([tmp_path]))
    assert {t.test_set.name: t.test_set.document_starts for t in tables} == {
        "news": None,
        "chats": [0, 15],
    }
    assert pooled.title == "toy en-de, 60 test sentences pooled from news, chats"
    assert [t.test_set.name for t in tables if t.rows[0].scores.pop("doc BLEU", 0)] == ["chats"]
    del tables[1].rows[0].scores["term consistency"]
    assert {t.test_set.name: t.rows[0].scores for t in tables} == {
        name: {"BLEU": [own["bleu"]], "chrF": [own["chrf"]]} for name, own in parts.items()
    }


def test_a_run_that_scores_zero_comes_before_an_unfinished_one(add_run, tmp_path):
    add_run("a", init_from="unfinished")
    add_run("b", 1, init_from="zero")
    assert [row.name for row in compare(find_runs([tmp_path]))[0].rows] == [
        "init_from=zero",
        "init_from=unfinished",
    ]


def test_no_librarys_warning_is_printed(add_run, tmp_path):
    tokenised = [f"{line} 雪 ." for line in REFERENCES * 2]
    for name, errors in [("_雪", 0), ("ฝน" * 200, 0.3), ("zero", 1)]:
        add_run(name[:4], errors, references=tokenised, init_from=name)
    rows = [{"step": step, "split": "train", "loss": 1 / step} for step in range(1, 40)]
    (tmp_path / "zero/metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    new_machine = os.environ | {"MPLCONFIGDIR": os.devnull, "PYTHONWARNINGS": "default"}
    page = ["--metrics=bleu", "--html", tmp_path / "p.html"]
    assert run("compare", tmp_path, *page, env=new_machine).stderr == ""
    *_, picture = re.findall(r'base64,(.*?)"', (tmp_path / "p.html").read_text("utf-8"))
    assert "init_from=_雪" in base64.b64decode(picture).decode()


def test_a_mark_needs_every_seed_against_the_baselines_same_seed(add_run, tmp_path):
    errors = {"a": {1: 0, 2: 0.3}, "same": {2: 0.3, 1: 0}, "once": {1: 0.5, 2: 0.32}}
    for setting, by_seed in (errors | {"worse": {1: 0.3, 2: 0.6}}).items():
        for place, (seed, share) in enumerate(by_seed.items()):
            add_run(f"{setting:_<5}{place}", share, seed, init_from=setting)
    (table,) = compare(find_runs([tmp_path]))
    rows = {row.settings["init_from"]: row.tests["BLEU"] for row in table.rows}
    assert min(rows["same"].p_values) > 0.05
    assert rows["once"].p_values[0] < 0.05 < rows["once"].p_values[1]
    assert {name: row.mark for name, row in rows.items() if row.mark} == {"worse": "†"}


def test_the_table_shows_mean_and_deviation(add_run, tmp_path, capfd):
    scores = [add_run(f"a{seed}", seed / 10, seed) for seed in (1, 2)]
    assert f"{fmean(scores):.2f} ± {stdev(scores):.2f}" in call(capfd, "compare", tmp_path).out


def test_a_curve_has_the_points_of_its_own_split(add_run, tmp_path):
    add_run("a")
    (only,) = find_runs([tmp_path])
    assert (only.curve("train", "loss"), only.curve("dev", "loss")) == ([(1, 2)], [])


def test_the_page_starts_with_the_sentence_that_differs_most(add_run, tmp_path):
    add_run("a", 0, more=[SECOND], init_from="a")
    add_run("b", 0.1, more=[SECOND], init_from="b")
    lines = (tmp_path / "b/test.hyp").read_text().splitlines(keepends=True)
    (tmp_path / "b/test.hyp").write_text("".join([*lines[:41], "zzz\n", *lines[42:]]))
    page = as_html(compare(find_runs([tmp_path]), metrics=["bleu"]))
    assert re.findall(r"source, line (\d+)", page)[0] == "42"
    assert page.count(">reference<") == 2 * page.count(">source, line")


# The page's own check of its layout and its elements, as a browser has built them.
PROBE = """<script>onload = () => {
  document.querySelectorAll("details").forEach(own => own.open = true);
  const all = [document.documentElement, ...document.querySelectorAll("body *")];
  document.documentElement.textContent = JSON.stringify({
    tags: [...new Set(all.map(own => own.localName))],
    scrolling: all.filter(own => own.scrollWidth > own.clientWidth + 1 && own.clientWidth).length,
    drawn: [...document.images].map(own => own.naturalWidth > 0),
    text: encodeURIComponent(document.body.innerText),
  });
}</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_the_page_fits_a_laptop_and_markup_stays_text(add_run, tmp_path):
    markup = '<iframe src=x></iframe><b onclick="x">&amp;</td></table>'
    references = [f"{line} {markup} {n}" for n, line in enumerate(REFERENCES)]
    for name, seed in product("ab", (1, 2, 3)):
        settings = {"init_from": f"{markup}/{name * 90}", "model": {"dim": ord(name)}}
        add_run(f"{name}{seed}", 0.2, seed, references, **settings)
        change_results(tmp_path / f"{name}{seed}", lambda _: {"test_document_starts": {"": [0, 9]}})
    add_run("c" * 150, init_from="stopped")
    hits = {f"{markup}{n}.json": [True, False] for n in range(3)}
    runs = [replace(own, hits=hits if own.results else {}) for own in find_runs([tmp_path])]
    (tmp_path / "p.html").write_text(as_html(compare(runs)) + PROBE, "utf-8")
    flags = "headless disable-gpu no-first-run disable-background-networking dump-dom".split()  # noqa: SIM905
    flags += ["disable-component-update", "window-size=1280,720", f"user-data-dir={tmp_path}/.own"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "p.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    found = json.loads(re.search(r"\{.*\}", shown)[0])
    assert not {"iframe", "b"} & set(found["tags"]) and markup in unquote(found["text"])
    assert (found["scrolling"], found["drawn"]) == (0, [True] * 6)


def test_a_sentence_comes_with_its_context_and_each_plot_with_a_legend(add_run, tmp_path, capfd):
    for name in "ab":
        add_run(name, 0, init_from=f"_{name}$<i>$")
        change_results(tmp_path / name, lambda _: {"test_document_starts": {"": [0, 40]}})
    lines = [f"{line} z" if n in (20, 41) else line for n, line in enumerate(REFERENCES)]
    (tmp_path / "b/test.hyp").write_text("".join(f"{line}\n" for line in lines))
    flags = f"--html={tmp_path}/p.html", f"--figures={tmp_path}/plots", "--figure-format=svg"
    call(capfd, "compare", tmp_path, "--metrics=bleu", *flags)
    page = (tmp_path / "p.html").read_text("utf-8")
    shown = re.findall(r"source, line (\d+)(.*?)</tr>", page)
    context = {int(line): re.findall("<p.*?>(.*?)</p>", html) for line, html in shown}
    assert context == {21: REFERENCES[18:20], 42: REFERENCES[40:41]}
    files = sorted((tmp_path / "plots").iterdir())
    assert [file.stem.removeprefix("1-toy-") for file in files] == [
        "bleu-by-position-in-the-document",
        "bleu-by-source-length-in-words",
        "word-f-measure-by-frequency-in-the-reference",
        "learning-curves",
    ]
    plots = [
        *map(base64.b64decode, re.findall('base64,(.*?)"', page)),
        *map(Path.read_bytes, files),
    ]
    assert [plot.count(b"=_b$&lt;i&gt;$<") for plot in plots] == [1] * 8


def test_a_run_that_is_older_than_a_key_does_not_count_as_having_todays_default(add_run, tmp_path):
    add_run("old", 0.1, 1)
    add_run("new", 0.1, 2, finetune={"add_characters": True})
    rows = compare(find_runs([tmp_path]))[0].rows
    assert {row.runs[0].folder.name: row.name for row in rows} == {
        "old": "finetune.add_characters=false",
        "new": "finetune.add_characters=true",
    }


def test_a_key_that_only_one_run_has_makes_a_row_unless_it_has_its_former_value(add_run, tmp_path):
    graph = {"_target_": "own.graph"}
    add_run("a", 0.1, 1, graph=graph)
    add_run("b", 0.1, 2, graph=graph, trainer={"best_metric": "bleu"})
    add_run("c", 0.1, 3, graph=graph | {"reach": 3})
    rows = compare(find_runs([tmp_path]))[0].rows
    assert {len(row.runs): row.settings for row in rows} == {
        2: {"graph.reach": ""},
        1: {"graph.reach": "3"},
    }


@pytest.mark.parametrize("has_test_set", [True, False])
def test_a_contrastive_set_is_a_column_with_seeds_and_significance(
    add_run, tmp_path, capfd, monkeypatch, has_test_set
):
    def score_documents(translator, sources, targets):
        """Given its own context, a model knows the answer to as many items as its beam is wide."""
        return [
            [float(t[-1] == "yes" and s[0] == f"on {s[-1]}" and int(s[-1]) < known)]
            for s, t in zip(sources, targets, strict=True)
            for known in [translator.model.decoding.beam]
        ]

    monkeypatch.setattr(Translator, "score_documents", score_documents)
    for name, seed, known in [("a", 1, 2), ("a", 2, 4), ("b", 2, 11), ("b", 1, 11)]:
        add_run(folder := f"{name}{known}{seed}", 0.1, seed, init_from=name)
        (tmp_path / folder / "model").mkdir()
        save_model(tmp_path / folder / "model", saved_model(context=99, beam=known))
        if not has_test_set:
            change_results(tmp_path / folder, lambda _: {"test": None})
    add_run("stopped", init_from="c")
    items = [
        {"src": f"on {n} _eos {n}", "dst": ["x _eos no", "x _eos yes"], "true_ind": 1}
        for n in range(20)
    ]
    (tmp_path / "<b>.json").write_text(json.dumps(items))
    command = ["compare", tmp_path, "--contrastive", tmp_path / "<b>.json"]

    sheet = call(capfd, *command, "--context=all", "--format=csv").out.splitlines()
    a, b, stopped = sorted(csv.DictReader(sheet), key=lambda row: row["init_from"])
    assert [row["<b>.json p"] for row in (a, b, stopped)] == ["baseline", "0.004, 0.016 *", ""]
    assert [float(a[f"<b>.json{end}"]) for end in ("", " deviation", " low", " high")] == (
        pytest.approx([15, stdev([10, 20]), 5.24, 36.04], abs=0.01)
    )
    for context in ("none", "other"):
        name = f"<b>.json, context {context}"
        assert (a[name], a[f"{name} p"], b[f"{name} p"]) == (
            "0.0",
            "0.500, 0.125",
            "0.001, 0.001 †",
        )

    monkeypatch.delattr(Translator, "score_documents")  # A second table scores nothing.
    page = ["--html", tmp_path / "p.html"] * has_test_set
    shown = call(capfd, *command, "--baseline", "init_from=b", *page).out
    assert re.search(r"15.0 ± 7.1 +5.2 to 36.0 +0.004, 0.016 †", shown) and "McNemar" in shown
    assert not page or "&lt;b&gt;.json interval" in page[1].read_text("utf-8")


@pytest.fixture
def contrastive_runs(add_run, tmp_path):
    for seed in (1, 2):
        add_run(f"a{seed}", seed / 10, init_from=f"model{seed}")
        (tmp_path / f"a{seed}/model").mkdir()
        save_model(tmp_path / f"a{seed}/model", saved_model(seed=seed))
    items = [{"src": f"{n}a", "dst": ["no", "yes"], "true_ind": 1} for n in range(8)]
    (tmp_path / "set.json").write_text(json.dumps(items))
    return ["compare", tmp_path, "--contrastive", tmp_path / "set.json"]


def test_no_chosen_column_is_dropped_silently(contrastive_runs, tmp_path, capfd):
    def header(*command):
        printed = call(capfd, *command, "--columns=init_from,bleu,contrastive,interval")
        return re.split("  +", printed.out.splitlines()[2]), printed.err

    assert header(*contrastive_runs)[0] == ["init_from", "BLEU", "set.json", "set.json interval"]
    names, said = header("compare", tmp_path)
    assert names == ["init_from", "BLEU"]
    assert all(f"The column {name} is empty" in said for name in ("contrastive", "interval"))
    change_results(tmp_path / "a1", lambda _: {"contrastive": {"accuracy": 15.0, "items": 20}})
    names, said = header("compare", tmp_path)
    assert (names[2:], said) == (["contrastive", "contrastive interval"], "")


def test_a_latex_table_has_a_label_and_a_caption_about_its_own_columns(contrastive_runs, capfd):
    def caption(*flags):
        latex = call(capfd, *contrastive_runs, "--format=latex", *flags).out
        return re.search(r"\\caption\{(.*)\}\n\\label\{tab:toy-set-json\}\n", latex)[1]

    words = "interval", "McNemar", "contexts", "bootstrap", "chrF", "test sentences"
    for flags, expected in [
        ([], ["McNemar", "bootstrap", "chrF", "test sentences"]),
        (["--columns=bleu"], ["bootstrap", "test sentences"]),
        (["--columns=contrastive,interval"], ["interval", "McNemar"]),
    ]:
        text = caption(*flags)
        assert [word for word in words if word in text] == expected


def test_a_sweeps_jobs_that_never_started_are_named(add_run, tmp_path, capfd):
    add_run("0", 0.1, 1)
    add_run("2", seed=3)
    state = {
        "sweeper": {"_target_": "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"},
        "sweep": {"subdir": "${hydra.job.num}"},
        "overrides": {"task": ["dataset=toy", "seed=1,2,3,4"]},
    }
    (tmp_path / "multirun.yaml").write_text(yaml.safe_dump({"hydra": state}))
    note = f"2 of the 4 jobs of {tmp_path} never started: 1 (seed=2), 3 (seed=4)."
    assert note in call(capfd, "compare", tmp_path).out
    assert note in call(capfd, "compare", tmp_path, "--format=csv").err
    assert "never" not in call(capfd, "compare", tmp_path / "0").out


@pytest.mark.parametrize("fact", [lambda x: {"code": x}, lambda x: {"hidden": {"init_from": x}}])
def test_runs_with_other_code_or_other_hidden_settings_are_not_seeds(add_run, tmp_path, fact):
    for seed, value in enumerate(["1a", "1a", "2b"]):
        add_run(str(seed), 0.1, seed, init_from="${oc.env:BASE}")
        change_results(tmp_path / str(seed), lambda _, value=value: fact(value))
    rows = compare(find_runs([tmp_path]))[0].rows
    assert {row.name[-2:]: len(row.runs) for row in rows} == {"1a": 2, "2b": 1}
