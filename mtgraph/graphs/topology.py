"""A graph function with its settings: imported, checked and cached."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache, cachedmethod

from mtgraph.errors import UserError
from mtgraph.graphs import builtin
from mtgraph.graphs.dgl_import import HAS_DGL, WHERE_IT_EXISTS, import_dgl
from mtgraph.graphs.edge_list import EdgeList, InvalidGraphError, read_edges
from mtgraph.graphs.edges import bounds, distance_types, ranges
from mtgraph.graphs.limits import check_edges, check_tokens
from mtgraph.graphs.sequence import DecodingOrder, Graph, live_graph
from mtgraph.targets import Target, locate

BUILT_IN = {name: f"mtgraph.graphs.{name}" for name in ("bpt", "dense", "window", "strided")}
CACHED_EDGES = 20_000_000
TYPE_PROBE_LENGTH = 1024
CHECK_LENGTH = 70
CHECK_STARTS = [(0,), (0, 1, 4, 9, 16, 18, 33, 50, 64)]


class Topology:
    """A rule that gives each sequence its graph: the function that `config` names, with settings.

    is_complete: every token reads every other, so attention needs no list of the edges.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._function = _import_function(config)
        self.target, self.settings = self._function.name, self._function.settings
        self.reads_sentences = "sentence_starts" in self._function.takes
        self.is_complete = self._function.function is builtin.dense
        if self.target in BUILT_IN.values():
            self._function.function = self._function.function.__wrapped__  # type: ignore[attr-defined]
        if HAS_DGL and not self.is_complete:
            import_dgl()  # Here, or its seconds would count as time of the first training step.
        # A graph too large for the cache takes all of it.
        self._cache: LRUCache = LRUCache(CACHED_EDGES, lambda g: min(len(g.types), CACHED_EDGES))
        self._lock = threading.Lock()

    @property
    def config(self) -> dict[str, Any]:
        """With the defaults filled in, so that a stored model does not depend on them."""
        return self._function.config

    @cached_property
    def type_count(self) -> int:
        """What the graphs declare as `type_count`, or else what long sequences are seen to use."""
        if declared := self.build(1, False).type_count:
            return declared
        return 1 + max(
            int(self._live_graph(TYPE_PROBE_LENGTH, causal, starts).types.max())
            for causal in (False, True)
            for starts in {self._relevant(tuple(range(0, TYPE_PROBE_LENGTH, n))) for n in (7, 600)}
        )

    def build(self, length: int, causal: bool, starts: Sequence[int] = (0,)) -> EdgeList:
        """The function's own result, dead spans included."""
        check_tokens(length)
        sentence_starts = list(self._relevant(starts))
        with self._naming_the_graph(length, causal):
            try:
                result = self._function(
                    length=length, causal=causal, sentence_starts=sentence_starts
                )
            except (UserError, MemoryError):
                raise
            except Exception as error:
                raise InvalidGraphError(locate(error)) from None
            return read_edges(result, length)

    def graph(self, length: int, causal: bool, starts: Sequence[int] = (0,)) -> Graph:
        """The graph of `length` tokens whose sentences begin at `starts`."""
        return self._cached_graph(length, causal, self._relevant(starts))

    def decoding_order(
        self, starts: Sequence[int], stop: int, pooled: bool = False
    ) -> DecodingOrder:
        """What the decoder adds from the start of its current sentence up to position `stop`."""
        if self.is_complete:
            return _complete_decoding_order(starts[-1], stop, self.settings["max_distance"])
        # A decoder graph is a prefix of every longer one, so a few lengths serve for all.
        length = stop if self.reads_sentences else 1 << int(stop - 1).bit_length()
        graph = self.graph(length, True, starts)
        return (graph.pooled() if pooled else graph).decoding_order.between(starts[-1], stop)

    def check(self) -> None:
        """Try short sequences, and refuse a topology that could not be trained and decoded."""
        tried = []
        for starts in {self._relevant(starts) for starts in CHECK_STARTS}:
            shorter = None
            for length in range(1, 3 if self.target in BUILT_IN.values() else CHECK_LENGTH):
                begun = [start for start in starts if start < length]
                encoder, decoder = (self._live_graph(length, c, begun) for c in (False, True))
                tried += [(encoder, False), (decoder, True)]
                longer = decoder.decoding_order
                with self._naming_the_graph(length, True):
                    if shorter and not _are_equal(shorter, longer.between(0, length - 1)):
                        raise InvalidGraphError(
                            f"the first {length - 1} tokens read other edges than they did before "
                            "the last one came. A decoder graph may only grow."
                        )
                shorter = longer
        # Last, as counting the types may build a long graph, where a fault is harder to see.
        for graph, causal in tried:
            self._check_types(graph, causal)

    def _relevant(self, starts: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(int, starts)) if self.reads_sentences else (0,)

    def _live_graph(self, length: int, causal: bool, starts: Sequence[int]) -> Graph:
        with self._naming_the_graph(length, causal):
            return live_graph(self.build(length, causal, starts), length, causal)

    @cachedmethod(lambda self: self._cache, lock=lambda self: self._lock)
    def _cached_graph(self, length: int, causal: bool, starts: tuple[int, ...]) -> Graph:
        graph = self._live_graph(length, causal, starts)
        self._check_types(graph, causal)
        return graph

    def _check_types(self, graph: Graph, causal: bool) -> None:
        with self._naming_the_graph(graph.tokens, causal):
            if graph.types.max() >= self.type_count:
                raise InvalidGraphError(
                    f"it uses edge type {graph.types.max()}, but the model has {self.type_count} "
                    "types, numbered from 0. Clip the types, or give a higher `type_count`."
                )

    @contextmanager
    def _naming_the_graph(self, length: int, causal: bool) -> Iterator[None]:
        """Turn a fault into a message that says which graph has it."""
        name = (
            f"The {'decoder' if causal else 'encoder'} graph of {self.target} for {length} tokens"
        )
        try:
            yield
        except InvalidGraphError as error:
            raise UserError(f"{name}: {error}") from None
        except MemoryError:
            raise UserError(f"{name} does not fit in memory. Use shorter sequences.") from None


def _import_function(config: dict[str, Any]) -> Target:
    try:
        return Target("graph", config, ("length", "causal"), optional=("sentence_starts",))
    except UserError as error:
        if isinstance(error.__context__, ImportError) and error.__context__.name == "dgl":
            raise UserError(
                f"graph._target_={config['_target_']} imports dgl, but {WHERE_IT_EXISTS}. Have "
                "the function return the three tensors `sources, destinations, types` instead."
            ) from None
        raise


def _complete_decoding_order(start: int, stop: int, max_distance: int) -> DecodingOrder:
    """The dense graph's positions from `start` to `stop`, without building the others."""
    check_edges((stop - start) * (start + stop + 1) // 2, stop)
    positions = np.arange(start, stop)
    sources = ranges(np.zeros_like(positions), positions + 1)
    types = distance_types(np.repeat(positions, positions + 1) - sources, max_distance)
    return DecodingOrder(np.arange(stop - start + 1), bounds(positions + 1), sources, types, start)


def _are_equal(one: DecodingOrder, other: DecodingOrder) -> bool:
    return all(map(np.array_equal, vars(one).values(), vars(other).values()))
