import inspect
import json
import shutil
import subprocess
import sys

import pytest
import yaml
from command_line import call, run

from mtgraph import graphs
from mtgraph.cli.hydra.compose import CONF, compose, expand
from mtgraph.cli.hydra.folders import default_folder
from mtgraph.cli.hydra.overrides import GROUPS, split_arguments
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology

NEEDS = {"graph=custom": "graph._target_=a.b", "experiment=documents": "init_from=a"}


def typed(*arguments):
    return compose(split_arguments(list(arguments))[1])


@pytest.mark.parametrize(
    "choice", [f"{g}={path.stem}" for g in GROUPS for path in sorted((CONF / g).glob("*.yaml"))]
)
def test_every_choice_of_every_group_is_a_valid_config(choice):
    config = typed(choice, NEEDS.get(choice, "seed=1"), "dataset.path=data")
    if choice != "graph=custom":
        assert Topology(config.graph).config == config.graph


@pytest.mark.parametrize("name", ["bpt", "dense", "window", "strided"])
def test_a_graphs_file_shows_its_functions_defaults(name):
    graph = typed(f"graph={name}").graph
    parameters = inspect.signature(getattr(graphs, name)).parameters
    assert all(parameters[key].default == graph[key] for key in graph.keys() - {"_target_"})


def test_a_dataset_brings_its_recipe_and_an_override_wins():
    assert typed("dataset=multi30k").model.dim == 128
    config = typed("model=big", "optimizer.warmup_steps=7", "optimizer=lamb", "dataset=multi30k")
    assert (config.model.dim, config.model.dropout) == (1024, 0.3)
    assert (config.optimizer.name, config.optimizer.warmup_steps) == ("lamb", 7)
    assert typed("dataset=iwslt").model.tie == "target"
    assert typed("experiment=bpt_iwslt15", "graph=dense").graph["_target_"].endswith("dense")


@pytest.mark.parametrize("path", ["/d/données (1)", "/d/a,b=c", "/d/{x} it's", "/d/a\\b", "/d/007"])
def test_a_path_needs_no_quotes(path):
    config = typed(f"dataset.path={path}", f"run_dir={path}")
    assert config.dataset.path == config.run_dir == path


def test_values_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = typed("trainer.max_steps=1e3", "+seed=3", "cache_dir=~/c", "init_from=null")
    assert (config.trainer.max_steps, config.seed) == (1000, 3)
    assert (config.cache_dir, config.init_from) == ("/home/me/c", None)
    assert (
        typed("dataset=custom", "dataset.path=.", "dataset.target_lang=no").dataset.target_lang
        == "no"
    )
    checksums = typed("dataset=wmt", f"dataset.checksums={{new.tgz:{'a' * 32}}}").dataset.checksums
    assert checksums["new.tgz"] == "a" * 32
    flags, overrides = split_arguments(["seed=1,2", "-m", "model.norm=pre,post"])
    assert (flags, len(expand(overrides))) == (["-m"], 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=5", "Did you mean trainer.max_steps?"),
        ("+trainer.max_step=5", "Did you mean trainer.max_steps?"),
        ("max_steps=5", "Did you mean trainer.max_steps?"),
        ("datset=toy", "Did you mean dataset?"),
        ("dataset=multi30", "Did you mean multi30k?"),
        ("graph.kk=2", "Did you mean k?"),
        ("graph.k=0", "graph.k=0 is not possible"),
        ("model.heads=5", "model.heads=5 is not possible. It must divide model.dim=64"),
        ("model.norm=pri", "Did you mean pre?"),
        ("model.dropout=1", "model.dropout=1.0 is not possible"),
        ("model.dim=wide", "model.dim: Value 'wide'"),
        ("optimizer.warmup_steps=0", "optimizer.warmup_steps=0 is not possible"),
        ("seed=1,2", "Add -m"),
        ("optimizer=muon optimizer.factor=2", "optimizer.factor has no effect"),
        ("graph=custom", "graph._target_ needs a value"),
        ("run_dir=a${seed}", "would be rewritten"),
        ("cluster=slurm run_dir=a%j", "SLURM would rewrite"),
        ("--config-dir a --config-dir b", "given twice"),
        ("trainer.nproc=100000", "The limit is 1,024"),
        ("trainer.nproc=1000 model=big", "GiB of memory"),
        ("model.dim=16384 model.heads=64 model.encoder_layers=1000", "GiB of memory"),
        ("-m seed=range(1,1000000000)", "more than 10,000 jobs"),
        ("traslate", "Did you mean translate?"),
    ],
)
def test_a_wrong_override_is_refused_before_any_work(
    capfd, tmp_path, monkeypatch, override, message
):
    monkeypatch.chdir(tmp_path)
    assert message in call(capfd, *override.split(), expect=1).err
    assert not list(tmp_path.iterdir())


def test_a_misspelt_key_in_the_users_own_file_is_refused(capfd, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nmodel: {dropuot: 0.2}")
    printed = call(capfd, "experiment=mine", "--config-dir", tmp_path, expect=1)
    assert "Did you mean model.dropout?" in printed.err


def test_a_file_of_the_users_that_ours_hides_is_named_once(messages, tmp_path):
    shutil.copytree(CONF, tmp_path, dirs_exist_ok=True)
    for name in "config", "model/tiny", "model/big":
        (tmp_path / f"{name}.yaml").write_text("seed: 5")
    for _ in range(2):
        assert compose(["model=tiny"], ["--config-dir", str(tmp_path)]).seed == 1
    named = [message.partition(" is NOT read")[0] for message in messages.messages]
    assert named == [str(tmp_path / "config.yaml"), str(tmp_path / "model/tiny.yaml")]


@pytest.mark.slow
def test_help_and_config_need_no_torch():
    assert yaml.safe_load(run("--cfg", "job", "graph.k=2").stdout)["graph"]["k"] == 2
    for arguments in (["--help"], ["--cfg", "job"], ["translate", "--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "mtgraph", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "mtgraph.cli" in imports
        assert " torch" not in imports


def test_the_folder_follows_what_defines_the_run():
    assert default_folder(["model=big", "dataset=wmt"], False) == "outputs/dataset-wmt_model-big"
    same = [
        ["dataset=wmt"],
        ["trainer.max_steps=9", "dataset=wmt", "cluster=slurm", "decoding.beam=8"],
    ]
    assert len({default_folder(overrides, False) for overrides in same}) == 1
    different = [
        [],
        ["seed=2"],
        ["dataset.path=/a/b"],
        ["dataset.path=/a-b"],
        ["init_from=" + "é" * 300],
    ]
    folders = {default_folder(overrides, False) for overrides in different}
    assert len(folders) == len(different)
    assert all(len(folder) < 100 and folder.count("/") == 1 for folder in folders)


@pytest.mark.slow
def test_a_failing_job_loses_no_other_and_a_second_sweep_does_what_is_left(
    tmp_path, toy_run, cache, capfd
):
    late = tmp_path / "late"
    sweep = ["-m", f"init_from={late},{toy_run}", "trainer.max_steps=2", "wandb.mode=disabled"]
    sweep += ["dataset.name=custom", f"dataset.path={cache}/corpus", f"cache_dir={cache}"]
    first = run(*sweep, "run_dir=sweep", cwd=tmp_path, expect=1)
    assert "does not exist" in first.stderr and "leaked" not in first.stderr
    assert "BLEU" in first.stdout and "failed" not in first.stdout
    finished = (tmp_path / "sweep/1/results.json").stat().st_mtime_ns

    late.symlink_to(toy_run)
    call(capfd, *sweep, f"run_dir={tmp_path}/sweep")
    assert json.loads((tmp_path / "sweep/0/results.json").read_text())["steps"] == 2
    assert (tmp_path / "sweep/1/results.json").stat().st_mtime_ns == finished
    assert not (tmp_path / "sweep/0/error.txt").exists()


def test_a_folder_is_one_text_in_a_sweep_and_a_list_is_a_list():
    jobs = expand(split_arguments(["-m", "seed=1,2", "run_dir=a,b"])[1])
    assert [compose(job).run_dir for job in jobs] == ["a,b", "a,b"]
    for text in ('["https://h/a.tgz?x=1"]', "[https://h/a.tgz?x=1]", "https://h/a.tgz?x=1"):
        assert typed(f"dataset.urls={text}").dataset.urls == ["https://h/a.tgz?x=1"]
    with pytest.raises(UserError, match="run_dir has a line break"):
        typed("cluster=slurm", "run_dir=a\nsrun b")


def test_a_repeated_key_is_reported(messages):
    assert typed("seed=2", "seed=3").seed == 3
    assert "seed=2 is replaced by the later seed=3" in messages.text
