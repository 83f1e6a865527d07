"""Parts, translations and scores are used again only for the same models, text and code."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
from annotated_text import chain_tree
from command_line import call
from small_models import GRAPHS, LINES, SENTENCE_GRAPH_CODE, saved_model

from mtgraph.cli import parts
from mtgraph.evaluation import kept
from mtgraph.graphs.topology import BUILT_IN
from mtgraph.model.stored import save_model

TRUST = ["--trust", "kept_graph.sentence_nodes"]
# Each command, and what it says when it makes its result anew.
COMMANDS = {
    "parts": ("translate model -i in.en -o out --shard 1/2", "Continuing", False),
    "translations": ("compare model --source in.en --reference in.de", "Translating", True),
    "scores": ("evaluate model --contrastive set.json", "Scoring", True),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MTGRAPH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parts, "PART_LINES", 1)
    monkeypatch.setitem(GRAPHS, "own", {"_target_": TRUST[1]})
    monkeypatch.setitem(GRAPHS, "dependency", {"_target_": BUILT_IN["dependency"]})
    Path("kept_graph.py").write_text(f"import kept_helper\n{SENTENCE_GRAPH_CODE}")
    Path("kept_helper.py").write_text(
        "def length(sources, hypotheses, references):\n    return list(map(len, hypotheses))\n"
    )
    for name in ("in.en", "in.de"):
        Path(name).write_text("\n".join(LINES[:3:2]))
    Path("set.json").write_text(json.dumps([{"src": "a", "dst": ["b", "c"], "true_ind": 0}]))
    Path("model").mkdir()
    yield
    forget_imports()


def forget_imports():
    for name in ("kept_graph", "kept_helper"):
        sys.modules.pop(name, None)


def edit_helper():
    with Path("kept_helper.py").open("a") as file:
        file.write("REACH = 2\n")
    forget_imports()


@pytest.fixture
def is_made(capfd):
    def check(kind, *flags):
        line, word, is_said = COMMANDS[kind]
        return (word in call(capfd, *line.split(), *flags).err) == is_said

    return check


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_result_is_kept_until_the_weights_or_any_code_change(is_made, monkeypatch, kind):
    save_model(Path("model"), saved_model("own", beam=1))
    assert is_made(kind, *TRUST) and not is_made(kind, *TRUST)
    edit_helper()
    assert is_made(kind, *TRUST) and not is_made(kind, *TRUST)
    save_model(Path("model"), saved_model("own", seed=1, beam=1))
    assert is_made(kind, *TRUST)
    monkeypatch.setattr(kept, "_CODE", ["another version"])
    assert is_made(kind, *TRUST)


def test_parts_depend_on_the_code_of_the_metric_that_chose_them(is_made):
    save_model(Path("model"), saved_model())
    flags = "--mbr", 2, "--mbr-metric", "kept_helper.length"
    assert is_made("parts", *flags) and not is_made("parts", *flags)
    edit_helper()
    assert is_made("parts", *flags)


def test_scores_in_8_bits_are_kept_apart(is_made):
    save_model(Path("model"), saved_model())
    assert is_made("scores") and is_made("scores", "--int8") and not is_made("scores")


def test_translations_depend_on_the_sources_trees(is_made):
    save_model(Path("model"), saved_model("dependency", beam=1))
    trees = "".join(chain_tree(line, []) for line in LINES[:3:2])
    Path("in.en.conllu").write_text(trees)
    assert is_made("translations") and not is_made("translations")
    Path("in.en.conllu").write_text(
        trees.replace("\troot\t", "\tparataxis\t").replace("dep", "obj")
    )
    assert is_made("translations")


def test_a_member_of_an_archive_is_known_by_the_archives_content():
    names = set()
    for text in ("one", "other"):
        with zipfile.ZipFile("terms.zip", "w") as archive:
            archive.writestr("terms.tsv", text)
        names.add(kept.Kept(Path(), Path("terms.zip/terms.tsv")).name)
    assert len(names) == 2


def test_a_model_that_is_replaced_while_it_loads_has_no_lasting_key():
    save_model(Path("model"), saved_model())
    files = kept.ModelFiles([Path("model")], [], None)
    assert files.key() == files.key()
    save_model(Path("model"), saved_model(seed=1))
    assert files.key() != kept.ModelFiles([Path("model")], [], None).key()


@pytest.mark.parametrize("damage", [lambda text: text[:9], lambda text: text.replace("-1", "-2")])
def test_a_damaged_result_is_made_again(damage):
    results = kept.Kept(Path("results"))
    assert results.get("key", lambda: [-1]) == results.get("key", lambda: [0]) == [-1]
    results.path("key").write_text(damage(results.path("key").read_text()))
    assert results.get("key", lambda: [0]) == [0]
