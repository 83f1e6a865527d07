import pytest
import torch
from small_models import LIKE_GEMMA, PROMPTED, network, shaken, windows
from torch.testing import assert_close

from mtgraph.config.model import ModelConfig
from mtgraph.model.prompts import within_reach


def test_pair_follows_pair_and_only_the_targets_have_labels():
    (window,) = windows([(1, 2), (2, 1)])
    batch = network("dense", **LIKE_GEMMA).batch([window], PROMPTED)
    (a,), (b, c), (x, y), (z,) = *window.source, *window.target
    assert batch.target.ids.tolist() == [2, 9, 9, 4, 5, 6, a, 7, 8, x, y, 1, 4, 5, 6, b, c, 7, 8, z]
    assert batch.labelled_rows.tolist() == [8, 9, 10, 18, 19]
    assert batch.labels.tolist() == [x, y, 1, z, 1]
    assert batch.source is batch.cross is None


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_shared_prompt_is_computed_once_and_changes_nothing(backend):
    model = shaken(network("dense", backend=backend, **LIKE_GEMMA | {"layer_windows": [7, 0]}))
    examples = windows([(3, 4), (2, 2)], [(1, 1)], [(5, 2)])
    alone = [model.batch([window], PROMPTED) for window in examples]
    together = model.batch(examples, PROMPTED)
    assert len(together.target.ids) == sum(len(batch.target.ids) for batch in alone) - 2 * 6
    results = [
        [x, *torch.autograd.grad(x.sin().sum(), list(model.parameters()))]
        for x in (model(together), torch.cat(list(map(model, alone))))
    ]
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_window_slides_by_half_the_trained_length_and_never_passes_it():
    (window,) = windows([(2, 2)] * 12)  # Each pair has 10 tokens, and the next may need 26.
    parts = within_reach(window, PROMPTED, ModelConfig(max_positions=66))
    assert [(len(part.source), part.context) for part in parts] == [(5, 0), *[(5, 3)] * 3, (4, 3)]
    own = [ids for part in parts for ids in part.target[part.context :]]
    assert all(one is other for one, other in zip(own, window.target, strict=True))
    assert len(within_reach(window, PROMPTED, ModelConfig(max_positions=136))) == 1
