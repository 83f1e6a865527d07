"""A layer of the encoder or the decoder. States are [nodes, dim]: tokens first, then spans."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import attend
from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.graphs.routes import Routes
from mtgraph.model.cache import Cache
from mtgraph.model.positions import BIAS_GAIN, Placement, Rotate

CROSS_BIAS = -6.0  # Where the bias on other sentences starts. They are then all but unread.
HEAVY_WEIGHTS = 2**22  # Of one attention: one for each edge and head.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@dataclass
class LayerConfig(ModelConfig):
    """The model's settings, as one layer gets them. `index` is its place in its stack, from 0."""

    index: int = 0
    edge_types: int = 1
    backend: str = "auto"


class LayerContext(NamedTuple):
    """All that a layer's attention reads besides the states.

    placement: what the stack's relative positions tell attention.
    source, cross_edges: the encoder's output, [source tokens, dim], and who reads which row.
    cache: the earlier nodes, in incremental decoding.
    drops_spans: no later layer reads the spans, so they need not be computed.
    """

    graph: BatchedGraph
    placement: Placement
    source: Tensor | None
    cross_edges: Edges | Blocks | None
    cache: Cache | None
    drops_spans: bool = False


class Layer(nn.Module):
    """Self-attention over the graph, attention to the source if any, then the feed-forward net."""

    def __init__(self, config: LayerConfig, cross: bool) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config)
        self.cross_attention = CrossAttention(config) if cross else None
        self.feed_forward = FeedForward(config)

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        states = self.self_attention(states, context)
        if self.cross_attention:
            states = self.cross_attention(states, context)
        return self.feed_forward(states)


class Sublayer(nn.Module):
    """A residual connection with dropout, and with its norm before, after, or around its branch."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = config
        self.norm, self.dropout = make_norm(config), Dropout(config.dropout)
        self.update_norm = make_norm(config) if config.norm == "both" else None

    def pre_norm(self, states: Tensor) -> Tensor:
        return states if self.config.norm == "post" else self.norm(states)

    def add(self, states: Tensor, update: Tensor) -> Tensor:
        update = self.update_norm(update) if self.update_norm else update
        states = self.dropout(update, states) if self.training else states + update
        return self.norm(states) if self.config.norm == "post" else states


class SelfAttention(Sublayer):
    """The sublayer in which each node attends to the nodes that it has edges from."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        width, size = config.heads * config.head_size, config.head_size
        self.qkv = Projection(
            config.dim, width + 2 * config.key_heads * size, config.has_bias("qkv")
        )
        self.rotate, self.attention = Rotate(), Attention(config)
        self.output = Projection(width, config.dim, config.has_bias("attention_output"))
        if config.qk_norm:
            self.query_norm, self.key_norm = make_norm(config, size), make_norm(config, size)
        self.relative = None
        if config.relative_positions == "vectors":
            table = torch.empty(config.edge_types, config.head_size)
            self.relative = nn.Parameter(nn.init.normal_(table, std=0.5))

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        graph = context.graph
        edges = graph.token_edges if context.drops_spans else graph.edges
        if torch.is_grad_enabled() and self._is_heavy(edges):
            mixed = checkpoint(self._attend, states, edges, context, use_reentrant=False)
        else:
            mixed = self._attend(states, edges, context)
        if more := len(mixed) - len(states):  # The first layer adds the spans, the last drops them.
            states = functional.pad(states, (0, 0, 0, more))
        return self.add(states, self.output(mixed))

    def _attend(
        self, states: Tensor, edges: Edges | Blocks | Routes, context: LayerContext
    ) -> Tensor:
        config, graph, (bias, rotation) = self.config, context.graph, context.placement
        if new_spans := graph.nodes - len(states):
            # Spans start at zero, so in the first layer one row stands for them all.
            projected = self.qkv(self.pre_norm(functional.pad(states, (0, 0, 0, 1))))
            of_tokens, of_span = projected.split([graph.tokens, 1])
            projected = torch.cat([of_tokens, of_span.expand(new_spans, -1)])
        else:
            projected = self.qkv(self.pre_norm(states))
        sizes = config.heads, config.key_heads, config.key_heads
        queries, keys, values = projected.view(graph.nodes, -1, config.head_size).split_with_sizes(
            sizes, 1
        )
        if config.qk_norm == "before":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = (
                self.rotate(queries, rotation),
                self.rotate(keys, rotation),
            )
        if config.qk_norm == "after":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if context.cache:
            keys, values = context.cache.extend(self, keys, values, graph.pools)
        if edges is not graph.edges:
            queries = queries[: graph.tokens]
        return self.attention(queries, keys, values, edges, self.relative, bias)

    def _is_heavy(self, edges: Edges | Blocks | Routes) -> bool:
        """Whether the edges' weights are so large that backward should compute them again."""
        if not isinstance(edges, Edges) or not edges.pools:
            return False
        of_queries = len(edges.offsets) * self.config.head_size
        return len(edges.sources) > max(of_queries, HEAVY_WEIGHTS // self.config.heads)


class CrossAttention(Sublayer):
    """The sublayer in which each target token attends to its source sentence. Spans skip it."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        width = config.heads * config.head_size
        self.query = Projection(config.dim, width, config.has_bias("qkv"))
        self.key_value = Projection(
            config.dim, 2 * config.key_heads * config.head_size, config.has_bias("qkv")
        )
        self.attention = Attention(config)
        self.output = Projection(width, config.dim, config.has_bias("attention_output"))
        self.context_bias = None
        if config.cross_context:
            self.context_bias = nn.Parameter(torch.zeros(config.heads))

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        config, cache, tokens, spans = self.config, context.cache, states, None
        if span_count := len(states) - context.graph.tokens:
            tokens, spans = states.split([context.graph.tokens, span_count])
        queries = self.query(self.pre_norm(tokens)).view(-1, config.heads, config.head_size)
        if not (keys_values := cache and cache.get(self)):
            shape = -1, 2, config.key_heads, config.head_size
            keys_values = self.key_value(context.source).view(shape).unbind(1)
            keys_values = cache.keep(self, *keys_values) if cache else keys_values
        bias = None
        if self.context_bias is not None:  # For the token's own sentence, and for those before it.
            bias = functional.pad(CROSS_BIAS + BIAS_GAIN * self.context_bias[None], (0, 0, 1, 0))
        mixed = self.attention(queries, *keys_values, context.cross_edges, None, bias)
        tokens = self.add(tokens, self.output(mixed))
        return tokens if spans is None else torch.cat([tokens, spans])


class FeedForward(Sublayer):
    """The sublayer that passes each node through a network of one hidden layer."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        bias = config.has_bias("feed_forward")
        self.expand = Projection(config.dim, config.ff_dim, bias)
        self.output = Projection(config.ff_dim, config.dim, bias)
        self.gate = Projection(config.dim, config.ff_dim, bias) if config.gated else None
        self.activation = Activation(config.activation)
        self.hidden_dropout = Dropout(config.activation_dropout)

    def forward(self, states: Tensor) -> Tensor:
        inputs = self.pre_norm(states)
        if self.gate is None:
            hidden = self.activation(self.expand(inputs))
        else:
            hidden = self.activation(self.gate(inputs), self.expand(inputs))
        return self.add(
            states, self.output(self.hidden_dropout(hidden) if self.training else hidden)
        )


class Attention(nn.Module):
    """`attend` as a module, so that it follows train and eval mode and can be hooked."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.rate, self.backend = config.attention_dropout, config.backend
        self.scale = config.attention_scale if config.scale_attention else 1.0
        self.cap = config.attention_cap

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        edges: Edges | Blocks | Routes,
        relative: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """queries, keys, values: [rows, heads, head size]. Returns [queries, heads * head size]."""
        rate = self.rate if self.training else 0.0
        return attend(
            queries, keys, values, edges, relative, rate, self.backend, bias, self.scale, self.cap
        ).flatten(1)


class Projection(nn.Linear):
    """A linear layer with Xavier initialisation."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        nn.init.xavier_uniform_(self.weight)
        if bias:
            nn.init.zeros_(self.bias)


class Activation(nn.Module):
    """With the other half of a gated network, so that a kernel can do both in one pass."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return ACTIVATIONS[self.name](x) if up is None else ACTIVATIONS[self.name](x) * up


class Dropout(nn.Dropout):
    """With the residual sum that follows it, so that a kernel can do both in one pass."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().forward(input) if residual is None else residual + super().forward(input)


def make_norm(config: ModelConfig, width: int = 0) -> nn.Module:
    kind = nn.LayerNorm if config.norm_type == "layer" else nn.RMSNorm
    return kind(width or config.dim, config.norm_eps)
