"""mrt, cpo and dpo against plain references, which score one translation at a time."""

import json
import math
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from command_line import call
from small_runs import (
    checkpoint,
    end,
    outcome,
    rows,
    saved_steps,
    small,
    start,
    train,
    trainer_for,
    wait_for,
)

import mtgraph
from mtgraph.cli.hydra.compose import composed_config, inherit
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.decoding.engine import Engine
from mtgraph.errors import UserError
from mtgraph.training.sequence_objective import Sentences

QUICK = "trainer.batch_tokens=64", "trainer.micro_batch_tokens=32", "dataset.test=[]"
MRT = "loss=mrt", "loss.metric=chrf", "loss.samples=3"
DECODER_ONLY = ("model.encoder_layers=0",)
DOCUMENTS = "dataset.context=40", "dataset.overlap=0.4"


@pytest.fixture(scope="module")
def data(cache, tmp_path_factory):
    """The keys of preferences in documents. Every fifth has the same on both sides."""
    folder = tmp_path_factory.mktemp("preferences")
    for name in ("train", "dev"):
        sources, targets = (
            (cache / f"corpus/{name}.{lang}").read_text("utf-8").splitlines()[:60]
            for lang in ("en", "de")
        )
        records = [
            {"prompt": source, "chosen": targets[n], "rejected": targets[n - (n % 5 > 0)]}
            | {"doc_id": n // 6}
            for n, source in enumerate(sources)
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return f"dataset.path={folder}", *QUICK


def typed(*keys):
    return tuple(split_arguments(list(keys))[1])


def first_step(trainer):
    """The trainer's loss and gradient, and the step's micro-batches as a loss sees them."""
    shard = next(trainer.loader.shards(0, 0))
    trainer.loss.begin(shard)
    total = trainer.backward(shard.micro_batches, 1, 1 / shard.global_tokens)[0]
    batches = [Sentences(trainer.loss, own.bounds, 1) for own in shard.micro_batches]
    return float(total) / shard.global_tokens, trainer.gradients.flat.clone(), batches


def plain_log_probs(trainer, batch, translations):
    """[sentences, translations], from all the logits of one window at a time."""
    network, found, rest = trainer.state.network.eval(), [], list(translations)
    for window in batch._windows:
        count, columns = len(window.source) - window.context, []
        own, rest = rest[:count], rest[count:]
        for texts in zip(*own, strict=True):
            target = window.target[: window.context] + [np.array(text.ids) for text in texts]
            one = network.batch([replace(window, target=target)], trainer.data.subwords.framing)
            every = network.logits(network.label_states(one)).log_softmax(1)
            of_labels = every.gather(1, one.labels[:, None]).split([len(t.ids) + 1 for t in texts])
            drawn = (part[: len(part) - t.is_cut] for part, t in zip(of_labels, texts, strict=True))
            columns.append(torch.stack([part.sum() for part in drawn]))
        found.append(torch.stack(columns, 1))
    return torch.cat(found)


def assert_same(trainer, loss, gradient, expected):
    trainer.gradients.zero()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-6) and gradient.norm() > 1e-5
    assert (trainer.gradients.flat - gradient).norm() < 1e-3 * gradient.norm()


@pytest.mark.parametrize(
    "keys",
    [(), ("loss.grpo=true", *DECODER_ONLY, *DOCUMENTS), ("trainer.recompute=true", *DOCUMENTS)],
)
def test_mrt_equals_its_definition(tmp_path, cache, data, keys):
    mix = 0.3 * bool(keys)
    more = "loss.top_k=2", "decoding.max_length_extra=3", f"loss.cross_entropy={mix}"
    trainer = trainer_for(tmp_path, cache, *typed(*data, *MRT, *more, *keys))
    loss, gradient, batches = first_step(trainer)
    risks, nll, tokens, repeats = [], 0, 0, 0
    for batch in batches:
        drawn = batch.sample(3, top_k=2)
        scored = plain_log_probs(trainer, batch, drawn)
        for texts, reference, log_probs in zip(drawn, batch.references, scored, strict=True):
            chrf = (
                torch.tensor([sacrebleu.sentence_chrf(t, [reference]).score for t in texts]) / 100
            )
            if "loss.grpo=true" in keys:
                lengths = torch.tensor([len(text.ids) + (not text.is_cut) for text in texts])
                advantages = (chrf - chrf.mean()) / (chrf.std() + 1e-4)
                risks.append(-(advantages * log_probs / lengths).mean())
            else:
                distinct = sorted(set(map(texts.index, texts)))
                powers = log_probs[distinct].double().exp() ** 0.1
                risks.append((powers / powers.sum() * (1 - chrf[distinct])).sum())
            repeats += len(set(texts)) < 3
        nll -= plain_log_probs(trainer, batch, [[text] for text in batch.references]).sum()
        tokens += sum(len(text.ids) + 1 for text in batch.references)
    assert len(batches) > 1 and repeats
    assert_same(trainer, loss, gradient, sum(risks) / len(risks) + mix * nll / tokens)


@pytest.mark.parametrize("keys", [("loss=cpo",), ("loss=dpo", *DECODER_ONLY, *DOCUMENTS)])
def test_preferences_equal_their_definition(tmp_path, cache, data, keys):
    trainer, is_dpo = trainer_for(tmp_path, cache, *typed(*data, *keys)), "loss=dpo" in keys
    trainer.loss.start(0, trainer.precision)
    batches = first_step(trainer)[2]

    def scores():
        return torch.cat([plain_log_probs(trainer, own, own.preferences) for own in batches])

    initial = scores().detach()
    trainer.step(next(trainer.loader.shards(0, 0)), 0.01)
    loss, gradient, _ = first_step(trainer)
    pairs, now = [pair for own in batches for pair in own.preferences], scores()
    differs = torch.tensor([chosen != rejected for chosen, rejected in pairs])
    gains = now - initial * is_dpo
    expected = -(0.1 * (gains[:, 0] - gains[:, 1]) * differs).sigmoid().log().mean()
    assert 0 < differs.sum() < len(pairs) and abs(expected.item() - math.log(2)) > 1e-3
    nll = -now[:, 0].sum() / sum(len(chosen.ids) + 1 for chosen, _ in pairs)
    assert_same(trainer, loss, gradient, expected + nll * (not is_dpo))


@pytest.mark.parametrize("keys", [(), ("graph=recall",), DOCUMENTS, DECODER_ONLY + DOCUMENTS])
def test_samples_are_of_the_model_that_scores_them(tmp_path, cache, data, keys, monkeypatch):
    more = "decoding.length_penalty=0", "decoding.max_length_extra=4"
    trainer = trainer_for(tmp_path, cache, *typed(*data, *MRT, *more, *keys))
    trainer.state.network.eval()
    bounds = np.array([[0, 1, 4], [6, 6, 8]] if keys[1:] else [[0, 0, 1], [6, 6, 7]])
    batch, searches, generate = Sentences(trainer.loss, bounds, 1), [], Engine.generate
    monkeypatch.setattr(
        Engine, "generate", lambda *a: searches.append(generate(*a)) or searches[-1]
    )
    drawn = batch.sample(2)
    scores = [[h.score for found in searches for h in found[n]] for n in range(len(searches[0]))]
    expected = torch.tensor([own for own in scores if any(own)])  # A context has no score.
    cut, before = [text for own in drawn for text in own if text.is_cut], batch.log_probs(drawn)
    for text in cut:
        text.is_cut = False  # The search scores the end that it forces.
    assert (batch.log_probs(drawn) < before - 0.1).sum() == len(cut) > 0
    torch.testing.assert_close(batch.log_probs(drawn), expected, atol=1e-3, rtol=1e-4)
    assert all(first != second for first, second in drawn)
    assert Sentences(trainer.loss, bounds[:1], 1).sample(2)[0] == drawn[0]
    assert Sentences(trainer.loss, bounds, 2).sample(2)[0] != drawn[0]


OWN = """
def constant(sources, hypotheses, references):
    return [0.3] * len(hypotheses)

def nan(sources, hypotheses, references):
    return [float("nan")] * len(hypotheses)

def mean(batch):
    return batch.log_probs([[text] for text in batch.references]).mean()

def flat(batch):
    return batch.log_probs(batch.references)
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-loss.md").read_text("utf-8")
    example = re.search(r"my_objective.py`.*?```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "mine.py").write_text(OWN + example)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)


@pytest.mark.parametrize("grpo", ["true", "false"])
def test_equal_rewards_are_counted_and_teach_nothing(tmp_path, cache, own_code, grpo):
    keys = typed(*QUICK, *MRT[::2], "loss.metric=mine.constant", f"loss.grpo={grpo}")
    trainer = trainer_for(tmp_path, cache, *keys)
    assert not first_step(trainer)[1].any()
    skipped, sentences = trainer.loss.figures()["skipped"]
    trainer.loss.begin(shard := next(trainer.loader.shards(0, 0)))
    trainer.loss(shard.micro_batches[0], 1)
    trainer.loss.forget()
    assert not trainer.loss.figures()
    assert skipped == sentences > 0 and "mine.constant" in trainer.config.targets


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("loss=mrt loss.metric=mine.nan", "mine.nan must return a finite number"),
        ("loss=mrt loss.metric=blue", "Did you mean bleu"),
        ("loss=mrt loss.samples=1", "loss.samples is too small"),
        ("loss=dpo", "needs a better and a worse translation"),
        ("loss._target_=mine.mean", "one loss for each sentence"),
        ("loss._target_=mine.flat", "a list of translations for each sentence"),
    ],
)
def test_a_faulty_loss_is_refused_before_the_run(tmp_path, cache, own_code, keys, message):
    with pytest.raises(UserError, match=message):
        trainer_for(tmp_path, cache, *typed(*keys.split()))


def test_init_from_brings_a_gentle_recipe(toy_run):
    def config(*keys):
        composed = composed_config(list(typed(f"init_from={toy_run}", *keys)), [])
        return inherit(composed, composed.hydra, None)[0]

    usual, gentle = config("loss=null"), config("loss=mrt", "trainer.max_epochs=3")
    assert usual.loss is None and gentle.trainer.max_epochs == 3
    assert gentle.optimizer.peak_rate == pytest.approx(usual.optimizer.peak_rate / 10, rel=0.05)


@pytest.mark.slow
def test_the_manuals_objective_trains_two_directions_with_lora(tmp_path, cache, own_code, capfd):
    keys = *QUICK, "trainer.max_steps=2", "dataset.pairs=[en-de,de-en]"
    call(capfd, *small(cache, [*keys, f"run_dir={tmp_path}/a"]))
    own = "loss._target_=mine.best_of", "finetune.lora_rank=2", f"init_from={tmp_path}/a"
    call(capfd, *small(cache, [*keys, *own, f"run_dir={tmp_path}/b"]))
    row = rows(tmp_path / "b")[-1]
    assert row["gradient_norm"] > 0 and 0 < row["reward"] < 1 and row["length_ratio"] > 0
    assert row["reference"] and row["best_sample"] != row["worst_sample"]


@pytest.mark.slow
def test_dpo_resumes_with_the_scores_of_its_start(tmp_path, cache, data):
    keys = typed(*data, "loss=dpo")
    train(tmp_path / "whole", cache, *keys, max_steps=4, average_last=1)
    for steps in (2, 4):
        train(tmp_path / "resumed", cache, *keys, max_steps=steps, average_last=1)
    assert outcome(tmp_path / "resumed")[0] == outcome(tmp_path / "whole")[0]
    assert rows(tmp_path / "whole")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    (tmp_path / "resumed/initial_log_probs.safetensors").unlink()
    with pytest.raises(UserError, match="is missing"):
        train(tmp_path / "resumed", cache, *keys, max_steps=6, average_last=1)


@pytest.mark.slow
def test_a_kill_and_two_processes_give_the_same_model(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As in this process, or sums would round otherwise.
    keys = *QUICK, *MRT, "loss.cross_entropy=0.1", "trainer.max_steps=12", "trainer.save_every=2"
    train(whole := tmp_path / "whole", cache, *typed(*keys))
    process = start(killed := tmp_path / "killed", cache, *keys)
    wait_for(lambda: len(rows(killed)) >= 3)
    process.kill()
    end(process)
    assert 2 <= saved_steps(killed)[-1] < 12
    for sharding in ("none", "fsdp"):
        shutil.copytree(killed, tmp_path / sharding)
    train(killed, cache, *typed(*keys))
    assert outcome(killed) == outcome(whole)
    for two in (tmp_path / "none", tmp_path / "fsdp"):
        more = "trainer.nproc=2", f"trainer.sharding={two.name}"
        code, messages = end(start(two, cache, *keys, *more), timeout=280)
        assert code == 0, messages
        for own, expected in zip(rows(two), rows(whole), strict=True):
            assert own["best_sample"] == expected["best_sample"]
            for key in ("loss", "reward", "length_ratio", "nll"):
                assert own[key] == pytest.approx(expected[key], rel=1e-4)
        found, expected = (
            mtgraph.load(checkpoint(run, 12)).networks[0].state_dict() for run in (two, whole)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
