"""Sharded runs against the same runs in one plain process. Their micro-batches divide unevenly."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from distributed import sharded_runs
from small_runs import checkpoint, configure, losses, results, rows, saved_steps

import mtgraph
from mtgraph.config.run import Job
from mtgraph.distributed.supervisor import supervise
from mtgraph.errors import UserError
from mtgraph.model.stored import load_model, save_model
from mtgraph.model.tensor_files import read_tensors
from mtgraph.training.launch import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13"),
]
SCHEDULE = {"max_steps": 8, "eval_every": 4, "save_every": 2, "ema": True, "clip_norm": 0.5}
LORA = {"finetune__lora_rank": 2, "optimizer__peak_rate": 0.02, "max_steps": 4}
CASES = {
    "encoder": ([], {"model__decoder_layers": 2}),
    "decoder": (["model.encoder_layers=0"], {"model__decoder_layers": 2, "recompute": True}),
    # One micro-batch, so that the other ranks have none.
    "lamb": (["optimizer=lamb"], {"micro_batch_tokens": 192, "r_drop": 1.0, "max_steps": 4}),
    "lora": ([], LORA | {"recompute": True, "average_last": 1}),
    "mrt": (["loss=mrt", "++loss.samples=2", "++loss.metric=chrf"], LORA | {"max_steps": 2}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache):
    """In folders such as 3/encoder. The three's last run is killed, and the others resume it."""
    root, errors = tmp_path_factory.mktemp("sharding"), {}

    def config(group, name, case=None, **more):
        groups, settings = CASES[case or name]
        if "finetune__lora_rank" in settings:
            more |= {"init_from": str(root / "half"), "model__decoder_layers": 2}
        more = {"sharding": "fsdp" if group > 1 else "none"} | more
        return configure(root / str(group) / name, cache, *groups, **SCHEDULE | settings | more)

    def start(count, fault, *configs):
        with pytest.raises(UserError) as error:
            supervise(partial(sharded_runs.run_all, configs, fault), count)
        errors[count] = str(error.value)

    launch(config(1, "encoder"), Job())
    (root / "half").mkdir()
    model = load_model(root / "1/encoder")
    save_model(root / "half", model, model.network.bfloat16().state_dict())
    for name in list(CASES)[1:]:
        launch(config(1, name), Job())
    killed = config(3, "killed", "encoder")
    start(3, sharded_runs.die, *(config(3, name) for name in CASES), killed)
    for group in "12":
        shutil.copytree(root / "3/killed", root / group / "killed")
    launch(config(1, "killed", "encoder"), Job())
    launch(config(1, "plain", "lora", max_steps=2), Job())
    shutil.copytree(root / "1/plain", root / "2/plain")
    pair = config(2, "encoder", sharding="auto"), config(2, "decoder")
    resumed = config(2, "killed", "encoder"), config(2, "plain", "lora")
    start(2, sharded_runs.exhaust_memory, *pair, *resumed, config(2, "failed", "encoder"))
    return SimpleNamespace(root=root, errors=errors)


def assert_same_run(found, expected):
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4, abs=1e-6)
    for split, key in ("train", "gradient_norm"), ("dev", "loss"):
        ours, theirs = ([row[key] for row in rows(run, split)] for run in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert results(found)["dev"] == pytest.approx(results(expected)["dev"], rel=1e-4)
    assert (found / "test.hyp").read_text() == (expected / "test.hyp").read_text()
    models = [load_model(run).network.state_dict() for run in (found, expected)]
    torch.testing.assert_close(*models, rtol=0, atol=1e-4)


@pytest.mark.parametrize("run", ["2/encoder", "2/decoder", *(f"3/{name}" for name in CASES)])
def test_a_sharded_run_trains_the_same_model(runs, run):
    assert results(runs.root / run)["sharding"] == "fsdp"
    assert_same_run(runs.root / run, runs.root / "1" / run[2:])


@pytest.mark.parametrize("run", ["2/killed", "1/killed"])
def test_a_run_killed_on_three_resumes_on_two_and_without_sharding(runs, run):
    assert "Rank 1 died of SIGKILL" in runs.errors[3]
    assert saved_steps(runs.root / "3/killed") == [2, 4]
    assert_same_run(runs.root / run, runs.root / "1/encoder")
    assert len(list((runs.root / run).glob("model/*.safetensors"))) == {"1": 1, "2": 3}[run[0]]


def test_two_copies_of_two_shards_train_the_same_model(runs, cache):
    settings = SCHEDULE | CASES["encoder"][1] | {"sharding": "fsdp", "shard_size": 2}
    supervise(partial(sharded_runs.run_one, configure(runs.root / "4", cache, **settings)), 4)
    assert_same_run(runs.root / "4", runs.root / "1/encoder")


def test_a_plain_run_with_frozen_weights_resumes_sharded(runs):
    assert losses(runs.root / "2/plain") == pytest.approx(losses(runs.root / "1/lora"), rel=1e-4)


def test_a_rank_out_of_memory_ends_the_run_with_the_remedy(runs):
    assert "Rank 1 ran out of memory. Lower trainer.micro_batch_tokens" in runs.errors[2]


def test_auto_stores_its_choice(runs):
    trainer = yaml.safe_load((runs.root / "2/encoder/config.yaml").read_text())["trainer"]
    assert (trainer["sharding"], trainer["shard_size"]) == ("fsdp", 2)


@pytest.mark.parametrize("name", ["encoder", "lora"])
def test_a_model_in_shards_translates_as_its_run_did(runs, name):
    run = runs.root / "3" / name
    sources, expected = ((run / f"test.{end}").read_text().splitlines() for end in ("src", "hyp"))
    assert mtgraph.load(run).translate(sources) == expected


def test_torch_reads_a_sharded_checkpoint(runs):
    from torch.distributed import checkpoint as dcp

    folder = checkpoint(runs.root / "3/encoder", 8)
    ours = read_tensors(folder / "model.safetensors")
    ours |= read_tensors(folder / "training.safetensors")
    theirs = {name: torch.zeros_like(tensor) for name, tensor in ours.items()}
    dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
