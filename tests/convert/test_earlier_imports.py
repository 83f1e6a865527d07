"""Imports from before an origin named its family, and before Marian's two faults were known."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from pretrained_models import GERMAN, SOURCES

import mtgraph
from mtgraph.convert.importing import import_model
from mtgraph.convert.tokens import network_with
from mtgraph.families import FAMILIES, family_of
from mtgraph.model.stored import load_model, save_model
from mtgraph.translation.translator import Translator


def save_as_then(model, folder, **tables):
    network, origin = model.network, {k: v for k, v in model.origin.items() if k != "family"}
    config = replace(network.config, tie="inputs") if "output_embedding" in tables else None
    weights, graph = network.state_dict() | tables, network.topology.config
    network = network_with(weights, config or network.config, graph, model.subwords)
    folder.mkdir(parents=True)
    save_model(folder, replace(model, network=network, origin=origin))


@pytest.mark.parametrize(("name", "family"), [("mt5", "mt5"), ("nllb", "m2m_100")])
def test_the_family_is_known(pretrained, name, family, tmp_path):
    save_as_then(import_model(str(pretrained(name)[0]), "en", "de"), tmp_path / "old")
    assert family_of(load_model(tmp_path / "old").origin) is FAMILIES[family]


@pytest.mark.parametrize("case", ["stale", "untied", "in a run", "trained"])
def test_marian_loses_its_pad_and_a_head_that_is_stale(pretrained, case, tmp_path):
    source = shutil.copytree(pretrained("marian")[0], tmp_path / "hf")
    model, folder = import_model(str(source), "en", "de"), tmp_path / "run" / "model"
    weights = model.network.state_dict()
    bias = pretrained("marian")[1].model.final_logits_bias[0].clone()
    bias[model.subwords.framing.start] += case == "trained"
    head = torch.randn(weights["target_embedding"].shape, generator=torch.manual_seed(0))
    save_as_then(model, folder, output_bias=bias, output_embedding=head)
    if case == "untied":
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    elif case == "in a run":
        (folder.parent / "config.yaml").write_text("seed: 1")
    opened = mtgraph.load(folder)
    assert torch.equal(opened.model.network.state_dict()["output_bias"], weights["output_bias"])
    expected = pytest.approx(Translator(model).score(SOURCES, GERMAN), abs=1e-3)
    is_as_imported = opened.score(SOURCES, GERMAN) == expected
    assert is_as_imported == (case == "stale")
