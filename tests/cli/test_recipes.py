import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from command_line import call
from hydra.types import RunMode
from omegaconf import OmegaConf
from small_runs import results, small

from mtgraph.cli.hydra.compose import compose
from mtgraph.cli.hydra.recipes import FORMER_VALUES, keep_former_values
from mtgraph.config.run import dotted
from mtgraph.data.sampler import BatchPlan

BPT = {"model.activation_dropout": 0.1, "trainer.clip_norm": None, "optimizer.weight_decay": 0}
BPT |= {"model.spans": "learned"}
# From configs/ and mt.py of yzh119/BPT, and from fairseq's examples/translation.
PUBLISHED = {
    "bpt_wmt14": BPT | {"model.tie": "all", "optimizer.factor": 2},
    "bpt_iwslt15": BPT | {"model.tie": "none", "optimizer.warmup_steps": 8000},
    "bpt_multi30k": BPT | {"model.tie": "none", "dataset.joint_vocab": False, "optimizer.l2": 5e-5},
    "iwslt14": {"model.tie": "target", "trainer.clip_norm": None, "optimizer.weight_decay": 1e-4},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_has_its_sources_settings(name):
    assert PUBLISHED[name].items() <= dotted(asdict(compose([f"experiment={name}"]))).items()


@pytest.mark.parametrize("name", ["vaswani_base", "vaswani_big", "bpt_wmt14"])
def test_a_recipe_for_wmt_fills_eight_gpus_evenly(name):
    trainer = compose([f"experiment={name}"]).trainer
    lengths = np.random.default_rng(0).gamma(3, 10, 20_000).astype(int) + 1
    side = SimpleNamespace(lengths=lengths)
    split = SimpleNamespace(source=side, target=side, document_starts=np.zeros(1, int), parts=())
    plan = BatchPlan(split, 0, trainer.batch_tokens, trainer.micro_batch_tokens, seed=1)
    for step in plan.epoch(0)[:-2]:  # The last two share what is left.
        loads = [(lengths[windows[:, 1]] + 1).sum() for windows in step.micro_batches]
        assert len(loads) == 8 and min(loads) > 0.98 * max(loads)


def test_a_run_keeps_the_form_of_its_recipe_that_it_began_with(tmp_path, cache, capfd):
    former = FORMER_VALUES["bpt_multi30k"]
    command = [f"run_dir={tmp_path}", *small(cache, ["experiment=bpt_multi30k"])]
    command += ["dataset.train=train", "dataset.dev=dev", "dataset.test=[]", "dataset.urls=[]"]
    call(capfd, *command, *(f"{k}={v}" for k, v in former.items()), "trainer.max_steps=1")
    assert "and keeps model.activation_dropout" in call(capfd, *command, "trainer.max_steps=2").err
    stored = dotted(yaml.safe_load((tmp_path / "config.yaml").read_text()))
    assert results(tmp_path)["steps"] == 2 and former.items() <= stored.items()
    refused = call(capfd, *command, "trainer.clip_norm=1", expect=1)
    assert "trainer.clip_norm was 2.0" in refused.err


@pytest.mark.parametrize(
    ("overrides", "spans"),
    [
        ([], "pooled"),
        (["graph=bpt_k2"], "pooled"),
        (["graph=bpt+repeats"], "pooled"),
        (["model.spans=learned"], "learned"),
        (["graph=window"], "learned"),
        (["graph=custom", "graph._target_=mine.bpt"], "learned"),
    ],
)
def test_only_our_own_spans_are_pooled_unasked(overrides, spans):
    assert compose(overrides).model.spans == spans


def test_a_run_keeps_the_spans_that_it_began_with(tmp_path, cache, capfd):
    command = [f"run_dir={tmp_path}", *small(cache, ["dataset.test=[]"])]
    call(capfd, *command, "model.spans=learned", "trainer.max_steps=1")
    call(capfd, *command, "trainer.max_steps=2")
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]["spans"] == "learned"
    assert "model.spans was learned" in call(capfd, *command, "model.spans=pooled", expect=1).err


@pytest.mark.parametrize(("stored", "spans"), [({}, "learned"), ({"spans": "learned"}, "auto")])
def test_a_sweep_of_the_first_release_gives_new_jobs_its_spans(tmp_path, stored, spans):
    begun = tmp_path / "0/checkpoints/step-00000001"
    begun.mkdir(parents=True)
    (begun / "config.json").write_text(json.dumps({"model": {"dim": 16} | stored}))
    composed = OmegaConf.create({"model": {"spans": "auto"}})
    sweep = SimpleNamespace(mode=RunMode.MULTIRUN, runtime=SimpleNamespace(choices={}))
    keep_former_values(composed, sweep, tmp_path / "1")
    assert composed.model.spans == spans
