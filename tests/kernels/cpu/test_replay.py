from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from mtgraph.kernels.cpu.int8 import Int8Linear
from mtgraph.kernels.cpu.replay import Replay
from mtgraph.kernels.cpu.rowwise import rms_norm

WEIGHT = torch.arange(64.0).sin().view(8, 8)
ROUNDED = Int8Linear(WEIGHT, None)


def in_place(x):
    total = torch.zeros(3, 8)
    total[1:] += x[:2]
    return total.add_(x).relu_()


REPLAYED = {
    "views": lambda x: torch.cat(x.T.contiguous().split([3, 5])[::-1]).view_as(x) @ WEIGHT,
    "several results": lambda x: x.gather(1, x.topk(2).indices) + x[x.argmax(0)[:3], :2],
    "in place": in_place,
    "kernels": lambda x: ROUNDED(rms_norm(x[:, range(8)].flip(0), WEIGHT[0], 1e-6)) + x,
}
RUN_AS_WRITTEN = {
    "a branch": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "a number": lambda x: x / x.max().item(),
    "numpy": lambda x: torch.from_numpy(x.numpy() ** 2),
    "a chosen row": lambda x: x + x[x[:, 0].argmax()],
    "a chosen shape": lambda x: x + x[x > 0].mean(),
}


@pytest.mark.parametrize("name", [*REPLAYED, *RUN_AS_WRITTEN])
@torch.no_grad()
def test_a_replay_equals_the_function(name):
    function = (REPLAYED | RUN_AS_WRITTEN)[name]
    counted = mock.Mock(wraps=lambda record: function(record["x"]))
    replay, generator = Replay(), torch.Generator().manual_seed(0)
    for _ in range(8):
        x = torch.randn(3, 8, generator=generator)
        assert_close(replay(counted, {"x": x}, None), function(x))
    assert counted.call_count == (2 if name in REPLAYED else 8)


@torch.no_grad()
def test_each_shape_and_key_has_a_tape_of_its_own():
    replay = Replay()
    for rows, scale in [(2, 1), (3, 1), (2, 5)] * 4:
        assert replay(torch.tensor(scale).mul, torch.ones(rows), scale).tolist() == [scale] * rows
