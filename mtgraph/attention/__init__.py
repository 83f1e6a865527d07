"""Attention over a graph: one function, and several back ends that give the same result."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mtgraph.attention import operator, routed
from mtgraph.attention.dispatch import BACKENDS, backends_used, choose, load
from mtgraph.attention.scatter import edge_weights, means, rescaled, with_spans
from mtgraph.attention.trial import Call
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.graphs.routes import Routes
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.plans import planned

__all__ = ["BACKENDS", "Handle", "attend", "backends_used", "edge_weights", "means", "planned"]


class Handle(NamedTuple):
    """What a compiled layer gets in place of edges. It tells nothing of them."""

    tensor: Tensor
    pools: None = None

    @staticmethod
    def of(edges: Edges | Blocks | Routes, rows: int, device: torch.device) -> "Handle":
        return Handle(operator.carrier(partial(attend, edges=edges), rows, device))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges | Blocks | Routes | Handle,
    relative: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    bias: Tensor | None = None,
    scale: float | None = None,
    cap: float = 0.0,
) -> Tensor:
    """Each query's mean of the values it has edges from, weighted by a softmax of their scores.

    The score of the edge u -> v is queries[v] . (keys[u] + relative[type]) * scale + bias[type],
    and the scale is 1 / sqrt(D) unless given. The edge's `log_sizes` is added, if it has one.

    queries: [Q, H, D]. The result has their shape and dtype.
    keys, values: [K, H / G, D], with one head for each G consecutive heads of the queries.
    relative: [types, D], shared by the heads. bias: [types, H]. Edges without types use neither.
    cap: a score s becomes cap * tanh(s / cap). It goes with neither `relative` nor `bias`.
    dropout: the share of the weights to drop.
    """
    if isinstance(edges, Handle):
        inputs = rescaled(queries, scale), keys, values, relative, bias
        return operator.attend(edges.tensor, *inputs, dropout, backend, cap)[0]
    if torch.compiler.is_compiling():
        # Not a decorator, which would cost every start the import of torch's compiler.
        eager = torch.compiler.disable(attend)
        return eager(queries, keys, values, edges, relative, dropout, backend, bias, scale, cap)
    check_shapes(queries, keys, values, edges, relative, bias)
    if not edges.has_types:
        relative = bias = None
    if cap and not (relative is None and bias is None):
        raise ValueError("A cap goes with neither `relative` nor `bias`.")
    kind = queries.device.type
    if isinstance(edges, Blocks) and edges.device.type != kind:
        edges = edges.to(queries.device)
    queries = rescaled(queries, scale)
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
        if isinstance(edges, Routes):
            settings = relative, bias, dropout, backend, cap
            return routed.attend(queries, keys, values, edges, *settings).to(queries.dtype)
        call = Call.of(queries, keys, values, edges, relative, bias, dropout, cap)
        name = choose(backend if len(queries) else "torch", edges, call)
        if name not in ("sdpa", "tiles") and isinstance(edges, Blocks):
            edges = edges.listed
        if name != "numba":  # Which takes the means as it reads the rows.
            keys, values = with_spans(keys, edges), with_spans(values, edges)
        terms = relative, bias, DropoutMask.draw(dropout), *[cap] * call.capped
        result = load(name)(queries, keys, values, edges, *terms)
    return result if result.dtype == queries.dtype else result.to(queries.dtype)


def check_shapes(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    edges: Edges | Blocks | Routes,
    relative: Tensor | None,
    bias: Tensor | None,
) -> None:
    """The kernels do not check shapes, and would read outside their tensors."""
    rows, key_rows = edges.shape
    key_rows = len(keys) if key_rows is None else key_rows
    if not (
        queries.ndim == 3
        and len(queries) == rows
        and keys.shape == values.shape == (key_rows, keys.shape[1], queries.shape[2])
        and queries.shape[1] % keys.shape[1] == 0
        and (relative is None or relative.shape[1:] == queries.shape[2:])
        and (bias is None or bias.shape[1:] == queries.shape[1:2])
        and (bias is None or relative is None or len(bias) == len(relative))
    ):
        shapes = [list(x.shape) for x in (queries, keys, values, relative, bias) if x is not None]
        raise ValueError(
            f"Shapes {shapes} do not fit edges from {key_rows} keys to {rows} queries."
        )
