"""What a user's layer draws beside its weights is the same wherever it is built again."""

import json
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from command_line import call
from small_runs import losses, small, train, trainer_for

from mtgraph.errors import UserError
from mtgraph.model.stored import load_model

LAYERS = """
import random
import numpy as np
import torch
from mtgraph.layers import EncoderLayer

AT_IMPORT = torch.tensor(np.random.default_rng().random(16), dtype=torch.float32)

class Mixed(EncoderLayer):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mix", torch.empty(16, 16).normal_(std=0.25), persistent=False)

    def forward(self, states, context):
        return super().forward(states, context) @ self.mix

class Drawn(Mixed):
    def __init__(self, config):
        super().__init__(config)
        self.shifts = [torch.randn(16), AT_IMPORT]
        self.order = np.random.permutation(16)
        self.scale = random.random() + np.random.rand() + torch.rand(1).item()

    def forward(self, states, context):
        return super().forward(states, context)[:, self.order] * self.scale + sum(self.shifts)

class Unseeded(EncoderLayer):
    def __init__(self, config):
        super().__init__(config)
        self.scale = np.random.default_rng().random()
"""
DRAWN, MIXED = (f"++model.encoder_layer._target_=drawing.{name}" for name in ("Drawn", "Mixed"))


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "drawing.py").write_text(LAYERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    start_anew()


def start_anew():
    """As in another process."""
    sys.modules.pop("drawing", None)
    for library in (random, np.random):
        library.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))


def drawn(network):
    layer = next(module for module in network.modules() if hasattr(module, "mix"))
    values = layer.mix, getattr(layer, "order", np.zeros(1)), *getattr(layer, "shifts", [])
    return [value.tolist() for value in values], getattr(layer, "scale", None)


def test_evaluation_a_resume_and_loading_get_what_training_drew(tmp_path, cache):
    run = tmp_path / "run"
    train(run, cache, DRAWN, max_steps=1, seed=4)
    at_import = sys.modules["drawing"].AT_IMPORT.tolist()
    start_anew()
    first = drawn(
        load_model(shutil.copytree(run / "model", tmp_path / "moved"), ["drawing.Drawn"]).network
    )
    assert first[0][-1] == at_import
    start_anew()
    resumed = trainer_for(run, cache, DRAWN, seed=4)
    assert drawn(resumed.state.network) == drawn(resumed.eval_model.network) == first
    start_anew()
    (tmp_path / "tuned").mkdir()
    tuned = trainer_for(tmp_path / "tuned", cache, DRAWN, init_from=str(run), seed=5)
    assert drawn(tuned.state.network)[0] == first[0]


def test_a_layer_that_cannot_be_built_alike_is_refused(tmp_path, cache, capfd):
    typed = small(cache, ["model.encoder_layer._target_=drawing.Unseeded"])
    printed = call(capfd, *typed, f"run_dir={tmp_path}/run", expect=1).err
    assert "layers.0.scale is different each time" in printed and not losses(tmp_path / "run")


def test_a_model_that_stored_no_seed_takes_that_of_its_run(tmp_path, cache):
    train(tmp_path / "run", cache, MIXED, max_steps=1, seed=4)
    folder, trust = tmp_path / "run/model", ["drawing.Mixed"]
    expected = drawn(load_model(folder, trust).network)
    description = json.loads((folder / "config.json").read_text())
    for key in ("seed", "has_constants", "crc32"):
        del description[key]
    (folder / "config.json").write_text(json.dumps(description))
    assert drawn(load_model(folder, trust).network) == expected
    with pytest.raises(UserError, match=r"layers\.0\.mix was drawn from the seed"):
        load_model(folder.rename(tmp_path / "moved"), trust)
