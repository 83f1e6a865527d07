import pytest
import torch

from mtgraph.kernels.cpu.top_k import best_log_probs, plain_best_log_probs


def random_case(rows, vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 8 * torch.randn(rows, vocabulary, generator=generator)
    return logits, torch.arange(vocabulary)[None] % 7 == 0


@pytest.mark.parametrize(("vocabulary", "k"), [(5, 4), (32, 1), (95, 10), (8001, 10), (300, 60)])
def test_equals_log_softmax_and_topk(vocabulary, k):
    logits, forbidden = random_case(33, vocabulary)
    logits[0, 0], logits[1], logits[2] = 500, logits[1].sort().values, logits[2] - 1000
    logits[3, ::7] = -torch.inf
    values, ids = best_log_probs(logits, k, forbidden)
    torch.testing.assert_close(values, plain_best_log_probs(logits, k, forbidden)[0])
    assert torch.equal(ids, logits.masked_fill(forbidden, -torch.inf).topk(k).indices)


def test_strided_half_precision_logits_are_read_as_they_are():
    logits, forbidden = random_case(40, 40)
    logits = logits.bfloat16().T
    ours, plain = (f(logits, 3, forbidden)[0] for f in (best_log_probs, plain_best_log_probs))
    torch.testing.assert_close(ours, plain)


def test_each_row_may_have_a_mask_of_its_own():
    ids = best_log_probs(torch.tensor([[2.0, 1, 0]] * 2), 2, torch.eye(3, dtype=torch.bool)[:2])[1]
    assert ids.tolist() == [[1, 2], [0, 2]]


def test_ties_go_to_the_lower_id():
    logits, forbidden = torch.zeros(1, 100), torch.arange(100)[None] == 1
    logits[0, [90, 40]] = 1
    assert best_log_probs(logits, 5, forbidden)[1].tolist() == [[40, 90, 0, 2, 3]]


def test_places_beyond_the_allowed_entries_are_impossible():
    values, ids = best_log_probs(torch.zeros(1, 4), 3, torch.arange(4)[None] != 2)
    torch.testing.assert_close(values.exp(), torch.tensor([[0.25, 0, 0]]))
    assert ids[0, 0] == 2


def test_a_row_gets_the_same_bits_alone_as_in_a_batch():
    logits, forbidden = random_case(30, 5001)
    together = best_log_probs(logits, 4, forbidden)[0]
    alone = [best_log_probs(row[None].clone(), 4, forbidden)[0] for row in logits]
    assert torch.equal(torch.cat(alone), together)


def test_nan_spoils_its_own_row_only():
    logits, forbidden = random_case(2, 100)
    logits[0, 50] = torch.nan
    assert best_log_probs(logits, 2, forbidden)[0].isnan().tolist() == [[True] * 2, [False] * 2]


@pytest.mark.parametrize(("k", "mask"), [(0, 5), (6, 5), (2, 4)])
def test_sizes_that_do_not_fit_are_refused(k, mask):
    with pytest.raises(ValueError, match="do not fit"):
        best_log_probs(torch.zeros(1, 5), k, torch.zeros(1, mask, dtype=torch.bool))
