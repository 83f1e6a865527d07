"""The log-softmax of rows of logits, which are overwritten by a gradient."""

# mypy: allow-untyped-defs
import numpy as np
import torch
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.rms_norm import vectorised
from mtgraph.kernels.cpu.simd import exp


def softmax(logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """As `Head.softmax`. logits: float32 [rows, vocabulary]. weights: [rows, 2]."""
    log_probs = torch.empty(len(logits), 3)
    weights = log_probs[:0] if weights is None else weights.float().contiguous()
    tensors = logits, logits.amax(1), labels.contiguous(), weights, log_probs
    cpu.run(_softmax, cpu.thread_count(logits.numel()), 1, *(x.numpy() for x in tensors))
    return log_probs, logits


@vectorised
def _softmax(thread, threads, _, logits, maxima, labels, weights, log_probs):
    for i in range(len(logits) * thread // threads, len(logits) * (thread + 1) // threads):
        row, highest = logits[i], maxima[i]
        of_label = row[labels[i]] - highest
        of_all = mass = np.float32(0)
        for entry in range(len(row)):
            shifted = row[entry] - highest
            row[entry] = weight = exp(shifted)
            of_all += shifted
            mass += weight
        log_probs[i, 2] = best = -np.log(mass)
        log_probs[i, 0], log_probs[i, 1] = of_label + best, of_all + best * len(row)
        if len(weights):
            of_each = weights[i, 1]
            scale = -(weights[i, 0] + np.float32(len(row)) * of_each) / mass
            for entry in range(len(row)):
                row[entry] = row[entry] * scale + of_each
            row[labels[i]] += weights[i, 0]
