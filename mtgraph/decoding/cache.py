"""The keys and values that decoding has computed so far. They are appended, and never moved."""

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.edges import Edges
from mtgraph.kernels.cpu.attention import append


class KVCache:
    """The keys and values of one self-attention. Slots from `used` on are free."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.slots = torch.empty(0)

    def __call__(self, keys_values: Tensor) -> Tensor:
        """Append [nodes, 2, heads, head size], and return all that is stored."""
        start = self._take(len(keys_values), keys_values)
        self.slots[start : self.used] = keys_values
        return self.slots[: self.used]

    def extend(self, keys_values: np.ndarray, pools: Edges | None) -> np.ndarray:
        """The same for an array, followed by the means of `pools`."""
        spans = len(pools.offsets) - 1 if pools else 0
        start = self._take(len(keys_values) + spans, torch.from_numpy(keys_values))
        stored = self.slots.numpy()[: self.used]
        append(stored, start, keys_values, pools)
        return stored

    def _take(self, count: int, like: Tensor) -> int:
        """The first of `count` more slots."""
        start, self.used = self.used, self.used + count
        if self.used > len(self.slots):
            grown = empty_by_head(like, max(self.capacity, 2 * self.used))
            if start:
                grown[:start] = self.slots[:start]
            self.slots = grown
        return start


def empty_by_head(like: Tensor, rows: int) -> Tensor:
    """[rows, 2, heads, head size]. The CPU kernel reads a head at a time, so its rows adjoin."""
    order = (1, 2, 0, 3) if like.is_cpu else (0, 1, 2, 3)
    return torch.empty_permuted(
        (rows, *like.shape[1:]), order, dtype=like.dtype, device=like.device
    )
