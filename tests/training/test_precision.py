import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml
from small_runs import checkpoint, losses, small, train, trainer_for

import mtgraph
from mtgraph.attention import sdpa
from mtgraph.config.run import RunConfig
from mtgraph.distributed.world import World
from mtgraph.kernels.torch_settings import allows_tf32, float32_matmuls
from mtgraph.model.transformer import Transformer
from mtgraph.training import precision
from mtgraph.training.precision import Precision, choose_precision

GPU = World(device=torch.device("cuda", 0))
RELEASED_RUN = Path(__file__).parents[1] / "stored/format-1/run"


def choose(wish, world, checkpoint, dim=16, compile=False):
    config = RunConfig()
    config.model.dim, config.trainer.precision, config.trainer.compile = dim, wish, compile
    return choose_precision(config, world, checkpoint)


@pytest.fixture
def cpu_gains(monkeypatch):
    """Sets whether this processor gains from bf16."""
    return lambda gains: monkeypatch.setattr(precision, "gains_from_bf16_inputs", lambda: gains)


@pytest.fixture
def generation(monkeypatch):
    """Sets which generation of GPU this is."""
    return lambda n: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (n, 0))


def test_auto_is_bf16_with_tf32_from_ampere_on(generation):
    assert choose("auto", World(), None) == Precision("fp32")
    generation(7)
    assert choose("auto", GPU, None) == Precision("fp32")
    assert choose("fp16", GPU, None) == Precision("fp16")
    generation(8)
    assert choose("auto", GPU, None) == Precision("bf16", tf32=True)
    assert choose("fp32", GPU, None) == Precision("fp32")


def test_auto_is_bf16_on_a_cpu_only_where_it_gains(cpu_gains):
    cpu_gains(True)
    for wish in "auto", "bf16":
        assert choose(wish, World(), None, dim=128) == Precision("bf16", factors_only=True)
    assert choose("fp32", World(), None, dim=128) == Precision("fp32")
    assert choose("auto", World(), None, dim=64) == Precision("fp32")
    assert choose("auto", World(), None, dim=128, compile=True) == Precision("fp32")
    cpu_gains(False)
    assert choose("auto", World(), None, dim=128) == Precision("fp32")
    assert choose("bf16", World(), None, dim=128) == Precision("bf16")


def test_a_run_in_bf16_products_is_near_fp32_and_resumes_exactly_on_any_cpu(
    tmp_path, cache, messages, cpu_gains
):
    def run(name, steps, **settings):
        train(tmp_path / name, cache, max_steps=steps, model__dim=128, recompute=True, **settings)
        return losses(tmp_path / name)

    cpu_gains(True)
    exact, whole = run("fp32", 4, precision="fp32"), run("whole", 4)
    assert "1 × cpu in bf16 matmuls" in messages.text
    assert whole != exact and whole == pytest.approx(exact, rel=1e-3)
    run("resumed", 2)
    cpu_gains(False)
    assert run("resumed", 4) == whole


def test_the_choice_is_logged_stored_and_kept(tmp_path, cache, messages, generation):
    assert train(tmp_path, cache, max_steps=1)["precision"] == "fp32"
    assert "1 × cpu in fp32" in messages.text
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]["precision"] == "fp32"
    generation(9)
    assert choose("auto", GPU, checkpoint(tmp_path, 1)) == Precision("fp32")
    assert "keeps its fp32. trainer.precision=bf16 may be faster" in messages.text

    train(tmp_path, cache, max_steps=2, precision="bf16")
    assert train(tmp_path, cache, max_steps=3)["precision"] == "bf16"
    record = json.loads((checkpoint(tmp_path, 3) / "training.json").read_text())
    assert record["precision"] == {"name": "bf16", "tf32": False, "factors_only": False}


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_a_run_of_the_release_keeps_its_precision_as_it_was(tmp_path, generation, cpu_gains, name):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("precision: fp32", f"precision: {name}"))
    generation(9)
    cpu_gains(True)
    for wish, world in product(["auto", name], [GPU, World()]):
        assert choose(wish, world, max(run.glob("checkpoints/*")), dim=128) == Precision(name)


def test_a_step_has_tf32_and_no_cudnn_attention_and_then_restores_both(
    tmp_path, cache, monkeypatch
):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.cudnn_sdp_enabled()

    def attention(*arguments, **options):
        seen.add(switches())
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)

    trainer = trainer_for(tmp_path, cache, attention="sdpa", model__attention_dropout=0.0)
    trainer.precision, seen = Precision("bf16", tf32=True), set()
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", attention)
    trainer.step(next(trainer.loader.shards(0, 0)), 0.01)
    assert seen == {(True, False)} and switches() == (False, True)


def tf32_switches():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs the newer switch")
@pytest.mark.parametrize("switch", [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_a_run_ignores_and_keeps_the_users_switch_for_tf32(tmp_path, cache, monkeypatch, switch):
    def watched(*arguments):
        seen.add(torch.backends.cuda.matmul.allow_tf32)
        return encode(*arguments)

    seen, encode = set(), Transformer.encode
    monkeypatch.setattr(Transformer, "encode", watched)
    with float32_matmuls():
        setattr(torch.backends.cuda.matmul, *switch)
        before = tf32_switches()
        mtgraph.train(*small(cache, ["trainer.max_steps=1", f"run_dir={tmp_path}"]))
        assert seen == {False} and tf32_switches() == before and allows_tf32()
    assert not allows_tf32()
