"""The graph functions that a config names: one, or the several of a union."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtgraph import graphs
from mtgraph.config.model import COMPLETE
from mtgraph.errors import UserError, suggest
from mtgraph.graphs import builtin, linked
from mtgraph.graphs.dgl_import import WHERE_IT_EXISTS
from mtgraph.graphs.edge_list import EdgeList, InvalidGraphError, read_edges
from mtgraph.graphs.limits import MAX_PARTS, check_edges
from mtgraph.graphs.text import TEXT_ARGUMENTS, SourceText
from mtgraph.targets import Target, locate

BUILT_IN = {
    name: f"mtgraph.graphs.{name}"
    for name in ("bpt", "dense", "window", "strided", "dependency", "repeats", "recall", "routed")
}
UNION = "mtgraph.graphs.union"
# A config names the public functions, whose DGL graphs only users need.
PLAIN = {getattr(graphs, n): getattr(builtin, n) for n in BUILT_IN if hasattr(builtin, n)}


class Part:
    """One graph function with its settings, and `key`, under which the config has them.

    arguments: those of TEXT_ARGUMENTS that it is given. reads: these, and what its links read.
    """

    def __init__(self, key: str, config: Mapping[str, Any]) -> None:
        self.key, self.function = key, _import_function(key, config)
        self.is_built_in = self.function.name in BUILT_IN.values()
        self.function.function = PLAIN.get(self.function.function, self.function.function)
        self._links = linked.LINKS.get(self.function.function)
        self.arguments = self.function.takes & {*TEXT_ARGUMENTS}
        self.reads = self.arguments | ({self._links.reads} if self._links else set())

    def build(
        self,
        length: int,
        causal: bool,
        starts: Sequence[int],
        text: SourceText | None = None,
        sequence: int | None = None,
    ) -> EdgeList:
        """The function's own result for all of `text`, or without links for one `sequence`."""
        given = {name: text and text.argument(name, sequence or 0) for name in self.arguments}
        given["text"] = text if sequence is None else None
        try:
            result = self.function(
                length=length, causal=causal, sentence_starts=list(starts), **given
            )
        except UserError as error:
            if self.is_built_in and self.key != "graph":  # It names its settings as graph.NAME.
                raise UserError(str(error).replace("graph.", f"{self.key}.", 1)) from None
            raise
        except MemoryError:
            raise
        except Exception as error:
            raise InvalidGraphError(locate(error)) from None
        return result if self.is_built_in else read_edges(result, length)

    def links(self, text: SourceText) -> np.ndarray | None:
        """[3, links]: sources, destinations and types, in the rows of `text`."""
        return self._links.find(text, **self.function.settings) if self._links else None


def targets_of(config: Mapping[str, Any]) -> list[str]:
    """The functions that a graph's config names. None is imported."""
    return [part["_target_"] for part in part_configs(config).values()]


def outside_functions(config: Mapping[str, Any]) -> list[str]:
    """Those that are not ours, a router included."""
    router = config.get("router") if config.get("_target_") == BUILT_IN["routed"] else None
    named = targets_of(config) + ([router.get("_target_")] if isinstance(router, Mapping) else [])
    return [str(target) for target in named if target not in BUILT_IN.values()]


def name_of(config: Mapping[str, Any]) -> str:
    """As `graph=` takes it, such as bpt+dependency."""
    return "+".join(map(_short_name, targets_of(config)))


def part_configs(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By their keys. A union lists its graphs under `of`, and has a section for each."""
    if config.get("_target_") != UNION:
        return {"graph": {"_target_": None, **config}}
    names = config.get("of")
    if not isinstance(names, list) or not 1 <= len(names) <= MAX_PARTS:
        raise UserError(
            f"A union joins up to {MAX_PARTS} graphs. Name them, as in graph=bpt+repeats."
        )
    parts: dict[str, dict[str, Any]] = {}
    for name in map(str, names):
        target, section = BUILT_IN.get(name, name), name.rpartition(".")[2]
        key, settings = f"graph.{section}", config.get(section, {})
        if target in COMPLETE[1:]:
            raise UserError(f"{section} chooses what to read, and joins no union. Use it alone.")
        if "." not in target or target == UNION:
            raise UserError(
                f"A union cannot hold {name!r}. {suggest(name, BUILT_IN)} Name your own graph as "
                "module.function."
            )
        if key in parts or section == "of":
            raise UserError(f"A union has two things called {section}. Leave out or rename one.")
        if not isinstance(settings, Mapping) or "_target_" in settings:
            raise UserError(f"{key} holds only that graph's settings. Write {key}.NAME=VALUE.")
        # The first graph already joins neighbours, so a later one adds only its links.
        is_later = parts and target in (BUILT_IN["dependency"], BUILT_IN["repeats"])
        parts[key] = {"_target_": target, **({"local": False} if is_later else {}), **settings}
    for name in config.keys() - {"_target_", "of"}:
        if f"graph.{name}" not in parts:
            choices = " or ".join(f"{key}.{name}" for key in parts)
            raise UserError(f"In a union, graph.{name} must name its graph, as in {choices}.")
    return parts


def union_config(parts: Sequence[Part]) -> dict[str, Any]:
    """What `part_configs` reads."""
    config: dict[str, Any] = {"_target_": UNION, "of": []}
    for part in parts:
        settings = part.function.config
        config["of"].append(_short_name(settings.pop("_target_")))
        config[part.key.removeprefix("graph.")] = settings
    return config


def union(parts: Sequence[EdgeList], length: int, type_bounds: Sequence[int]) -> EdgeList:
    """All edges of `parts`, which share their tokens. Each keeps its spans and types apart."""
    check_edges(sum(graph.num_edges() for graph in parts), length)
    edges, spans = [], 0
    for graph, first_type in zip(parts, type_bounds, strict=False):
        own = graph.as_array()
        own[:2][own[:2] >= length] += spans
        own[2] += first_type
        edges.append(own)
        spans += graph.num_nodes() - length
    sources, destinations, types = np.concatenate(edges, axis=1)
    return EdgeList(sources, destinations, types, length + spans, int(type_bounds[-1]))


def _short_name(target: str) -> str:
    return target.rpartition(".")[2] if target in BUILT_IN.values() else target


def _import_function(key: str, config: Mapping[str, Any]) -> Target:
    def importing(text_arguments: Sequence[str]) -> Target:
        return Target(key, config, ("length", "causal"), ("sentence_starts", *text_arguments))

    try:
        if config["_target_"] in BUILT_IN.values():
            return importing(["text"])
        # A parameter that has a value, such as tokens=8, is a setting whatever its name.
        unset = [name for name in TEXT_ARGUMENTS if name not in config]
        defaults = importing(unset).defaults
        return importing([n for n in unset if not isinstance(defaults.get(n), str | int | float)])
    except UserError as error:
        if isinstance(error.__context__, ImportError) and error.__context__.name == "dgl":
            raise UserError(
                f"{key}._target_={config['_target_']} imports dgl, but {WHERE_IT_EXISTS}. Have "
                "the function return the three tensors `sources, destinations, types` instead."
            ) from None
        raise
