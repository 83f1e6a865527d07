"""The layers of the encoder and the decoder. States are [nodes, dim]: tokens first, then spans."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import attend
from mtgraph.config.model import ModelConfig
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.kernels.cpu.rms_norm import RMSNorm
from mtgraph.kernels.cpu.sparse_linear import AfterRelu, BeforeRelu
from mtgraph.model.cache import Cache

# A bias that is new to a trained model must move by whole units within a few hundred small steps.
# So it is stored divided by this.
BIAS_GAIN = 16
# Where the biases on context start: spans of other sentences count little, and in cross-attention
# other sentences are all but unread. A pretrained model has seen neither.
SPAN_BIAS, CROSS_BIAS = -3.0, -6.0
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


@dataclass(frozen=True)
class LayerContext:
    """All that a layer's attention reads besides the states.

    position_bias: [edge types, heads], added to the scores of self-attention.
    drops_spans: no later layer reads the spans, so they need not be computed.
    source, cross_edges: the encoder's output, [source tokens, dim], and who reads which row.
    cache: the earlier nodes, in incremental decoding.
    """

    graph: BatchedGraph
    position_bias: Tensor | None
    drops_spans: bool
    source: Tensor | None = None
    cross_edges: Edges | Blocks | None = None
    cache: Cache | None = None


class EncoderLayer(nn.Module):
    """An encoder layer: self-attention over the graph, then the feed-forward network."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        return self.feed_forward(self.self_attention(states, context))


class DecoderLayer(nn.Module):
    """A decoder layer: self-attention, attention to the source, then the feed-forward network."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.self_attention = SelfAttention(config)
        self.cross_attention = CrossAttention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        states = self.self_attention(states, context)
        return self.feed_forward(self.cross_attention(states, context))


class Sublayer(nn.Module):
    """A residual connection with dropout, and with its norm before or after."""

    output: nn.Module

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = make_norm(config)

    def pre_norm(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.config.norm == "pre" else states

    def add(self, states: Tensor, update: Tensor) -> Tensor:
        states = dropout(update, self.config.dropout if self.training else 0.0, residual=states)
        return states if self.config.norm == "pre" else self.norm(states)


class SelfAttention(Sublayer):
    """The sublayer in which each node attends to the nodes that it has edges from."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        width = config.heads * config.head_size
        self.qkv = Projection(config.dim, 3 * width, config.bias)
        self.attention = Attention(config)
        self.output = Projection(width, config.dim, config.bias)
        self.relative = None
        if config.relative_positions == "vectors":
            table = torch.empty(config.edge_types, config.head_size)
            self.relative = nn.Parameter(nn.init.normal_(table, std=0.5))

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        graph, edges = context.graph, context.graph.edges
        if torch.is_grad_enabled() and self._is_heavy(edges):
            # The edges' weights are computed again in the backward pass, as are q, k and v.
            mixed = checkpoint(self._from_states, states, context, use_reentrant=False)
            return self.add(states, self.output(mixed))
        if new_spans := graph.nodes - len(states):
            # Spans start at zero, so in the first layer one row stands for them all.
            projected = self.qkv(self.pre_norm(functional.pad(states, (0, 0, 0, 1))))
            of_tokens, of_span = projected.split([graph.tokens, 1])
            projected = torch.cat([of_tokens, of_span.expand(new_spans, -1)])
            states = functional.pad(states, (0, 0, 0, new_spans))
        else:
            projected = self.qkv(self.pre_norm(states))
        if context.drops_spans and graph.nodes > graph.tokens:
            states, edges = states[: graph.tokens], graph.token_edges
        return self.add(states, self.output(self._attend(projected, len(states), edges, context)))

    def _is_heavy(self, edges: Edges | Blocks) -> bool:
        """Whether the edges' weights take much memory, and more than the queries."""
        if isinstance(edges, Blocks) or not edges.pools:
            return False
        of_queries = len(edges.offsets) * self.config.head_size
        return len(edges.sources) > max(of_queries, HEAVY_WEIGHTS // self.config.heads)

    def _from_states(self, states: Tensor, context: LayerContext) -> Tensor:
        projected = self.qkv(self.pre_norm(states))
        return self._attend(projected, len(states), context.graph.edges, context)

    def _attend(
        self, projected: Tensor, rows: int, edges: Edges | Blocks, context: LayerContext
    ) -> Tensor:
        """projected: [nodes, 3 * heads * head size]. The first `rows` nodes attend."""
        projected = projected.unflatten(1, (3, self.config.heads, -1))
        queries, keys, values = projected.unbind(1)
        if context.cache:
            stored = context.cache.extend(self, projected[:, 1:], context.graph.pools)
            keys, values = stored.unbind(1)
        if rows < len(queries):
            queries = queries[:rows]
        return self.attention(queries, keys, values, edges, self.relative, context.position_bias)


class CrossAttention(Sublayer):
    """The sublayer in which each target token attends to its source sentence. Spans skip it."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        width = config.heads * config.head_size
        self.query = Projection(config.dim, width, config.bias)
        self.key_value = Projection(config.dim, 2 * width, config.bias)
        self.attention = Attention(config)
        self.output = Projection(width, config.dim, config.bias)
        self.context_bias = None
        if config.cross_context:
            self.context_bias = nn.Parameter(torch.zeros(config.heads))

    def sentence_bias(self) -> Tensor | None:
        """[2, heads]: added to the scores of a token's own sentence, and of those before it."""
        if self.context_bias is None:
            return None
        return functional.pad(CROSS_BIAS + BIAS_GAIN * self.context_bias[None], (0, 0, 1, 0))

    def forward(self, states: Tensor, context: LayerContext) -> Tensor:
        tokens, spans = states, None
        if span_count := len(states) - context.graph.tokens:
            tokens, spans = states.split([context.graph.tokens, span_count])
        queries = self.query(self.pre_norm(tokens)).unflatten(1, (self.config.heads, -1))

        def project() -> Tensor:
            return self.key_value(context.source).unflatten(1, (2, self.config.heads, -1))

        stored = context.cache.source(self, project) if context.cache else project()
        keys, values = stored.unbind(1)
        mixed = self.attention(
            queries, keys, values, context.cross_edges, None, self.sentence_bias()
        )
        tokens = self.add(tokens, self.output(mixed))
        return tokens if spans is None else torch.cat([tokens, spans])


class FeedForward(Sublayer):
    """The sublayer that passes each node through a network of one hidden layer."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        is_relu = config.activation == "relu" and not config.gated
        expand, output = (BeforeRelu, AfterRelu) if is_relu else (Projection, Projection)
        self.expand = expand(config.dim, config.ff_dim, config.bias)
        self.output = output(config.ff_dim, config.dim, config.bias)
        self.gate = Projection(config.dim, config.ff_dim, config.bias) if config.gated else None

    def forward(self, states: Tensor) -> Tensor:
        inputs, activation = self.pre_norm(states), ACTIVATIONS[self.config.activation]
        if self.gate is None:
            hidden = activation(self.expand(inputs))
        else:
            hidden = activation(self.gate(inputs)) * self.expand(inputs)
        hidden = dropout(hidden, self.config.activation_dropout if self.training else 0.0)
        return self.add(states, self.output(hidden))


class Attention(nn.Module):
    """`attend` as a module, so that it follows train and eval mode and can be hooked."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.rate, self.backend = config.attention_dropout, config.backend
        self.scale = None if config.scale_attention else 1.0

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        edges: Edges | Blocks,
        relative: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """queries, keys, values: [rows, heads, head size]. Returns [queries, heads * head size]."""
        rate = self.rate if self.training else 0.0
        return attend(
            queries, keys, values, edges, relative, rate, self.backend, bias, self.scale
        ).flatten(1)


def make_norm(config: ModelConfig) -> nn.Module:
    kind = nn.LayerNorm if config.norm_type == "layer" else RMSNorm
    return kind(config.dim, config.norm_eps)
