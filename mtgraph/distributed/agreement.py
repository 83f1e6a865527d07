"""Numbers that all ranks must hold alike, such as the clock. They never pass through a GPU."""

import torch
import torch.distributed as dist
from torch import Tensor

from mtgraph.distributed.world import World


class Agreement:
    """The maximum over the ranks of a few numbers, taken again and again."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.latest: tuple[Tensor, dist.Work] | None = None

    def max(self, values: list[float], may_lag: bool = False) -> list[float]:
        """With `may_lag`, the result is that of the call before, which has had time to arrive."""
        if self.world.size == 1:
            return values
        tensor, earlier = torch.tensor(values, dtype=torch.float64), self.latest
        transfer = dist.all_reduce(
            tensor, dist.ReduceOp.MAX, group=self.world.message_group, async_op=True
        )
        self.latest = tensor, transfer
        if earlier:
            earlier[1].wait()
            if may_lag:
                return earlier[0].tolist()
        transfer.wait()
        return tensor.tolist()
