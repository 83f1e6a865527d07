"""What a graph function returns: a DGL graph or plain edge tensors, read into one form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.dgl_import import HAS_DGL, import_dgl
from mtgraph.graphs.edges import int32
from mtgraph.graphs.limits import MAX_EDGES, MAX_TYPES, check_edges


class InvalidGraphError(Exception):
    """A fault in a graph. `Topology` adds which graph it was."""


class EdgeList:
    """One sequence's graph as int32 tensors [edges], in any order.

    It is read as a DGL graph is, and takes the place of one where DGL is not installed.
    """

    def __init__(
        self,
        sources: np.ndarray,
        destinations: np.ndarray,
        types: np.ndarray,
        nodes: int,
        type_count: int | None = None,
    ) -> None:
        self._ends, self._nodes = (int32(sources), int32(destinations)), int(nodes)
        self.edata, self.type_count = {"type": int32(types)}, type_count

    def edges(self) -> tuple[Tensor, Tensor]:
        return self._ends

    def num_nodes(self) -> int:
        return self._nodes

    def num_edges(self) -> int:
        return len(self._ends[0])

    def as_array(self) -> np.ndarray:
        """[3, edges]: a copy of the sources, the destinations and the types."""
        return np.stack([x.numpy() for x in (*self._ends, self.edata["type"])])

    def to_dgl(self) -> Any:
        graph = import_dgl().graph(self._ends, num_nodes=self._nodes)
        graph.edata["type"], graph.type_count = self.edata["type"], self.type_count
        return graph


def read_edges(result: Any, length: int) -> EdgeList:
    """From a DGL graph, or a tuple (sources, destinations, types) with an optional type count."""
    if isinstance(result, tuple) and len(result) in (3, 4):
        sources, destinations, types, type_count = (*result, None)[:4]
        nodes = None
    elif isinstance(result, EdgeList) or _is_dgl_graph(result):
        (sources, destinations), nodes = result.edges(), result.num_nodes()
        types, type_count = result.edata.get("type"), getattr(result, "type_count", None)
        if types is None:
            raise InvalidGraphError('it has no edata["type"]. Give each edge a whole number.')
    else:
        raise InvalidGraphError(
            f"got a {type(result).__name__}. Return the three tensors `sources, destinations, "
            "types`, or a `dgl.graph(...)`."
        )

    sources = _whole_numbers("sources", sources, MAX_EDGES)
    destinations = _whole_numbers("destinations", destinations, MAX_EDGES)
    types = _whole_numbers("types", types, MAX_TYPES)
    if not len(sources) == len(destinations) == len(types):
        raise InvalidGraphError(
            f"it has {len(sources)} sources, {len(destinations)} destinations and "
            f"{len(types)} types. Give each edge one of each."
        )
    check_edges(len(types), length)
    if nodes is None:
        nodes = max(length, int(sources.max(initial=0)) + 1, int(destinations.max(initial=0)) + 1)
    if not length <= nodes <= MAX_EDGES:
        raise InvalidGraphError(
            f"it has {nodes:,} nodes. Its first {length} must be the tokens, and the limit is "
            f"{MAX_EDGES:,}."
        )
    return EdgeList(sources, destinations, types, nodes, _type_count(type_count))


def _is_dgl_graph(result: Any) -> bool:
    return HAS_DGL and isinstance(result, import_dgl().DGLGraph) and result.is_homogeneous


def _whole_numbers(name: str, values: Any, limit: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):  # Ragged lists, or a tensor on a GPU.
        array = None
    if array is None or array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise InvalidGraphError(f"its {name} must be one whole number for each edge, on the CPU.")
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not 0 <= int(extreme) < limit:
            raise InvalidGraphError(
                f"its {name} hold {extreme:,}. Use whole numbers from 0 to {limit - 1:,}."
            )
    return array


def _type_count(declared: Any) -> int | None:
    if torch.is_tensor(declared):
        declared = declared.tolist()
    if declared is not None and not (
        isinstance(declared, int | np.integer) and 0 <= declared <= MAX_TYPES
    ):
        raise InvalidGraphError(
            f"its type_count is {declared}. Use a whole number up to {MAX_TYPES:,}."
        )
    return int(declared) if declared else None
