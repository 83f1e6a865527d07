"""The rule that gives each sequence its graph: imported, checked and cached."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from cachetools import LRUCache, cachedmethod

from mtgraph.config.model import COMPLETE
from mtgraph.data.annotations import Annotation, token_arcs
from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import HAS_DGL, import_dgl
from mtgraph.graphs.edge_list import EdgeList, InvalidGraphError
from mtgraph.graphs.edges import bounds, distance_types, ranges
from mtgraph.graphs.limits import MAX_TYPES, check_edges, check_settings, check_tokens
from mtgraph.graphs.parts import BUILT_IN, UNION, Part, name_of, part_configs, union, union_config
from mtgraph.graphs.routes import SPAN, Routing
from mtgraph.graphs.sequence import DecodingOrder, Graph, live_graph
from mtgraph.graphs.text import SourceText, made_up_text
from mtgraph.graphs.words import Lexicon
from mtgraph.targets import Target
from mtgraph.tokenizers.protocol import Tokenizer

__all__ = ["BUILT_IN", "Topology"]

CACHED_EDGES = 20_000_000
TYPE_PROBE_LENGTH = 1024
LEAST_TEXT_TYPES = 32  # Real text may bring out types that the made-up one does not.
CHECK_LENGTH = 70
CHECK_STARTS = [(0,), (0, 1, 4, 9, 16, 18, 33, 50, 64)]


class Topology:
    """A rule that gives each sequence its graph: a function with its settings, or a union of such.

    tokenizer: the source's. Only a graph that reads pieces or words needs it.
    is_complete: every token may read every other, so attention needs no list of the edges.
    routing: with `routed`, how it chooses among those.
    Nothing that depends on the text is ever cached.
    """

    def __init__(self, config: Mapping[str, Any], tokenizer: Tokenizer | None = None) -> None:
        self.parts = [Part(key, own) for key, own in part_configs(config).items()]
        self.target, self.is_union = str(config["_target_"]), config["_target_"] == UNION
        first = self.parts[0].function
        self.settings = {} if self.is_union else first.settings
        self.is_complete = self.target in COMPLETE
        self.routing = _routing(self.settings) if self.target == BUILT_IN["routed"] else None
        self.reads_sentences = any("sentence_starts" in p.function.takes for p in self.parts)
        reads = {name for part in self.parts for name in part.reads}
        self.reads_text, self.reads_annotations = bool(reads), "annotations" in reads
        self.reads_words = bool(reads & {"pieces", "word_starts"})
        # Whether the encoder's graph must be built for each sequence. Links alone need not.
        self.varies_with_text = any(part.arguments for part in self.parts)
        self.lexicon = Lexicon.of(tokenizer) if tokenizer and self.reads_words else None
        if HAS_DGL and not self.is_complete:
            import_dgl()  # Here, or its seconds would count as time of the first training step.
        # A graph too large for the cache takes all of it.
        self._cache: LRUCache = LRUCache(CACHED_EDGES, lambda g: min(len(g.types), CACHED_EDGES))
        self._part_cache: LRUCache = LRUCache(
            CACHED_EDGES, lambda g: min(g.num_edges() + 1, CACHED_EDGES)
        )
        self._lock = threading.Lock()

    @property
    def config(self) -> dict[str, Any]:
        """With the defaults filled in, so that a stored model does not depend on them."""
        return union_config(self.parts) if self.is_union else self.parts[0].function.config

    @property
    def type_count(self) -> int:
        return self.type_bounds[-1]

    def types_shared_with(self, config: Mapping[str, Any]) -> int:
        """How many of the first types mean the same in the graph of another stored `config`."""
        both = [list(part_configs(each).values()) for each in (self.config, config)]
        own, others = json.loads(json.dumps(both))  # As they are stored, with lists for tuples.
        same = [one == other for one, other in zip(own, others, strict=False)]
        return self.type_bounds[[*same, False].index(False)]

    def read(
        self,
        ids: np.ndarray,
        sequence_bounds: np.ndarray,
        sentences: np.ndarray,
        annotations: Sequence[Sequence[Annotation] | None] | None,
    ) -> SourceText:
        """The encoder's input with all that this graph reads of it. See `SourceText`."""
        assert self.lexicon or not self.reads_words, "This Topology needs the source's tokenizer."
        arcs = None
        if self.reads_annotations:
            windows = [window for window in annotations or [] if window is not None]
            if len(windows) != len(sequence_bounds) - 1:
                raise UserError(
                    f"The graph {name_of(self.config)} reads annotations, and this text has none. "
                    "Give the source as a CoNLL-U file, or train with dataset.parser."
                )
            arcs = token_arcs(windows, sentences[:, 0])
        return SourceText(ids, sequence_bounds, sentences, self.lexicon, arcs)

    def build(
        self,
        length: int,
        causal: bool,
        starts: Sequence[int] = (0,),
        text: SourceText | None = None,
    ) -> EdgeList:
        """All edges of one sequence, dead spans included. Without `text`, of a made-up one."""
        check_tokens(length)
        text = None if causal or not self.reads_text else text or made_up_text(length, starts)
        return self._join(length, causal, starts, text)

    def graph(
        self,
        length: int,
        causal: bool,
        starts: Sequence[int] = (0,),
        text: SourceText | None = None,
    ) -> Graph:
        """What `build` gives for `length` tokens whose sentences begin at `starts`, checked."""
        if causal or not self.reads_text:
            return self._cached_graph(length, causal, self._relevant(starts))
        return self._checked(self.build(length, causal, starts, text), length, causal)

    def batch_graphs(
        self, sentence_lengths: Sequence[Sequence[int]], causal: bool, text: SourceText | None
    ) -> list[Graph]:
        """The graph of each sequence of `text`, but for the `links`."""
        assert text or causal or not self.reads_text, "This graph needs the text."
        graphs = []
        for sequence, sentences in enumerate(sentence_lengths):
            *starts, length = accumulate(sentences, initial=0)
            if self.varies_with_text and not causal:
                edges = self._join(length, causal, starts, text, sequence)
                graphs.append(self._checked(edges, length, causal))
            else:
                graphs.append(self._cached_graph(length, causal, self._relevant(starts)))
        return graphs

    def links(self, text: SourceText) -> np.ndarray | None:
        """The edges between tokens that built-in graphs find in `text`, as `Part.links`."""
        found = [
            links + [[0], [0], [first_type]]  # noqa: RUF005 (this is an array)
            for part, first_type in zip(self.parts, self.type_bounds, strict=False)
            if (links := part.links(text)) is not None
        ]
        return np.concatenate(found, axis=1, dtype=np.int32) if found else None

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
        tried, is_built_in = [], all(part.is_built_in for part in self.parts)
        for starts in {self._relevant(starts) for starts in CHECK_STARTS}:
            shorter = None
            for length in range(1, 3 if is_built_in else CHECK_LENGTH):
                begun = [start for start in starts if start < length]
                encoder, decoder = (
                    self._live(self.build(length, c, begun), length, c) for c in (False, True)
                )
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

    @cached_property
    def type_bounds(self) -> list[int]:
        """The first type of each part, and the number of all."""
        type_bounds = [0, *accumulate(map(self._count_types, self.parts))]
        if type_bounds[-1] > MAX_TYPES:
            raise UserError(f"The union has over {MAX_TYPES:,} edge types. Use graphs with fewer.")
        return type_bounds

    def _count_types(self, part: Part) -> int:
        """What its graphs declare as `type_count`, or else what long sequences are seen to use."""

        def build(length: int, causal: bool, starts: Sequence[int]) -> EdgeList:
            text = made_up_text(length, starts) if part.arguments and not causal else None
            return self._build_part(part, length, causal, starts, text)

        if declared := build(1, False, (0,)).type_count:
            return declared
        length, highest = TYPE_PROBE_LENGTH, 0
        for starts in {self._relevant(range(0, length, n)) for n in (7, 600)}:
            for causal in False, True:
                edges = build(length, causal, starts)
                types = edges.edata["type"].numpy()
                if not self.is_union:  # A part need not be a whole graph.
                    types = self._live(edges, length, causal).types
                highest = max(highest, int(types.max(initial=0)))
        return max(highest + 1, LEAST_TEXT_TYPES if part.arguments else 1)

    def _relevant(self, starts: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(int, starts)) if self.reads_sentences else (0,)

    def _join(
        self,
        length: int,
        causal: bool,
        starts: Sequence[int],
        text: SourceText | None = None,
        sequence: int | None = None,
    ) -> EdgeList:
        """The edges of all parts, as `Part.build` gives them."""
        check_tokens(length)
        starts = self._relevant(starts)
        if not self.is_union:
            return self._build_part(self.parts[0], length, causal, starts, text, sequence)
        graphs = []
        for part, count in zip(self.parts, np.diff(self.type_bounds).tolist(), strict=True):
            if sequence is not None and part.is_built_in:
                graphs.append(self._cached_part(part, length))
            else:
                graphs.append(self._build_part(part, length, causal, starts, text, sequence))
            with self._naming_the_graph(length, causal, part):
                _check_types(graphs[-1].edata["type"].numpy(), count)
        return union(graphs, length, self.type_bounds)

    def _build_part(self, part: Part, length: int, causal: bool, *more: Any) -> EdgeList:
        with self._naming_the_graph(length, causal, part):
            return part.build(length, causal, *more)

    @cachedmethod(lambda self: self._part_cache, lock=lambda self: self._lock)
    def _cached_part(self, part: Part, length: int) -> EdgeList:
        """A built-in part of an encoder graph, in a union whose other parts vary with the text."""
        return self._build_part(part, length, False, (0,))

    @cachedmethod(lambda self: self._cache, lock=lambda self: self._lock)
    def _cached_graph(self, length: int, causal: bool, starts: tuple[int, ...]) -> Graph:
        return self._checked(self._join(length, causal, starts), length, causal)

    def _live(self, edges: EdgeList, length: int, causal: bool) -> Graph:
        with self._naming_the_graph(length, causal):
            return live_graph(edges, length, causal)

    def _checked(self, edges: EdgeList, length: int, causal: bool) -> Graph:
        graph = self._live(edges, length, causal)
        self._check_types(graph, causal)
        return graph

    def _check_types(self, graph: Graph, causal: bool) -> None:
        with self._naming_the_graph(graph.tokens, causal):
            _check_types(graph.types, self.type_count)

    @contextmanager
    def _naming_the_graph(
        self, length: int, causal: bool, part: Part | None = None
    ) -> Iterator[None]:
        """Turn a fault into a message that says which graph has it."""
        try:
            yield
        except (InvalidGraphError, MemoryError) as error:
            whole = name_of(self.config) if self.is_union else self.target
            owner, side = part.function.name if part else whole, "decoder" if causal else "encoder"
            name = f"The {side} graph of {owner} for {length} tokens"
            if isinstance(error, MemoryError):
                raise UserError(f"{name} does not fit in memory. Use shorter sequences.") from None
            raise UserError(f"{name}: {error}") from None


def _routing(settings: dict[str, Any]) -> Routing:
    """The router's defaults are filled in, as those of a graph are."""
    check_settings(**{key: settings[key] for key in ("near", "budget", "max_distance")})
    router = settings["router"]
    if router is not None:
        if not isinstance(router, Mapping):
            raise UserError(f"graph.router={router} is not possible. Set graph.router._target_.")
        router = Target(
            "graph.router", router, ("queries", "keys", "allowed", "count"), ["spreads"]
        )
        settings["router"] = router.config
    return Routing(
        settings["near"], -(-settings["budget"] // SPAN), settings["max_distance"], router
    )


def _check_types(types: np.ndarray, count: int) -> None:
    if types.max(initial=0) >= count:
        raise InvalidGraphError(
            f"it uses edge type {types.max()}, but the model has {count} types, numbered from 0. "
            "Clip the types, or give a higher `type_count`."
        )


def _complete_decoding_order(start: int, stop: int, max_distance: int) -> DecodingOrder:
    """The dense graph's positions from `start` to `stop`, without building the others."""
    check_edges((stop - start) * (start + stop + 1) // 2, stop)
    positions = np.arange(start, stop)
    sources = ranges(np.zeros_like(positions), positions + 1)
    types = distance_types(np.repeat(positions, positions + 1) - sources, max_distance)
    return DecodingOrder(np.arange(stop - start + 1), bounds(positions + 1), sources, types, start)


def _are_equal(one: DecodingOrder, other: DecodingOrder) -> bool:
    return all(map(np.array_equal, vars(one).values(), vars(other).values()))
