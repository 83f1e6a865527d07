"""Pooled spans: a span's key and value are the means of its tokens', in every layer.

Such a span has no state and no weights, so a model that learnt on tokens alone can read it. Its
score gains log(size), as if each of its tokens had that key, and it lies at their centre.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.graphs.edges import Edges, int32
from mtgraph.model.positions import edge_buckets


class Extents(NamedTuple):
    """For each key, the mean position of its tokens and the log of their number: [keys]."""

    centres: np.ndarray
    log_sizes: np.ndarray


def pool(
    graph: BatchedGraph, positions: np.ndarray, config: ModelConfig, causal: bool, keys: Extents
) -> BatchedGraph:
    """Turn the edges into spans into `pools`, and give each other edge its size and distance.

    positions: [tokens]. keys: ends with a row for each node of `graph`, which is filled here.
    Any rows before those are the earlier nodes of incremental decoding.
    """
    edges, into_tokens = graph.edges, graph.token_edges
    assert isinstance(edges, Edges)
    assert isinstance(into_tokens, Edges)
    sources, tokens = into_tokens.sources.numpy(), graph.tokens
    centres, log_sizes = (column[-graph.nodes :] for column in keys)
    centres[:tokens], log_sizes[:tokens] = positions, 0

    pools = None
    if graph.nodes > tokens:
        pools = Edges(edges.offsets[tokens:] - len(sources), edges.sources[len(sources) :])
        offsets = pools.offsets.numpy()
        sums = np.add.reduceat(keys.centres[pools.sources.numpy()], offsets[:-1])
        centres[tokens:], log_sizes[tokens:] = sums / np.diff(offsets), np.log(np.diff(offsets))

    into_tokens = replace(into_tokens, log_sizes=torch.from_numpy(keys.log_sizes[sources]))
    if config.types_by_distance and into_tokens.types is not None:
        leftwards = -keys.centres[sources]
        leftwards += np.repeat(positions, np.diff(into_tokens.offsets.numpy()))
        buckets = edge_buckets(config, leftwards.astype(np.int32), causal)
        # One number for both, so that a single table can hold the sum of their biases.
        types = into_tokens.types.numpy() * config.buckets + buckets
        into_tokens = replace(into_tokens, types=int32(types))
    return BatchedGraph(tokens, tokens, into_tokens, into_tokens, pools)


def empty_extents(keys: int) -> Extents:
    return Extents(np.empty(keys), np.empty(keys, np.float32))


def means(keys_values: Tensor, pools: Edges) -> Tensor:
    """[tokens, 2, heads, head size] -> [spans, 2, heads, head size]"""
    members = pools.sources
    if len(members) < len(keys_values):  # A decoding step reads a few rows of a large cache.
        keys_values = keys_values[members]
        members = torch.arange(len(members), dtype=members.dtype, device=members.device)
    pooled = functional.embedding_bag(
        members, keys_values.flatten(1), pools.offsets, mode="mean", include_last_offset=True
    )
    return pooled.unflatten(1, keys_values.shape[1:])
