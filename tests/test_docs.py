"""The manual says what the product does."""

import json
import re
import runpy
import shlex
import shutil
import sys
from argparse import ArgumentParser
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path

import pytest
from command_line import follow
from small_models import SENTENCE_GRAPH_CODE

import mtgraph
from mtgraph.cli import COMMANDS
from mtgraph.cli.hydra.compose import compose, expand
from mtgraph.cli.hydra.overrides import schema_keys, split_arguments
from mtgraph.config.run import dotted
from mtgraph.errors import UserError

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
PAGES = {path.name: path.read_text("utf-8") for path in PATHS}
REFERENCE = runpy.run_path(str(ROOT / "scripts/make_reference.py"))


def blocks(text, languages="sh|bash|"):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [code for language, code in fenced if re.fullmatch(languages, language)]


def shown_commands():
    for page in PAGES.values():
        for line in "".join(blocks(page)).replace("\\\n", " ").replace('"$@"', "").splitlines():
            if found := re.search(r"(?:^|-m |bin/)mtgraph(?= |$)([^|&>#]*)", line):
                yield found[1].strip()


def test_the_reference_is_up_to_date():
    assert PAGES["reference.md"] == REFERENCE["page"](), "Run scripts/make_reference.py."
    assert set(re.findall(r"^\| `([\w.]+)`", PAGES["reference.md"], re.MULTILINE)) > {
        *schema_keys()
    }


@dataclass
class Section:
    # Two lines
    # above.
    first: int = 1
    second: str = "#"  # Beside.
    third: bool = False


def test_a_key_without_a_comment_stops_the_reference():
    rows = REFERENCE["key_rows"](Section, "own")
    assert next(rows) == ["`own.first`", "`1`", "Two lines above."]
    assert next(rows) == ["`own.second`", "`#`", "Beside."]
    with pytest.raises(SystemExit, match=r"own\.third has no explanation"):
        next(rows)


def test_every_key_that_the_text_names_exists():
    sections = "dataset|model|trainer|optimizer|finetune|decoding|cluster|wandb"
    named = re.findall(rf"[`' ]((?:{sections})\.\w+)[`=]", "".join(PAGES.values()))
    assert set(named) - {*schema_keys()} <= {
        "model.safetensors",
        "optimizer._target_",
        "trainer.py",
    }


@pytest.mark.parametrize("command", sorted(set(shown_commands())))
def test_every_command_shown_is_understood(command, monkeypatch):
    words = shlex.split(command)
    if words and words[0] in set(COMMANDS) - {"prepare"}:
        for method in ("parse_args", "parse_intermixed_args"):
            parse = getattr(ArgumentParser, method)
            monkeypatch.setattr(ArgumentParser, method, lambda *a, parse=parse: sys.exit(parse(*a)))
        with pytest.raises(SystemExit) as stopped:
            import_module(f"mtgraph.cli.{words[0]}").main(words[1:])
        assert stopped.value.code != 2
    else:
        _, overrides = split_arguments(words[1:] if words[:1] == ["prepare"] else words)
        job = expand(overrides)[-1]
        values = dotted(asdict(compose(job)))
        for key, _, value in (override.partition("=") for override in job):
            if type(values.get(key)) in (int, float):
                assert values[key] == float(value)


def test_every_link_leads_somewhere():
    for page in PATHS:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[name := page.name]):
            path, _, anchor = link.partition("#")
            target = page.parent / (path or name)
            assert target.exists(), (name, link)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target.name, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in slugs, (name, link)


def test_the_code_points_at_pages_that_exist():
    for path in [*ROOT.glob("mtgraph/**/*.py"), *ROOT.glob("conf/**/*.yaml")]:
        assert set(re.findall(r"docs/([\w-]+\.md)", path.read_text("utf-8"))) <= {*PAGES}, path


@pytest.mark.slow
def test_the_first_pages_run(tmp_path, toy_run, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # To save time, the first run is there already, and the sweep has one seed.
    shutil.copytree(toy_run, "runs/toy")
    pages = PAGES["tutorial.md"]
    printed = follow(capfd, "".join(blocks(pages)).replace("seed=1,2", "decoding.beam=1"))
    assert printed.startswith(blocks(pages, "text")[0])
    assert "baseline" in printed and "tabular" in printed
    assert len((tmp_path / "mine.de").read_text("utf-8").splitlines()) > 1
    assert (tmp_path / "graphs.html").exists()
    exec("".join(blocks(pages + PAGES["translating.md"], "python")))
    bleu, translation = capfd.readouterr().out.splitlines()[:2]
    assert float(bleu) > 90 and translation == "['Der Hund findet eine Lampe.']"


@pytest.mark.slow
def test_the_pages_on_new_training_data_run(tmp_path, toy_run, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_run, "runs/teacher")
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for language, suffix in [("en", "src"), ("de", "ref")]:
        lines = (toy_run / f"test.{suffix}").read_text("utf-8").splitlines(keepends=True)
        for name, own in [("dev", lines[:4]), ("test", lines[4:8]), ("train", lines[8:48])]:
            (corpus / f"{name}.{language}").write_text("".join(own), "utf-8")
    (corpus / "extra.de").write_text("".join(lines[48:58]), "utf-8")
    script = "".join(blocks(PAGES["data.md"], "sh"))
    quick = "max_steps=1 model=micro decoding.beam=1 decoding.max_length_ratio=0"
    script = re.sub(r"max_steps=\d+", quick, script.replace(" model=micro", ""))
    printed = follow(capfd, script)
    assert all(name in printed for name in ("Both", "Student"))
    for made, given in [("extra.en", "extra.de"), ("distilled.de", "train.en")]:
        assert (corpus / made).read_bytes().count(b"\n") == (corpus / given).read_bytes().count(
            b"\n"
        )


@pytest.mark.slow
def test_a_router_from_outside_the_package_trains_and_translates(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_routers.py").write_text(blocks(PAGES["own-router.md"], "python")[0])
    quick = "max_steps=2 decoding.beam=1 decoding.max_length_ratio=0"
    follow(capfd, blocks(PAGES["own-router.md"])[0].replace("max_steps=5", quick))
    with pytest.raises(UserError, match=r"--trust my_routers\.with_next"):
        mtgraph.load("runs/router")
    translator = mtgraph.load("runs/router", trust=["my_routers.with_next"])
    assert translator.networks[0].topology.routing.router.settings == {"optimism": 0.5}
    calls, document = [], ["The dog sleeps."] * 20
    router = translator.networks[0].topology.routing.router
    monkeypatch.setattr(
        router, "function", lambda f=router.function, **k: calls.append(1) or f(**k)
    )
    assert len(translator.translate_documents([document])[0]) == 20 and calls


def test_the_batch_script_shown_is_the_one_that_is_tested():
    shown = blocks(PAGES["cluster.md"])[-1].removeprefix("#!/bin/bash\n")
    assert (ROOT / "scripts/train.sbatch").read_text().endswith(shown)


@pytest.mark.slow
def test_a_graph_from_outside_the_package_trains_and_translates(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sentence_graph.py").write_text(SENTENCE_GRAPH_CODE)
    (tmp_path / "names.py").write_text(blocks(PAGES["own-graph.md"], "python")[1], "utf-8")
    script = "".join([blocks(PAGES["graphs.md"], "sh")[0], *blocks(PAGES["own-graph.md"])])
    quick = script.replace(
        "max_steps=20", "max_steps=2 decoding.beam=1 decoding.max_length_ratio=0"
    )
    printed = follow(capfd, quick).splitlines()
    shown = blocks(PAGES["graphs.md"] + PAGES["own-graph.md"], "text")
    assert [*printed[:2], printed[4]] == "".join(shown).splitlines()
    translator = mtgraph.load("runs/sentences", trust=["sentence_graph.sentence_nodes"])
    assert [printed[2:4]] == translator.translate_documents([["The dog sleeps.", "It is small."]])
    stored = json.loads((tmp_path / "runs/sentences/model/config.json").read_text())
    assert stored["graph"] == {"_target_": "sentence_graph.sentence_nodes", "reach": 2}
