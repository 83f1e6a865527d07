"""Attention by edge type and distance, and what is left of it with a type knocked out."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from small_models import GRAPHS, LIKE_LLAMA, LIKE_T5, LINES, PROMPTED, network, saved_model

from mtgraph.analysis import attention_mass as measuring
from mtgraph.analysis.attention_mass import attention_mass
from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.evaluation import test_sets
from mtgraph.evaluation.cxmi import log_probs
from mtgraph.evaluation.edge_types import knocked_out, sites
from mtgraph.graphs.parts import BUILT_IN, UNION
from mtgraph.translation.translator import Translator

TALK = [LINES[0], LINES[2], LINES[4]]
TEST = test_sets.TestSet(TALK, [TALK[::-1]], [], [0])
DECODER_ONLY = LIKE_LLAMA | {"encoder_layers": 0, "layer_windows": []}
POOLED_T5 = LIKE_T5 | {"spans": "pooled", "running_text": True}


def translator(graph, **settings):
    model = saved_model(context=999, beam=1, min_length=8)
    model = replace(model, network=network(graph, len(model.subwords.target), **settings))
    if not model.network.config.encoder_layers:
        model = replace(model, subwords=replace(model.subwords, framing=PROMPTED))
    return Translator(model)


@pytest.mark.parametrize("settings", [{}, DECODER_ONLY], ids=["encoder-decoder", "decoder-only"])
def test_dense_without_its_far_edges_is_a_window(settings, monkeypatch):
    window = {"_target_": BUILT_IN["window"], "size": 4, "max_distance": 5}
    monkeypatch.setitem(GRAPHS, "window", window)
    dense, near = (translator(graph, **settings) for graph in ("dense", "window"))
    before, expected = (log_probs(own, TEST, "own") for own in (dense, near))
    assert before != pytest.approx(expected, abs=1e-2)
    for names in "far", "9+10":
        assert log_probs(knocked_out(dense, names), TEST, "own") == pytest.approx(
            expected, abs=1e-4
        )
    ours, theirs = (own.candidates([TALK])[0] for own in (knocked_out(dense, "far"), near))
    assert [c.score for (c,) in ours] == pytest.approx([c.score for (c,) in theirs], abs=1e-4)
    assert log_probs(dense, TEST, "own").tolist() == before.tolist()


def test_even_attention_is_shared_as_the_keys_are(monkeypatch):
    model = translator("dense", **DECODER_ONLY)
    for layer in model.networks[0].decoder_layers:
        layer.self_attention.qkv.weight.data.zero_()
    # Each token's sentence, and those that predict a target token or its end.
    owners, queries = ["special"] * len(PROMPTED.opening), []
    for n, pair in enumerate(zip(TALK, TALK[::-1], strict=True)):
        source, target = map(len, model.source_ids(pair))
        owners += [n] * (2 * (n > 0) + 2 + source + 2 + target)
        queries += range(len(owners) - target - 1, len(owners))
    expected = {"sentences": Counter(), "tokens": Counter(), "edge_type": Counter()}
    for query in queries:
        for key, owner in enumerate(owners[: query + 1]):
            back, share = query - key, 1 / (query + 1) / len(queries)
            tokens = ["0", "1–3", "4–15", "16–63", "64–255"][(back.bit_length() + 1) // 2]
            is_special = owner == "special"
            expected["tokens"][owner if is_special else tokens] += share
            expected["sentences"][owner if is_special else str(owners[query] - owner)] += share
            expected["edge_type"]["far" if back > 4 else "near" if back else "self"] += share
    found = attention_mass(model, TEST, "own")["decoder"]
    for by, shares in expected.items():
        assert {name: layers[-1] for name, layers in found[by].items()} == pytest.approx(shares)
    assert list(attention_mass(model, TEST, "1")["decoder"]["sentences"]) == ["special", "0", "1"]
    monkeypatch.setattr(measuring, "MOST_QUERIES", len(queries) // 2)
    sampled = attention_mass(model, TEST, "own")["decoder"]["sentences"]
    assert {n: own[0] for n, own in sampled.items()} == pytest.approx(
        expected["sentences"], abs=0.03
    )


@pytest.mark.parametrize("settings", [{"cross_context": 1}, {"target_context": False}, POOLED_T5])
def test_spans_have_a_distance_and_a_knocked_out_type_has_no_mass(settings):
    model = translator("bpt", **settings)
    found = attention_mass(model, TEST, "2")
    assert ("2" in found["decoder"]["sentences"]) == settings.get("target_context", True)
    assert ("1" in found["cross"]["sentences"]) == ("cross_context" in settings)
    assert ("special" in found["encoder"]["edge_type"]) == (settings is POOLED_T5)
    assert "later" not in found["encoder"]["sentences"] and "later" in found["encoder"]["tokens"]
    for stack in found.values():
        assert np.sum(list(stack["sentences"].values()), 0) == pytest.approx([1, 1, 1])
    left = attention_mass(knocked_out(model, "level1+level2"), TEST, "2")["encoder"]
    assert set(left["edge_type"]) - {"special"} == {"self", "level0"}
    assert set(left["tokens"]) - {"special"} == {"later", "0", "1–3"}


def test_a_union_names_its_types_by_its_graphs(monkeypatch):
    parts = {"of": ["window", "small_models.sentence_nodes"], "window": {"max_distance": 1}}
    monkeypatch.setitem(GRAPHS, "union", {"_target_": UNION} | parts)
    names = [name for _, name in next(sites(network("union"))).types]
    assert names[:4] == ["window.self", "window.far", "window.far", "sentence_nodes.3"]


def test_routed_has_mass_on_what_it_chose_and_can_do_without():
    routed = {"_target_": BUILT_IN["routed"], "near": 3, "budget": 16}
    test = test_sets.TestSet(LINES, [LINES], [], [0])
    model, plain = (translator(routed, **DECODER_ONLY) for _ in range(2))
    for layer in plain.networks[0].decoder_layers:
        layer.self_attention.qkv.weight.data.zero_()
    # Under even attention, one chosen span weighs as much as the first.
    found = attention_mass(plain, test, "own")["decoder"]["edge_type"]
    assert list(found) == ["self", "near", "first", "chosen"]
    assert found["first"] == pytest.approx(found["chosen"])
    scores = {tuple(log_probs(model, test, "own"))}
    for name in "first", "chosen":
        left = attention_mass(without := knocked_out(model, name), test, "own")["decoder"]
        assert set(found) - set(left["edge_type"]) == {name}
        scores.add(tuple(log_probs(without, test, "own")))
    assert len(scores) == 3
    # Decoding leaves out the same edges as scoring.
    lines = without.translations([LINES], repair=False, length_penalty=0, sentence_tokens=99)[0]
    pairs = [(line.pieces[0][0].ids, line.pieces[0][1]) for line in lines]
    window = Window(*([np.array(pair[side]) for pair in pairs] for side in (0, 1)))
    written = [line.candidates[0].score for line in lines]
    assert written == pytest.approx(without.engine.score([window], 999), abs=1e-3)
    assert written != pytest.approx(model.engine.score([window], 999), abs=1e-3)
    with pytest.raises(UserError, match="'near'"):
        knocked_out(model, "near")
