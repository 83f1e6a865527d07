import pytest
import torch
from torch.testing import assert_close

from mtgraph.model import loss as loss_module
from mtgraph.model import r_drop
from mtgraph.model.loss import projected_loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(("size", "scale"), [(5, 1), (83, 1), (83, 30)])
def test_loss_and_gradients_equal_the_formula(monkeypatch, dtype, smoothing, size, scale):
    monkeypatch.setattr(loss_module, "chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    states = (scale * torch.randn(24, 6, dtype=dtype)).requires_grad_()
    matrix = torch.randn(size, 6, dtype=dtype, requires_grad=True)
    log_probs = (states @ matrix.T).log_softmax(1)
    labels = torch.randint(size, [24])
    labels[:5] = log_probs[:5].argmax(1)
    wanted = torch.full((24, size), smoothing / (size - 1), dtype=dtype)
    wanted[range(24), labels] = 1 - smoothing
    expected = -(wanted * log_probs).sum()

    loss = projected_loss(states, matrix, labels, smoothing)
    assert_close(loss.total, expected)
    assert_close(loss.nll, -log_probs[range(24), labels].sum())
    gradients = [torch.autograd.grad(0.3 * x, [states, matrix]) for x in (loss.total, expected)]
    assert_close(*gradients, atol=1e-5 * scale, rtol=1e-4)
    with torch.no_grad():
        evaluated = projected_loss(states, matrix, labels, smoothing)
    assert_close(evaluated.total, expected)
    assert evaluated.correct == (log_probs.argmax(1) == labels).sum() >= 5


def test_a_state_that_is_not_a_number_reaches_the_loss_and_the_gradient():
    states = torch.ones(3, 4).index_fill(0, torch.tensor([1]), torch.nan).requires_grad_()
    loss = projected_loss(states, torch.ones(40, 4), torch.tensor([1, 2, 3]), 0.1).total
    assert loss.isnan()
    assert torch.autograd.grad(loss, states)[0].isnan().any()


def test_r_drop_equals_its_formula(monkeypatch):
    monkeypatch.setattr(r_drop, "chunk_rows", lambda *_: 4)
    torch.manual_seed(0)
    inputs = first, second, matrix = [torch.randn(n, 6, requires_grad=True) for n in (9, 9, 20)]
    labels = torch.randint(20, [9])
    p, q = ((states @ matrix.T).log_softmax(1) for states in (first, second))
    divergence = ((p.exp() * (p - q)).sum() + (q.exp() * (q - p)).sum()) / 2
    expected = -(p + q)[range(9), labels].sum() / 2 + 2.5 * divergence
    total = r_drop.r_drop_loss([first, second], matrix, labels, 0.0, 2.5).total
    assert_close(total, expected)
    assert_close(*(torch.autograd.grad(x, inputs) for x in (total, expected)), atol=1e-4, rtol=1e-4)
