"""The best continuations of each hypothesis."""

import torch
from torch import Tensor


def best_log_probs(logits: Tensor, k: int, forbidden: Tensor) -> tuple[Tensor, Tensor]:
    """logits: [rows, vocabulary]. forbidden: bool [vocabulary]. Returns two of [rows, k].

    The log-probabilities and ids of the k best allowed entries, best first. Where fewer than k
    are allowed, the rest have a log-probability of minus infinity.
    """
    log_probs = logits.log_softmax(1, dtype=torch.float32).masked_fill_(forbidden, -torch.inf)
    values, ids = log_probs.topk(k)
    return values, ids
