import math
from unittest import mock

import numpy as np
import pytest
import torch
from small_models import GRAPHS, LIKE_BART, LIKE_T5, network, shaken, windows
from torch.nn import functional
from torch.testing import assert_close

from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.graphs.edge_list import EdgeList
from mtgraph.graphs.sequence import live_graph
from mtgraph.graphs.topology import Topology
from mtgraph.model import layers
from mtgraph.model.layers import LayerContext
from mtgraph.model.positions import BIAS_GAIN, SPAN_BIAS, edge_buckets
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing

SHAPES = [(5, 7), (19, 14), (2, 13)], [(1, 1)], [(30, 3)]


def plain_attention(model, sublayer, states, causal, starts):
    """One sequence's pooled self-attention, an edge at a time from the graph's own definition."""
    config, length = model.config, len(states)
    graph = model.topology.build(length, causal, starts)
    edges = torch.stack([*graph.edges(), graph.edata["type"]], 1).tolist()
    q, k, v = sublayer.qkv(sublayer.pre_norm(states)).unflatten(1, (3, config.heads, -1)).unbind(1)
    scale = config.head_size**-0.5 if config.scale_attention else 1
    positions = model.decoder_positions if causal else model.encoder_positions
    members = {token: [token] for token in range(length)}
    for source, span, _ in edges:
        if span >= length:
            members.setdefault(span, []).append(source)
    mixed = []
    for reader in range(length):
        scores, values = [], []
        for source, _, kind in (edge for edge in edges if edge[1] == reader):
            tokens = members[source]
            key = k[tokens].mean(0) + (0 if sublayer.relative is None else sublayer.relative[kind])
            score = (q[reader] * key).sum(1) * scale + math.log(len(tokens))
            if config.relative == "buckets":
                (bucket,) = edge_buckets(config, np.array([int(reader - np.mean(tokens))]), causal)
                score = score + positions.by_bucket[bucket]
                score = score + BIAS_GAIN * positions.by_type[kind]
            scores.append(score)
            values.append(v[tokens].mean(0))
        mixed.append((torch.stack(scores).softmax(0)[..., None] * torch.stack(values)).sum(0))
    return sublayer.add(states, sublayer.output(torch.stack(mixed).flatten(1)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        ("bpt", {}),
        ("bpt", LIKE_T5 | {"head_dim": 16}),
        ("sentences", LIKE_T5 | {"backend": "torch"}),
    ],
)
def test_pooled_attention_equals_its_definition(graph, settings, causal):
    model = shaken(network(graph, spans="pooled", **settings))
    batch = model.batch(windows([(4, 4), (8, 8)], [(6, 6)]))
    side, stack = (batch.target, "decoder") if causal else (batch.source, "encoder")
    sublayer = getattr(model, f"{stack}_layers")[0].self_attention
    states, grad = torch.randn(21, 32, requires_grad=True), torch.randn(21, 32)

    placement = getattr(model, f"{stack}_positions")(side.positions, 0)
    ours = sublayer(states, LayerContext(side.graph, placement, None, None, None))
    parts = zip(states.split([14, 7]), [(0, 5), (0,)], strict=True)
    plain = torch.cat([plain_attention(model, sublayer, s, causal, starts) for s, starts in parts])
    assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    inputs = states, *model.parameters()
    grads = (
        torch.autograd.grad(out, inputs, grad, materialize_grads=True) for out in (ours, plain)
    )
    assert_close(*grads, atol=1e-3, rtol=1e-4)


def test_a_long_window_recomputes_attention_and_keeps_the_gradient(monkeypatch):
    model = network(
        "bpt4", spans="pooled", dim=16, heads=4, backend="torch", attention_dropout=0.2
    ).train()
    monkeypatch.setattr(layers, "HEAVY_WEIGHTS", 1000)
    batch, calls = model.batch(windows([(90, 90)])), mock.Mock(wraps=layers.checkpoint)

    def gradients(checkpoint):
        monkeypatch.setattr(layers, "checkpoint", checkpoint)
        torch.manual_seed(0)
        return torch.autograd.grad(model(batch).sum(), list(model.parameters()))

    assert_close(gradients(calls), gradients(lambda function, *inputs, **_: function(*inputs)))
    assert calls.call_count == 6


def untyped(length, causal):
    readers, sources = torch.ones(length, length).tril(0 if causal else length).nonzero().T
    return sources, readers, torch.zeros_like(sources), 1


@pytest.mark.parametrize("settings", [LIKE_T5, LIKE_BART], ids=["t5", "bart"])
@pytest.mark.parametrize(
    "graph", [GRAPHS["bpt"] | {"k": 64}, {"_target_": f"{__name__}.untyped"}], ids=["bpt", "own"]
)
def test_a_dense_model_is_unchanged_on_a_graph_that_reads_every_token(settings, graph):
    dense = shaken(network("dense", spans="pooled", **settings))
    sparse = Transformer(dense.config, Topology(graph), 20, 20).eval()
    sparse.load_state_dict(dense.state_dict(), strict=False)
    examples = windows(*SHAPES)
    assert_close(
        sparse.label_states(sparse.batch(examples)),
        dense.label_states(dense.batch(examples)),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("side", ["source", "target"])
def test_in_running_text_t5_reads_the_special_tokens_as_around_a_lone_sentence(side):
    config = LIKE_T5 | {"buckets": 32, "bucket_distance": 40, "running_text": True}
    model, framing = (
        network("bpt", spans="pooled", **config),
        Framing(source_prefix=(1, 2), start=0),
    )
    (window,) = windows([(30, 30), (4, 5), (30, 30)])

    def special_edges(window, sentence):
        """The id and the bucket of each special token that the sentence's words read."""
        own = getattr(model.batch([window], framing), side)
        edges, (first, stop) = own.graph.edges, own.words[sentence]
        rows = slice(edges.offsets[first], edges.offsets[stop])
        ids = functional.pad(own.ids, (0, 500), value=4)[edges.sources[rows]]
        return ids[ids < 4].tolist(), (edges.types[rows][ids < 4] % 64).tolist()

    inside = special_edges(window, 1)
    # A later target sentence has the copy of a token between the start token and its words.
    alone = special_edges(Window(window.source[1:2], [np.append(4, window.target[1])]), 0)
    assert inside == (alone if side == "source" else (alone[0][1:], alone[1][1:]))
    assert inside[0] == ([1, 2, 3] * 4 if side == "source" else [0] * 5)
    assert len(set(inside[1])) > 4


def test_in_running_text_only_other_sentences_spans_are_damped():
    model = network("bpt", spans="pooled", running_text=True, **LIKE_T5)
    lone, joined = (model.batch(windows(s)).source.graph.edges for s in ([(40, 1)], [(20, 1)] * 2))
    is_damped = [edges.types // 8 % 2 == 1 for edges in (lone, joined)]
    assert lone.log_sizes.any()
    assert not is_damped[0].any()
    assert 0 < is_damped[1].sum() < joined.log_sizes.count_nonzero()
    assert joined.log_sizes[is_damped[1]].all()
    table = model.encoder_positions(None, 0)[0]
    assert_close(table[8:16], table[:8] + SPAN_BIAS)


@pytest.mark.parametrize("graph", ["dense", "bpt"])
@pytest.mark.parametrize("running_text", [False, True])
def test_running_text_leaves_out_the_decoders_last_bucket(graph, running_text):
    model = network(
        graph, spans="pooled", running_text=running_text, spare_last_bucket=True, **LIKE_T5
    )
    model(model.batch(windows([(9, 9), (9, 9)]))).sum().backward()
    assert model.decoder_positions.by_bucket.grad[-1].any() != running_text


def test_a_span_that_reads_no_token_is_refused():
    sources, destinations = np.array([(0, 0), (1, 1), (1, 0)]).T
    with pytest.raises(UserError, match=r"model\.spans=learned"):
        live_graph(EdgeList(sources, destinations, 0 * sources, 2), 1, False).pooled()


def test_a_span_that_reads_only_spans_takes_their_tokens():
    # Spans 4 and 5 are pairs of tokens, and 5 also reads 4. Span 6 joins 5 and, through 7, span 4.
    edges = [(0, 4), (1, 4), (2, 5), (3, 5), (4, 5), (4, 7), (7, 6), (5, 6), (5, 0), (6, 0)]
    sources, destinations = np.array(edges + [(token, token) for token in range(4)]).T
    graph = live_graph(EdgeList(sources, destinations, 0 * sources, 8), 4, False).pooled()
    members = [sorted(graph.sources[graph.destinations == span]) for span in range(4, graph.nodes)]
    assert members == [[2, 3], [0, 1, 2, 3]]
