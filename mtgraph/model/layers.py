"""One layer of the encoder or the decoder. States are [nodes, dim]: tokens first, then spans."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mtgraph.attention import attend
from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.kernels.cpu.linear import Projection

# Stores new keys and values, [nodes, 2, heads, head size], and returns all stored so far.
Cache = Callable[[Tensor], Tensor]


class Source(NamedTuple):
    """What cross-attention reads. keys_values: [source tokens, 2, heads, head size]."""

    keys_values: Tensor
    edges: Edges | Blocks


class Attention(nn.Module):
    """`attend` as a module, so that it follows train and eval mode and can be hooked."""

    def __init__(self, config: ModelConfig, backend: str) -> None:
        super().__init__()
        self.rate, self.backend = config.attention_dropout, backend

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        edges: Edges | Blocks,
        relative: Tensor | None,
    ) -> Tensor:
        """queries, keys, values: [rows, heads, head size]. Returns [queries, dim]."""
        rate = self.rate if self.training else 0.0
        return attend(queries, keys, values, edges, relative, rate, self.backend).flatten(1)


class Sublayer(nn.Module):
    """The residual connection, with its layer norm before or after."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = nn.LayerNorm(config.dim)

    def enter(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.config.norm == "pre" else states

    def leave(self, states: Tensor, update: Tensor) -> Tensor:
        states = dropout(update, self.config.dropout if self.training else 0.0, residual=states)
        return states if self.config.norm == "pre" else self.norm(states)


class SelfAttention(Sublayer):
    def __init__(self, config: ModelConfig, edge_types: int, backend: str) -> None:
        super().__init__(config)
        self.qkv = Projection(config.dim, 3 * config.dim)
        self.attention = Attention(config, backend)
        self.output = Projection(config.dim, config.dim)
        self.relative = None
        if config.positions != "absolute":
            table = torch.empty(edge_types, config.dim // config.heads)
            self.relative = nn.Parameter(nn.init.normal_(table, std=0.5))

    def forward(
        self, states: Tensor, graph: BatchedGraph, is_last: bool, cache: Cache | None
    ) -> Tensor:
        new_spans = graph.nodes - len(states)
        if new_spans:
            # Spans start at zero, so in the first layer one row stands for them all.
            projected = self.qkv(self.enter(nn.functional.pad(states, (0, 0, 0, 1))))
            of_tokens, of_span = projected.split([graph.tokens, 1])
            projected = torch.cat([of_tokens, of_span.expand(new_spans, -1)])
            states = nn.functional.pad(states, (0, 0, 0, new_spans))
        else:
            projected = self.qkv(self.enter(states))
        projected = projected.unflatten(1, (3, self.config.heads, -1))
        queries, keys, values = projected.unbind(1)
        if cache:
            keys, values = cache(projected[:, 1:]).unbind(1)
        edges = graph.edges
        if is_last and graph.nodes > graph.tokens:
            states, queries = states[: graph.tokens], queries[: graph.tokens]
            edges = graph.token_edges
        attended = self.attention(queries, keys, values, edges, self.relative)
        return self.leave(states, self.output(attended))


class CrossAttention(Sublayer):
    def __init__(self, config: ModelConfig, backend: str) -> None:
        super().__init__(config)
        self.query = Projection(config.dim, config.dim)
        self.key_value = Projection(config.dim, 2 * config.dim)
        self.attention = Attention(config, backend)
        self.output = Projection(config.dim, config.dim)

    def read(self, encoded: Tensor) -> Tensor:
        """[source tokens, dim] -> [source tokens, 2, heads, head size]"""
        return self.key_value(encoded).unflatten(1, (2, self.config.heads, -1))

    def forward(self, tokens: Tensor, source: Source) -> Tensor:
        queries = self.query(self.enter(tokens)).unflatten(1, (self.config.heads, -1))
        attended = self.attention(queries, *source.keys_values.unbind(1), source.edges, None)
        return self.leave(tokens, self.output(attended))


class FeedForward(Sublayer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.expand = Projection(config.dim, config.ff_dim)
        self.output = Projection(config.ff_dim, config.dim)

    def forward(self, states: Tensor) -> Tensor:
        hidden = self.expand(self.enter(states)).relu_()
        hidden = dropout(hidden, self.config.activation_dropout if self.training else 0.0)
        return self.leave(states, self.output(hidden))


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, edge_types: int, backend: str, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.self_attention = SelfAttention(config, edge_types, backend)
        self.feed_forward = FeedForward(config)

    def forward(self, states: Tensor, graph: BatchedGraph) -> Tensor:
        return self.feed_forward(self.self_attention(states, graph, self.is_last, None))


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, edge_types: int, backend: str, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.self_attention = SelfAttention(config, edge_types, backend)
        self.cross_attention = CrossAttention(config, backend)
        self.feed_forward = FeedForward(config)

    def forward(
        self, states: Tensor, graph: BatchedGraph, source: Source, cache: Cache | None = None
    ) -> Tensor:
        states = self.self_attention(states, graph, self.is_last, cache)
        if len(states) == graph.tokens:
            return self.feed_forward(self.cross_attention(states, source))
        tokens, spans = states.split([graph.tokens, graph.nodes - graph.tokens])
        return self.feed_forward(torch.cat([self.cross_attention(tokens, source), spans]))
