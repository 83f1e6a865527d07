"""One copy of the weights, divided by rows among several ranks, on torch's FSDP2.

FSDP gathers a layer from all ranks when it is called, so all must make the same calls. But ranks
have unequal numbers of micro-batches, and their searches differ in length. So they agree on each
pass through a stack, and a rank that has no use for it goes through the layers without computing.
"""

import atexit
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from mtgraph.distributed.all_reduce import GradientBuffer
from mtgraph.distributed.sharding import Sharding
from mtgraph.distributed.world import LINGER_SECONDS, Agreement, World
from mtgraph.errors import UserError
from mtgraph.kernels.cpu import threads
from mtgraph.model.tensor_files import Rows, Weights, replace_tensors, write_shard
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import empty

T = TypeVar("T")
# What a rank wants next: nothing, a round of `run`, or the pass at this number in `Fsdp.passes`.
NOTHING, ROUND = -1, 0


class Root(nn.Module):
    """FSDP gathers the weights outside the layers, such as the tables, for a call of this."""

    def __init__(self, network: Transformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Fsdp(Sharding):
    """The optimizer and the all-reduce between replicas see only plain tensors: the local rows.

    tie: zero, but it depends on each pass of the last `run`, so that backward visits them all.
    """

    def __init__(self, world: World, size: int) -> None:
        super().__init__(world, size)
        self.agreement, self.is_in_pass = Agreement(self.shards), False
        atexit.register(time.sleep, LINGER_SECONDS)  # FSDP holds its group past `World.leave`.

    def place(self, network: Transformer) -> None:
        device, stacks = self.world.device, [network.decoder_layers, network.encoder_layers]
        _check_weights(network)
        mesh = DeviceMesh.from_group(self.shards.tensor_group, device.type)
        self.root = cast(Any, Root(network))
        network.has_fixed_weights, threads.storages_resize = False, True
        units: list[Any] = [*network.encoder_layers, *network.decoder_layers, self.root]
        for unit in units:
            for weight in unit.parameters():
                if weight.is_meta:
                    empty(weight, device)
            fully_shard(unit, mesh=mesh)
            unit.set_gradient_divide_factor(1)  # The loss is divided by the step's tokens.
            unit.set_force_sum_reduction_for_comms(True)
            unit.idle = torch.clone
            register_fsdp_forward_method(unit, "idle")
        self.root.set_reduce_scatter_unused_params(True)
        self.passes = [(stack, has_gradient) for has_gradient in (True, False) for stack in stacks]
        for number, stack in enumerate(stacks):
            stack.register_forward_pre_hook(partial(self._before_pass, number))
            stack.register_forward_hook(self._after_pass)
        with torch.no_grad():
            self.run(lambda: None)  # FSDP settles where the rows lie at its first call.
            self.locals: dict[Any, Any] = {
                weight: nn.Parameter(weight.to_local(), weight.requires_grad)
                for weight in self.root.parameters()
            }

    def local(self, weight: T) -> T:
        return self.locals.get(weight, weight)

    def rows(self, weight: Tensor | None) -> Rows:
        if not isinstance(weight, DTensor):
            return ...
        start = min(self.shards.rank * -(-len(weight) // self.shards.size), len(weight))
        return slice(start, start + len(self.locals[weight]))

    def write(self, path: Path, tensors: Weights, rows: Mapping[str, Rows]) -> dict[str, str]:
        whole = [name for name in sorted(tensors) if rows.get(name, ...) is ...]
        others = {*whole} - {*self.shards.shard(whole)}
        own = {name: tensor for name, tensor in tensors.items() if name not in others}
        mine = write_shard(path, self.shards.rank, own, rows) if self.replicas.is_rank_zero else {}
        sums = {name: total for each in self.world.gather(mine) for name, total in each.items()}
        self.world.on_rank_zero(lambda: replace_tensors(path, {}, list(sums)))
        return sums

    def run(self, work: Callable[[], T]) -> T:
        self.agreement.max([ROUND])
        return self.round(work)

    def round(self, work: Callable[[], T]) -> T:
        results = []

        def gathered() -> Tensor:
            self.tie = torch.zeros((), device=self.world.device, requires_grad=True).clone()
            results.append(work())
            self._wait_for(NOTHING)
            return self.tie

        self.tie = self.root(gathered)
        if not torch.is_grad_enabled():
            self.root.reshard()  # Or the next call would find the weights of this one.
        return results.pop()

    def gradients(self, network: Transformer) -> GradientBuffer:
        return ShardedGradients(network.weights_in_backward_order(), self)

    def norms(self, tensors: list[Tensor]) -> Tensor:
        # Over all ranks, so that the replicas get the very same number.
        return (self.world.sum(super().norms(tensors).square()) / self.replicas.size).sqrt()

    def _before_pass(self, number: int, _stack: nn.Module, inputs: tuple) -> tuple:
        has_gradient = torch.is_grad_enabled()
        self._wait_for(number + 2 * (not has_gradient))
        self.is_in_pass = True
        # FSDP reduces a layer's gradient when that of its input is ready, so it must have one.
        if has_gradient and not inputs[0].requires_grad:
            return inputs[0].detach().requires_grad_(), *inputs[1:]
        return inputs

    def _after_pass(self, _stack: nn.Module, _inputs: Any, states: Tensor) -> None:
        self.is_in_pass = False
        if states.requires_grad:
            self.tie = self.tie + states[:0].sum()

    def _wait_for(self, wish: int) -> None:
        """Go along with the passes of the other ranks, until it is this one's turn."""
        if self.is_in_pass:  # An error was caught halfway, and the others are in some layer.
            raise UserError("Out of memory in decoding. Lower decoding.batch_tokens or its beam.")
        while (turn := int(self.agreement.max([wish])[0])) != wish:
            stack, has_gradient = self.passes[turn]
            with torch.set_grad_enabled(has_gradient):
                states = torch.zeros(1, device=self.world.device, requires_grad=has_gradient)
                for layer in stack:
                    states = layer.idle(states)  # type: ignore[operator]
                self._after_pass(stack, (), states)


class ShardedGradients(GradientBuffer):
    """FSDP adds each micro-batch's gradient, summed over the shards, into the flat buffer."""

    def __init__(self, weights: list[Any], fsdp: Fsdp) -> None:
        super().__init__([fsdp.local(weight) for weight in weights], fsdp.replicas)
        self.fsdp = fsdp
        for weight in filter(lambda weight: weight.requires_grad, weights):
            place = weight.device_mesh, weight.placements
            layout = {"shape": weight.shape, "stride": weight.stride()}
            weight.grad = DTensor.from_local(fsdp.local(weight).grad, *place, **layout)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        (loss + self.fsdp.tie).backward()

    def all_reduce(self) -> None:
        """First go along with the ranks that have more micro-batches."""
        while self.fsdp.agreement.max([NOTHING])[0] == ROUND:
            self.fsdp.round(lambda: None)
            self.fsdp.tie.backward()
        super().all_reduce()


def _check_weights(network: Transformer) -> None:
    """A user's layer may have those that FSDP cannot divide."""
    layers = [*network.encoder_layers, *network.decoder_layers]
    uses = Counter(weight for layer in layers for weight in layer.parameters())
    for name, weight in network.named_parameters():
        if uses[weight] > 1 or not weight.ndim:
            remedy = "Give each layer its own" if weight.ndim else "Give it the shape [1]"
            raise UserError(f"{name} cannot be sharded. {remedy}, or set trainer.sharding=none.")
