"""Dropout masks as a hash of a seed and a counter, so that a mask need never be stored."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Integers = TypeVar("Integers", int, Tensor)


class DropoutMask(NamedTuple):
    """A dropout mask in three numbers.

    Element i is multiplied by `scale` if scramble(i, seed) >= threshold, and else dropped.
    """

    seed: int = 0
    threshold: int = 0
    scale: float = 1.0

    @classmethod
    def draw(cls, rate: float) -> "DropoutMask":
        if not 0 <= rate < 1:
            raise ValueError(f"A dropout rate is at least 0 and below 1, not {rate}.")
        if rate == 0:
            return cls()
        # From the host's generator, so that a device never has to be waited for.
        seed = int(torch.randint(2**31, (), device="cpu"))
        return cls(seed, int(rate * 2**31), 1 / (1 - rate))

    def apply(self, weights: Tensor) -> Tensor:
        """Drop some of the weights [E, H]. The counter runs over a head's edges, then the next."""
        if not self.threshold:
            return weights
        counters = torch.arange(weights.numel(), device=weights.device)
        kept = scramble(counters, self.seed) >= self.threshold
        return weights * kept.view(weights.shape[::-1]).T * self.scale


def scramble(counter: Integers, seed: Integers | int) -> Integers:
    """31 random bits, by two rounds of xorshift and multiply with hash-prospector's constants.

    The seed enters twice, or the masks of two seeds would be shifted copies of one another.
    """
    x = (counter + seed) & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x21F0AAAD ^ seed * 0x2C1B3C6D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return (x ^ (x >> 15)) >> 1
