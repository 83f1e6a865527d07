"""The manual says what the product does."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from command_line import follow
from small_models import SENTENCE_GRAPH_CODE

from mtgraph.cli import COMMANDS
from mtgraph.cli.hydra.compose import compose, expand
from mtgraph.cli.hydra.overrides import schema_keys, split_arguments
from mtgraph.config.run import RunConfig, dotted

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p.read_text("utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(text, languages="sh|bash|"):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [code for language, code in fenced if re.fullmatch(languages, language)]


def shown_commands():
    for page in PAGES.values():
        for line in "".join(blocks(page)).replace("\\\n", " ").replace('"$@"', "").splitlines():
            if found := re.search(r"(?:^|-m |bin/)mtgraph(?= |$)([^|&>#]*)", line):
                yield found[1].strip()


def key_tables():
    """Each row of the tables of config keys, as its dotted keys and its cell of defaults."""
    for page in PAGES.values():
        for header, body in re.findall(r"^(\|.*)\n\|[- |]+\n((?:\|.*\n)+)", page, re.MULTILINE):
            if found := re.match(r"\| (?:`(\w+\.)`|Key) \| Default ", header):
                for row in body.splitlines():
                    names, defaults = row.split("|")[1:3]
                    yield [(found[1] or "") + n for n in re.findall(r"`([\w.]+)`", names)], defaults


def test_the_reference_has_every_key_with_its_default():
    documented = set()
    for keys, cell in key_tables():
        documented.update(keys)
        shown = [yaml.safe_load(text.strip(" `")) for text in cell.split(", ")]
        for key, value in zip(keys, shown * len(keys) if len(shown) == 1 else shown, strict=True):
            default = RunConfig()
            for part in key.split("."):
                default = getattr(default, part)
            default = "auto" if key == "model.spans" else default  # Settled by the graph.
            assert (float(value) if type(default) is float else value or None) == (
                default if type(default) is float else default or None
            ), key
    # The keys that name a corpus's files are explained in prose, and a group's `name` is not typed.
    in_prose = {f"dataset.{word}" for word in re.findall(r"[`.](\w+)[`=]", PAGES["data.md"])}
    names = {"graph", "dataset.name", "optimizer.name", "cluster.name"}
    assert documented <= set(schema_keys())
    assert set(schema_keys()) - documented - in_prose - names == set()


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
    for name, page in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page):
            path, _, anchor = link.partition("#")
            target = (ROOT if name == "README.md" else ROOT / "docs") / (path or name)
            assert target.exists(), (name, link)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target.name, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert not anchor or anchor in slugs, (name, link)


def run_shell(script, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path, "WANDB_MODE": "disabled"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_the_first_pages_run(tmp_path, toy_run, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # To save time, the first run is there already, and the sweep has one seed.
    shutil.copytree(toy_run, "runs/toy")
    pages = "".join(PAGES[name] for name in ("tutorial.md", "my-corpus.md", "compare-graphs.md"))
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
    script = "".join(blocks(PAGES["back-translation.md"] + PAGES["distillation.md"]))
    quick = "max_steps=1 model=micro decoding.beam=1 decoding.max_length_ratio=0"
    script = re.sub(r"max_steps=\d+", quick, script.replace(" model=micro", ""))
    printed = follow(capfd, script)
    assert all(name in printed for name in ("Real", "Both", "Plain", "Student"))
    for made, given in [("extra.en", "extra.de"), ("distilled.de", "train.en")]:
        assert (corpus / made).read_bytes().count(b"\n") == (corpus / given).read_bytes().count(
            b"\n"
        )


def test_the_batch_script_shown_is_the_one_that_is_tested():
    shown = blocks(PAGES["slurm.md"])[-1].removeprefix("#!/bin/bash\n")
    assert (ROOT / "scripts/train.sbatch").read_text().endswith(shown)


@pytest.mark.slow
def test_a_graph_from_outside_the_package_trains_and_translates(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sentence_graph.py").write_text(SENTENCE_GRAPH_CODE)
    (tmp_path / "names.py").write_text(blocks(PAGES["own-graph.md"], "python")[1], "utf-8")
    script = "".join([blocks(PAGES["graphs.md"])[0], *blocks(PAGES["own-graph.md"])])
    quick = script.replace(
        "max_steps=20", "max_steps=2 decoding.beam=1 decoding.max_length_ratio=0"
    )
    printed = follow(capfd, quick).splitlines()
    assert len(printed) == 5  # Three counts of nodes and edges, and two translations.
    stored = json.loads((tmp_path / "runs/sentences/model/config.json").read_text())
    assert stored["graph"] == {"_target_": "sentence_graph.sentence_nodes", "reach": 2}
