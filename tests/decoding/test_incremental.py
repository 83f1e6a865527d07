import numpy as np
import pytest
import torch
from small_models import GRAPHS, LIKE_BART, LIKE_T5, TAGGED, network, shaken, windows

from mtgraph.decoding.incremental import IncrementalDecoder
from mtgraph.decoding.quantization import quantize
from mtgraph.tokenizers.protocol import Framing

POOLED = {"spans": "pooled", "running_text": True}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("settings", "framing"),
    [
        ({"positions": "both"}, Framing()),
        (LIKE_BART | {"backend": "torch"}, TAGGED),
        (LIKE_T5 | {"head_dim": 16}, Framing(source_prefix=(5, 6), start=0)),
        (LIKE_T5 | POOLED | {"head_dim": 16, "cross_context": 1}, TAGGED),
        (POOLED | {"target_context": False}, Framing()),
    ],
    ids=["ours", "bart", "t5", "running text", "source context"],
)
@torch.no_grad()
def test_incremental_decoding_equals_the_full_pass(graph, settings, framing):
    """With context, sentences that end at different steps, and rivals that are dropped again."""
    model = shaken(network(graph, **settings))
    examples = windows([(5, 7), (9, 4), (2, 13)], [(1, 1)], [(3, 35), (4, 2)])
    batch = model.batch(examples, framing)
    lengths = [len(ids) + 1 for window in examples for ids in window.target]
    full = model.logits(model.decode(batch)).split(lengths)
    first_sentence, compared = [0, 3, 4], 0

    decoder = IncrementalDecoder(model, [window.source for window in examples], 1, framing)
    for turn, active in enumerate([[0, 1, 2], [0, 2], [0]]):
        firsts = decoder.begin(active, [len(examples[w].target[turn]) + 1 for w in active])
        inputs = {w: [t, *examples[w].target[turn]] for w, t in zip(active, firsts, strict=True)}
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


@pytest.mark.parametrize("settings", [LIKE_BART, LIKE_T5 | POOLED, {"spans": "pooled"}])
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_the_step_on_arrays_equals_that_of_the_modules(settings, int8):
    model = shaken(network("bpt", **settings))
    if int8:
        quantize(model)
    sources = [window.source for window in windows([(5, 1)], [(9, 1)])]
    fast, plain = (IncrementalDecoder(model, sources, 1, TAGGED) for _ in range(2))
    assert fast.cpu_step
    plain.cpu_step = None
    for decoder in fast, plain:
        decoder.begin([0, 1], [9, 9])
    for tokens in np.random.default_rng(0).integers(4, 20, (9, 2)):
        # In 8 bits, a last digit can tip a rounding.
        tolerance = 0.05 if int8 else 1e-5
        torch.testing.assert_close(fast.step(tokens), plain.step(tokens), atol=tolerance, rtol=0)
