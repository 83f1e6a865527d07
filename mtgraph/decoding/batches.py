"""Token-budget batches of similar lengths, so that a batch's sentences finish together."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from mtgraph.data.sampler import budget_cuts

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    costs: Sequence[int],
    budget: int,
) -> list[Result]:
    """Each item's result, in the items' order."""
    results: dict[int, Result] = {}
    for batch in cost_batches(costs, budget):
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]


def cost_batches(costs: Sequence[int], budget: int) -> list[list[int]]:
    """The indices of each batch. The costliest go first, to fail early."""
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    cuts = budget_cuts([costs[index] for index in order], budget)
    return [order[start:stop] for start, stop in pairwise(cuts)]
