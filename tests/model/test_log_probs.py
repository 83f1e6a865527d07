import pytest
import torch
from torch.testing import assert_close

from mtgraph.accelerate import FastHead
from mtgraph.model import log_probs
from mtgraph.model.log_probs import Head


@pytest.mark.parametrize("head", [Head(), FastHead(), FastHead(5.0)], ids=["plain", "fast", "cap"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "scale"), [(5, 1), (83, 1), (83, 30)])
def test_log_probs_and_their_gradients_equal_the_formula(monkeypatch, head, dtype, size, scale):
    monkeypatch.setattr(log_probs, "chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    shapes = (24, 6), (size, 6), (size,), (24, 2)
    states, matrix, bias, weights = (torch.randn(shape, dtype=dtype) for shape in shapes)
    inputs = tuple(x.requires_grad_() for x in (scale * states, matrix, bias))
    logits, labels = inputs[0] @ matrix.T + bias, torch.randint(size, [24])
    every = (5 * (logits / 5).tanh() if head.cap else logits).log_softmax(1)
    expected = torch.stack([every[range(24), labels], every.sum(1), every.amax(1)], 1)
    found = head.log_probs(inputs, labels)
    total, of_labels = head.weighted_sum(inputs, labels, weights)
    assert_close([found, of_labels], [expected, expected[:, 0]], atol=1e-5 * scale, rtol=1e-5)

    sums = [(expected[:, :2] * weights).sum(), (found[:, :2] * weights).sum(), total]
    plain, *ours = ([x, *torch.autograd.grad(0.3 * x, inputs)] for x in sums)
    assert_close(ours, [plain, plain], atol=1e-4 * scale * size**0.5, rtol=1e-4)


def test_no_logits_are_kept_for_the_gradient():
    inputs, sizes = (torch.randn(600, 4, requires_grad=True), torch.randn(900, 4), None), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
        Head().log_probs(inputs, torch.arange(600))
    assert max(sizes) == 900 * 4


def test_a_state_of_nan_reaches_the_loss_and_the_gradient():
    states = torch.ones(3, 4).index_fill(0, torch.tensor([1]), torch.nan).requires_grad_()
    inputs = states, torch.ones(40, 4), None
    loss, _ = FastHead().weighted_sum(inputs, torch.tensor([1, 2, 3]), torch.ones(3, 2))
    assert loss.isnan()
    assert torch.autograd.grad(loss, states)[0].isnan().any()
