from dataclasses import replace

import pytest
import torch
from small_models import LIKE_BART, LIKE_T5, TAGGED, VOCABULARY, network, shaken, windows
from torch.testing import assert_close

from mtgraph.training import objective
from mtgraph.training.objective import cross_entropy, loss_target, own_loss, r_drop


def negative(log_probs):
    return -log_probs


def of_logits(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def own(function):
    target = loss_target({"_target_": f"{__name__}.{function.__name__}"})
    return lambda model, batch: own_loss(model, target, batch, 1, 0.0, 0.25)


@pytest.mark.parametrize("settings", [LIKE_T5, LIKE_BART], ids=["t5", "bart"])
@pytest.mark.parametrize(
    ("loss", "smoothing", "kl_weight"),
    [
        (lambda model, batch: cross_entropy(model, batch, 0.1, 0.25), 0.1, 0),
        (lambda model, batch: r_drop(model, batch, 2.5, 0.1, 0.25), 0.1, 2.5),
        (lambda model, batch: own(negative)(model, batch), 0, 0),
        (lambda model, batch: own(of_logits)(model, batch), 0, 0),
    ],
    ids=["cross-entropy", "r-drop", "own of log_probs", "own of logits"],
)
def test_each_loss_equals_its_formula(monkeypatch, settings, loss, smoothing, kl_weight):
    """With dropout, and with context whose labels count a quarter and stay out of the NLL."""
    monkeypatch.setattr(objective, "chunk_rows", lambda *_: 4)
    model = shaken(network("dense", backend="torch", **settings)).train()
    examples = [replace(w, context=1) for w in windows([(3, 4), (5, 2)], [(2, 2), (1, 3), (4, 4)])]
    batch = model.batch(examples, TAGGED, label_context=True)
    assert (batch.target_tokens, len(batch.labels)) == (12, 20)
    torch.manual_seed(1)
    found = loss(model, batch)

    torch.manual_seed(1)
    passes = [
        model.logits(model.label_states(batch)).log_softmax(1) for _ in range(1 + bool(kl_weight))
    ]
    p, q, mean = passes[0], passes[-1], torch.stack(passes).mean(0)
    wanted = torch.full((20, VOCABULARY), smoothing / (VOCABULARY - 1))
    wanted[range(20), batch.labels] = 1 - smoothing
    divergences = (p.exp() * (p - q) + q.exp() * (q - p)).sum(1) / 2
    losses = -(wanted * mean).sum(1) + kl_weight * divergences
    expected = losses[:12].sum() + 0.25 * losses[12:].sum()
    assert_close(list(found), [expected, -mean[range(12), batch.labels[:12]].sum()])
    gradients = (torch.autograd.grad(x, list(model.parameters())) for x in (found.total, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)
