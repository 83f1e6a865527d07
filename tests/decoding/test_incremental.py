import numpy as np
import pytest
import torch
from small_models import GRAPHS, network, windows

from mtgraph.decoding.incremental import IncrementalDecoder
from mtgraph.model.batch import make_batch
from mtgraph.tokenizers.protocol import BOS


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    "settings", [{"positions": "both"}, {"norm": "post", "backend": "torch"}], ids=["pre", "post"]
)
@torch.no_grad()
def test_incremental_decoding_equals_the_full_pass(graph, settings):
    """With context, sentences that end at different steps, and rivals that are dropped again."""
    model = network(graph, **settings)
    examples = windows([(5, 7), (9, 4), (2, 13)], [(1, 1)], [(3, 35), (4, 2)])
    batch = make_batch(examples, model.topology)
    full = model.logits(model.decode(batch)).split(np.diff(batch.target.sentence_bounds).tolist())
    first_sentence, compared = [0, 3, 4], 0

    decoder = IncrementalDecoder(model, [window.source for window in examples])
    for turn, active in enumerate([[0, 1, 2], [0, 2], [0]]):
        inputs = {w: [BOS, *examples[w].target[turn]] for w in active}
        decoder.begin(active, [len(inputs[w]) for w in active])
        alive, rows = active, np.arange(len(active))
        for step in range(max(map(len, inputs.values()))):
            goes_on = np.array([step < len(inputs[w]) for w in alive])
            alive = [w for w in alive if step < len(inputs[w])]
            decoder.select(np.repeat(rows[goes_on], 2))
            logits = decoder.step(np.array([t for w in alive for t in (4, inputs[w][step])]))
            rows = 2 * np.arange(len(alive)) + 1
            expected = torch.stack([full[first_sentence[w] + turn][step] for w in alive])
            torch.testing.assert_close(logits[rows], expected, atol=1e-4, rtol=1e-4)
            compared += len(alive)
        decoder.commit(active, [inputs[w][1:] for w in active])
    assert compared == batch.target_tokens
