"""A user's loss, optimizer and schedule. The examples are read from the manual."""

import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from command_line import call
from small_runs import losses, outcome, rows, small, weights

DOCS = Path(__file__).parents[2] / "docs"
FAULTY = """
import torch
from torch.nn.functional import cross_entropy

def plain(logits, labels, sentences, states):
    assert sentences[0] == 0 and (sentences.diff() >= 0).all() and len(states) == len(labels)
    return cross_entropy(logits, labels, reduction="none")
def mean(logits, labels): return cross_entropy(logits, labels)
def constant(logits, labels): return labels.float()
def raising(logits, labels): return 1 / 0
def unnamed(scores, labels): pass
def demanding(logits, labels, weight): pass
def negative(step): return -1.0
def no_optimizer(params): return None

class Noisy(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)

def tied(config):
    from mtgraph.layers import EncoderLayer
    layer = EncoderLayer(config)
    layer.feed_forward.norm = layer.self_attention.norm
    return layer

class Forgetful(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["lr"] /= self.count
        super().step()
"""
LOSS = ["loss._target_=my_loss.focal", "loss.gamma=2"]
LION = ["optimizer._target_=my_optimizer.Lion", "optimizer.beta2=0.98"]
COSINE = [
    "schedule._target_=my_schedule.cosine",
    "optimizer.warmup_steps=2",
    "optimizer.peak_rate=0.01",
]


@pytest.fixture
def train(tmp_path, cache, capfd, monkeypatch):
    for page in ("own-loss.md", "own-layer.md"):
        text = (DOCS / page).read_text("utf-8")
        for name, code in re.findall(r"as `(\w+\.py)`.*?```python\n(.*?)```", text, re.DOTALL):
            (tmp_path / name).write_text(code)
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faulty", raising=False)

    def train(name, steps, *overrides, expect=0):
        words = small(cache, [f"run_dir={name}", f"trainer.max_steps={steps}", *overrides])
        return (
            call(capfd, *words, expect=expect).err if expect else call(capfd, *words) and Path(name)
        )

    return train


def test_plain_cross_entropy_trains_as_the_built_in_loss(train):
    shared = "trainer.label_smoothing=0", "model.classifier_dropout=0.2"
    ours, theirs = train("a", 4, *shared), train("b", 4, *shared, "loss._target_=faulty.plain")
    for key in ("loss", "nll", "gradient_norm"):
        assert [r[key] for r in rows(theirs)] == pytest.approx(
            [r[key] for r in rows(ours)], rel=1e-4
        )


@pytest.mark.slow
def test_torchs_adamw_trains_as_the_built_in_adam(train):
    adamw = (
        "optimizer._target_=torch.optim.AdamW",
        "optimizer.betas=[0.9,0.98]",
        "optimizer.eps=1e-9",
    )
    decay = "optimizer.weight_decay=5"
    assert losses(train("b", 5, *adamw, decay)) == pytest.approx(
        losses(train("a", 5, decay)), rel=1e-5
    )


@pytest.mark.slow
def test_the_manuals_parts_take_their_settings_and_resume_exactly(train):
    parts = [*LOSS, *LION, *COSINE, "optimizer.decay_power=1", "optimizer.decay_steps=6"]
    whole = train("whole", 6, *parts)
    train("resumed", 3, *parts)
    assert outcome(train("resumed", 6, *parts)) == outcome(whole)
    rates = [row["learning_rate"] for row in rows(whole)]
    assert rates[:2] + rates[3::2] == pytest.approx([0.005, 0.01, 0.0055, 0.001])
    record = json.loads((whole / "checkpoints/step-00000006/training.json").read_text())
    assert record["optimizer"]["groups"][0]["beta2"] == 0.98
    assert rows(whole)[0]["loss"] != losses(train("other", 1, LOSS[0], "loss.gamma=50"))[0]
    assert "loss.gamma was 2, and is now 3" in train("whole", 6, *parts, "loss.gamma=3", expect=1)
    assert "loss._target_ was" in train("whole", 6, *parts[2:], expect=1)


@pytest.mark.slow
def test_a_layer_with_tied_weights_is_saved_and_resumed(train):
    tied = "model.encoder_layer._target_=faulty.tied", "trainer.ema=true"
    train("resumed", 12, *tied)
    assert outcome(train("resumed", 13, *tied)) == outcome(train("whole", 13, *tied))
    stored, names = weights(Path("whole/model")), ("feed_forward", "self_attention")
    assert torch.equal(*(stored[f"encoder_layers.0.{name}.norm.weight"] for name in names))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss._target_=faulty.mean", "one loss for each token, but gave shape []"),
        ("loss._target_=faulty.constant", "has no gradient"),
        ("loss._target_=faulty.raising", "faulty.py, line 10 raised ZeroDivisionError"),
        ("loss._target_=faulty.unnamed", "can pass it only log_probs, logits"),
        ("loss._target_=faulty.demanding", "Add loss.weight=VALUE"),
        ("loss._target_=absent.loss", "cannot be imported"),
        ("loss._target_=my_loss.focal loss.gama=2", "Did you mean gamma?"),
        ("loss.gamma=2", "loss._target_ needs a value"),
        ("loss._target_=my_loss.focal trainer.r_drop=1", "R-Drop"),
        ("schedule._target_=faulty.negative", "gave -1.0 at step 1"),
        ("schedule._target_=my_schedule.cosine trainer.max_steps=null", "needs an end"),
        ("optimizer._target_=faulty.no_optimizer", "subclass of torch.optim.Optimizer"),
        ("optimizer._target_=faulty.Forgetful", "other steps after a resume"),
        ("optimizer._target_=my_optimizer.Lion optimizer.epsilon=1", "epsilon is not a setting"),
        ("optimizer=muon optimizer.momentum=1", "optimizer.momentum is not a config key"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused_before_training(train, overrides, message):
    assert message in train("run", 1, *overrides.split(), expect=1)
    assert not list(Path("run").glob("[!.]*"))


@pytest.mark.slow
def test_own_parts_train_on_two_processes_resume_and_translate(train, cache, capfd):
    layers = {"encoder": "my_layers.Macaron", "decoder": "my_layers.Adapted"}
    parts = [*LOSS, *COSINE, "optimizer._target_=faulty.Noisy", "optimizer.momentum=0.9"]
    parts += [f"model.{side}_layer._target_={target}" for side, target in layers.items()]
    parts += ["optimizer.decay_power=1", "optimizer.decay_steps=8"]
    alone = train("alone", 8, *parts)
    train("two", 4, *parts)
    words = small(cache, [*parts, "run_dir=two", "trainer.max_steps=8", "trainer.nproc=2"])
    messages = call(capfd, *words).err
    assert "Resuming from step 4" in messages and "on 2 × cpu" in messages
    assert losses(Path("two")) == pytest.approx(losses(alone), rel=1e-4)
    assert not math.isclose(losses(alone)[0], losses(alone)[-1])
    torch.testing.assert_close(
        weights(Path("two/model")), weights(alone / "model"), atol=1e-5, rtol=0
    )
    hint = messages.rpartition("Translate with: python -m mtgraph ")[2].split()
    assert call(capfd, *hint, "-i", "two/test.src").out == (alone / "test.hyp").read_text("utf-8")
