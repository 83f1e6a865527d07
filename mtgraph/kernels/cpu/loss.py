"""The label-smoothed loss of rows of logits, which are overwritten by their own gradient."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.simd import exp


def loss_and_gradient(
    logits: Tensor, labels: Tensor, others: float, surplus: float
) -> tuple[Tensor, Tensor]:
    """The sums of -log p over the labels and over all entries, and the gradient of the logits.

    logits: float32 [rows, vocabulary]. The target gives `others` to every entry, and `surplus`
    more to the label.
    """
    sums = torch.empty(len(logits), 2)
    arrays = (tensor.numpy() for tensor in (logits, logits.amax(1), labels.contiguous(), sums))
    weights = np.float32(others), np.float32(surplus)
    cpu.run(_rows_to_gradients, cpu.thread_count(logits.numel()), 1, *arrays, *weights)
    return sums.sum(0), logits


@register_jitable(fastmath={"reassoc", "contract"}, **cpu.OPTIONS)
def _rows_to_gradients(
    thread: int,
    threads: int,
    _vector: Any,
    logits: np.ndarray,
    maxima: np.ndarray,
    labels: np.ndarray,
    sums: np.ndarray,
    others: np.float32,
    surplus: np.float32,
) -> None:
    for index in range(len(logits) * thread // threads, len(logits) * (thread + 1) // threads):
        row, highest = logits[index], maxima[index]
        of_label = row[labels[index]] - highest
        of_all = mass = np.float32(0)
        for entry in range(len(row)):
            shifted = row[entry] - highest
            weight = exp(shifted)
            row[entry] = weight
            of_all += shifted
            mass += weight
        sums[index, 0] = np.log(mass) - of_label
        sums[index, 1] = np.log(mass) * len(row) - of_all
        scale = np.float32(1) / mass
        for entry in range(len(row)):
            row[entry] = row[entry] * scale - others
        row[labels[index]] -= surplus
