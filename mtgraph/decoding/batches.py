"""Token-budget batches of similar lengths, so that a batch's sentences finish together."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    costs: Sequence[int],
    budget: int,
) -> list[Result]:
    """Each item's result, in the items' order. The costliest go first, to fail early."""
    batches: list[list[int]] = []
    room = -1
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        if costs[index] > room:
            batches.append([])
            room = budget
        batches[-1].append(index)
        room -= costs[index]
    results: dict[int, Result] = {}
    for batch in batches:
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]
