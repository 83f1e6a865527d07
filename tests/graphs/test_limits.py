import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from command_line import call
from small_models import GRAPHS

from mtgraph.errors import UserError
from mtgraph.graphs import bpt, dense, limits, strided, window
from mtgraph.graphs.batching import pack
from mtgraph.graphs.edges import Blocks, bounds
from mtgraph.graphs.text import made_up_text
from mtgraph.graphs.topology import BUILT_IN, Topology


@contextmanager
def within(size):
    """Fails if the block's arrays ever take more than `size` bytes."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "key", "most"),
    [
        ("bpt", "k", 1024),
        ("bpt", "clip", 32),
        ("window", "size", 65_536),
        ("strided", "size", 65_536),
        ("strided", "stride", 65_536),
        ("dense", "max_distance", 16_384),
    ],
)
def test_a_setting_past_its_limit_is_refused_by_name(kind, key, most):
    Topology({"_target_": BUILT_IN[kind], key: most}).check()
    with pytest.raises(UserError, match=rf"graph\.{key}={most + 1} .* to {most:,}\."):
        Topology({"_target_": BUILT_IN[kind], key: most + 1}).check()


def test_the_highest_settings_together_stay_within_the_limit_on_types():
    Topology({"_target_": BUILT_IN["bpt"], "k": 1024, "clip": 32}).check()
    assert bpt(1, False, k=1024, clip=32).type_count <= limits.MAX_TYPES


@pytest.mark.parametrize("causal", [False, True])
def test_the_count_in_a_refusal_is_exact(causal, monkeypatch):
    cases = [(bpt, {"k": k}) for k in (1, 2, 3, 8)] + [(dense, {}), (window, {}), (strided, {})]
    for function, settings in cases:
        for length in [1, 2, 3, 7, 8, 9, 21, 64, 65, 300]:
            with monkeypatch.context() as patch:
                edges = function(length, causal, **settings).num_edges()
                patch.setattr(limits, "MAX_EDGES", edges)
                function(length, causal, **settings)
                patch.setattr(limits, "MAX_EDGES", edges - 1)
                with pytest.raises(UserError, match=f"{length} tokens would have {edges:,} edges"):
                    function(length, causal, **settings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kind strided --length 32768", "32,768 tokens would have 134,676,424 edges"),
        ("--kind dense --length 100000", "10,000,000,000 edges, and the limit is 100,000,000"),
        ("--kind window --set size=4096 --length 65536", "520,155,136 edges"),
        ("--kind bpt -k 1024 --length 65536", "edges, and the limit"),
        ("--kind bpt -k 100000", "graph.k=100000"),
        ("--length 1000000000000", "up to 1,000,000 tokens"),
        ("--length 513 -o never.png", "Up to --length 512"),
    ],
)
def test_the_command_refuses_an_absurd_size_before_allocating(flags, message, capfd):
    Topology(GRAPHS["bpt"])  # Imports DGL, whose memory should not count.
    with within(2**24):
        assert message in call(capfd, "graph", *flags.split(), expect=1).err


@pytest.mark.parametrize("function", [bpt, dense, window, strided])
def test_a_graph_function_refuses_an_absurd_length(function):
    with pytest.raises(UserError, match="up to 1,000,000 tokens, not 1,000,000,000,000"):
        function(10**12, False)


def test_complete_graphs_are_limited_only_where_their_edges_are_listed():
    topology = Topology(GRAPHS["dense"])
    with within(2**24):
        blocks = pack(topology, [[5], [20_000]], False).edges
        with pytest.raises(UserError, match="20,000 tokens would have 400,000,000 edges"):
            _ = blocks.listed
        with pytest.raises(UserError, match="20,000 tokens would have 200,009,985 edges"):
            topology.decoding_order([0, 5], 20_000)
        with pytest.raises(UserError, match=r"batch would have 1,620,000,000 .*micro_batch_tokens"):
            _ = Blocks(bounds([9000] * 20), bounds([9000] * 20)).listed


def test_a_batch_and_a_users_graph_are_limited_too(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_EDGES", 400)
    with pytest.raises(UserError, match="batch would have 436 edges"):
        pack(Topology(GRAPHS["bpt4"]), [[16], [16]], False)
    monkeypatch.setattr(limits, "MAX_EDGES", 100)
    with pytest.raises(UserError, match="10 tokens would have 110 edges"):
        Topology(GRAPHS["sentences"]).graph(10, False)
    monkeypatch.setattr(limits, "MAX_TOKENS", 9)
    with pytest.raises(UserError, match="up to 9 tokens"):
        Topology(GRAPHS["sentences"]).graph(10, False)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_building_a_graph_takes_a_few_numbers_an_edge(kind):
    topology = Topology({"_target_": BUILT_IN[kind]})
    length = 600 if kind == "dense" else 2000
    text = made_up_text(length, [0])
    edges = topology.build(length, False, text=text).num_edges()
    with within(40 * edges):
        graph = topology.graph(length, False, text=text)
    assert {x.dtype for x in (graph.sources, graph.destinations, graph.types)} == {np.dtype("i4")}
