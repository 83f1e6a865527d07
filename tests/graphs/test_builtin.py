import numpy as np
import pytest

from mtgraph.errors import UserError
from mtgraph.graphs import bpt, dense, strided, window
from mtgraph.graphs.edge_list import read_edges
from mtgraph.graphs.sequence import live_graph


def edge_list(graph):
    return sorted(zip(*(t.tolist() for t in (*graph.edges(), graph.edata["type"])), strict=True))


def levels(length):
    """Each node's (level, index), in the order of their numbers."""
    sizes = [length]
    while sizes[-1] > 1:
        sizes.append((sizes[-1] + 1) // 2)
    return [(level, index) for level, size in enumerate(sizes) for index in range(size)]


def bpt_by_definition(length, causal, k, clip):
    number = {node: n for n, node in enumerate(levels(length))}
    edges = []
    for token in range(length):
        low, high = token, token + 1
        for level in range(length):
            base = (2 * k + 1) * min(level, clip)
            if (level, 0) in number:
                edges.append((token, number[level, token >> level], base))
            for move in range(1, k + 1):
                if low > 0:
                    height = level if low % 2**level == 0 else level - 1
                    low -= 2**height
                    edges.append((number[height, low >> height], token, base + 2 * move - 1))
                if high < length and not causal:
                    height = level if high % 2**level == 0 else level - 1
                    edges.append((number[height, high >> height], token, base + 2 * move))
                    high += 2**height
    return sorted(edges)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("k", "clip"), [(1, 0), (2, 3), (4, 2)])
def test_bpt_equals_its_definition(causal, k, clip):
    for length in [*range(1, 35), 100]:
        graph = bpt(length, causal, k, clip)
        assert edge_list(graph) == bpt_by_definition(length, causal, k, clip)
        assert graph.type_count == (2 * k + 1) * (clip + 1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("k", [1, 2, 3, 4, 8])
def test_what_a_token_reads_covers_each_position_once(causal, k):
    for length in [*range(1, 40), 127, 128, 129]:
        nodes, covered = levels(length), np.zeros((length, length), dtype=int)
        for source, reader, _ in edge_list(bpt(length, causal, k)):
            level, index = nodes[source]
            if reader < length:
                covered[reader, index << level : (index + 1) << level] += 1
        assert (covered == (np.tri(length) if causal else 1)).all()


@pytest.mark.parametrize(
    ("length", "encoder", "decoder"),
    [
        (14, (28, 212, 22, 172), (28, 141, 18, 93)),
        (16, (31, 258, 26, 218), (31, 169, 22, 119)),
        (28, (56, 604, 49, 520), (56, 386, 43, 284)),
        (64, (127, 1938, 120, 1746), (127, 1193, 110, 951)),
        (512, (1023, 28378, 1016, 26842), (1023, 16749, 994, 14715)),
    ],
)
def test_counts_of_all_and_of_live_nodes_and_edges(length, encoder, decoder):
    for causal, expected in [(False, encoder), (True, decoder)]:
        whole = bpt(length, causal, k=4)
        live = live_graph(read_edges(whole, length), length, causal)
        assert (whole.num_nodes(), whole.num_edges(), live.nodes, len(live.types)) == expected


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("function", "settings", "reads"),
    [
        (dense, {}, lambda d: True),
        (window, {"size": 2}, lambda d: d <= 2),
        (strided, {"size": 1, "stride": 4}, lambda d: d <= 1 or d % 4 == 0),
    ],
)
def test_distance_graphs_equal_their_definitions(causal, function, settings, reads):
    for length in (1, 2, 11):
        expected = [
            (u, v, 2 * min(abs(u - v), 3) - (u < v))
            for u in range(length)
            for v in range(length)
            if reads(abs(u - v)) and (u <= v or not causal)
        ]
        graph = function(length, causal, max_distance=3, **settings)
        assert (edge_list(graph), graph.num_nodes(), graph.type_count) == (expected, length, 7)


@pytest.mark.parametrize("k", [0, -1, 1.5, "two", True])
def test_an_impossible_setting_is_refused_by_name(k):
    with pytest.raises(UserError, match=r"graph\.k="):
        bpt(4, False, k)
