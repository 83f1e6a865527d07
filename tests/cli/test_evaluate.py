"""The tests of context, from the command line."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from annotated_text import chain_tree
from command_line import call
from scipy.stats import norm
from small_models import GRAPHS, LINES, saved_model
from small_runs import train

import mtgraph
from mtgraph.evaluation.significance import mcnemar
from mtgraph.graphs.topology import BUILT_IN
from mtgraph.model.stored import save_model

TALKS = [LINES[:3], LINES[3:] + LINES[:1]]
TEST_SET = ["--source", "talks.en", "--reference", "talks.de", "--documents"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {"run": saved_model(context=999), "plain": saved_model(seed=1)}.items():
        Path(name, "model").mkdir(parents=True)
        save_model(Path(name, "model"), model)
    Path("talks.en").write_text("\n\n".join(map("\n".join, TALKS)))
    Path("talks.de").write_text("\n\n".join(map("\n".join, TALKS)).lower())
    items = [
        {"src": f"{line} _eos =x", "dst": [f"{line} _eos {x}" for x in "aßc"], "true_ind": n % 3}
        for n, line in enumerate(LINES * 3)
    ]
    Path("set.json").write_text(json.dumps(items))


def evaluate(capfd, *arguments):
    return json.loads(call(capfd, "evaluate", *arguments, "--json").out)


def test_one_command_tests_a_model_against_other_contexts_and_another_model(capfd):
    command = ["run", "--contrastive", "set.json", "--context", "all", "--baseline", "plain"]
    result = evaluate(capfd, *command, "-o", "items.csv", "--losses", "losses")
    rows = list(csv.DictReader(Path("items.csv").read_text("utf-8-sig").splitlines()))
    hits = {
        name: [row["correct"] == "1" for row in rows if row["condition"] == name]
        for name in ("own", "none", "other", "baseline")
    }
    assert result["accuracy"] == pytest.approx(100 * sum(hits["own"]) / 15)
    alone = {"none": ["run", "--context=none"], "other": ["run", "--context=other"]}
    for name, flags in (alone | {"baseline": ["plain"]}).items():
        theirs = result["against"][name]
        assert evaluate(capfd, *flags, "--contrastive", "set.json").items() <= theirs.items()
        assert theirs["gain"] == pytest.approx(result["accuracy"] - theirs["accuracy"])
        assert theirs["p"] == mcnemar(hits["own"], hits[name])
    assert all((float(row["margin"]) > 0) == (row["correct"] == "1") for row in rows)
    assert [rows[1][key] for key in ("source", "right", "source_context")] == ["'=x", "ß", LINES[1]]
    assert rows[16]["source_context"] == ""

    # In the file's order, whichever candidate is the right one.
    losses = list(map(float, Path("losses").read_text().split()))
    scored = mtgraph.load("run").score_documents(
        [[LINES[2], "=x"]] * 3, [[LINES[2], x] for x in "aßc"]
    )
    assert (len(losses), losses[6:9]) == (45, pytest.approx([-s[1] for s in scored], abs=1e-4))
    assert "\nAgainst baseline, at " in call(capfd, "evaluate", *command).out


def test_cxmi_is_the_references_gain_in_log_probability_for_each_token(capfd):
    translator, targets = mtgraph.load("run"), [[x.lower() for x in talk] for talk in TALKS]
    own = sum(map(sum, translator.score_documents(TALKS, targets)))
    none = sum(translator.score(TALKS[0] + TALKS[1], targets[0] + targets[1]))
    tokens = sum(map(len, translator.model.subwords.target.encode(targets[0] + targets[1]))) + 6
    result = evaluate(capfd, "run", *TEST_SET, "--cxmi", "--context", "all")
    assert (result["sentences"], result["tokens"]) == (6, tokens)
    assert result["cxmi"] == pytest.approx((own - none) / tokens, abs=1e-6) != 0
    assert result["interval"][0] < result["cxmi"] < result["interval"][1]
    wrong = evaluate(capfd, "run", *TEST_SET, "--cxmi", "--context", "other")["cxmi"]
    assert result["against"]["other"]["cxmi"] == pytest.approx(result["cxmi"] - wrong)
    assert "CXMI 0.0000 nats" in call(capfd, "evaluate", "plain", *TEST_SET, "--cxmi").out

    files = {"source": "talks.en", "target": "talks.de"}
    dataset = {"path": str(Path.cwd()), "train": files, "dev": files, "documents": "blank"}
    config = {"dataset": dataset, "cache_dir": "cache", "init_from": "plain"}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate(capfd, "run/model", "--cxmi")["cxmi"] == pytest.approx(result["cxmi"], abs=1e-6)


def test_the_curve_tests_all_context_against_the_last_sentences(capfd):
    translator = mtgraph.load("run")

    def scores(talks):
        return translator.score_documents(talks, [[x.lower() for x in talk] for talk in talks])

    last = [talk[max(n - 1, 0) : n + 1] for talk in TALKS for n in range(3)]
    gains = np.ravel(scores(TALKS)) - [own[-1] for own in scores(last)]
    result = evaluate(capfd, "run", *TEST_SET, "--curve", "--context=0,1", "--figure=curve.svg")
    test, tokens = result["against"]["1"], result["tokens"]
    assert test["cxmi"] == pytest.approx(gains.sum() / tokens, abs=1e-6) != 0
    assert test["cxmi"] == pytest.approx(result["nll"]["1"] - result["nll"]["own"])
    assert test["p"] == pytest.approx(2 * norm.sf(abs(test["cxmi"]) / test["standard_error"]))
    assert all(f">{name}<" in Path("curve.svg").read_text() for name in ("none", "1", "own"))
    table = call(capfd, "evaluate", "run", *TEST_SET, "--curve").out.splitlines()[4:]
    assert [line.split()[0] for line in table] == ["none", "1", "2", "4", "8", "own"]
    assert table[1].split()[2:4] == [f"{test[key]:.4f}" for key in ("cxmi", "standard_error")]


def test_a_knock_out_is_a_condition_of_every_test(capfd):
    flags = ["run", "--knock-out", "level0,level1+level2"]
    names = ["without level0", "without level1+level2"]
    assert list(evaluate(capfd, *flags, *TEST_SET, "--beam=1")["against"]) == names
    losses = evaluate(capfd, *flags, *TEST_SET, "--cxmi")["nll"]
    assert len({losses[name] for name in ["own", *names]}) == 3
    evaluate(capfd, *flags, "--contrastive=set.json", "-o", "items.csv")
    rows = csv.DictReader(Path("items.csv").read_text("utf-8-sig").splitlines())
    assert len({row["margin"] for row in rows if row["item"] == "1"}) == 3
    shown = call(capfd, "evaluate", "run", *TEST_SET, "--attention").out
    assert "Decoder attention by edge type" in shown and " level2" in shown


def test_a_contrastive_item_keeps_its_last_sentences(capfd):
    item = {"src": "a _eos b _eos c", "dst": ["d _eos e _eos f", "d _eos e _eos g"], "true_ind": 0}
    Path("set.json").write_text(json.dumps([item]))
    evaluate(capfd, "run", "--contrastive=set.json", "--context=1,5,0", "-o", "items.csv")
    rows = csv.DictReader(Path("items.csv").read_text("utf-8-sig").splitlines())
    read = {row["condition"]: row["source_context"] for row in rows}
    assert read == {"1": "b", "5": "a b", "none": ""}


def test_a_graph_gets_the_trees_of_its_runs_dev_set(capfd, monkeypatch):
    monkeypatch.setitem(GRAPHS, "dependency", {"_target_": BUILT_IN["dependency"]})
    save_model(Path("run/model"), saved_model("dependency", context=999))
    trees = [chain_tree(x, ["newdoc"] * (not n)) for talk in TALKS for n, x in enumerate(talk)]
    Path("trees.conllu").write_text("".join(trees))
    Path("lines.de").write_text("\n".join(TALKS[0] + TALKS[1]))
    files = {"source": "trees.conllu", "target": "lines.de"}
    dataset = {"path": str(Path.cwd()), "train": files, "dev": files}
    config = {"dataset": dataset, "cache_dir": "cache", "init_from": "plain"}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    command = ["run", "--cxmi", "--context=all"]
    named = evaluate(capfd, *command, "--source=trees.conllu", "--reference=lines.de")
    assert evaluate(capfd, *command) == named


def test_a_test_set_is_translated_under_each_condition(capfd):
    command = ["run", *TEST_SET, "--beam", 1]
    result = evaluate(capfd, *command, "--context", "all", "--baseline", "plain")
    assert list(result["against"]) == ["none", "other", "baseline"]
    alone = evaluate(capfd, "plain", *command[1:])
    assert alone.items() <= result["against"]["baseline"].items()
    assert alone["chrf"] != result["chrf"]
    Path("talks.en").write_text("the the dog\nthe dog\nthe\nthe\n\nthe")
    Path("talks.de").write_text("der Hund\nHund\nder\nder\n\nder")
    shown = call(capfd, "evaluate", *command, "--baseline", "run").out
    assert "pairs (reference " in shown and "+0.00, p = 1.000" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cxmi", "no run's config.yaml"),
        ("--source talks.en --reference talks.de --context all --one-document", "two or more"),
        ("--source talks.en --reference talks.de --curve --figure new", "no picture format"),
        ("--contrastive set.json --knock-out level9", "no edge type 'level9'"),
        ("", "no finished run with a test set"),
        ("--contrastive set.json --losses set.json", "set.json is an input"),
        ("--contrastive set.json --baseline nowhere -o new", "nowhere does not exist"),
    ],
)
def test_bad_input_is_named(capfd, arguments, message):
    assert message in call(capfd, "evaluate", "run", *arguments.split(), expect=1).err
    assert not Path("new").exists()


def test_a_graph_gets_the_trees_of_its_runs_test_set(capfd):
    for split, lines in {"train": LINES[:2] * 4, "dev": LINES[2:3], "test": LINES[3:]}.items():
        Path(f"{split}.en").write_text("\n".join(lines))
        Path(f"{split}.de").write_text("\n".join(lines).lower())
        Path(f"{split}.en.conllu").write_text("".join(chain_tree(line, []) for line in lines))
    corpus = "dataset=custom", f"dataset.path={Path.cwd()}", "dataset.vocab_size=300"
    keys = "graph=dependency", "dataset.train=train", "dataset.dev=dev", "dataset.test=test"
    stored = train(Path.cwd() / "trees", Path.cwd() / "cache", *corpus, *keys, max_steps=2)
    assert evaluate(capfd, "trees") == stored["test"]
