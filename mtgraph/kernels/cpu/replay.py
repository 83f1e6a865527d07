"""Runs a function again without its Python, as a CUDA graph does on a GPU.

A decoding step of a few rows spends more time in modules and checks than in arithmetic. So one step
is recorded as the list of the torch operations and kernels that it ran, each with its own tensors.
The next steps copy their inputs into those tensors and go through the list. That serves any layer.
One whose Python depends on its numbers is noticed, and runs as it is written.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mtgraph.graphs.upload import map_tensors, tensors_in
from mtgraph.kernels.cpu import threads as cpu

Record = TypeVar("Record")
# These tell Python nothing that could differ from step to step. Only our kernels read `shared`.
HARMLESS = {"__get__", "__len__", "size", "stride", "dim", "numel", "is_contiguous", "shared"}
HARMLESS |= {"is_floating_point", "_set_grad_enabled", "empty", "empty_like", "new_empty"}
# These can write their result in place, which spares a copy.
WRITERS: dict[str, Callable[..., Any]] = {"add": torch.add, "mul": torch.mul}


class OtherShapeError(Exception):
    """The shape of an operation's result depends on the numbers."""


class Replay:
    """The tapes of one function of a record of tensors. A result is good until the next call."""

    def __init__(self) -> None:
        self.is_possible = True
        self.tapes: dict[Hashable, Tape | None] = {}

    def __call__(
        self, function: Callable[[Record], Tensor], record: Record, key: Hashable
    ) -> Tensor:
        """key: all that the function depends on, but for the shapes and numbers in the record."""
        inputs = tensors_in(record)
        key = key, *(tensor.shape for tensor in inputs)
        if not self.is_possible or key not in self.tapes:  # Shapes may never come again.
            self.tapes[key] = None
            return function(record)
        if (tape := self.tapes[key]) is None:
            record = map_tensors(record, torch.clone)
            with Tape(tensors_in(record)) as tape:
                tape.result = function(record)
            self.tapes[key], self.is_possible = tape, tape.is_whole
            return tape.result
        try:
            return tape.play(inputs)
        except OtherShapeError:
            self.is_possible = False
            return function(record)


class Tape(TorchFunctionMode):
    """A context that writes down what is computed. Views need no entry, as their memory stays."""

    result: Tensor

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.is_whole = inputs, True
        self.entries: list[Callable[[], object]] = []

    def play(self, inputs: list[Tensor]) -> Tensor:
        torch._foreach_copy_(self.inputs, inputs)
        with cpu.lock:
            for entry in self.entries:
                entry()
        return self.result

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in HARMLESS:
            return function(*args, **kwargs or {})
        call = partial(function, *args, **kwargs or {})
        if function is cpu.run:
            call()
            self.entries.append(cpu.again(*args))
            return None
        given = list(_tensors([*args, *call.keywords.values()]))
        counted = [t for t in given if not t.is_inference()]  # Weights loaded so have no version.
        versions = [tensor._version for tensor in counted]
        results = list(_tensors([result := call()]))
        if versions != [tensor._version for tensor in counted]:
            self.entries.append(call)
        elif not results:  # Python has read a number.
            self.is_whole = False
        elif _memory(results[0]) not in map(_memory, given):
            writer = WRITERS.get(function.__name__) if not call.keywords else None
            self.entries.append(
                partial(writer, *args, out=result) if writer else partial(_fill, call, results)
            )
        elif len(given) > 1 and not function.__name__.endswith("_as"):  # A view chosen by numbers.
            self.is_whole = False
        return result


def _fill(call: Callable[[], Any], results: list[Tensor]) -> None:
    new = call()
    for result, tensor in zip(results, [new] if isinstance(new, Tensor) else new, strict=True):
        if result.shape != tensor.shape:
            raise OtherShapeError
        result.copy_(tensor)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, slice):
            yield from _tensors([value.start, value.stop])


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
