"""The encoder-decoder. It knows neither which graph it runs on nor which back end computes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mtgraph.config.model import ModelConfig
from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.graphs.edges import Blocks, Edges
from mtgraph.graphs.topology import Topology
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.kernels.cpu.linear import linear
from mtgraph.model.batch import OUR_FRAMING, Batch, Side, make_batch
from mtgraph.model.cache import Cache
from mtgraph.model.layers import (
    BIAS_GAIN,
    SPAN_BIAS,
    CrossAttention,
    DecoderLayer,
    EncoderLayer,
    LayerConfig,
    LayerContext,
    make_norm,
)
from mtgraph.model.loss import Loss, chunk_rows, projected_loss
from mtgraph.model.pooling import bias_table
from mtgraph.model.positions import learned_positions, sinusoids, type_buckets
from mtgraph.model.r_drop import r_drop_loss
from mtgraph.targets import Target, locate
from mtgraph.tokenizers.protocol import Framing

M = TypeVar("M", bound=nn.Module)


class Transformer(nn.Module):
    """The translation network: embeddings, an encoder, a decoder and the output projection.

    `recompute` keeps only each layer's input, and runs the layer again for its gradient.
    """

    def __init__(
        self,
        config: ModelConfig,
        topology: Topology,
        source_vocab: int,
        target_vocab: int,
        backend: str = "auto",
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.topology = config, topology
        self.backend, self.recompute = backend, recompute
        dim, tie = config.dim, config.tie
        self.target_embedding = _table(target_vocab, dim)
        self.source_embedding = _table(source_vocab, dim) if tie in ("target", "none") else None
        self.output_embedding = _table(target_vocab, dim) if tie in ("inputs", "none") else None
        self.output_bias = nn.Parameter(torch.zeros(target_vocab)) if config.output_bias else None
        self.source_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.target_norm = make_norm(config) if config.embedding_norm else nn.Identity()

        self.encoder_layers = self._stack("encoder_layer", EncoderLayer)
        self.decoder_layers = self._stack("decoder_layer", DecoderLayer)
        self.encoder_norm = make_norm(config) if config.norm == "pre" else nn.Identity()
        self.decoder_norm = make_norm(config) if config.norm == "pre" else nn.Identity()

        self.source_positions = self.target_positions = None
        if config.absolute_positions == "learned":
            self.source_positions = _table(config.max_positions, dim)
            self.target_positions = _table(config.max_positions, dim)
        self.encoder_position_bias = self.decoder_position_bias = None
        if config.relative_positions == "buckets":
            self.encoder_position_bias = _table(config.buckets, config.heads)
            self.decoder_position_bias = _table(config.buckets, config.heads)
            for stack, causal in ("encoder", False), ("decoder", True):
                if config.types_by_distance and not topology.is_complete:
                    by_type = nn.Parameter(torch.zeros(topology.type_count, config.heads))
                    self.register_parameter(f"{stack}_type_bias", by_type)
                    gate = nn.Parameter(torch.zeros(config.heads)) if config.is_anchored else None
                    self.register_parameter(f"{stack}_context_bias", gate)
                else:
                    buckets = type_buckets(config, topology, causal)
                    self.register_buffer(f"{stack}_buckets", buckets, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.target_embedding.device

    @property
    def output_matrix(self) -> Tensor:
        """[target vocabulary, dim]"""
        return self.target_embedding if self.output_embedding is None else self.output_embedding

    def weights_in_backward_order(self) -> list[nn.Parameter]:
        """As their gradients are completed: the reverse of the order of their first use."""

        def named(*prefixes: str) -> list[nn.Parameter]:
            return [w for name, w in self.named_parameters() if name.startswith(prefixes)]

        used = [self.target_embedding] if self.source_embedding is None else []
        used += named("source_", "encoder_")
        used += [*named("target_", "decoder_"), *self.parameters()]
        return list(dict.fromkeys(used))[::-1]

    def batch(
        self, windows: Sequence[Window], framing: Framing = OUR_FRAMING, label_context: bool = False
    ) -> Batch:
        """The windows as this model reads them, on the CPU."""
        batch = make_batch(windows, self.topology, framing, self.config, label_context)
        return batch.planned() if self.device.type == "cuda" else batch

    def forward(
        self,
        batch: Batch,
        label_smoothing: float = 0.0,
        r_drop: float = 0.0,
        context_weight: float = 0.0,
    ) -> Loss:
        """With `r_drop`, the mean of two passes plus that many times their disagreement.

        Labels of context sentences add `context_weight` times their loss, and to the total alone.
        """
        passes = [
            self._dropout(self.decode(batch), self.config.classifier_dropout)
            for _ in range(2 if r_drop else 1)
        ]
        matrix, bias = self.output_matrix, self.output_bias

        def loss(states: Sequence[Tensor], labels: Tensor) -> Loss:
            if r_drop:
                return r_drop_loss(list(states), matrix, labels, label_smoothing, r_drop, bias)
            return projected_loss(states[0], matrix, labels, label_smoothing, bias)

        if batch.target_tokens == len(batch.labels):
            return loss(passes, batch.labels)
        parts = (rows.tensor_split([batch.target_tokens]) for rows in (batch.labels, *passes))
        own, context = (loss(states, labels) for labels, *states in zip(*parts, strict=True))
        return own._replace(total=own.total + context_weight * context.total)

    def logits(self, states: Tensor) -> Tensor:
        """[rows, dim] -> [rows, target vocabulary]"""
        return linear(states, self.output_matrix, self.output_bias)

    def encode(self, source: Side) -> Tensor:
        """[source tokens, dim]"""
        table = self.target_embedding if self.source_embedding is None else self.source_embedding
        states = self._embed(source, table, self.source_positions, self.source_norm)
        bias = self.position_bias("encoder")
        for layer in self.encoder_layers:
            is_last = layer is self.encoder_layers[-1]
            context = LayerContext(source.graph, bias, is_last)
            states = self._run(layer, states, context, self.config.encoder_layer is not None)
        return self.encoder_norm(states)

    def log_probs(self, batch: Batch) -> Tensor:
        """[labels]"""
        size = chunk_rows(len(self.output_matrix), self.device)
        parts = zip(self.decode(batch).split(size), batch.labels[:, None].split(size), strict=True)
        return torch.cat([self.logits(x).float().log_softmax(1).gather(1, y) for x, y in parts])[
            :, 0
        ]

    def decode(self, batch: Batch) -> Tensor:
        """The state that predicts each label, given the true earlier tokens: [labels, dim]."""
        states = self.run_decoder(batch.target, self.encode(batch.source), batch.cross)
        return states if batch.labelled_rows is None else states[batch.labelled_rows]

    def run_decoder(
        self,
        target: Side,
        encoded: Tensor,
        cross: Edges | Blocks,
        cache: Cache | None = None,
    ) -> Tensor:
        """The final state of each target token: [tokens, dim]. `cache` holds the earlier tokens."""
        states, bias = self.embed_target(target), self.position_bias("decoder")
        for number, layer in enumerate(self.decoder_layers, 1):
            is_last = number == self.config.decoder_layers
            context = LayerContext(target.graph, bias, is_last, encoded, cross, cache)
            states = self._run(layer, states, context, self.config.decoder_layer is not None)
        return self.final_states(states)

    def embed_target(self, target: Side) -> Tensor:
        return self._embed(target, self.target_embedding, self.target_positions, self.target_norm)

    def final_states(self, states: Tensor) -> Tensor:
        """From the last decoder layer's states to those that predict."""
        states = self.decoder_norm(states)
        return states * self.config.dim**-0.5 if self.config.scale_output else states

    def position_bias(self, stack: str) -> Tensor | None:
        """[edge types, heads]"""
        by_bucket = getattr(self, f"{stack}_position_bias")
        if (by_type := getattr(self, f"{stack}_type_bias", None)) is not None:
            gate = getattr(self, f"{stack}_context_bias")
            of_context = None if gate is None else SPAN_BIAS + BIAS_GAIN * gate
            return bias_table(by_bucket, BIAS_GAIN * by_type, of_context)
        return None if by_bucket is None else by_bucket[getattr(self, f"{stack}_buckets")]

    def _embed(self, side: Side, words: Tensor, places: Tensor | None, norm: nn.Module) -> Tensor:
        config = self.config
        states = functional.embedding(side.ids, words)
        if side.masked is not None:
            states = states.masked_fill(side.masked[:, None], 0)
        if config.scale_embedding:
            states = states * config.dim**0.5
        if places is not None:
            states = states + learned_positions(side.positions, side.longest, places)
        elif config.absolute_positions:
            states = states + sinusoids(side.positions, config.dim, config.absolute == "fairseq")
        rate = config.dropout if config.input_dropout is None else config.input_dropout
        return self._dropout(norm(states), rate)

    def _dropout(self, states: Tensor, rate: float) -> Tensor:
        return dropout(states, rate if self.training else 0.0)

    def _run(self, layer: nn.Module, states: Tensor, context: LayerContext, is_own: bool) -> Tensor:
        graph = context.graph
        rows = graph.tokens if context.drops_spans else graph.nodes
        if is_own:
            # Our layers add and drop the spans' rows themselves. A user's gets a row for each node.
            states = functional.pad(states, (0, 0, 0, graph.nodes - len(states)))
            context = replace(context, drops_spans=False)
        if self.recompute and self.training:
            states = checkpoint(layer, states, context, use_reentrant=False)
        else:
            states = layer(states, context)
        return states[:rows] if is_own else states

    def _stack(self, key: str, built_in: type[nn.Module]) -> nn.ModuleList:
        """The layers of one side: `built_in` ones, or those that `model.KEY._target_` names."""
        build: Any = built_in
        if (own := getattr(self.config, key)) is not None:
            build = Target(f"model.{key}", own, ["config"])
            self.config = replace(self.config, **{key: build.config})
        layers = nn.ModuleList()
        for index in range(getattr(self.config, f"{key}s")):
            config = LayerConfig(
                **vars(self.config),
                index=index,
                edge_types=self.topology.type_count,
                backend=self.backend,
            )
            layers.append(build(config) if own is None else _own_layer(build, config))
        return layers


def sublayers(layer: nn.Module, kind: type[M]) -> list[M]:
    return [module for module in layer.modules() if isinstance(module, kind)]


def _own_layer(target: Target, config: LayerConfig) -> nn.Module:
    try:
        layer = target(config=config)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{target} cannot be built: {locate(error)}") from error
    if not isinstance(layer, nn.Module):
        raise UserError(f"{target} must make a torch.nn.Module, not a {type(layer).__name__}.")
    if target.key == "model.encoder_layer" and sublayers(layer, CrossAttention):
        raise UserError(f"{target} has a CrossAttention, which only a decoder layer can use.")
    return layer


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(rows, width), std=width**-0.5))
