"""The keys and values that decoding has computed so far. They stay in their slots."""

import torch
from torch import Tensor, nn

from mtgraph.attention import means
from mtgraph.graphs.edges import Edges

KeysValues = tuple[Tensor, ...]  # Two of [slots, heads, head size].


class Cache:
    """The keys and values of every attention in a decoder. A node has the same slot in all.

    new: int64, the slots of the nodes in hand, and after them those of any pooled spans.
    """

    new: Tensor

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stored: dict[nn.Module, KeysValues] = {}

    def extend(
        self, owner: nn.Module, keys: Tensor, values: Tensor, pools: Edges | None
    ) -> KeysValues:
        """Store those of the nodes in hand, then the means of `pools`, and return all."""
        both = self.stored.get(owner) or (keys[:0], values[:0])
        if len(both[0]) < self.capacity:
            both = self.stored[owner] = tuple(_with_room(x, self.capacity) for x in both)
        self.write(both, (keys, values), pools)
        return both

    def write(self, both: KeysValues, new: KeysValues, pools: Edges | None) -> None:
        for stored, rows in zip(both, new, strict=True):
            stored[self.new[: len(rows)]] = rows
            if pools:
                stored[self.new[len(rows) :]] = means(stored, pools)

    def get(self, owner: nn.Module) -> KeysValues | None:
        return self.stored.get(owner)

    def keep(self, owner: nn.Module, *keys_values: Tensor) -> KeysValues:
        """Store the source's, which all steps and all hypotheses share."""
        self.stored[owner] = tuple(_with_room(x, len(x)) for x in keys_values)
        return self.stored[owner]


def _with_room(rows: Tensor, slots: int) -> Tensor:
    """A CPU reads a head at a time, so there a head's rows adjoin."""
    shape, order = (slots, *rows.shape[1:]), (1, 0, 2) if rows.is_cpu else (0, 1, 2)
    room = torch.empty_permuted(shape, order, dtype=rows.dtype, device=rows.device)
    room[: len(rows)] = rows
    return room
