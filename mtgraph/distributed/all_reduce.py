"""Gradients in one flat buffer, summed over the ranks while the last backward pass runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist
from torch import Tensor, nn

from mtgraph.distributed.world import World

BUCKET_BYTES = 25 * 2**20
# A small model still needs several buckets, or there is nothing to overlap.
MIN_BUCKETS = 4


@dataclass
class Bucket:
    """A stretch of the flat buffer that is sent as one. `awaited` counts its missing gradients."""

    weights: list[nn.Parameter]
    gradients: Tensor
    awaited: int = 0


class GradientBuffer:
    """The `.grad`s of a network's trained weights, as views of one flat tensor.

    A step is `zero`, some `backward`s and one `all_reduce`. Each loss comes divided by the tokens
    of the whole step, so the sum over micro-batches and ranks is the average gradient.

    Every rank sends every bucket once a step and in the same order, whatever it has computed, so
    an empty shard or an unused weight cannot leave the others waiting. That order is the one of
    `weights`, so a late gradient early in that list holds up all after it.
    """

    def __init__(self, weights: list[nn.Parameter], world: World) -> None:
        weights = [weight for weight in weights if weight.requires_grad]
        self.world = world
        self.flat = weights[0].new_zeros(sum(weight.numel() for weight in weights))
        for weight, view in zip(weights, self._views([[w] for w in weights]), strict=True):
            weight.grad = view.view_as(weight)
        groups = list(_groups(weights, min(BUCKET_BYTES, self.flat.nbytes // MIN_BUCKETS)))
        self.buckets = [Bucket(*pair) for pair in zip(groups, self._views(groups), strict=True)]
        self.transfers: list[dist.Work] = []
        self.sending = False
        for bucket in self.buckets if world.size > 1 else []:
            for weight in bucket.weights:
                weight.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def zero(self) -> None:
        """Start a step, or start it again after memory ran out.

        In that case the buckets that were already sent are kept, since they were complete.
        """
        for bucket in self._unsent():
            bucket.gradients.zero_()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.sending = is_last
        for bucket in self.buckets:
            bucket.awaited = len(bucket.weights)
        if not self.transfers:
            loss.backward()
        elif unsent := [weight for bucket in self._unsent() for weight in bucket.weights]:
            loss.backward(inputs=unsent)  # A second try, after memory ran out.

    def all_reduce(self) -> None:
        """Send what the backward pass has not sent yet, and wait for all the sums."""
        if self.world.size > 1:
            self.transfers += [self.world.start_sum(b.gradients) for b in self._unsent()]
        for transfer in self.transfers:
            transfer.wait()
        self.transfers = []

    def parts(self) -> list[Tensor]:
        return [w.grad for b in self.buckets for w in b.weights if w.grad is not None]

    def _arrived(self, bucket: Bucket, _weight: Tensor) -> None:
        bucket.awaited -= 1
        while self.sending and (unsent := self._unsent()) and unsent[0].awaited == 0:
            self.transfers.append(self.world.start_sum(unsent[0].gradients))

    def _unsent(self) -> list[Bucket]:
        return self.buckets[len(self.transfers) :]

    def _views(self, groups: list[list[nn.Parameter]]) -> Iterable[Tensor]:
        return self.flat.split([sum(weight.numel() for weight in group) for group in groups])


def _groups(weights: list[nn.Parameter], limit: int) -> Iterator[list[nn.Parameter]]:
    """Runs of up to `limit` bytes; a larger weight stands alone."""
    group: list[nn.Parameter] = []
    for weight in weights:
        if group and sum(member.nbytes for member in group) + weight.nbytes > limit:
            yield group
            group = []
        group.append(weight)
    yield group
