import json

import numpy as np
import pytest
from small_texts import topology

from mtgraph.errors import UserError
from mtgraph.graphs.parts import UNION, outside_functions
from mtgraph.graphs.topology import Topology

OWN = "small_models.sentence_nodes"


def reads(graph, first_type=0):
    """Each edge, with its ends as the tokens that they stand for."""
    first, last = graph.extents()
    nodes = list(zip(first, last, np.arange(graph.nodes) >= graph.tokens, strict=True))
    edges = zip(graph.sources, graph.destinations, graph.types + first_type, strict=True)
    return [(nodes[source], nodes[reader], kind) for source, reader, kind in edges]


@pytest.mark.parametrize("causal", [False, True])
def test_a_union_has_each_graphs_edges_with_spans_and_types_apart(causal):
    union = topology(f"bpt+{OWN}+window", bpt={"k": 1}, sentence_nodes={"reach": 2})
    parts = topology("bpt", k=1), topology(OWN, reach=2), topology("window")
    expected, types, spans = [], 0, 0
    for part in parts:
        graph = part.graph(13, causal, [0, 4, 9])
        expected += reads(graph, types)
        types, spans = types + part.type_count, spans + graph.nodes - 13
    whole = union.graph(13, causal, [0, 4, 9])
    assert sorted(reads(whole)) == sorted(expected)
    assert (union.type_count, whole.nodes) == (types, 13 + spans)


def test_a_later_graph_adds_only_its_links():
    plain, union = topology("bpt"), topology("bpt+dependency+repeats")
    assert reads(union.graph(20, True)) == reads(plain.graph(20, True))
    first = topology("repeats+bpt").graph(20, True)
    assert len(first.types) > len(plain.graph(20, True).types)


def test_a_stored_union_has_all_defaults_and_names_its_outside_code():
    union = topology(f"window+{OWN}+dependency")
    stored = json.loads(json.dumps(union.config, sort_keys=True))
    assert stored["window"] == {"size": 8, "max_distance": 16}
    assert stored["of"] == ["window", OWN, "dependency"]
    assert outside_functions(stored) == [OWN]
    assert Topology(stored).types_shared_with(union.config) == union.type_count


def test_types_are_shared_as_far_as_the_graphs_begin_alike():
    union, bpt = topology("bpt+repeats"), topology("bpt")
    assert union.types_shared_with(bpt.config) == bpt.types_shared_with(union.config) == 27
    assert union.types_shared_with(topology("bpt+dependency").config) == 27
    assert union.types_shared_with(topology("bpt", k=2).config) == 0
    assert union.types_shared_with(topology("window+repeats").config) == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "Name them, as in graph=bpt"),
        ({"of": ["bpt", "repeat"]}, "Did you mean repeats?"),
        ({"of": ["bpt", "bpt"]}, "two things called bpt"),
        ({"of": ["bpt", UNION]}, "cannot hold"),
        ({"of": ["bpt", "repeats"], "k": 2}, "as in graph.bpt.k or graph.repeats.k"),
        ({"of": ["bpt"], "bpt": {"_target_": "os.system"}}, "only that graph's settings"),
        ({"of": ["bpt"], "bpt": {"kk": 1}}, "graph.bpt.kk is not a setting"),
        ({"of": ["bpt"], "bpt": {"k": 0}}, "graph.bpt.k=0 is not possible"),
    ],
)
def test_a_wrong_union_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        Topology({"_target_": UNION, **config}).check()
