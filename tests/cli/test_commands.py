import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from command_line import MTGRAPH, call, run

import mtgraph


@pytest.fixture(scope="module")
def pairs(toy_run):
    """Test sentences and the run's own translations of them."""
    return [(toy_run / name).read_text("utf-8").splitlines() for name in ("test.src", "test.hyp")]


@pytest.fixture
def source(tmp_path, pairs):
    path = tmp_path / "source.txt"
    path.write_text(f"{pairs[0][0]}\n\n{pairs[0][1]}\n")
    return path


def test_toy_is_learnt_and_sacrebleu_gives_the_same_score(toy_run, capfd):
    test = json.loads((toy_run / "results.json").read_text())["test"]
    assert test["bleu"] >= 90
    files = ["--source", toy_run / "test.src", "--reference", toy_run / "test.ref"]
    assert json.loads(call(capfd, "evaluate", toy_run, *files, "--json").out) == test
    command = [sys.executable, "-m", "sacrebleu", toy_run / "test.ref", "-i", toy_run / "test.hyp"]
    theirs = json.loads(subprocess.check_output([*command, "-w", "6"]))
    assert (theirs["score"], theirs["signature"]) == (round(test["bleu"], 6), test["signature"])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip("\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_is_translated_line_for_line(toy_run, pairs, source, capfd, saved):
    source.write_bytes(saved(source.read_text()))
    call(capfd, "translate", toy_run / "model", "-i", source, "-o", source.parent / "new/out")
    assert (source.parent / "new/out").read_text("utf-8") == f"{pairs[1][0]}\n\n{pairs[1][1]}\n"


def test_piped_input_is_answered_as_it_arrives(toy_run, pairs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*MTGRAPH, "translate", toy_run], **pipes) as process:
        try:
            for sentence, expected in [*zip(*pairs, strict=True)][:3]:
                process.stdin.write(f"{sentence}\n".encode())
                process.stdin.flush()
                answer = ThreadPoolExecutor().submit(process.stdout.readline).result(120)
                assert answer.decode() == f"{expected}\n"
            output, errors = process.communicate(b"\n\xff\n", timeout=60)
        finally:
            process.kill()
    assert (process.returncode, output) == (1, b"\n")
    assert errors.decode().startswith("Error: standard input, line 5: not valid UTF-8")


def test_n_best_sampling_and_scoring(toy_run, pairs, source, tmp_path, capfd):
    def translate(*flags):
        return call(capfd, "translate", toy_run, "-i", source, *flags).out.splitlines()

    best = [pairs[1][0], "", pairs[1][1]]
    rows = [line.split("\t") for line in translate("--n-best", 2, "--length-penalty", 0)]
    assert [row[0] for row in rows] == ["1", "1", "2", "3", "3"]
    assert [rows[n][2] for n in (0, 2, 3)] == best
    (tmp_path / "best").write_text("\n".join(best), "utf-8")
    first, blank, last = translate("--score", tmp_path / "best")
    expected = pytest.approx([float(rows[0][1]), float(rows[3][1])], abs=2e-4)
    assert ([float(first), float(last)], blank) == (expected, "")
    assert translate("--sample", "--top-k", 1) == translate("--int8") == translate(toy_run) == best
    assert translate("--sample", "--temperature", 0.5, "--mbr", 8) == best
    wild = ["--sample", "--temperature", 3, "--seed"]
    assert translate(*wild, 1) == translate(*wild, 1) != translate(*wild, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("translate nowhere", "nowhere does not exist"),
        ("translate RUN -i missing.txt -o out", "missing.txt"),
        ("translate RUN -i bad.txt -o out", "bad.txt, line 2"),
        ("translate RUN -i source.txt -o out --top-k 3", "sample"),
        ("translate RUN -i source.txt -o .", "is a folder"),
        ("translate RUN -i source.txt --device tpu", "no device tpu"),
        ("translate RUN -i source.txt --score out", "has 3 lines, but out has 1"),
        ("translate RUN -i source.txt --attention a.doc", ".png"),
        ("evaluate RUN --source source.txt --reference out", "has 3 lines, but out has 1"),
        ("evaluate RUN --source out --reference out", "both source and reference"),
        ("translate RUN -i out -o out", "out is an input"),
        ("translate RUN -i source.txt --shard 1/2", "Name them with -i and -o"),
        ("evaluate RUN --source one.txt --reference out -o out", "out is an input"),
        ("prepare --dataset=wmt", "no flag --dataset=wmt"),
        ("evaluate RUN --contrastive source.txt", "not valid JSON"),
        ("average RUN --last 99 -o new", "Use --last 4"),
        ("average RUN --last 2 -o out", "exists already"),
        ("inspect .", "holds no model"),
        ("compare .", "holds no run"),
        ("graph --kind bpd", "Did you mean bpt?"),
        ("graph --kind dense -k 2", "graph.k is not a setting"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(
    toy_run, source, capfd, monkeypatch, arguments, message
):
    monkeypatch.chdir(source.parent)
    (source.parent / "bad.txt").write_bytes(b"fine\n\xe4\n")
    (source.parent / "one.txt").write_text("A dog.\n")
    (source.parent / "out").write_text("earlier work\n")
    words = [toy_run if word == "RUN" else word for word in arguments.split()]
    assert message in call(capfd, *words, expect=1).err
    assert (source.parent / "out").read_text() == "earlier work\n"
    assert len(list(source.parent.iterdir())) == 4


def test_an_average_is_a_model_that_moves_alone(toy_run, pairs, tmp_path, capfd):
    call(capfd, "average", toy_run, "--last", 1, "-o", tmp_path / "one")
    last = toy_run / "checkpoints/step-00000200/model.safetensors"
    assert (tmp_path / "one/model.safetensors").read_bytes() == last.read_bytes()
    call(capfd, "average", toy_run, "--last", 2, "-o", tmp_path / "two")
    assert (tmp_path / "two/model.safetensors").read_bytes() != last.read_bytes()
    moved = (tmp_path / "two").rename(tmp_path / "moved")
    assert mtgraph.load(moved).translate(pairs[0][:1]) == pairs[1][:1]


def test_inspect_shows_the_parameters_the_step_and_the_scores(toy_run, capfd):
    count = json.loads((toy_run / "results.json").read_text())["parameters"]
    shown = call(capfd, "inspect", toy_run).out
    assert shown.split()[-2:] == ["parameters", f"{count:,}"]
    assert all(text in shown for text in ("192 × 64", "steps: 200", "chrf:", "mtgraph.graphs.bpt"))
    assert "crc32" not in shown
    assert "step: 100\n" in call(capfd, "inspect", toy_run / "checkpoints/step-00000100").out


def test_pictures_are_drawn(toy_run, tmp_path, capfd):
    printed = call(
        capfd, "graph", "--kind", "bpt", "--length", 16, "--causal", "-o", tmp_path / "g.png"
    )
    assert "31 nodes and 169 edges, of which 22 nodes and 119 edges are live" in printed.out
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "in").write_text("\nThe dog finds $x^$ <b> and the small lamp.\n")
    call(capfd, "translate", toy_run, "-i", tmp_path / "in", "--attention", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text("utf-8")
    assert "▁dog" in drawn
    assert "[▁The ▁dog]" in drawn


def test_doctor_passes_and_names_the_remedy_for_a_fault(capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "numba on cpu" in call(capfd, "doctor").out
    (tmp_path / "file").touch()
    monkeypatch.setenv("MTGRAPH_CACHE", str(tmp_path / "file/cache"))
    assert "Set MTGRAPH_CACHE" in call(capfd, "doctor", expect=1).out


def test_output_is_utf8_in_any_locale():
    done = run("--cfg", "job", "run_dir='größe'", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "run_dir: größe" in done.stdout
