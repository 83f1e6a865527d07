"""Where a model's attention goes as it reads the references: by layer, edge type and distance."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from mtgraph.analysis.breakdown import label
from mtgraph.attention import edge_weights, routed
from mtgraph.attention.routing import choose
from mtgraph.attention.scatter import rescaled
from mtgraph.errors import UserError
from mtgraph.evaluation.cxmi import log_probs
from mtgraph.evaluation.edge_types import Site, sites
from mtgraph.evaluation.test_sets import TestSet
from mtgraph.graphs.edges import Blocks, Edges, bounds, int32, ranges
from mtgraph.graphs.routes import NEAR, NEAR_STOP, SPAN, Routes
from mtgraph.graphs.sequence import Graph
from mtgraph.model.batch import Batch, Side
from mtgraph.model.layers import Attention
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation.translator import Translator

# Of a window. Listing every weight of a long one would take many times as long as scoring it.
MOST_QUERIES = 512
# Each bucket's least distance to the left. Keys to the right are "later".
TOKENS, SENTENCES = (0, 1, 4, 16, 64, 256, 1024, 4096), (0, 1, 2, 3, 5, 9, 17, 65)
TITLES = {"edge_type": "edge type", "tokens": "tokens back", "sentences": "sentences back"}


class Weights(NamedTuple):
    """Some of an attention's edges, and the mean of its heads' weights on each. All are [edges]."""

    queries: np.ndarray
    sources: np.ndarray
    types: np.ndarray
    weights: np.ndarray


def attention_mass(translator: Translator, test: TestSet, context: str) -> dict[str, Any]:
    """[stack][edge_type, tokens or sentences][a bucket's name]: each layer's share, from 0 to 1."""
    if len(translator.networks) > 1:
        raise UserError("Each model of an ensemble has its own attention. Name one RUN.")
    translator, model = copy(translator), translator.model
    # So that each batch is one window.
    translator.model = replace(model, decoding=replace(model.decoding, batch_tokens=1))
    tally = _Tally(model.subwords.framing, model.network.config.running_text)
    with ExitStack() as hooks:
        hooks.enter_context(model.network.register_forward_pre_hook(tally.begin))
        for site in sites(model.network):
            hooks.enter_context(site.module.register_forward_pre_hook(partial(tally.add, site)))
        log_probs(translator, test, context)
    if not tally.sums:
        raise UserError("The model's layers do not use mtgraph's attention. Leave out --attention.")
    found: dict[str, Any] = defaultdict(dict)
    for (stack, by), layers in tally.sums.items():
        names = [name for name in layers[min(layers)] if any(own[name] for own in layers.values())]
        found[stack]["layers"] = [layer + 1 for layer in layers]
        found[stack][by] = {n: [own[n] / own.total() for own in layers.values()] for n in names}
    return dict(found)


def describe(result: dict[str, Any]) -> str:
    parts = []
    for stack, own in result.items():
        for by in (by for by in TITLES if len(own.get(by, ())) > 1):
            columns = {n: [100 * x for x in (*xs, np.mean(xs))] for n, xs in own[by].items()}
            table = tabulate({"layer": [*own["layers"], "mean"]} | columns, "keys", floatfmt=".1f")
            parts.append(f"{stack.capitalize()} attention by {TITLES[by]}, in percent\n{table}")
    return "\n\n".join(parts)


def weights_of(module: Attention, inputs: tuple[Any, ...], rows: np.ndarray) -> Weights:
    """The edges into these rows, in the call that a hook is given."""
    queries, keys, _, edges, relative, bias = inputs
    if isinstance(edges, Routes):
        return _routed_weights(module, inputs, rows)
    edges = edges.listed if isinstance(edges, Blocks) else edges
    offsets = edges.offsets.cpu().numpy()
    degrees = np.diff(offsets)[rows]
    kept = torch.from_numpy(ranges(offsets[rows], degrees)).to(queries.device)
    types, sizes = (x if x is None else x[kept] for x in (edges.types, edges.log_sizes))
    sources, offsets = edges.sources[kept], int32(bounds(degrees)).to(queries.device)
    edges = replace(edges, offsets=offsets, sources=sources, types=types, log_sizes=sizes)
    weights = edge_weights(queries[rows], keys, edges, relative, bias, module.scale, module.cap)
    of_edges = sources, torch.zeros_like(kept) if types is None else types, weights.mean(1)
    return Weights(rows.repeat(degrees), *(x.cpu().numpy() for x in of_edges))


def _routed_weights(module: Attention, inputs: tuple[Any, ...], rows: np.ndarray) -> Weights:
    """Each head has edges of its own. The batch must be one window, so that a key is a position."""
    queries, keys, _, routes, relative, bias = inputs
    queries, parts = rescaled(queries, module.scale), []
    terms, chosen = routed.terms_of(queries, routes, relative, bias), choose(queries, keys, routes)
    for some in torch.from_numpy(rows).to(queries.device).split(16):
        own = routed.listed(queries, keys, terms, routes, chosen, some)
        weights = edge_weights(own.queries, own.keys, own.edges, cap=module.cap)[:, 0] / len(chosen)
        readers, spans = some[own.edges.destinations() % len(some)], own.sources // SPAN
        is_near = (spans >= routes.reads[readers, NEAR]) & (
            spans < routes.reads[readers, NEAR_STOP]
        )
        far_types = 2 * routes.routing.max_distance + 1 + own.is_chosen  # As in FAR_SPANS.
        parts.append([readers, own.sources, own.types.where(is_near, far_types), weights])
    return Weights(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))


def extents(side: Side) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last token that each node stands for."""
    tokens, edges = len(side.ids), side.graph.edges
    if not isinstance(edges, Edges):
        return np.arange(tokens), np.arange(tokens)
    edges, first_reader = (edges.pools, tokens) if edges.pools else (edges, 0)
    sources, readers = edges.sources.cpu().numpy(), edges.destinations().cpu().numpy()
    nodes = np.arange(first_reader + len(edges.offsets) - 1)
    return Graph(tokens, nodes, sources, first_reader + readers, sources).extents()


class _Places(NamedTuple):
    """For each node of a window's side: its middle token and that token's sentence.

    Sentences count from the window's end, as a decoder may lack those that are only context.
    is_special: it opens or closes the window. Much attention rests there, whatever the text.
    rows: the queries that are measured. Each stands for `share` of them.
    """

    tokens: np.ndarray
    sentences: np.ndarray
    is_special: np.ndarray
    rows: np.ndarray
    share: float

    @staticmethod
    def of(side: Side, head: int, tail: int, rows: np.ndarray) -> "_Places":
        first, last = extents(side)
        tokens, sample = (first + last) // 2, min(len(rows), MOST_QUERIES)
        sentences = side.sentence_bounds.searchsorted(tokens, "right") - len(side.sentence_bounds)
        is_special = (last < head) | (first >= len(side.ids) - tail)
        chosen = rows[np.arange(sample) * len(rows) // sample]
        return _Places(tokens, sentences, is_special, chosen, len(rows) / sample)


class _Tally:
    """sums: by stack and kind of bucket, then by layer, then by bucket."""

    def __init__(self, framing: Framing, is_running_text: bool) -> None:
        self.framing, self.is_running_text = framing, is_running_text
        self.sums: dict[tuple[str, str], dict[int, Counter[Any]]] = defaultdict(
            lambda: defaultdict(Counter)
        )

    def begin(self, _: Any, inputs: tuple[Batch]) -> None:
        """The queries are the tokens of the window's own sentences. In a decoder, its target's."""
        (batch,), framing = inputs, self.framing
        source, target, rows = batch.source, batch.target, batch.labelled_rows
        head = 1 + len(framing.target_prefix) if source else max(1, len(framing.opening))
        labelled = np.arange(len(target.ids)) if rows is None else rows.cpu().numpy()
        self.places = {"decoder": _Places.of(target, head, 0, labelled)}
        if source:
            own = np.arange(source.sentence_bounds[-1 - len(batch.label_counts)], len(source.ids))
            tail = len(framing.source_suffix) * self.is_running_text
            self.places["encoder"] = _Places.of(source, len(framing.source_prefix), tail, own)

    def add(self, site: Site, module: Attention, inputs: tuple[Any, ...]) -> None:
        is_cross = site.stack == "cross"
        here = self.places["decoder" if is_cross else site.stack]
        there = self.places["encoder"] if is_cross else here
        queries, sources, types, weights = weights_of(module, inputs, here.rows)

        def count(by: str, names: list[str], buckets: np.ndarray) -> None:
            sums = np.bincount(buckets, weights, len(names)) * here.share
            for name, mass in zip(names, sums.tolist(), strict=True):
                self.sums[site.stack, by][site.layer][name] += mass

        count("edge_type", [name for _, name in site.types], types)
        for by, least in [("tokens", TOKENS), ("sentences", SENTENCES)][is_cross:]:
            back = getattr(here, by)[queries] - getattr(there, by)[sources]
            buckets = np.where(there.is_special[sources], 0, 1 + np.digitize(back, least))
            count(by, ["special", "later", *(label(n, least) for n in range(len(least)))], buckets)
