import math

import pytest
import torch
from torch.testing import assert_close

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model import positions


@pytest.mark.parametrize(
    ("fairseq", "angles"),
    [(False, [7, 7 / 10_000 ** (1 / 3), 7 / 10_000 ** (2 / 3)]), (True, [9, 0.09, 0.0009])],
)
def test_sinusoids_at_position_seven(fairseq, angles):
    expected = torch.tensor([[*map(math.sin, angles), *map(math.cos, angles)]])
    assert_close(positions.sinusoids(torch.tensor([7]), 6, fairseq), expected)


def buckets(kind, causal, **settings):
    topology = Topology({"_target_": BUILT_IN[kind], **settings})
    return positions.Buckets(ModelConfig(), topology, causal).buckets.tolist()


@pytest.mark.parametrize("kind", ["dense", "strided"])
def test_distances_fall_into_the_buckets_of_t5(kind):
    encoder, decoder = (buckets(kind, causal, max_distance=300) for causal in (False, True))
    distances = [1, 7, 8, 11, 12, 15, 16, 22, 23, 63, 64, 90, 91, 128, 300]
    left = [1, 7, 8, 8, 9, 9, 10, 10, 11, 13, 14, 14, 15, 15, 15]
    assert encoder[0] == decoder[0] == 0
    assert [encoder[2 * d - 1] for d in distances] == left
    assert [encoder[2 * d] for d in distances] == [16 + bucket for bucket in left]
    assert [decoder[2 * d - 1] for d in (15, 16, 18, 19, 112, 113, 300)] == [
        15,
        16,
        16,
        17,
        30,
        31,
        31,
    ]


def test_on_bpt_neighbours_keep_their_buckets_and_spans_get_farther_ones():
    found = buckets("bpt", False, k=2)
    assert found[:5] == [0, 1, 17, 2, 18]
    assert 2 < found[6] < found[8] < found[11] < 16 and found[7] > 18
