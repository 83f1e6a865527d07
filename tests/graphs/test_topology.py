import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import GRAPHS, SENTENCE_GRAPH_CODE

from mtgraph.errors import UserError
from mtgraph.graphs import topology as topology_module
from mtgraph.graphs.batching import pack
from mtgraph.graphs.dgl_import import dgl
from mtgraph.graphs.edges import Blocks
from mtgraph.graphs.topology import Topology


@pytest.fixture
def custom(monkeypatch):
    """A topology whose edges come from `edges_of(length)`, as (source, destination, type)."""

    def make(edges_of, spans=0):
        def function(length, causal):
            sources, destinations, types = torch.tensor(edges_of(length)).T
            graph = dgl.graph((sources, destinations), num_nodes=length + spans)
            graph.edata["type"] = types
            return graph

        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(function=function))
        return Topology({"_target_": "mine.function"})

    return make


def loops(length):
    return [(t, t, 0) for t in range(length)]


@pytest.mark.parametrize(
    ("edges_of", "spans", "message"),
    [
        (lambda n: [*loops(n), (n - 1, 0, 1)], 0, "in its future"),
        (lambda n: [*loops(n), (n - 1, n, 0), (n, 0, 0)], 1, "in its future"),
        (lambda n: [(0, 0, 0)], 0, "node 1 has no incoming edge"),
        (lambda n: [*loops(n), (n, 0, 0)], 1, "has no incoming edge"),
        (lambda n: [*loops(n), (0, n - 1, 1)], 0, "may only grow"),
        (lambda n: [(t, t, min(n, 40) // 40) for t in range(n)], 0, "may only grow"),
        (lambda n: [(t, t, -1) for t in range(n)], 0, "whole number"),
        (lambda n: [(t, t, 0.5) for t in range(n)], 0, "raised"),
        (lambda n: 1 / 0, 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_fault(custom, edges_of, spans, message):
    with pytest.raises(UserError, match=f"mine.function.*{message}"):
        custom(edges_of, spans).check()


def test_a_type_beyond_the_models_table_is_refused(custom):
    topology = custom(lambda n: [(t, t, t) for t in range(n)])
    assert topology.type_count == 1024
    with pytest.raises(UserError, match="edge type 1024"):
        topology.graph(1025, False)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_decoder_graph_only_grows(name, monkeypatch):
    monkeypatch.setattr(topology_module, "BUILT_IN", {})  # So that they get the whole check.
    topology = Topology(GRAPHS[name])
    topology.check()
    part, whole = (
        topology.decoding_order([0, 5], 13),
        topology.graph(13, True, [0, 5]).decoding_order,
    )
    for key, value in vars(whole.between(5, 13)).items():
        assert np.array_equal(getattr(part, key), value), key


def test_the_tutorials_topology_is_short():
    assert len(SENTENCE_GRAPH_CODE.splitlines()) < 30


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_target_": "no_such_module.graph"}, "cannot be imported"),
        ({"_target_": "textwrap.dedent"}, "must take the arguments"),
        ({**GRAPHS["bpt"], "clipp": 2}, r"graph\.clipp .* Did you mean clip\?"),
    ],
)
def test_a_wrong_target_or_setting_is_named(config, message):
    with pytest.raises(UserError, match=message):
        Topology(config)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(topology_module, "CACHED_EDGES", 1000)
    topology = Topology(GRAPHS["bpt4"])
    first = topology.graph(20, False)
    assert topology.graph(20, False) is first
    for length in range(21, 26):
        topology.graph(length, False)
    assert topology.graph(20, False) is not first


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_batch_is_its_graphs_with_all_tokens_first(name, causal):
    topology, sentences = Topology(GRAPHS[name]), [[3, 6], [1], [7, 2, 8]]
    graphs = [topology.graph(sum(s), causal, np.cumsum([0, *s[:-1]])) for s in sentences]
    expected, token, span = [], 0, 27
    for graph in graphs:
        row = np.r_[token : token + graph.tokens, span : span + graph.nodes - graph.tokens]
        expected += zip(row[graph.destinations], row[graph.sources], graph.types, strict=True)
        token, span = token + graph.tokens, span + graph.nodes - graph.tokens

    def listed(edges):
        edges = edges.listed if isinstance(edges, Blocks) else edges
        readers = np.repeat(np.arange(len(edges.offsets) - 1), edges.offsets.diff())
        return sorted(zip(readers, edges.sources.numpy(), edges.types.numpy(), strict=True))

    packed = pack(topology, sentences, causal)
    assert (packed.tokens, packed.nodes) == (27, span)
    assert listed(packed.edges) == sorted(expected)
    assert listed(packed.token_edges) == sorted(edge for edge in expected if edge[0] < 27)
