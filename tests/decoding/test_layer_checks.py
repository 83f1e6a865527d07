import json
import re

import own_layers
import pytest
import torch
from command_line import follow
from small_models import GRAPHS, network, windows

from mtgraph.config.model import ModelConfig
from mtgraph.decoding.layer_checks import check_layers
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology
from mtgraph.model.batch import make_batch

EXAMPLE = {
    "encoder_layer": {"_target_": "own_layers.Macaron"},
    "decoder_layer": {"_target_": "own_layers.Adapted", "width": 3},
}


def check(graph="dense", **layers):
    shape = {"encoder_layers": 2, "decoder_layers": 2, "dim": 32, "ff_dim": 48, "heads": 2}
    check_layers(ModelConfig(**shape | layers), Topology(GRAPHS[graph]))


@pytest.mark.parametrize("graph", ["dense", "bpt", "sentences"])
def test_sound_layers_pass_and_the_random_numbers_are_left_alone(graph):
    state = torch.get_rng_state()
    check(graph, **EXAMPLE)
    check(graph, decoder_layer={"_target_": "own_layers.Twice"})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", r"shape it gets, \[13, 32\], not \[13, 8\]"),
        ("tuple", "not a tuple"),
        ("raises", r"own_layers.py, line \d+ raised RuntimeError"),
        ("nan", "returns NaN"),
        ("in place", "inplace operation"),
        ("gated mean", "affect each other"),
        ("batch norm", "affect each other"),
        ("future", "see a later one"),
        ("noise", "random outside training"),
        ("row number", "in a batch than alone"),
        ("past", "token by token"),
    ],
)
def test_a_layer_that_breaks_a_rule_is_refused(fault, message):
    with pytest.raises(
        UserError, match=f"^model.decoder_layer._target_=own_layers.Faulty .*{message}"
    ):
        check(decoder_layer={"_target_": "own_layers.Faulty", "fault": fault})


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"_target_": "own_layers.Pooling"}, "Pooling lets the sentences"),
        ({"_target_": "own_layers.Adapted"}, "CrossAttention, which only a decoder"),
        ({"_target_": "own_layers.Unbuilt"}, r"cannot be built: .*line \d+ raised AttributeError"),
        ({"_target_": "own_layers.no_module"}, "must make a torch.nn.Module"),
        ({"_target_": "own_layers.Macaron", "stpe": 1}, "stpe is not a setting.* step"),
        ({"step": 1}, "_target_ needs a value"),
    ],
)
def test_a_bad_encoder_layer_is_named_beside_a_sound_decoder_layer(layer, message):
    with pytest.raises(UserError, match=f"^model.encoder_layer.*{message}"):
        check(**EXAMPLE | {"encoder_layer": layer})


def test_own_layers_get_their_settings_and_the_config_keeps_the_defaults():
    model = network(**EXAMPLE)
    assert [layer.down.out_features for layer in model.decoder_layers] == [3, 3, 3]
    assert [layer.before.config.index for layer in model.encoder_layers] == [0, 1, 2]
    assert model.config.encoder_layer == {"_target_": "own_layers.Macaron", "step": 0.5}
    assert model.config.targets == ["own_layers.Macaron", "own_layers.Adapted"]


@pytest.mark.parametrize("recompute", [False, True])
def test_our_layers_named_as_own_ones_give_the_same_model(recompute):
    named = {
        "encoder_layer": {"_target_": "mtgraph.layers.EncoderLayer"},
        "decoder_layer": {"_target_": "mtgraph.layers.DecoderLayer"},
    }
    results = []
    for model in network(dropout=0.0, **named).train(), network(dropout=0.0):
        model.encoder_layers.recompute = model.decoder_layers.recompute = recompute
        loss = model(make_batch(windows([(9, 12)], [(3, 5)]), model.topology)).sum()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_commands_of_the_manual_train_and_translate(tmp_path, capfd, monkeypatch):
    (tmp_path / "my_layers.py").write_text(own_layers.CODE)
    script = re.search(r"```sh\n(.*?)```", own_layers.PAGE, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    assert len(follow(capfd, script).splitlines()) == 1
    stored = json.loads((tmp_path / "runs/layers/model/config.json").read_text())
    assert stored["model"]["decoder_layer"] == {"_target_": "my_layers.Adapted", "width": 8}
