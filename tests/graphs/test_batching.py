import numpy as np
import pytest
import torch
from small_models import GRAPHS

from mtgraph.graphs import batching
from mtgraph.graphs.batching import pack
from mtgraph.graphs.dgl_import import HAS_DGL
from mtgraph.graphs.edges import Blocks
from mtgraph.graphs.topology import Topology

SENTENCES = [[3, 6], [1], [7, 2, 8]]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_batch_is_its_graphs_with_all_tokens_first(name, causal):
    topology = Topology(GRAPHS[name])
    graphs = [topology.graph(sum(s), causal, np.cumsum([0, *s[:-1]])) for s in SENTENCES]
    expected, token, span = [], 0, 27
    for graph in graphs:
        row = np.r_[token : token + graph.tokens, span : span + graph.nodes - graph.tokens]
        expected += zip(row[graph.destinations], row[graph.sources], graph.types, strict=True)
        token, span = token + graph.tokens, span + graph.nodes - graph.tokens

    def listed(edges):
        edges = edges.listed if isinstance(edges, Blocks) else edges
        assert edges.query_bounds[0].tolist() == edges.key_bounds[0].tolist() == [0, 9, 10, 27]
        assert (edges.query_bounds.max(), edges.key_bounds.max()) == (len(edges.offsets) - 1, span)
        readers = np.repeat(np.arange(len(edges.offsets) - 1), edges.offsets.diff())
        return sorted(zip(readers, edges.sources.numpy(), edges.types.numpy(), strict=True))

    batch = pack(topology, SENTENCES, causal)
    assert (batch.tokens, batch.nodes) == (27, span)
    assert listed(batch.edges) == sorted(expected)
    assert listed(batch.token_edges) == sorted(edge for edge in expected if edge[0] < 27)


@pytest.mark.skipif(not HAS_DGL, reason="needs DGL")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "dense"])
def test_batches_are_the_same_tensors_with_and_without_dgl(name, causal, monkeypatch):
    topology = Topology(GRAPHS[name])
    with monkeypatch.context() as patch:
        patch.delattr(batching, "_join")
        expected = pack(topology, SENTENCES, causal)
    monkeypatch.setattr(batching, "HAS_DGL", False)
    monkeypatch.delattr(batching, "import_dgl")
    batch = pack(topology, SENTENCES, causal)
    for part in ("edges", "token_edges"):
        torch.testing.assert_close(vars(getattr(batch, part)), vars(getattr(expected, part)))


def test_each_nodes_edges_keep_the_order_that_the_function_gave_them():
    """Dropout masks go by an edge's place, so a resumed run depends on this order."""
    topology = Topology(GRAPHS["bpt4"])
    edges, whole = pack(topology, [[90]], False).edges, topology.build(90, False)
    order = whole.edges()[1].argsort(stable=True)[: edges.offsets[90]]
    assert torch.equal(edges.types[: len(order)], whole.edata["type"][order])
    twice = pack(topology, [[90], [90]], False).edges
    assert torch.equal(twice.types[: 2 * len(order)], edges.types[: len(order)].repeat(2))


@pytest.mark.parametrize("name", ["bpt", "dense"])
def test_all_of_a_batchs_tensors_move_to_the_device(name):
    batch = pack(Topology(GRAPHS[name]), SENTENCES, False)
    moved = batch.to(torch.device("meta"))
    for part in ("edges", "token_edges"):
        before, after = (getattr(x, part) for x in (batch, moved))
        before, after = (x.listed if name == "dense" else x for x in (before, after))
        for key in ("offsets", "sources", "types"):
            assert getattr(after, key).is_meta
            assert getattr(after, key).shape == getattr(before, key).shape


def test_cross_attention_lists_each_blocks_own_keys():
    edges = Blocks(np.array([0, 2, 2, 3]), np.array([0, 1, 3, 6])).listed
    assert (edges.offsets.tolist(), edges.sources.tolist()) == ([0, 1, 2, 5], [0, 0, 3, 4, 5])
    assert (edges.destinations().tolist(), edges.types) == ([0, 1, 2, 2, 2], None)
