"""The best continuations of each hypothesis."""

# mypy: allow-untyped-defs
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.simd import ZERO, exp

STRETCH = 32  # Logits are compared with the k-th best this many at a time.
MAX_K = 64  # Each insertion takes k steps.


def best_log_probs(logits: Tensor, k: int, forbidden: Tensor) -> tuple[Tensor, Tensor]:
    """logits: [rows, vocabulary]. forbidden: bool [rows, or 1 for all, vocabulary].

    Returns the log-probabilities and ids of the k best allowed entries, each [rows, k]. Where fewer
    than k are allowed, the rest have a log-probability of minus infinity.
    """
    rows, vocabulary = logits.shape
    if forbidden.shape not in (logits.shape, (1, vocabulary)) or not 0 < k <= vocabulary:
        raise ValueError(f"{vocabulary} logits do not fit k={k} and a mask of {forbidden.shape}.")
    if not logits.is_cpu or k > MAX_K:
        return plain_best_log_probs(logits, k, forbidden)
    values, ids = np.full((rows, k), -np.inf, np.float32), np.zeros((rows, k), np.int64)
    args = cpu.array(logits.contiguous()), forbidden.contiguous().numpy(), values, ids
    cpu.run(select, cpu.thread_count(logits.numel()), 1, *args)
    return torch.from_numpy(values), torch.from_numpy(ids)


def plain_best_log_probs(logits: Tensor, k: int, forbidden: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(1, dtype=torch.float32).masked_fill_(forbidden, -torch.inf)
    values, ids = log_probs.topk(k)
    return values, ids


@cpu.jitable
def select(thread, threads, _, logits, forbidden, values, ids):
    for row in range(thread * len(logits) // threads, (thread + 1) * len(logits) // threads):
        peak = keep_best(logits[row], forbidden[row % len(forbidden)], values[row], ids[row])
        log_mass = np.log(mass(logits[row], peak))
        for rank in range(values.shape[1]):
            values[row, rank] = values[row, rank] - peak - log_mass


@cpu.jitable
def keep_best(logits, forbidden, values, ids):
    """An insertion sort that skips each stretch with nothing to insert. Returns the top logit."""
    peak = worst = values[-1]
    for start in range(0, len(logits), STRETCH):
        if start + STRETCH <= len(logits):
            better = False
            for i in range(STRETCH):
                better |= logits[np.uint64(start + i)] > worst
            if not better:
                continue
        for i in range(start, min(start + STRETCH, len(logits))):
            if logits[i] > worst:
                peak = max(peak, logits[i])
                if forbidden[i]:
                    continue
                rank = len(values) - 1
                while rank and values[rank - 1] < logits[i]:
                    values[rank], ids[rank] = values[rank - 1], ids[rank - 1]
                    rank -= 1
                values[rank], ids[rank] = logits[i], i
                worst = values[-1]
    return peak


@register_jitable(fastmath={"reassoc", "contract"}, **cpu.OPTIONS)
def mass(logits, peak):
    result = ZERO
    for i in range(len(logits)):
        result += exp(logits[i] - peak)
    return result
