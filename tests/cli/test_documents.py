"""Context is used wherever the input marks documents, and a run's test set keeps its own."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from command_line import call
from small_models import saved_model
from small_runs import train

from mtgraph.cli import parts
from mtgraph.data.synthetic import toy
from mtgraph.evaluation.documents import IF_PARTED
from mtgraph.model.stored import save_model
from mtgraph.translation.translator import Translator


@pytest.fixture
def read_together(tmp_path, monkeypatch, capfd):
    """Runs a command on `text`, and returns the documents that the model was given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MTGRAPH_CACHE", str(tmp_path / "cache"))
    Path("model").mkdir()
    save_model(Path("model"), saved_model(context=99, beam=1))
    translations, seen = Translator.translations, []

    def watched(self, documents, *numbers, **options):
        seen.extend(filter(None, map("".join, documents)))
        return translations(self, documents, *numbers, **options)

    def run(command, text, flags):
        seen.clear()
        for name in ("in.en", "in.de"):
            Path(name).write_text("".join(f"{line.strip('_')}\n" for line in text.split()))
        if command == "pipe":
            reading, writing = os.pipe()
            os.write(writing, Path("in.en").read_bytes())
            os.close(writing)
            with os.fdopen(reading) as pipe:
                monkeypatch.setattr("sys.stdin", pipe)
                printed = call(capfd, "translate", "model", *flags)
        elif command == "translate":
            printed = call(capfd, command, "model", "-i", "in.en", *flags)
        else:
            printed = call(capfd, command, "model", "--source=in.en", "--reference=in.de", *flags)
        is_said = "Context is in use" in printed.err and "not in use" not in printed.err
        assert is_said == any(len(own) > 1 for own in seen)
        return " ".join(seen)

    monkeypatch.setattr(Translator, "translations", watched)
    return run


@pytest.mark.parametrize("command", ["translate", "pipe", "evaluate", "compare"])
@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("a b _ c d", "", "ab cd"),
        ("<d> a b <d> c d", "", "ab cd"),
        ("a b c _", "", "a b c"),
        ("a b c", "--documents", "abc"),
        ("a b _ c d", "--documents", "ab cd"),
        ("a b _ c d", "--no-context", "a b c d"),
        ("a b _ c d", "--one-document", "abcd"),
        ("<d> a b <d> c d", "--one-document", "abcd"),
    ],
)
def test_a_model_with_context_reads_the_marked_documents(
    read_together, command, text, flags, expected
):
    assert read_together(command, text, flags.split()) == expected


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two directions with context, each tested on two sets. Only one set has documents."""
    folder, texts = tmp_path_factory.mktemp("own"), toy.generate()
    for lang in ("en", "de"):
        lines = texts[f"train.{lang}"].splitlines(keepends=True)
        marked = ["<d>\n" * (n % 3 == 0) + line for n, line in enumerate(lines)]
        sets = {"train": marked[:90], "dev": marked[90:96], "talks": marked[96:105]}
        for name, own in (sets | {"news": lines[105:109]}).items():
            (folder / f"{name}.{lang}").write_text("".join(own), "utf-8")
    corpus = ["dataset=custom", f"dataset.path={folder}", "dataset.vocab_size=400"]
    keys = ["dataset.pairs=[en-de,de-en]", "dataset.test=[talks,news]", "dataset.context=64"]
    keys += ["decoding.max_length_ratio=1", "optimizer.peak_rate=0.02"]
    train(folder / "run", folder / "cache", *corpus, *keys, max_steps=40)
    return folder / "run"


def figures(scores):
    """What a run stores of them."""
    if not isinstance(scores, dict):
        return scores
    return {key: figures(own) for key, own in scores.items() if key != "term_consistency"}


def test_a_run_alone_is_scored_on_its_own_test_sets(run, capfd, tmp_path):
    stored = json.loads((run / "results.json").read_text())["test"]
    assert figures(json.loads(call(capfd, "evaluate", run, "--json").out)) == stored
    assert "Choose one for -o" in call(capfd, "evaluate", run, "-o", tmp_path / "o", expect=1).err
    shown = call(capfd, "evaluate", run / "model", "--target-lang=en", "-o", tmp_path / "o").out
    assert (tmp_path / "o").read_bytes() == (run / "test.de-en.hyp").read_bytes()
    assert f"chrF {stored['directions']['de-en']['parts']['news']['chrf']:.2f}" in shown


@pytest.mark.parametrize("flags", [[], ["--documents"]])
def test_a_runs_test_files_and_their_copies_keep_their_documents(run, capfd, tmp_path, flags):
    stored = json.loads((run / "results.json").read_text())["test"]["directions"]["en-de"]
    del stored["parts"]
    copy = tmp_path / "copy.txt"
    copy.write_bytes((run / "test.en-de.src").read_bytes().replace(b"\n", b"\r\n"))
    moved = shutil.copytree(run / "model", tmp_path / "moved")
    flags = [*flags, "--source-lang=en", "--target-lang=de"]
    for model, source in [(run, copy), (moved, run / "test.en-de.src")]:
        command = [model, "--source", source, "--reference", run / "test.en-de.ref", *flags]
        assert figures(json.loads(call(capfd, "evaluate", *command, "--json").out)) == stored
        (row,) = csv.DictReader(call(capfd, "compare", *command, "--format=csv").out.splitlines())
        assert [float(row["chrF"]), float(row["doc BLEU"])] == [
            stored["chrf"],
            stored["document_bleu"],
        ]
        printed = call(capfd, "translate", model, "-i", source, *flags)
        assert printed.out == (run / "test.en-de.hyp").read_text("utf-8")
        assert "from 7 documents" in printed.err


def test_a_run_that_did_not_record_its_documents_takes_them_from_its_corpus(run, capfd, tmp_path):
    older = shutil.copytree(run, tmp_path / "older")
    results = json.loads((older / "results.json").read_text())
    for key in ("test_files", "test_document_starts", "crc32"):
        del results[key]
    (older / "results.json").write_text(json.dumps(results))
    command = ["evaluate", older, "--target-lang=de", "--json"]
    files = ["--source", older / "test.en-de.src", "--reference", older / "test.en-de.ref"]
    expected = results["test"]["directions"]["en-de"]
    assert figures(json.loads(call(capfd, *command).out)) == expected
    assert figures(json.loads(call(capfd, *command, *files).out)).items() <= expected.items()
    (older / "results.json").write_text(json.dumps(results | {"checksums": {"train.en": "0"}}))
    assert "has changed since" in call(capfd, *command, expect=1).err


@pytest.mark.parametrize(
    ("sent", "answered", "later", "is_told"),
    [
        ("a\nb\n", [["a"], ["b"]], [["c"], ["d"], [""], ["e"]], True),
        ("a\nb\n\n", [["a", "b", ""]], [["c", "d", ""], ["e"]], False),
    ],
)
def test_a_pipe_that_falls_silent_is_answered(monkeypatch, caplog, sent, answered, later, is_told):
    monkeypatch.setattr(parts, "SILENCE", 0.3)
    reading, writing = os.pipe()
    os.write(writing, sent.encode())
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        documents = parts.piped_documents(IF_PARTED)
        assert [next(documents) for _ in answered] == answered
        os.write(writing, b"c\nd\n\ne\n")
        os.close(writing)
        assert list(documents) == later
    assert ("--documents" in caplog.text) == is_told
