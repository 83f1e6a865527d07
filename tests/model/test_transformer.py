from copy import deepcopy

import pytest
import torch
from small_models import GRAPHS, VOCABULARY, network, windows
from torch import nn
from torch.testing import assert_close

from mtgraph.model.batch import make_batch
from mtgraph.model.transformer import sinusoids
from mtgraph.tokenizers.protocol import BOS, EOS

SHAPES = [[(5, 7), (9, 4), (2, 8)], [(1, 1)], [(18, 21)]]


def loss_and_gradients(model, examples):
    loss = model(make_batch(examples, model.topology), 0.1).total
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_labels_are_each_sentences_next_tokens():
    (window,) = windows([(1, 2), (2, 1)])
    batch = make_batch([window], network().topology)
    (a,), (b, c), (x, y), (z,) = *window.source, *window.target
    assert batch.source.ids.tolist() == [a, EOS, b, c, EOS]
    assert batch.target.ids.tolist() == [BOS, x, y, BOS, z]
    assert batch.labels.tolist() == [x, y, EOS, z, EOS]
    assert batch.cross.listed.sources.tolist() == [0, 1] * 3 + [2, 3, 4] * 2


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("backend", ["auto", "torch", "sdpa", "numba"])
def test_each_back_end_gives_the_model_of_dgl(graph, backend):
    models = [network(graph, backend=name) for name in (backend, "dgl")]
    assert_close(*(loss_and_gradients(m, windows(*SHAPES)) for m in models), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("graph", GRAPHS)
def test_no_target_token_sees_a_later_one(graph):
    model = network(graph)
    batch = make_batch(windows([(4, 9), (6, 11)]), model.topology)
    before = model.decode(batch)
    for position in range(1, batch.target_tokens):
        changed = deepcopy(batch)
        changed.target.ids[position] = 4 + (batch.target.ids[position] + 1) % 7
        after = model.decode(changed)
        assert torch.equal(after[:position], before[:position])
        assert not torch.equal(after[position], before[position])


@pytest.mark.parametrize("graph", GRAPHS)
def test_windows_in_a_batch_do_not_meet(graph):
    model, examples = network(graph, positions="both"), windows(*SHAPES)
    alone = [model.decode(make_batch([window], model.topology)) for window in examples]
    assert_close(model.decode(make_batch(examples, model.topology)), torch.cat(alone))


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_dense_with_absolute_positions_is_torchs_transformer(norm):
    model = network("dense", norm=norm, positions="absolute")
    batch = make_batch(windows([(6, 9)]), model.topology)

    def torch_layer(kind, ours):
        theirs = kind(32, 2, 48, dropout=0, norm_first=norm == "pre")
        attention, feed_forward = ours.self_attention, ours.feed_forward
        weights = {
            "self_attn.in_proj_weight": attention.qkv.weight,
            "self_attn.out_proj.weight": attention.output.weight,
            "linear1.weight": feed_forward.expand.weight,
            "linear2.weight": feed_forward.output.weight,
            "linear1.bias": torch.zeros(48),
            "linear2.bias": torch.zeros(32),
        }
        if cross := getattr(ours, "cross_attention", None):
            joined = torch.cat([cross.query.weight, cross.key_value.weight])
            weights["multihead_attn.in_proj_weight"] = joined
            weights["multihead_attn.out_proj.weight"] = cross.output.weight
        theirs.load_state_dict(weights, strict=False)
        return theirs

    def embedded(side):
        words = model.target_embedding[side.ids] * 32**0.5
        return nn.functional.layer_norm(words + sinusoids(side.positions, 32), [32])

    source, target = embedded(batch.source), embedded(batch.target)
    for layer in model.encoder_layers:
        source = torch_layer(nn.TransformerEncoderLayer, layer)(source)
    mask = nn.Transformer.generate_square_subsequent_mask(len(target))
    for layer in model.decoder_layers:
        theirs = torch_layer(nn.TransformerDecoderLayer, layer)
        target = theirs(target, model.encoder_norm(source), mask)
    assert_close(model.decode(batch), model.decoder_norm(target), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_savings_on_spans_change_nothing(norm):
    """Against the formulas on the whole graph: dead spans, and every node in every layer."""
    model = network("bpt", norm=norm)
    for weight in model.parameters():  # Or a norm's zero bias would hide the first layer's spans.
        weight.data += 0.1 * torch.randn_like(weight)
    batch = make_batch(windows([(10, 12)]), model.topology)

    def sublayer(module, states, update):
        if norm == "pre":
            return states + module.output(update(module.norm(states)))
        return module.norm(states + module.output(update(states)))

    def attention(queries, keys, values, bias):
        queries, keys, values = (x.unflatten(1, (2, 16)) for x in (queries, keys, values))
        scores = (torch.einsum("vhd,uhd->vuh", queries, keys) + bias(queries)) / 4
        return torch.einsum("vuh,uhd->vhd", scores.softmax(1), values).flatten(1)

    def plain_layer(layer, states, graph, tokens, source):
        own, forward = layer.self_attention, layer.feed_forward
        u, v = (ends.long() for ends in graph.edges())

        def bias(queries):
            terms = torch.einsum("ehd,ed->eh", queries[v], own.relative[graph.edata["type"]])
            return torch.full((len(states), len(states), 2), -torch.inf).index_put((v, u), terms)

        states = sublayer(own, states, lambda x: attention(*own.qkv(x).chunk(3, 1), bias))
        if source is not None:
            cross, read = layer.cross_attention, layer.cross_attention.key_value(source).chunk(2, 1)
            crossed = sublayer(
                cross, states, lambda x: attention(cross.query(x), *read, lambda _: 0)
            )
            states = torch.cat([crossed[:tokens], states[tokens:]])
        return sublayer(forward, states, lambda x: forward.expand(x).relu())

    def plain_stack(layers, side, embedding_norm, source=None):
        tokens = len(side.ids)
        graph = model.topology.build(tokens, causal=source is not None)
        states = embedding_norm(model.target_embedding[side.ids] * 32**0.5)
        states = torch.cat([states, torch.zeros(graph.num_nodes() - tokens, 32)])
        for layer in layers:
            states = plain_layer(layer, states, graph, tokens, source)
        return states[:tokens]

    source = model.encoder_norm(plain_stack(model.encoder_layers, batch.source, model.source_norm))
    plain = plain_stack(model.decoder_layers, batch.target, model.target_norm, source)
    outputs = model.decode(batch), model.decoder_norm(plain)
    gradients = [torch.autograd.grad(x.sin().sum(), list(model.parameters())) for x in outputs]
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["", "input_", "activation_", "attention_", "classifier_"])
def test_each_dropout_acts_in_training_only_and_survives_recomputation(kind):
    model = network(**{"dropout": 0.0, f"{kind}dropout": 0.3})
    results = []
    for training, recompute in [(False, False), (True, False), (True, True)]:
        torch.manual_seed(1)
        model.recompute = recompute
        results.append(loss_and_gradients(model.train(training), windows(*SHAPES)))
    assert results[0][0] == loss_and_gradients(network(dropout=0.0), windows(*SHAPES))[0]
    assert results[0][0] != results[1][0]
    assert_close(results[1], results[2])


@pytest.mark.parametrize(("tie", "tables"), [("all", 1), ("target", 2), ("none", 3)])
def test_tying_shares_the_tables_and_every_weight_learns(tie, tables):
    model = network(tie=tie)
    assert sum(weight.shape == (VOCABULARY, 32) for weight in model.parameters()) == tables
    assert all(gradient.any() for gradient in loss_and_gradients(model, windows(*SHAPES))[1])
