"""The names of a model's edge types, and the same model with some of them knocked out."""

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtgraph.errors import UserError, suggest
from mtgraph.graphs import builtin, linked
from mtgraph.graphs.edges import Blocks
from mtgraph.graphs.parts import Part
from mtgraph.graphs.routes import Routes
from mtgraph.model.layers import Attention, CrossAttention
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.translation.translator import Translator

# Added to a score, this leaves its edge no weight. Unlike -inf, it suits every kernel.
UNREAD = -1e4
# On `routed`, these follow the types of `dense`, which are left to what is near.
FAR_SPANS = ("first", "chosen")


class Site(NamedTuple):
    """One attention of a network. stack: encoder, decoder or cross.

    types: for each type that its edges may have, the graph's number and name for it.
    """

    module: Attention
    stack: str
    layer: int
    types: list[tuple[str, str]]


def sites(network: Transformer) -> Iterator[Site]:
    types = _types(network)
    of_cross = [("", "source"), *[("", "earlier_source")] * bool(network.config.cross_context)]
    for stack in "encoder", "decoder":
        for index, layer in enumerate(getattr(network, f"{stack}_layers")):
            crossing = [own.attention for own in sublayers(layer, CrossAttention)]
            for module in sublayers(layer, Attention):
                own = ("cross", index, of_cross) if module in crossing else (stack, index, types)
                yield Site(module, *own)


def knocked_out(translator: Translator, names: str) -> Translator:
    """A translator with the same weights that reads no edge of these types, as in "far+3".

    A node that has no other edges keeps them. "memory" stands for the translation memory.
    """
    changed, types, memories = copy(translator), set(names.split("+")), translator.model.memories
    if "memory" in types:
        if not translator.memory:
            raise UserError("There is no memory to knock out. Give one with --memory.")
        types, memories = types - {"memory"}, {}
    changed.networks = [_without(network, sorted(types)) for network in translator.networks]
    changed.model = replace(translator.model, network=changed.networks[0], memories=memories)
    return changed


def _without(network: Transformer, names: list[str]) -> Transformer:
    shared = network.topology, *network.parameters(), *network.buffers()
    network = deepcopy(network, {id(own): own for own in shared})
    known: dict[str, None] = {}
    for site in sites(network):
        # In a union, bpt.level0 also answers to either half of its name.
        aliases = [(name, *name.split("."), number) for number, name in site.types]
        known |= dict.fromkeys(alias for own in aliases for alias in own if alias)
        is_out = torch.tensor([any(name in own for name in names) for own in aliases])
        if is_out.any():
            site.module.register_forward_pre_hook(
                partial(_mute, UNREAD * is_out.to(network.device))
            )
    # A node that lost these would have nothing to stand for, or to translate.
    for only in "source", "member", *["near"] * bool(network.topology.routing):
        known.pop(only, None)
    for name in names:
        if name not in known:
            words = [word for word in known if not word.isdecimal()]
            raise UserError(
                f"This model has no edge type {name!r} that can go. {suggest(name, words)} Or "
                f"give a type's number, from 0 to {network.topology.type_count - 1}."
            )
    return network


def _mute(penalties: Tensor, _: Attention, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """penalties: [types]"""
    queries, keys, values, edges, *others = inputs
    if isinstance(edges, Routes):
        first, chosen = (penalties[-len(FAR_SPANS) :] == 0).tolist()
        by_distance = penalties[: -len(FAR_SPANS)]
        edges = replace(edges, penalties=by_distance, reads_first=first, reads_chosen=chosen)
        return queries, keys, values, edges, *others
    edges = edges.listed if isinstance(edges, Blocks) else edges
    if edges.types is None:
        return None
    terms = penalties.index_select(0, edges.types)
    terms = terms if edges.log_sizes is None else terms + edges.log_sizes
    return queries, keys, values, replace(edges, log_sizes=terms), *others


def _types(network: Transformer) -> list[tuple[str, str]]:
    topology, config = network.topology, network.config
    names: list[str] = []
    for part, stop in zip(topology.parts, topology.type_bounds[1:], strict=True):
        prefix = f"{part.key.removeprefix('graph.')}." * topology.is_union
        own = _names(part, stop - len(names)) or map(str, range(len(names), stop))
        names += [prefix + name for name in own]
    types = [(str(number), name) for number, name in enumerate(names)]
    types += [("", name) for name in FAR_SPANS if topology.routing]
    if not config.types_by_distance or topology.is_complete:
        return types
    # Here `pooling` has made one number of an edge's type and its bucket.
    each = config.buckets * (1 + config.is_anchored)
    types = [own for own in types for _ in range(each)]
    if config.is_anchored and names[0].endswith("self"):  # Its edges from anchors have type 0 too.
        types[1:each] = [("", "special")] * (each - 1)
    return types


def _names(part: Part, count: int) -> list[str]:
    """One for each of a built-in graph's `count` types. A user's graph has only numbers."""
    function, settings = part.function.function, part.function.settings
    if function is builtin.bpt:
        each = 2 * settings["k"] + 1
        return ["self", *(f"level{n // each}" if n % each else "member" for n in range(1, count))]
    if function is builtin.routed:
        return ["self", *["near"] * (count - 1)]
    if not part.is_built_in:
        return []
    far = settings.get("max_distance", linked.MAX_DISTANCE)
    names = ["self", *["near"] * (2 * far - 2), *["far"] * 2 * bool(far)]
    if function is linked.dependency:
        return [*names, "piece", "piece", *["head", "dependent"] * count][:count]
    return [*names, "first_mention", *["mention"] * count][:count]
