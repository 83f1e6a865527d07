from copy import deepcopy

import pytest
import torch
from small_models import (
    GRAPHS,
    LIKE_BART,
    LIKE_GEMMA,
    LIKE_LLAMA,
    LIKE_T5,
    TAGGED,
    VOCABULARY,
    network,
    shaken,
    windows,
)
from torch import nn
from torch.testing import assert_close

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import REFERENCE
from mtgraph.model.batch import make_batch
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.protocol import BOS, EOS

SHAPES = [[(5, 7), (9, 4), (2, 8)], [(1, 1)], [(18, 21)]]


def loss_and_gradients(model, examples):
    loss = -model(model.batch(examples)).sum()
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
    models = [network(graph, backend=name) for name in (backend, REFERENCE)]
    assert_close(*(loss_and_gradients(m, windows(*SHAPES)) for m in models), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("graph", GRAPHS)
def test_no_target_token_sees_a_later_one(graph):
    model = network(graph)
    batch = make_batch(windows([(4, 9), (6, 11)]), model.topology)
    before = model.label_states(batch)
    for position in range(1, batch.target_tokens):
        changed = deepcopy(batch)
        changed.target.ids[position] = 4 + (batch.target.ids[position] + 1) % 7
        after = model.label_states(changed)
        assert torch.equal(after[:position], before[:position])
        assert not torch.equal(after[position], before[position])


@pytest.mark.parametrize("graph", GRAPHS)
def test_windows_in_a_batch_do_not_meet(graph):
    model, examples = network(graph, positions="both"), windows(*SHAPES)
    alone = [model.label_states(make_batch([window], model.topology)) for window in examples]
    assert_close(model.label_states(make_batch(examples, model.topology)), torch.cat(alone))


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
        angles = torch.tensor(
            [[p / 10_000 ** (i / 16) for i in range(16)] for p in range(len(words))]
        )
        return nn.functional.layer_norm(words + torch.cat([angles.sin(), angles.cos()], 1), [32])

    source, target = embedded(batch.source), embedded(batch.target)
    for layer in model.encoder_layers:
        source = torch_layer(nn.TransformerEncoderLayer, layer)(source)
    mask = nn.Transformer.generate_square_subsequent_mask(len(target))
    for layer in model.decoder_layers:
        theirs = torch_layer(nn.TransformerDecoderLayer, layer)
        target = theirs(target, model.encoder_norm(source), mask)
    assert_close(model.label_states(batch), model.decoder_norm(target), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_savings_on_spans_change_nothing(norm):
    """Against the formulas on the whole graph: dead spans, and every node in every layer."""
    model = shaken(network("bpt", norm=norm))  # A norm's zero bias would hide the first spans.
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
    outputs = model.label_states(batch), model.decoder_norm(plain)
    gradients = [torch.autograd.grad(x.sin().sum(), list(model.parameters())) for x in outputs]
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["", "input_", "activation_", "attention_", "classifier_"])
def test_each_dropout_acts_in_training_only_and_survives_recomputation(kind):
    model = network(**{"dropout": 0.0, f"{kind}dropout": 0.3})
    results = []
    for training, recompute in [(False, False), (True, False), (True, True)]:
        torch.manual_seed(1)
        model.encoder_layers.recompute = model.decoder_layers.recompute = recompute
        results.append(loss_and_gradients(model.train(training), windows(*SHAPES)))
    assert results[0][0] == loss_and_gradients(network(dropout=0.0), windows(*SHAPES))[0]
    assert results[0][0] != results[1][0]
    assert_close(results[1], results[2])


@pytest.mark.parametrize(("tie", "tables"), [("all", 1), ("target", 2), ("inputs", 2), ("none", 3)])
def test_tying_shares_the_tables_and_every_weight_learns(tie, tables):
    model = network(tie=tie)
    assert sum(weight.shape == (VOCABULARY, 32) for weight in model.parameters()) == tables
    assert all(gradient.any() for gradient in loss_and_gradients(model, windows(*SHAPES))[1])


def test_a_forced_prefix_is_read_but_has_no_label():
    (window,) = windows([(1, 2), (2, 1)])
    batch = make_batch([window], network().topology, TAGGED)
    (a,), (b, c), (x, y), (z,) = *window.source, *window.target
    assert batch.source.ids.tolist() == [5, 6, a, 1, 7, 5, 6, b, c, 1, 7]
    assert batch.target.ids.tolist() == [1, 8, 9, x, y, 1, 8, 9, z]
    assert batch.target.ids[batch.labelled_rows].tolist() == [9, x, y, 9, z]
    assert batch.labels.tolist() == [x, y, 1, z, 1]


@pytest.mark.parametrize(
    ("graph", "backend"), [("dense", "sdpa"), ("strided", "torch"), ("bpt", "numba")]
)
def test_the_position_bias_learns_alike_on_each_back_end(graph, backend):
    models = [
        network(graph, backend=name, **LIKE_T5 | {"head_dim": 16}) for name in (backend, REFERENCE)
    ]
    ours, reference = (loss_and_gradients(m, windows(*SHAPES)) for m in models)
    assert_close(ours, reference, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in ours[1])


@pytest.mark.parametrize("graph", ["dense", "bpt", "window"])
@pytest.mark.parametrize("backend", ["sdpa", "torch", "numba"])
@pytest.mark.parametrize("settings", [LIKE_LLAMA, LIKE_GEMMA], ids=["llama", "gemma"])
def test_grouped_keys_windows_and_caps_learn_alike_on_each_back_end(graph, backend, settings):
    models = [network(graph, backend=name, **settings) for name in (backend, REFERENCE)]
    assert_close(*(loss_and_gradients(m, windows(*SHAPES)) for m in models), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("graph", ["dense", "window"])
def test_grouped_keys_rotary_positions_and_windows_follow_their_formula(graph):
    model = shaken(network(graph, **LIKE_LLAMA | {"layer_windows": [2, 0]}))
    source, reach = model.batch(windows([(6, 1)])).source, {"dense": 7, "window": 3}[graph]
    distances = (torch.arange(7)[:, None] - torch.arange(7)).abs()
    turns = torch.exp(1j * torch.arange(7)[:, None, None] * 10_000 ** (-torch.arange(8) / 8))
    x = model.source_norm(model.target_embedding[source.ids] * 32**0.5)
    for layer, window in zip(model.encoder_layers, [2, reach, 2], strict=True):
        own = layer.self_attention
        q, k, v = own.qkv(own.norm(x)).view(7, 8, 16).split([4, 2, 2], 1)
        q, k = (torch.complex(*part.chunk(2, 2)) * turns for part in (q, k))
        scores = torch.einsum("vhd,uhd->hvu", q, k[:, [0, 0, 1, 1]].conj()).real / 4
        weights = scores.masked_fill(distances >= window, -torch.inf).softmax(2)
        mixed = torch.einsum("hvu,uhd->vhd", weights, v[:, [0, 0, 1, 1]])
        x = layer.feed_forward(x + own.output(mixed.flatten(1)))
    assert_close(model.encode(source), model.encoder_norm(x), atol=1e-4, rtol=1e-4)


def test_learned_spans_have_no_position_to_rotate_by():
    with pytest.raises(UserError, match=r"model\.spans=pooled"):
        network("bpt", relative="rotary")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie": "none", "positions": "both"},
        LIKE_T5 | {"bias": True},
        LIKE_BART,
        LIKE_LLAMA,
        LIKE_GEMMA,
    ],
)
def test_the_config_counts_the_weights_that_are_built(settings):
    model = network(**settings)
    count = model.config.parameter_count(VOCABULARY, VOCABULARY, model.topology.type_count)
    assert count == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 1_000_000}, "model.dim=1000000 .* limit is 16,384"),
        ({"decoder_layers": 1_000_000}, "model.decoder_layers=1000000 .* limit is 1,024"),
        ({"ff_dim": 10**9}, "model.ff_dim=.* limit"),
        ({"dim": 8192, "heads": 1}, "model.heads=1 .* more heads"),
        ({"rotary_scaling": {"rope_type": "yarn", "factor": 4}}, "needs numbers for factor, orig"),
        ({"scale_attention": False, "attention_scale": 0.1}, "scale_attention=true"),
        ({"kv_heads": 3}, "must divide model.heads"),
        ({"absolute": "learned"}, "needs model.positions=absolute"),
        ({"positions": "absolute", "relative": "buckets"}, "needs model.positions=relative"),
        ({"buckets": 64, "bucket_distance": 32}, "model.bucket_distance=32"),
    ],
)
def test_an_impossible_shape_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(**settings)


def test_a_network_built_for_loading_draws_nothing_and_loads_whole():
    model = network(backend="torch", **LIKE_T5)
    with uninitialized():
        empty = network(backend="torch", seed=7, **LIKE_T5)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(7).get_state())
    empty.load_state_dict(model.state_dict())
    batch = make_batch(windows(*SHAPES), model.topology)
    assert torch.equal(empty.label_states(batch), model.label_states(batch))


def test_the_options_of_t5_follow_its_formula():
    """On a target long enough for the decoder's buckets to differ from the encoder's."""
    model = shaken(network("dense", backend="torch", **LIKE_T5))
    batch = make_batch(windows([(4, 4)]), model.topology)
    # By the distance to the left, from -4 to 4, with 8 buckets that reach 5 tokens.
    buckets = {False: [7, 6, 6, 5, 0, 1, 2, 2, 3], True: [0, 0, 0, 0, 0, 1, 2, 3, 4]}
    leftwards = torch.arange(5)[:, None] - torch.arange(5)

    def norm(module, x):
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * module.weight

    def attention(queries, keys, values, bias=0):
        queries, keys, values = (x.unflatten(1, (2, 8)) for x in (queries, keys, values))
        weights = (torch.einsum("vhd,uhd->vuh", queries, keys) + bias).softmax(1)
        return torch.einsum("vuh,uhd->vhd", weights, values).flatten(1)

    def stack(layers, ids, table, source=None):
        causal, x = source is not None, model.target_embedding[ids]
        bias = table[torch.tensor(buckets[causal])[leftwards + 4]]
        bias = bias.masked_fill((causal & (leftwards < 0))[..., None], -torch.inf)
        for layer in layers:
            own, forward = layer.self_attention, layer.feed_forward
            x = x + own.output(attention(*own.qkv(norm(own.norm, x)).chunk(3, 1), bias))
            if causal:
                cross = layer.cross_attention
                read = cross.key_value(source).chunk(2, 1)
                x = x + cross.output(attention(cross.query(norm(cross.norm, x)), *read))
            inputs = norm(forward.norm, x)
            gate = nn.functional.gelu(forward.gate(inputs), approximate="tanh")
            x = x + forward.output(gate * forward.expand(inputs))
        return x

    source = stack(model.encoder_layers, batch.source.ids, model.encoder_positions.by_bucket)
    source = norm(model.encoder_norm, source)
    target = stack(
        model.decoder_layers, batch.target.ids, model.decoder_positions.by_bucket, source
    )
    expected = norm(model.decoder_norm, target) / 32**0.5 @ model.output_embedding.T
    assert_close(model.logits(model.label_states(batch)), expected, atol=1e-4, rtol=1e-4)
