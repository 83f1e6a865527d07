import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import GRAPHS

from mtgraph.errors import UserError
from mtgraph.graphs import topology as topology_module
from mtgraph.graphs.topology import Topology


@pytest.fixture
def custom(monkeypatch):
    """The topology of `function`, or of one that returns `result_of(length)`."""

    def make(result_of=None, function=None):
        function = function or (lambda length, causal: result_of(length))
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(function=function))
        return Topology({"_target_": "mine.function"})

    return make


def tensors(*edges):
    """From edges given as (source, destination, type)."""
    return tuple(torch.tensor(column) for column in zip(*edges, strict=True))


def loops(length):
    return [(t, t, 0) for t in range(length)]


@pytest.mark.parametrize(
    ("result_of", "message"),
    [
        (lambda n: tensors(*loops(n), (n - 1, 0, 1)), "decoder .* 1 -> 0 lets token 0 see token 1"),
        (lambda n: tensors(*loops(n), (n - 1, n, 0), (n, 0, 0)), "1 -> 2 lets token 0 see token 1"),
        (
            lambda n: tensors(*loops(n), (n - 1, n, 0), (n, n + 1, 0), (n + 1, 0, 0)),
            "1 -> 2 lets token 0 see token 1",
        ),
        (lambda n: tensors((0, 0, 0)), "encoder .* for 2 tokens: node 1 has no incoming edge"),
        (lambda n: tensors(*loops(n), (n, 0, 0)), "node 1 has no incoming edge"),
        (lambda n: ([], [], [], 1), "node 0 has no incoming edge"),
        (lambda n: tensors(*loops(n), (0, n - 1, 1)), "may only grow"),
        (lambda n: tensors(*[(t, t, min(n, 69) // 69) for t in range(n)]), "69 tokens.* only grow"),
        (lambda n: tensors((0, 0, -1)), "types hold -1"),
        (lambda n: tensors((0, 0, 2**32)), "types hold 4,294,967,296.* to 99,999"),
        (lambda n: tensors((0, 0, 0.5)), "types must be one whole number"),
        (lambda n: tensors((-1, 0, 0)), "sources hold -1"),
        (lambda n: tensors((0, 10**12, 0)), "destinations hold 1,000,000,000,000"),
        (lambda n: ([[0], 0], [0], [0]), "sources must be one whole number"),
        (lambda n: ([[0]], [0], [0]), "sources must be one whole number"),
        (lambda n: ([0, 0], [0], [0]), "2 sources, 1 destinations and 1 types"),
        (lambda n: ([0], [0], [0], 10**9), "type_count is 1000000000.* up to 100,000"),
        (lambda n: ([0], [0], [0], 2.5), "type_count is 2.5"),
        (lambda n: (range(n), range(n), [2] * n, 2), "uses edge type 2, but the model has 2"),
        (lambda n: ([0], [0]), "got a tuple. Return the three tensors"),
        (lambda n: loops(n), "got a list"),
        (lambda n: 1 / 0, r"test_topology.py, line \d+ raised ZeroDivisionError"),
        (lambda n: np.empty(2**50), "does not fit in memory"),
    ],
)
def test_a_faulty_graph_is_refused_with_its_fault(custom, result_of, message):
    with pytest.raises(UserError, match=message) as refusal:
        custom(result_of).check()
    assert "mine.function" in str(refusal.value)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
@pytest.mark.parametrize("count", [9, np.int64(9), torch.tensor(9)])
def test_edges_may_be_tensors_arrays_or_lists(custom, kind, count):
    # Node 2 is a span that nobody reads, so node 3 takes its number.
    edges = [3, 0, 1, 0, 1], [1, 2, 3, 0, 1], [4, 5, 6, 7, 8]
    topology = custom(lambda n: (*map(kind, edges), count))
    graph = topology.graph(2, False)
    assert (topology.type_count, graph.nodes) == (9, 3)
    listed = graph.sources.tolist(), graph.destinations.tolist(), graph.types.tolist()
    assert listed == ([0, 2, 1, 1], [0, 1, 1, 2], [7, 4, 8, 6])


def test_a_spans_extent_reaches_through_other_spans(custom):
    spans = [(1, 5, 0), (2, 5, 0), (5, 6, 0), (3, 6, 0), (6, 7, 0), (7, 4, 0)]
    first, last = custom(lambda n: (*tensors(*loops(5), *spans), 1)).graph(5, True).extents()
    assert (first.tolist(), last.tolist()) == ([0, 1, 2, 3, 4, 1, 1, 1], [0, 1, 2, 3, 4, 2, 3, 3])


def test_types_are_counted_on_long_sequences_and_then_fixed(custom):
    topology = custom(lambda n: tensors(*[(t, t, t) for t in range(n)]))
    assert topology.type_count == 1024
    with pytest.raises(UserError, match="edge type 1024"):
        topology.graph(1025, False)


@pytest.mark.parametrize(
    ("highest_type", "count"),
    [
        (lambda causal, starts: len(starts), 148),
        (lambda causal, starts: starts[1], 601),
        (lambda causal, starts: 5 if causal else 0, 6),
    ],
)
def test_types_are_counted_on_many_sentences_on_long_ones_and_on_both_sides(
    custom, highest_type, count
):
    def function(length, causal, sentence_starts):
        highest = highest_type(causal, sentence_starts) if length > 1 else 0
        return range(length), range(length), [highest] * length

    assert custom(function=function).type_count == count


def test_a_fault_that_needs_several_sentences_is_found(custom):
    def function(length, causal, sentence_starts):
        return *tensors(*loops(length), (sentence_starts[-1], 0, 0)), 1

    with pytest.raises(UserError, match="in its future"):
        custom(function=function).check()


def test_a_decoder_graph_may_list_its_edges_in_any_order_and_leave_dead_spans_empty(custom):
    def result_of(length):  # Node `length` has no edges at all.
        edges = [*loops(length), *((0, t, 1) for t in range(length)), (0, length + 1, 0)]
        return tensors(*(edges if length % 2 else edges[::-1]))

    topology = custom(result_of)
    topology.check()
    assert topology.decoding_order([0], 2).types.tolist() == [0, 1, 1, 0]


def test_a_function_runs_once_for_all_sentence_starts_and_nearby_decoder_lengths(custom):
    lengths = []
    topology = custom(lambda n: lengths.append(n) or (*tensors(*loops(n)), 1))
    for stop in range(9, 17):
        topology.decoding_order([0, stop - 5], stop)
    assert sorted(lengths) == [1, 16]  # The graph of one token gives the type count.


@pytest.mark.parametrize("name", GRAPHS)
def test_every_decoder_graph_only_grows(name):
    topology = Topology(GRAPHS[name])
    for part in topology.parts:
        part.is_built_in = False  # So that it gets the whole check, and not only two lengths.
    topology.check()
    part, whole = (
        topology.decoding_order([0, 5], 13),
        topology.graph(13, True, [0, 5]).decoding_order,
    )
    for key, value in vars(whole.between(5, 13)).items():
        assert np.array_equal(getattr(part, key), value), key


@pytest.mark.parametrize("causal", [False, True])
def test_the_manuals_graph_reads_its_own_sentence_and_a_node_for_each_other(causal):
    graph = Topology(GRAPHS["sentences"]).graph(6, causal, [0, 2, 5])
    reads = [set(graph.sources[graph.destinations == node]) for node in range(graph.nodes)]
    if causal:  # No token reads the last sentence's node.
        tokens = [{0}, {0, 1}, {2, 6}, {2, 3, 6}, {2, 3, 4, 6}, {5, 6, 7}]
        assert reads == [*tokens, {0, 1}, {2, 3, 4}]
    else:
        tokens = [{0, 1, 7, 8}] * 2 + [{2, 3, 4, 6, 8}] * 3 + [{5, 6, 7}]
        assert reads == [*tokens, {0, 1}, {2, 3, 4}, {5}]


def test_decoding_takes_each_token_and_then_the_spans_that_it_is_first_to_read():
    # With k=1, token 4 reads token 3, token 2, and the span of tokens 0 and 1, as token 3 does.
    order = Topology(GRAPHS["bpt"]).decoding_order([0, 2], 5)
    assert (order.earlier_nodes, order.node_bounds.tolist()) == (2, [0, 1, 3, 4])
    reads = [sources.tolist() for sources in np.split(order.sources, order.offsets[1:-1])]
    assert reads == [[0, 1, 2], [2, 3, 4], [0, 1], [2, 3, 4, 5]]


def test_a_stored_config_holds_the_defaults_too():
    assert Topology(GRAPHS["bpt"]).config == {"_target_": "mtgraph.graphs.bpt", "k": 1, "clip": 2}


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
    assert topology.graph(100, False) is topology.graph(100, False)  # It is over the size alone.


def test_a_span_that_reads_no_token_is_drawn_at_the_first(custom):
    graph = custom(lambda n: (*tensors(*loops(n + 1), (n, 0, 0)), 1)).graph(3, False)
    assert [ends[3] for ends in graph.extents()] == [0, 0]
