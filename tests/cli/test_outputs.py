"""No command writes over what it reads."""

import json
import os
import shutil
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from annotated_text import chain_tree
from command_line import call
from small_models import GRAPHS, LINES, saved_model

from mtgraph.cli import outputs
from mtgraph.cli.flags import Parser
from mtgraph.errors import UserError
from mtgraph.graphs.topology import BUILT_IN
from mtgraph.model.stored import save_model

OWN_CODE = "def length(sources, hypotheses, references):\n    return list(map(len, hypotheses))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(GRAPHS, "dependency", {"_target_": BUILT_IN["dependency"]})
    for name, graph in {"sweep/0/model": "bpt", "trees": "dependency"}.items():
        Path(name).mkdir(parents=True)
        save_model(Path(name), saved_model(graph, beam=1))
    shutil.copytree("sweep/0/model", "sweep/0/checkpoints/step-00000001")
    Path("sweep/0/code/1f").mkdir(parents=True)
    Path("sweep/0/code/1f/layer.py").write_text(OWN_CODE)
    Path("sweep/0/config.yaml").write_text("seed: 1\n")
    Path("sweep/0/metrics.jsonl").write_text("{}\n")
    for name in ("a.en", "a.de", "sweep/0/test.hyp"):
        Path(name).write_text(f"{LINES[0]}\n")
    Path("a.en.conllu").write_text(chain_tree(LINES[0], []))
    Path("set.json").write_text(json.dumps([{"src": "a", "dst": ["b", "c"], "true_ind": 0}]))
    Path("own_measure.py").write_text(OWN_CODE)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.en")
    Path("link.svg").symlink_to("a.en")
    os.link("a.en", "hard")
    os.link("sweep/0/model/model.safetensors", "weights")
    before = contents()
    yield
    sys.modules.pop("own_measure", None)
    assert before.items() <= contents().items()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def redirected(descriptor, name, mode):
    saved = os.dup(descriptor)
    with Path(name).open(mode) as file:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


@pytest.mark.parametrize(
    "line",
    [
        "translate sweep/0 -i a.en -o sweep/0/model/model.safetensors",
        "translate sweep/0 -i a.en -o sweep/0/model/joint.spm",
        "translate sweep/0 -i a.en -o sweep/0/checkpoints/step-00000001/config.json",
        "translate sweep/0/model -i a.en -o sweep/0/test.hyp",
        "translate sweep/0 -i a.en -o weights",
        "translate sweep/0 -i a.en -o sweep/0/code/1f/layer.py",
        "translate sweep/0 -i a.en -o hard",
        "translate sweep/0 -i a.en --attention link.svg",
        "translate sweep/0 -i a.zip/a.en -o a.zip",
        "translate sweep/0 -i a.en --mbr 2 --mbr-metric own_measure.length -o own_measure.py",
        "translate trees -i a.en -o a.en.conllu",
        "evaluate trees --source a.en --reference a.de --baseline sweep/0 -o weights",
        "evaluate trees --source a.en --reference a.de -o a.en.conllu",
        "compare sweep/0/model --contrastive set.json --html set.json",
        "compare sweep --html sweep/0/metrics.jsonl",
        "compare X=a.de --source Y=a.en --reference a.de --html hard",
        "compare a.de --source a.en --reference a.de --metrics own_measure.length "
        "--html own_measure.py",
        "graph -i a.en -o link.svg",
    ],
)
def test_an_output_that_is_an_input_is_refused(capfd, line):
    assert f"{line.split()[-1]} is an input" in call(capfd, *line.split(), expect=1).err


@pytest.mark.parametrize(
    "line",
    [
        "translate sweep/0 -i a.en -o new.svg --attention sweep/../new.svg",
        "evaluate sweep/0 --contrastive set.json -o a.en --losses hard",
    ],
)
def test_two_outputs_need_two_files(capfd, line):
    assert "Two outputs go to" in call(capfd, *line.split(), expect=1).err


def test_standard_input_is_an_input(capfd):
    with redirected(0, "a.en", "rb"):
        printed = call(capfd, "translate", "sweep/0", "-o", "a.en", expect=1)
    assert "a.en is an input (standard input)" in printed.err


@pytest.mark.parametrize(
    ("line", "target"),
    [
        ("translate sweep/0 -i a.en", "a.en"),
        ("translate sweep/0 -i a.en -o /dev/stdout", "hard"),
        ("translate trees -i a.en", "a.en.conllu"),
        ("inspect sweep/0", "weights"),
        ("compare sweep", "sweep/0/metrics.jsonl"),
    ],
)
def test_standard_output_is_not_appended_to_an_input(capfd, line, target):
    with redirected(1, target, "ab"):
        printed = call(capfd, *line.split(), expect=1)
    assert "Standard output goes into an input" in printed.err


def test_the_users_own_files_in_a_run_are_replaced_and_keep_their_mode(capfd):
    for name in ("sweep/0/news.de", "sweep/0/model/scores.json", "results.json"):
        Path(name).write_text("earlier")
        Path(name).chmod(0o600)
        call(capfd, "translate", "sweep/0", "-i", "a.en", "-o", name)
        assert Path(name).read_text() != "earlier" and Path(name).stat().st_mode & 0o777 == 0o600


def test_a_new_flag_that_is_not_declared_an_output_cannot_replace_a_file():
    parser = Parser("new", None, [])
    parser.add_argument("--report", type=Path)
    with outputs.watched():
        report = parser.parse_args(["--report", "a.de"]).report
        with pytest.raises(UserError, match="is an input"), outputs.output_lines(report) as write:
            write(["lost"])
        with pytest.raises(UserError, match="is an input"):
            report.write_text("lost")
