"""`compare` on the user's test sets, with models and files of translations."""

import csv
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sacrebleu
from command_line import call
from sacrebleu.dataset.plain_text import PlainTextDataset
from small_models import LINES, saved_model

import mtgraph
from mtgraph.analysis import breakdown
from mtgraph.analysis.compare import compare
from mtgraph.analysis.runs import Output, Run
from mtgraph.evaluation import named_sets
from mtgraph.evaluation.consistency import term_consistency
from mtgraph.evaluation.test_sets import ScoredSet
from mtgraph.model.stored import save_model

NEWS = ["--source", "news.en", "--reference", "news.de"]
TALKS = ["--source", "talks.en", "--reference", "talks.de"]


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def read(name):
    return Path(name).read_text("utf-8").splitlines()


def save(name, model):
    Path(name).mkdir(exist_ok=True)
    save_model(Path(name), model)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Two test sets. On news, good is far ahead of bad, and close is near it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MTGRAPH_CACHE", str(tmp_path / "cache"))
    noise = random.Random(0)
    words = ["Hund", "Katze,", "läuft", "der", "ein", "(Haus)", "sieht", "alt.", "und", "im"]
    for name, count in {"news": 31, "talks": 5}.items():
        references = [noise.choices(words, k=noise.randint(4, 9)) for _ in range(count)]
        write(f"{name}.en", (LINES * 7)[:count])
        for suffix, errors in {"de": 0, "de2": 0.3, "good": 0.1, "close": 0.12, "bad": 0.5}.items():
            lines = ([w if noise.random() > errors else "x" for w in own] for own in references)
            write(f"{name}.{suffix}", map(" ".join, lines))


def sheet(capfd, *arguments):
    printed = call(capfd, "compare", *arguments, "--format=csv").out
    return list(csv.DictReader(printed.splitlines()))


def test_scores_p_values_and_signatures_are_those_of_the_sacrebleu_command(capfd):
    systems = ["news.good", "news.close", "news.bad"]
    rows = sheet(capfd, *systems, *NEWS, "--reference=news.de2", "--metrics=BLEU,chrf++,ter")
    command = [sys.executable, "-m", "sacrebleu", "news.de", "news.de2", "-i", *systems]
    command += ["-m", "bleu", "chrf", "ter", "--chrf-word-order", "2", "--paired-bs"]
    theirs = subprocess.check_output([*command, "-f", "text", "-w", "8"], encoding="utf-8")
    rows.sort(key=lambda row: systems.index(row["system"]))
    scores = [f"{float(row[title]):.8f}" for row in rows for title in ("BLEU", "chrF++", "TER")]
    assert scores == re.findall(r"([\d.]+) \([\d.]+ ± ", theirs)
    close, bad = ([row[name] for name in ("p", "chrF++ p", "TER p")] for row in rows[1:])
    p_values = [float(p) for p in re.findall(r"p = ([\d.]+)", theirs)]
    assert close + bad == [f"{p:.3f}" + " †" * (p < 0.05) for p in p_values]
    assert min(p_values[:3]) > 0.05 > max(p_values[3:])
    for signature in re.findall(r"nrefs:\S+", theirs):
        assert signature.replace("|bs:1000|seed:12345", "") in rows[0]["test set"]


def test_a_translation_is_kept_until_the_model_the_input_or_the_search_changes(capfd, monkeypatch):
    def translates(*flags):
        command = ["compare", "model", *TALKS, "--metrics=chrf", "--format=csv", *flags]
        printed = call(capfd, *command)
        (row,) = csv.DictReader(printed.out.splitlines())
        lines = mtgraph.load("model").translate(read("talks.en"), beam=2 if flags else None)
        assert float(row["chrF"]) == sacrebleu.corpus_chrf(lines, [read("talks.de")]).score > 0
        return "Translating" in printed.err

    save("model", saved_model(beam=1))
    assert translates() and not translates()
    write("talks.de", read("talks.de2"))
    assert not translates()
    assert translates("--beam=2") and not translates()
    write("talks.en", LINES[::-1])
    assert translates()
    save("model", saved_model(beam=1, seed=1))
    assert translates() and not translates()
    for path in Path("cache").glob("*/*.json"):
        path.write_text(path.read_text().replace('"result": [', '"result": ["1", '))
    assert translates()


def test_each_model_gets_the_test_sets_of_its_languages(capfd):
    french = saved_model(beam=1)
    french.target_lang = "fr"
    save("de", saved_model(beam=1))
    save("fr", french)
    command = ["de", "fr", "Theirs=,talks.bad", *NEWS, *TALKS, "--metrics=chrf"]
    assert "translate en-de, en-fr. Give" in call(capfd, "compare", *command, expect=1).err
    rows = sheet(capfd, *command, "--target-lang=deu", "--target-lang=fr")
    assert [(row["test set"].split(",")[0], row["system"]) for row in rows] == [
        ("news en-deu", "de"),
        ("talks en-fr", "Theirs"),
        ("talks en-fr", "fr"),
    ]
    refused = call(capfd, "compare", *command, "--target-lang=de", expect=1)
    assert "fr translates en-fr" in refused.err


def test_a_named_set_is_read_through_sacrebleu(capfd, monkeypatch, tmp_path):
    dataset = PlainTextDataset("mine", data=[], langpairs={"en-de": ["news.en", "news.de"]})
    dataset._rawdir, dataset._outdir = str(tmp_path), str(tmp_path)
    monkeypatch.setitem(named_sets.DATASETS, "mine", dataset)
    languages = ["--source-lang=en", "--target-lang=deu"]
    (named,), (by_files,) = (sheet(capfd, "news.good", *s, *languages) for s in (["-tmine"], NEWS))
    assert named["BLEU"] == by_files["BLEU"] and named["test set"].startswith("mine en-deu, 31 ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model talks.good NEWS", "talks.good has 5 lines, but the test set news.en has 31"),
        (
            "model news.good NEWS TALKS",
            "news.good names 1 file(s) for 2 test set(s): news en-de, talks en-de",
        ),
        ("model Theirs=news.good,nowhere NEWS TALKS", "nowhere does not exist"),
        ("news.good", "news.good has no test set of its own"),
        ("model", "model has no test set of its own"),
        ("model NEWS NEWS", "news.en is given twice"),
        ("model --source news.en --reference talks.de", "31 lines, but talks.de has 5"),
        ("model NEWS --metrics bleu,chrff", "Did you mean chrf"),
        ("model -t wmt41", "sacreBLEU has no test set wmt41"),
        ("model -t wmt17/B", "wmt17/B has no en-de, but en-fi"),
        ("news.good NEWS --columns ter", "--columns ter is no column here"),
        ("news.good NEWS --columns p", "--columns p needs a score"),
        ("model NEWS --target-lang cs", "the test sets are ?-cs"),
        ("model NEWS --html model/config.json", "config.json is an input"),
        ("news.good NEWS --baseline other", "--baseline other is no"),
        ("model news.good NEWS --html news.good", "news.good is an input"),
    ],
)
def test_bad_input_is_named_before_anything_is_translated(capfd, arguments, message):
    save("model", saved_model())
    words = arguments.replace("NEWS", " ".join(NEWS)).replace("TALKS", " ".join(TALKS)).split()
    printed = call(capfd, "compare", *words, expect=1).err
    assert message in printed and "Translating" not in printed


@pytest.fixture
def latex(capfd):
    systems = [r"[50%_#1]=news.bad,talks.bad", "*a&b--c=news.good,", "~^\\=news.de,talks.de"]
    flags = ["--metrics=bleu,ter", "--format=latex", "--baseline=*a&b--c"]
    return call(capfd, "compare", *systems, *NEWS, *TALKS, *flags).out


def test_latex_has_the_sets_side_by_side_the_best_in_bold_and_two_marks(latex):
    lines = [re.split(r" *& +| *\\\\$", line)[:-1] for line in latex.splitlines() if "& " in line]
    sets, header, bad, good, perfect = lines
    assert sets[1:] == [r"\multicolumn{2}{c}{news}", r"\multicolumn{2}{c}{talks}"]
    assert header == ["system", "BLEU", "TER", "BLEU", "TER"]
    assert perfect[1:3] == [r"\textbf{100.00}\rlap{$^{*}$}", r"\textbf{0.00}\rlap{$^{*}$}"]
    assert all(re.fullmatch(r"[\d.]+\\rlap\{\$\^\{\\dagger\}\$\}", cell) for cell in bad[1:3])
    assert (good[0], good[3:]) == (r"{*}a\&b-{}-c", ["--", "--"])
    assert all(text in latex for text in ("tok:13a", "tok:tercom", "Lower is better for TER"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_latex_compiles(latex):
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    write("paper.tex", [preamble, latex, r"\end{document}"])
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout.decode()


def test_chosen_columns_come_in_their_order_and_files_of_one_name_are_seeds(capfd):
    systems = ["A=news.good", "A=news.close", "B=news.bad"]
    printed = call(capfd, "compare", *systems, *NEWS, "--columns=chrf,bleu,p,runs").out
    header, _, first, second = (re.split(r"  +", line) for line in printed.splitlines()[2:6])
    assert header == ["system", "chrF", "chrF p", "BLEU", "p", "runs"]
    assert ("±" in first[1], first[5], second[4]) == (True, "2", "0.001, 0.001 †")


def test_documents_get_the_cxmi_and_term_consistency_that_evaluate_gives(capfd):
    save("documents", saved_model(context=99, beam=1))
    save("sentences", saved_model(beam=1))
    for name in "talks.en", "talks.de", "talks.good":
        write(name, [*read(name)[:3] * 2, "", *read(name)[3:]])
    rows = sheet(capfd, "documents", "sentences", "talks.good", *TALKS, "--cxmi")
    ours, plain, theirs = sorted(rows, key=lambda row: row["system"])
    cxmi = json.loads(call(capfd, "evaluate", "documents", *TALKS, "--cxmi", "--json").out)["cxmi"]
    assert (float(ours["CXMI"]), plain["CXMI"], theirs["CXMI"]) == (cxmi, "0.0", "")
    terms = term_consistency(read("talks.en"), read("talks.good"), [0, 7], "en", "de")
    assert float(theirs["term consistency"]) == terms["ltcr"]


@pytest.mark.parametrize(
    ("documents", "least", "most"), [(1, 1, 1), (3, 0.25, 0.25), (12, 0, 0.01)]
)
def test_document_bleu_needs_enough_documents_to_be_significant(capfd, documents, least, most):
    """One system wins every document, as 2 of the 2 ** documents ways to swap them do."""
    for name in "news.en", "news.de", "news.bad":
        pairs = ([*read(name)[2 * n : 2 * n + 2], ""] for n in range(documents))
        write(name, [line for pair in pairs for line in pair])
    shutil.copy("news.de", "news.good")
    best, _ = sheet(capfd, "news.bad", "news.good", *NEWS, "--documents")
    p, *mark = best["doc BLEU p"].split()
    assert least <= float(p) <= most and mark == ["*"] * (most < 0.05)


def test_another_systems_contrastive_scores_are_tested_like_a_models(capfd):
    save("model", saved_model(beam=1))
    items = [{"src": line, "dst": LINES[:3], "true_ind": n % 3} for n, line in enumerate(LINES * 3)]
    Path("set.json").write_text(json.dumps(items))
    call(capfd, "evaluate", "model", "--contrastive=set.json", "--losses=same")
    # Log-probabilities, which are right but for a tie in the first item.
    scores = [-1 - (n != item["true_ind"]) for item in items for n in range(3)]
    write("best", [-2, *scores[1:], ""])
    flags = "--contrastive=set.json", "--scores=same", "--scores=Best=best"
    rows = {row["system"]: row for row in sheet(capfd, "model", "Best=talks.good", *TALKS, *flags)}
    assert (rows["same"]["set.json"], rows["same"]["set.json p"]) == (
        rows["model"]["set.json"],
        "1.000",
    )
    assert float(rows["Best"]["set.json"]) == pytest.approx(100 * 14 / 15)
    assert rows["Best"]["set.json p"].endswith("*") and rows["Best"]["BLEU"]
    assert len(sheet(capfd, *flags)) == 2
    for lines, message in [
        (scores[1:], "has 44 scores, and the set has 45"),
        ([1, *scores[1:]], "above and below 0"),
        ([1, "nan"], "line 2: this is no score"),
        (["1,5"], "line 1: this is no score"),
    ]:
        write("best", lines)
        assert message in call(capfd, "compare", *flags, expect=1).err


def test_buckets_are_scored_as_if_they_were_the_test_set():
    sources = ("w " * 10, "w " * 11, "", "w", "w " * 70, "w")
    references = ("a a b c", "a a d e f", "", "a g h i", "b j k l", "m n o p")
    lines = ("a a a c", "a a d e x", "", "a g h i", "b b k l", "m n o y")
    test = ScoredSet(sources, (references,), "13a", "set", ("en", "de"), [0, 3])
    run = Run(Path("file"), {}, "finished", {}, new_outputs={test: Output(lines)})
    ((rows, metric),) = [(table.rows, table.metrics[0]) for table in compare([run])]
    for found, members in [
        (breakdown.by_length(test, rows, metric), {"1–10": [0, 3, 5], "11–20": [1], "61+": [4]}),
        (breakdown.by_position(test, rows, metric), {"1": [0, 3], "2": [1, 4], "3–4": [5]}),
    ]:
        assert found.sizes == {label: len(own) for label, own in members.items()}
        assert found.scores[0] == [
            sacrebleu.corpus_bleu([lines[n] for n in own], [[references[n] for n in own]]).score
            for own in members.values()
        ]
    found = breakdown.by_frequency(test, rows, breakdown.count_words(test, references), "")
    assert found.sizes == {"1": 14, "2–4": 2, "5–9": 5}
    # Twice the words that are right, over those that were written and wanted.
    assert found.scores[0] == pytest.approx([200 * 11 / (11 + 14), 200 * 1 / 4, 200 * 5 / 11])
