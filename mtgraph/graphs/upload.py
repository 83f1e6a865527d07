"""Moves all tensors of a batch to a GPU in one copy, which the host does not wait for.

A record is any nest of dataclasses, tuples, lists and dicts. What a dataclass has cached on itself
goes with it, and what two parts share stays shared. NumPy arrays stay on the host.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record")
# Triton compiles a kernel again for a pointer that is not a multiple of this.
ALIGNMENT = 16


class Movable:
    """A record that can go to a device."""

    def to(self: Record, device: torch.device) -> Record:
        if torch.device(device).type == "cuda":
            return upload(self, torch.device(device))
        return _rebuilt(self, lambda tensor: tensor.to(device), torch.device(device), {})


def upload(record: Record, device: torch.device) -> Record:
    """A record from the host, on the device."""
    return record if device.type == "cpu" else PinnedBatch(record, device).upload()


def map_tensors(record: Record, change: Callable[[Tensor], Tensor]) -> Record:
    return _rebuilt(record, change, torch.device("cpu"), {})


def tensors_in(record: object) -> list[Tensor]:
    """Each once, in an order that the record's form fixes."""
    found, waiting = {}, [record]
    for value in waiting:
        if isinstance(value, Tensor):
            found[id(value)] = value
        elif isinstance(value, dict | tuple | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dataclass_fields__"):
            waiting += vars(value).values()
    return list(found.values())


class PinnedBatch(Generic[Record]):
    """A record whose tensors lie side by side in pinned memory. Any thread may pack one."""

    def __init__(self, record: Record, device: torch.device) -> None:
        self.record, self.device = record, device
        self.places: dict[int, slice] = {}
        if device.type != "cuda":
            return
        tensors, size = [tensor for tensor in tensors_in(record) if tensor.is_cpu], 0
        for tensor in tensors:
            self.places[id(tensor)] = slice(size, size + tensor.nbytes)
            size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        with torch.cuda.device(device):  # A new thread starts on the first GPU.
            self.content = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        for tensor in tensors:
            # By NumPy, as torch would start a team of threads for a large one.
            self._part(self.content, tensor).numpy()[...] = tensor.numpy()

    def upload(self) -> Record:
        """The record on the device."""
        if self.device.type == "cpu":
            return self.record
        content = self.content.to(self.device, non_blocking=True) if self.places else None

        def move(tensor: Tensor) -> Tensor:
            if content is None or id(tensor) not in self.places:
                return tensor.to(self.device)
            return self._part(content, tensor)

        return _rebuilt(self.record, move, self.device, {})

    def _part(self, content: Tensor, tensor: Tensor) -> Tensor:
        return content[self.places[id(tensor)]].view(tensor.dtype).view(tensor.shape)


def _rebuilt(
    value: Any, move: Callable[[Tensor], Any], device: torch.device, done: dict[int, Any]
) -> Any:
    """done: the copies made so far, by the `id` of their originals."""

    def again(part: Any) -> Any:
        return _rebuilt(part, move, device, done)

    if id(value) in done:
        return done[id(value)]
    if isinstance(value, Tensor):
        result = move(value)
    elif isinstance(value, torch.device):
        result = device
    elif isinstance(value, dict):
        result = {key: again(part) for key, part in value.items()}
    elif isinstance(value, tuple | list):
        result = getattr(type(value), "_make", type(value))(map(again, value))
    elif is_dataclass(value) and not isinstance(value, type):
        result = done[id(value)] = copy(value)
        vars(result).update({name: again(part) for name, part in vars(value).items()})
    else:
        return value
    done[id(value)] = result
    return result
