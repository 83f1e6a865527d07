"""Where a run's weights lie. Here every rank holds a whole copy; `Fsdp` divides one among them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mtgraph.distributed.all_reduce import GradientBuffer
from mtgraph.distributed.world import World
from mtgraph.model.tensor_files import Rows, Weights, replace_tensors
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import empty

T = TypeVar("T")


class Sharding:
    """All that training does differently with a sharded network. Every rank makes every call.

    shards: the ranks that hold one copy between them. replicas: those that hold the same rows.
    """

    def __init__(self, world: World, size: int = 1) -> None:
        ranks = torch.arange(world.size).view(-1, size)
        self.world = world
        self.shards, self.replicas = world.split(ranks.tolist()), world.split(ranks.T.tolist())

    def place(self, network: Transformer) -> None:
        """Bring it to this rank's device. Weights on the meta device get memory, but no values."""
        for weight in network.parameters():
            if weight.is_meta:
                empty(weight, self.world.device)
        network.to(self.world.device)

    def local(self, weight: T) -> T:
        """What this rank holds of a weight."""
        return weight

    def rows(self, weight: Tensor | None) -> Rows:
        """Which rows that is."""
        return ...

    def load(self, module: nn.Module, weights: Weights) -> None:
        """Read this rank's rows of those weights that are given, a tensor at a time."""
        for name, weight in module.state_dict(keep_vars=True).items():
            if name in weights:
                self.local(weight).detach().copy_(weights[name][self.rows(weight)])

    def write(self, path: Path, tensors: Weights, rows: Mapping[str, Rows]) -> dict[str, str]:
        """Store tensors, of which each rank has the `rows`. Returns the checksums of any shards."""
        self.world.on_rank_zero(lambda: replace_tensors(path, tensors, []))
        return {}

    def run(self, work: Callable[[], T]) -> T:
        """Work that uses the network, and no collective. It may differ from rank to rank."""
        return work()

    def gradients(self, network: Transformer) -> GradientBuffer:
        return GradientBuffer(network.weights_in_backward_order(), self.replicas)

    def norms(self, tensors: list[Tensor]) -> Tensor:
        """Of each whole tensor, given this rank's rows: [tensors]."""
        return torch.stack(torch._foreach_norm(tensors))
