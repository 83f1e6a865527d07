import numpy as np
import pytest
import torch
from small_models import (
    GRAPHS,
    LIKE_BART,
    LIKE_GEMMA,
    LIKE_LLAMA,
    LIKE_T5,
    PROMPTED,
    TAGGED,
    network,
    shaken,
    windows,
)

from mtgraph.decoding.decoder import Decoder
from mtgraph.model.cache import Cache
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
        (LIKE_LLAMA, TAGGED),
        (LIKE_GEMMA, PROMPTED),
    ],
    ids=["ours", "bart", "t5", "running text", "source context", "llama", "no encoder"],
)
@torch.no_grad()
def test_incremental_decoding_equals_the_full_pass(graph, settings, framing, monkeypatch):
    """With context, sentences that end at different steps, and rivals that are dropped again."""
    model = shaken(network(graph, **settings))
    if graph == "bpt4":
        monkeypatch.setattr("mtgraph.decoding.decoder.FastCache", Cache)
    examples = windows([(5, 7), (9, 4), (2, 13)], [(1, 1)], [(3, 35), (4, 2)])
    batch = model.batch(examples, framing)
    lengths = [len(ids) + 1 for window in examples for ids in window.target]
    full = model.logits(model.label_states(batch)).split(lengths)
    first_sentence, compared = [0, 3, 4], 0

    decoder = Decoder(model, [window.source for window in examples], 1, framing)
    for turn, active in enumerate([[0, 1, 2], [0, 2], [0]]):
        firsts = decoder.begin(active, [len(examples[w].target[turn]) + 1 for w in active])
        decoder.admit(np.arange(len(active)))
        inputs = {w: [t, *examples[w].target[turn]] for w, t in zip(active, firsts, strict=True)}
        alive, rows = active, np.arange(len(active))
        for step in range(max(map(len, inputs.values()))):
            goes_on = np.array([step < len(inputs[w]) for w in alive])
            alive = [w for w in alive if step < len(inputs[w])]
            owners = np.repeat([active.index(w) for w in alive], 2)
            decoder.select(torch.from_numpy(np.repeat(rows[goes_on], 2)), owners)
            logits = decoder.step(torch.tensor([t for w in alive for t in (4, inputs[w][step])]))
            rows = 2 * np.arange(len(alive)) + 1
            expected = torch.stack([full[first_sentence[w] + turn][step] for w in alive])
            torch.testing.assert_close(logits[rows], expected, atol=1e-4, rtol=1e-4)
            compared += len(alive)
        decoder.commit(active, [inputs[w][1:] for w in active])
    assert compared == batch.target_tokens
