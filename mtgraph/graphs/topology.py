"""A topology function with its settings: imported, checked and cached."""

import inspect
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from mtgraph.errors import UserError, suggest
from mtgraph.graphs import builtin
from mtgraph.graphs.dgl_import import dgl
from mtgraph.graphs.edges import bounds, distance_types, ranges
from mtgraph.graphs.sequence import DecodingOrder, Graph, InvalidGraphError, canonical

BUILT_IN = {name: f"mtgraph.graphs.{name}" for name in ("bpt", "dense", "window", "strided")}
SEQUENCE_ARGUMENTS = ("length", "causal", "sentence_starts")
CACHED_EDGES = 20_000_000
TYPE_PROBE_LENGTH = 1024
CHECK_LENGTH = 70
CHECK_STARTS = [(0,), (0, 1, 4, 9, 16, 18, 33, 50, 64)]


class Topology:
    """`config` names a function under `_target_`; its other keys are that function's settings."""

    def __init__(self, config: dict[str, Any]) -> None:
        if not config.get("_target_"):
            raise UserError("graph._target_ needs a value. Name your function as module.function.")
        self.target = str(config["_target_"])
        self.function = _import_function(self.target)
        parameters = inspect.signature(self.function).parameters
        self.reads_sentences = "sentence_starts" in parameters
        self.settings = _settings(self.target, dict(parameters), config)
        self._cache: OrderedDict[tuple, Graph] = OrderedDict()
        self._cached_edges = 0
        self._lock = threading.Lock()

    @property
    def config(self) -> dict[str, Any]:
        """With the defaults filled in, so that a stored model does not depend on them."""
        return {"_target_": self.target, **self.settings}

    @property
    def is_complete(self) -> bool:
        return self.function is builtin.dense

    @cached_property
    def type_count(self) -> int:
        """What the graphs declare as `type_count`, or else what long sequences are seen to use."""
        if declared := getattr(self.build(1, False), "type_count", None):
            return declared
        return 1 + max(
            int(self._canonical(TYPE_PROBE_LENGTH, causal, starts).types.max())
            for causal in (False, True)
            for starts in {self._relevant(tuple(range(0, TYPE_PROBE_LENGTH, n))) for n in (7, 600)}
        )

    def build(self, length: int, causal: bool, starts: Sequence[int] = (0,)) -> dgl.DGLGraph:
        """The function's own result, dead spans included."""
        sentences = {"sentence_starts": list(starts)} if self.reads_sentences else {}
        try:
            return self.function(length=length, causal=causal, **sentences, **self.settings)
        except UserError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = frames[min(1, len(frames) - 1)]
            problem = f"{own.filename}, line {own.lineno} raised {error!r}."
            raise self._error(length, causal, problem) from error

    def graph(self, length: int, causal: bool, starts: Sequence[int] = (0,)) -> Graph:
        """The graph of `length` tokens whose sentences begin at `starts`."""
        key = (length, causal, self._relevant(starts))
        with self._lock:
            if key not in self._cache:
                self._remember(key, self._canonical(*key))
            self._cache.move_to_end(key)
            return self._cache[key]

    def decoding_order(self, starts: Sequence[int], stop: int) -> DecodingOrder:
        """What the decoder adds from the start of its current sentence up to position `stop`."""
        if self.is_complete:
            return _complete_arrivals(starts[-1], stop, self.settings["max_distance"])
        # A decoder graph is a prefix of every longer one, so a few lengths serve for all.
        length = stop if self.reads_sentences else 1 << int(stop - 1).bit_length()
        return self.graph(length, True, starts).decoding_order.between(starts[-1], stop)

    def check(self) -> None:
        """Try short sequences, and refuse a topology that could not be trained and decoded."""
        for starts in {self._relevant(starts) for starts in CHECK_STARTS}:
            shorter = None
            for length in range(1, 3 if self.target in BUILT_IN.values() else CHECK_LENGTH):
                begun = [start for start in starts if start < length]
                self.graph(length, False, begun)
                longer = self.graph(length, True, begun).decoding_order
                if shorter and not _are_equal(shorter, longer.between(0, length - 1)):
                    raise self._error(
                        length,
                        True,
                        f"the first {length - 1} tokens read other edges than they did before "
                        "the last one came. A decoder graph may only grow.",
                    )
                shorter = longer

    def _relevant(self, starts: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(int, starts)) if self.reads_sentences else (0,)

    def _canonical(self, length: int, causal: bool, starts: Sequence[int]) -> Graph:
        try:
            return canonical(self.build(length, causal, starts), length, causal)
        except InvalidGraphError as error:
            raise self._error(length, causal, str(error)) from None

    def _remember(self, key: tuple, graph: Graph) -> None:
        if graph.types.max() >= self.type_count:
            raise self._error(
                key[0],
                key[1],
                f"it uses edge type {graph.types.max()}, but the model has {self.type_count}. "
                "Clip the types, or set `type_count` on the graph that you return.",
            )
        self._cache[key] = graph
        self._cached_edges += len(graph.types)
        while self._cached_edges > CACHED_EDGES and len(self._cache) > 1:
            self._cached_edges -= len(self._cache.popitem(last=False)[1].types)

    def _error(self, length: int, causal: bool, problem: str) -> UserError:
        side = "decoder" if causal else "encoder"
        return UserError(f"The {side} graph of {self.target} for {length} tokens: {problem}")


def _import_function(target: str) -> Callable[..., dgl.DGLGraph]:
    module, _, name = target.rpartition(".")
    try:
        function = getattr(import_module(module), name)
        inspect.signature(function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"graph._target_={target} cannot be imported ({error}). Name a function as "
            "module.function, with the module in the current folder or on PYTHONPATH."
        ) from None
    return function


def _settings(
    target: str, parameters: dict[str, inspect.Parameter], config: dict[str, Any]
) -> dict[str, Any]:
    if not {"length", "causal"} <= parameters.keys():
        raise UserError(f"graph._target_={target} must take the arguments `length` and `causal`.")
    settings = {
        name: config.get(name, parameter.default)
        for name, parameter in parameters.items()
        if name not in SEQUENCE_ARGUMENTS
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    for key in config.keys() - settings.keys() - {"_target_"}:
        hint = suggest(key, settings) if settings else "It has none."
        raise UserError(f"graph.{key} is not a setting of {target}. {hint}")
    for key, value in settings.items():
        if value is inspect.Parameter.empty:
            raise UserError(f"{target} needs a value for {key}. Add +graph.{key}=VALUE.")
    return settings


def _complete_arrivals(start: int, stop: int, max_distance: int) -> DecodingOrder:
    """The dense graph's part, without the cost of the whole."""
    positions = np.arange(start, stop)
    sources = ranges(np.zeros_like(positions), positions + 1)
    types = distance_types(np.repeat(positions, positions + 1) - sources, max_distance)
    return DecodingOrder(np.arange(stop - start + 1), bounds(positions + 1), sources, types, start)


def _are_equal(one: DecodingOrder, other: DecodingOrder) -> bool:
    return all(map(np.array_equal, vars(one).values(), vars(other).values()))
