"""Decoding steps as CUDA graphs: a GPU's counterpart of cpu/replay.py.

Shapes that come a second time are captured. From then on their step is one launch, after its inputs
are copied into those of the graph. A network's first replay must match the step as it is written.
"""

import gc
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from mtgraph.graphs.upload import map_tensors, tensors_in

Record = TypeVar("Record")
GRAPH_ROWS = 256  # Up to this many, the launches of a step take longer than its work.
MAX_SHAPES = 64  # A long document leaves many behind that never come again.

logger = logging.getLogger(__name__)
failures: list[str] = []  # After one, this process replays nothing.
_checked: WeakSet[nn.Module] = WeakSet()
# torch frees a dead graph's memory pool only once memory has run out. So the graphs of a stream
# share one, which its first graph keeps alive. Their captures must then share a stream too.
_pools: dict[Any, tuple["torch.cuda.Stream", "torch.cuda.CUDAGraph"]] = {}
_lock = threading.Lock()  # A result lies in that pool, until it is copied.


class GraphReplay:
    """The graphs of one function of a record of tensors. It may be run twice on the same record."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        # For each shape, the first record that had it, and then its graph.
        self.seen: dict[Hashable, Any] = {}

    def __call__(
        self, function: Callable[[Record], Tensor], record: Record, key: Hashable
    ) -> Tensor:
        """key: all that the function depends on, but for the shapes and numbers in the record."""
        inputs = tensors_in(record)
        key = key, *(tensor.shape for tensor in inputs)
        # A deterministic index_put waits for the device, which a capture does not survive.
        if failures or torch.are_deterministic_algorithms_enabled():
            return function(record)
        if key not in self.seen:
            self.seen = {key: record} | (self.seen if len(self.seen) < MAX_SHAPES else {})
            return function(record)
        try:
            with _lock, torch.cuda.device(inputs[0].device):
                if not isinstance(self.seen[key], Graph):
                    self.seen[key] = Graph(function, self.seen[key])
                result = self.seen[key].play(inputs)
            if self.network not in _checked:  # On other numbers than those of the capture.
                torch.testing.assert_close(
                    result, function(record), rtol=1e-2, atol=1e-2, equal_nan=True
                )
                _checked.add(self.network)
            return result
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            failures.append(" ".join(str(error).split())[:300])
            logger.warning(f"A CUDA graph failed ({failures[-1]}). Decoding goes on without them.")
            return function(record)


class Graph:
    """One capture. `torch.cuda.graph` would wait for the device and empty its cache each time."""

    def __init__(self, function: Callable[[Record], Tensor], record: Record) -> None:
        record = map_tensors(record, torch.clone)
        self.inputs, self.graph = tensors_in(record), torch.cuda.CUDAGraph()
        stream, first = _pools.get(torch.cuda.current_stream()) or (torch.cuda.Stream(), None)
        pool = first.pool() if first else None
        with torch.cuda.stream(stream):
            # Other threads, such as the loader's and NCCL's, may go on using CUDA.
            self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            collects = gc.isenabled()
            gc.disable()  # Collecting an old graph would spoil the capture.
            try:
                self.result = function(record)
            finally:
                if collects:
                    gc.enable()
                self.graph.capture_end()
        _pools.setdefault(torch.cuda.current_stream(), (stream, self.graph))

    def play(self, inputs: list[Tensor]) -> Tensor:
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.result.clone()
