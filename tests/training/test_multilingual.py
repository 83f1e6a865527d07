"""One model for several directions. Its third language, xx, is German in capitals."""

import csv
import json
import os
import shutil
import signal
from statistics import fmean

import pytest
import sacrebleu
from command_line import call
from small_runs import (
    end,
    losses,
    outcome,
    results,
    rows,
    saved_steps,
    small,
    start,
    train,
    wait_for,
)

import mtgraph
from mtgraph.errors import UserError

PAIRS = ["en-de", "en-xx", "de-en"]
LINES = ["The dog finds a lamp.", "A cat sees the small boat."]
STEPS = 30


@pytest.fixture(scope="module")
def data(tmp_path_factory, cache):
    folder = shutil.copytree(cache / "corpus", tmp_path_factory.mktemp("data") / "corpus")
    for path in list(folder.glob("*.de")):
        path.with_suffix(".xx").write_text(path.read_text("utf-8").upper(), "utf-8")
    return folder


def on(data, pairs=PAIRS):
    return f"dataset.path={data}", f"dataset.pairs=[{','.join(pairs)}]", "dataset.languages=null"


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache, data):
    folder = tmp_path_factory.mktemp("run")
    faster = "optimizer.peak_rate=0.02", "model.dropout=0", "model.attention_dropout=0"
    steps = {"max_steps": 120, "micro_batch_tokens": 192, "average_last": 1}
    train(folder, cache, *on(data), *faster, **steps)
    return folder


def test_the_tag_decides_the_language(run, capfd, tmp_path):
    translator = mtgraph.load(run)
    german, capitals = (translator.translate(LINES, target_lang=lang) for lang in ("de", "xx"))
    assert all(map(str.isupper, capitals)) and not any(map(str.isupper, german))
    assert mtgraph.load(run, target_lang="deu").translate(LINES) == german
    (tmp_path / "in").write_text("\n".join(LINES))
    printed = call(capfd, "translate", run, "-i", tmp_path / "in", "--target-lang", "xx")
    assert printed.out.splitlines() == capitals
    scores = [translator.score(LINES, capitals, target_lang=lang)[0] for lang in ("xx", "de")]
    assert scores[0] > scores[1]


def test_each_direction_has_its_scores_and_files(run, data, capfd):
    test, dev, row = results(run)["test"], results(run)["dev"], rows(run, "dev")[-1]
    assert list(test["directions"]) == list(dev["directions"]) == PAIRS
    for pair, own in test["directions"].items():
        source, target = (data / f"test.{lang}" for lang in pair.split("-"))
        written = [(run / f"test.{pair}.{e}").read_text("utf-8") for e in ("src", "ref", "hyp")]
        assert written[:2] == [source.read_text("utf-8"), target.read_text("utf-8")]
        references, lines = (text.splitlines() for text in written[1:])
        assert own["chrf"] == sacrebleu.corpus_chrf(lines, [references]).score
        flags = "--source", source, "--reference", target, "--target-lang", pair[3:], "--json"
        assert own.items() <= json.loads(call(capfd, "evaluate", run, *flags).out).items()
        assert row[f"{pair}/nll"] == dev["directions"][pair]["nll"]
    for scores in test, dev:
        assert scores["bleu"] == fmean(own["bleu"] for own in scores["directions"].values())


def test_compare_has_a_table_for_each_direction(run, data, capfd):
    def bleu(*flags):
        sheet = call(capfd, "compare", run, "--format", "csv", *flags).out.splitlines()
        return [float(row["BLEU"]) for row in csv.DictReader(sheet)]

    stored = [own["bleu"] for own in results(run)["test"]["directions"].values()]
    assert bleu() == pytest.approx(stored, abs=0.01)
    files = "--source", data / "test.en", "--reference", data / "test.xx"
    assert bleu(*files, "--target-lang", "xx") == pytest.approx(stored[1:2], abs=0.01)
    assert "en-de, en-xx, de-en" in call(capfd, "compare", run, *files, expect=1).err


def test_a_missing_or_unknown_language_gets_the_models_own(run, toy_run, capfd, messages):
    assert "languages: de, en, xx" in call(capfd, "translate", run, expect=1).err
    translator = mtgraph.load(run)
    for languages, message in [
        ({}, "several target languages: de, en, xx"),
        ({"source_lang": "en"}, "several target languages: de, xx"),
        ({"target_lang": "fr"}, "no target language fr. Choose from: de, en, xx"),
        ({"source_lang": "xx"}, "no source language xx. Choose from: de, en"),
        ({"source_lang": "de", "target_lang": "de"}, "both the source and the target"),
    ]:
        with pytest.raises(UserError, match=message):
            translator.translate(LINES, **languages)
    assert translator.for_languages("de").model.target_lang == "en"
    translator.for_languages("de", "xx")
    assert "and not on de-xx" in messages.text
    with pytest.raises(UserError, match=r"no target language fr. Choose from: de\.$"):
        mtgraph.load(toy_run, target_lang="fr")


def mixture(data, weight=3):
    corpora = f"dataset.train=[{{file:train,weight:{weight}}},{{file:dev,tag:bt}}]"
    every = "trainer.save_every=2", "trainer.eval_every=10", "trainer.average_last=1"
    return *on(data, PAIRS[:2]), corpora, *every


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, cache, data):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, cache, *mixture(data), max_steps=STEPS)
    assert results(folder)["epochs"] > 1
    return folder


def test_a_mixture_resumes_exactly_and_notices_other_weights(tmp_path, cache, data, unbroken):
    train(tmp_path, cache, *mixture(data), max_steps=10)
    with pytest.raises(UserError, match=r"dataset.train was .*'weight': 3.*now .*'weight': 4"):
        train(tmp_path, cache, *mixture(data, weight=4), max_steps=STEPS)
    train(tmp_path, cache, *mixture(data), max_steps=STEPS)
    assert outcome(tmp_path) == outcome(unbroken)


@pytest.mark.slow
def test_a_killed_run_on_two_processes_ends_as_an_unbroken_one(tmp_path, cache, data, unbroken):
    settings = *mixture(data), f"trainer.max_steps={STEPS}", "trainer.nproc=2"
    process = start(tmp_path, cache, *settings, start_new_session=True)
    wait_for(lambda: len(rows(tmp_path)) >= 5)
    os.killpg(process.pid, signal.SIGKILL)
    assert end(process)[0] == -signal.SIGKILL and 0 < saved_steps(tmp_path)[-1] < STEPS
    assert train(tmp_path, cache, *settings)["processes"] == 2
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=1e-4)
    for pair in PAIRS[:2]:
        found, expected = (results(run)["dev"]["directions"][pair] for run in (tmp_path, unbroken))
        assert found == pytest.approx(expected, rel=1e-4)
        name = f"test.{pair}.hyp"
        assert (tmp_path / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_run_reuses_anothers_vocabulary_and_outlives_it(run, tmp_path, cache):
    lender, folder = shutil.copytree(run / "model", tmp_path / "lender"), tmp_path / "run"
    train(folder, cache, f"dataset.vocab_from={lender}", max_steps=1)
    assert (folder / "model/joint.spm").read_bytes() == (lender / "joint.spm").read_bytes()
    shutil.rmtree(lender)
    assert train(folder, cache, f"dataset.vocab_from={lender}", max_steps=2)["steps"] == 2
    with pytest.raises(UserError, match=r"dataset\.vocab_from was"):
        train(folder, cache, f"dataset.vocab_from={run}", max_steps=3)


def test_fine_tuning_keeps_the_directions_or_adds_one(run, tmp_path, cache, data, capfd):
    def tune(name, *overrides):
        given = f"init_from={run}", f"run_dir={tmp_path / name}", "trainer.max_steps=1"
        call(
            capfd,
            *small(cache, [f"dataset.path={data}", "dataset.languages=null", *given, *overrides]),
        )
        return rows(tmp_path / name, "dev")[0]

    before = results(run)["dev"]["directions"]["en-xx"]["nll"]
    assert tune("same")["en-xx/nll"] == pytest.approx(before)
    assert tune("one", "dataset.pairs=[en-xx]")["nll"] == pytest.approx(before)
    for path in list(data.glob("*.xx")):
        shutil.copy(path, path.with_suffix(".yy"))
    assert tune("more", "dataset.pairs=[en-xx,en-yy]")["en-xx/nll"] == pytest.approx(before, 0.01)
    assert len(mtgraph.load(tmp_path / "more").translate(LINES, target_lang="yy")) == 2
