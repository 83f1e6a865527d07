"""The keys and values that decoding has computed so far. They are appended, and never moved."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mtgraph.attention import means
from mtgraph.graphs.edges import Edges


class Cache:
    """The keys and values of every attention in a decoder. A node has the same slot in all."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.start = self.used = 0  # The slots of the nodes in hand. Those after them are free.
        self.tensors: dict[nn.Module, Tensor] = {}

    def reserve(self, count: int) -> None:
        """Give the next nodes their slots."""
        self.start, self.used = self.used, self.used + count
        if self.used > self.capacity:
            self.capacity = 2 * self.used

    def extend(self, attention: nn.Module, new: Tensor, pools: Edges | None) -> Tensor:
        """Store `new` and the means of `pools`, and return all: [slots, 2, heads, head size]."""
        stored = self.tensors.get(attention)
        if stored is None or len(stored) < self.capacity:
            stored, old = _empty_like(new, self.capacity), stored
            if old is not None:
                stored[: self.start] = old[: self.start]
            self.tensors[attention] = stored
        stop = self.start + len(new)
        stored[self.start : stop] = new
        if pools:
            stored[stop : self.used] = means(stored, pools)
        return stored

    def source(self, attention: nn.Module, project: Callable[[], Tensor]) -> Tensor:
        """The source's keys and values, which all steps and all hypotheses share."""
        if attention not in self.tensors:
            new = project()
            self.tensors[attention] = _empty_like(new, len(new)).copy_(new)
        return self.tensors[attention]


def _empty_like(new: Tensor, rows: int) -> Tensor:
    """[rows, 2, heads, head size]. A CPU reads a head at a time, so there its rows adjoin."""
    order = (1, 2, 0, 3) if new.is_cpu else (0, 1, 2, 3)
    return torch.empty_permuted((rows, *new.shape[1:]), order, dtype=new.dtype, device=new.device)
