"""How the model knows where a token is: sinusoids, a learnt table, or T5's buckets of distance."""

import logging
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.topology import BUILT_IN, Topology

log = logging.getLogger(__name__)

# The distances of edge types are measured in graphs of this many tokens.
PROBE_LENGTH, MATCH_LENGTH = 256, 1024


def sinusoids(positions: Tensor, dim: int, fairseq: bool = False) -> Tensor:
    """[tokens] -> [tokens, dim]: all the sines of Vaswani et al., then all the cosines.

    fairseq counts positions from 2, and its slowest rate is exactly 1 / 10,000.
    """
    if fairseq:
        steps = torch.arange(dim // 2, device=positions.device)
        angles = (positions[:, None] + 2) * (steps * -(math.log(10_000) / (dim // 2 - 1))).exp()
    else:
        rates = 10_000 ** (-torch.arange(0, dim, 2, device=positions.device) / dim)
        angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]


def learned_positions(positions: Tensor, longest: int, table: Tensor) -> Tensor:
    """[tokens, dim]. Positions past the end of the table share its last row."""
    if longest > len(table):
        _warn_once(len(table))
    return functional.embedding(positions.clamp(max=len(table) - 1), table)


@cache
def _warn_once(rows: int) -> None:
    log.warning(
        f"A sequence is longer than the {rows} positions that this model has learnt, so its "
        "later tokens all get the last one. Use shorter sentences or a lower dataset.context."
    )


def type_buckets(config: ModelConfig, topology: Topology, causal: bool) -> Tensor:
    """T5's bucket for each edge type: int64 [types]."""
    leftwards = np.nan_to_num(_type_distances(topology, causal, PROBE_LENGTH)).astype(np.int64)
    return _buckets(config, torch.from_numpy(leftwards), causal)


def edge_buckets(config: ModelConfig, leftwards: np.ndarray, causal: bool) -> np.ndarray:
    """T5's bucket for each of many distances: int32 [edges]."""
    far = config.bucket_distance
    table = _buckets(config, torch.arange(-far, far + 1), causal).int().numpy()
    return table.take(leftwards + far, mode="clip")


def _buckets(config: ModelConfig, leftwards: Tensor, causal: bool) -> Tensor:
    """Of a direction's buckets, half hold one distance each. The rest share the distances up to
    `bucket_distance` on a logarithmic scale. The encoder has two directions and the decoder one.
    """
    count = config.buckets if causal else config.buckets // 2
    distances, exact = leftwards.clamp(min=0) if causal else leftwards.abs(), count // 2
    share = (distances.clamp(min=exact) / exact).log() / math.log(config.bucket_distance / exact)
    coarse = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    buckets = torch.where(distances < exact, distances, coarse)
    if not causal:
        return buckets + count * (leftwards < 0)
    # T5 has hardly learnt from targets that reach the last bucket. In t5-small it holds biases of
    # up to 48, against 5 in the others, so any token that far back would take all attention.
    return buckets.clamp(max=count - 2) if config.running_text else buckets


def matching_types(old: Topology, new: Topology, causal: bool) -> Tensor:
    """For each edge type of `new`, the type of `old` that lies at the nearest distance, or -1."""
    known, wanted = (_type_distances(graph, causal, MATCH_LENGTH) for graph in (old, new))
    if not old.is_complete:  # A type that no edge has was never trained.
        known = np.where(
            np.isin(range(len(known)), old.graph(MATCH_LENGTH, causal).types), known, np.nan
        )
    nearest = [-1 if np.isnan(d) else np.nanargmin(np.abs(known - d)) for d in wanted]
    return torch.tensor(nearest)


def _type_distances(topology: Topology, causal: bool, length: int) -> np.ndarray:
    """How far to the left of its reader the source of each edge type lies.

    Negative is right, and NaN is a type that no token reads in a graph of `length` tokens.
    """
    types = np.arange(topology.type_count)
    if topology.target in (BUILT_IN[name] for name in ("dense", "window", "strided")):
        return np.where(types % 2, (types + 1) // 2, -types // 2)
    # In any other graph, a type stands for the shortest of its edges into a token. A span lies
    # at its middle.
    graph = topology.graph(length, causal)
    into_token = graph.destinations < graph.tokens
    middles = np.add(*graph.extents()) // 2
    leftwards = (graph.destinations - middles[graph.sources])[into_token]
    order = np.argsort(np.abs(leftwards), kind="stable")
    seen, shortest = np.unique(graph.types[into_token][order], return_index=True)
    distances = np.full(len(types), np.nan)
    distances[seen] = leftwards[order][shortest]
    return distances
