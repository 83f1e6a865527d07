"""The Transformer: embeddings, an encoder unless it has no layers, a decoder, and the head."""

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
from mtgraph.model.batch import OUR_FRAMING, Batch, Side, make_batch
from mtgraph.model.cache import Cache
from mtgraph.model.layers import (
    CrossAttention,
    Dropout,
    Layer,
    LayerConfig,
    LayerContext,
    make_norm,
)
from mtgraph.model.log_probs import LABEL, Head, Inputs
from mtgraph.model.positions import Positions, relative_positions, routing_of, sinusoids, table
from mtgraph.targets import Target, locate
from mtgraph.tokenizers.protocol import Framing

M = TypeVar("M", bound=nn.Module)


class Transformer(nn.Module):
    """The translation network. States have no padding: they are [tokens, dim].

    The graph comes with the batch. The network asks its `topology` only for the edge types.
    `recompute` keeps only each layer's input, and runs the layer again for its gradient.
    """

    # False if a layer's weights are gathered or widened for each call, which no recording can do.
    has_fixed_weights = True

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
        config = config.for_graph(topology.config)
        self.topology, self.backend, dim, tie = topology, backend, config.dim, config.tie
        self.target_embedding = table(target_vocab, dim)
        self.source_embedding = table(source_vocab, dim) if tie in ("target", "none") else None
        self.output_embedding = table(target_vocab, dim) if tie in ("inputs", "none") else None
        self.output_bias = nn.Parameter(torch.zeros(target_vocab)) if config.output_bias else None
        has_encoder, ends_in_norm = config.encoder_layers > 0, config.norm != "post"
        self.source_norm = (
            make_norm(config) if config.embedding_norm and has_encoder else nn.Identity()
        )
        self.target_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        rate = config.input_dropout
        self.input_dropout = Dropout(config.dropout if rate is None else rate)

        shared = LayerConfig(**vars(config), edge_types=topology.type_count, backend=backend)
        self.encoder_layers = Stack(shared, "encoder", cross=False, recompute=recompute)
        self.decoder_layers = Stack(shared, "decoder", cross=has_encoder, recompute=recompute)
        self.encoder_norm = make_norm(config) if ends_in_norm and has_encoder else nn.Identity()
        self.decoder_norm = make_norm(config) if ends_in_norm else nn.Identity()
        self.classifier_dropout, self.head = (
            Dropout(config.classifier_dropout),
            Head(config.logit_cap),
        )

        is_learned = config.absolute_positions == "learned"
        self.source_positions = table(config.max_positions, dim) if is_learned else None
        self.target_positions = table(config.max_positions, dim) if is_learned else None
        self.encoder_positions = (
            relative_positions(config, topology, causal=False) if has_encoder else Positions()
        )
        self.decoder_positions = relative_positions(config, topology, causal=True)
        # With the defaults of a user's layers filled in.
        self.config = replace(
            config, encoder_layer=self.encoder_layers.own, decoder_layer=self.decoder_layers.own
        )

    def forward(self, batch: Batch) -> Tensor:
        """The log-probability of each label, given the true earlier tokens: [labels]."""
        return self.head.log_probs(self.head_inputs(self.label_states(batch)), batch.labels)[
            :, LABEL
        ]

    def label_states(self, batch: Batch) -> Tensor:
        """The state that predicts each label: [labels, dim]."""
        encoded = self.encode(batch.source) if batch.source else None
        states = self.run_decoder(batch.target, encoded, batch.cross)
        rows = batch.labelled_rows
        return self.classifier_dropout(states if rows is None else states[rows])

    def encode(self, source: Side) -> Tensor:
        words = self.target_embedding if self.source_embedding is None else self.source_embedding
        states = self._embed(source, words, self.source_positions, self.source_norm)
        return self.encoder_norm(self.encoder_layers(states, source, self.encoder_positions))

    def run_decoder(
        self,
        target: Side,
        encoded: Tensor | None,
        cross: Edges | Blocks | None,
        cache: Cache | None = None,
    ) -> Tensor:
        """The last state of each target token. In decoding, `cache` holds the earlier tokens."""
        states = self._embed(target, self.target_embedding, self.target_positions, self.target_norm)
        states = self.decoder_layers(states, target, self.decoder_positions, encoded, cross, cache)
        states = self.decoder_norm(states)
        return states * self.config.dim**-0.5 if self.config.scale_output else states

    def logits(self, states: Tensor) -> Tensor:
        """[rows, dim] -> [rows, target vocabulary]"""
        return self.head(*self.head_inputs(states))

    def head_inputs(self, states: Tensor) -> Inputs:
        return states, self.output_matrix, self.output_bias

    @property
    def output_matrix(self) -> Tensor:
        """[target vocabulary, dim]"""
        return self.target_embedding if self.output_embedding is None else self.output_embedding

    @property
    def device(self) -> torch.device:
        return self.target_embedding.device

    @property
    def slides(self) -> bool:
        """Whether a long document is read in windows of the trained length, and not whole."""
        routing = routing_of(self.config, self.topology)
        if routing and routing.rates is not None:
            return routing.reads_all(self.config.max_positions, sentences=2)
        return not self.config.encoder_layers

    @property
    def can_replay(self) -> bool:
        """Whether a decoding step can be recorded. On a CPU, that needs our attention kernel."""
        if self.target_embedding.is_cuda:  # A user's layer might wait for the device.
            return self.has_fixed_weights and not self.config.decoder_layer
        is_plain = self.target_embedding.dtype == torch.float32 and not torch.is_autocast_enabled(
            "cpu"
        )
        is_on_kernel = self.target_embedding.is_cpu and self.backend in ("auto", "numba")
        return is_plain and is_on_kernel and self.has_fixed_weights

    def batch(
        self, windows: Sequence[Window], framing: Framing = OUR_FRAMING, label_context: bool = False
    ) -> Batch:
        """The windows as this model reads them, on the CPU."""
        batch = make_batch(windows, self.topology, framing, self.config, label_context)
        return batch.planned() if self.device.type == "cuda" else batch

    def weights_in_backward_order(self) -> list[nn.Parameter]:
        """As their gradients are completed: the reverse of the order of their first use."""

        def named(*prefixes: str) -> list[nn.Parameter]:
            return [w for name, w in self.named_parameters() if name.startswith(prefixes)]

        used = [self.target_embedding] if self.source_embedding is None else []
        used += named("source_") + named("encoder_positions") + named("encoder_")
        used += named("target_") + named("decoder_positions") + named("decoder_")
        return list(dict.fromkeys([*used, *self.parameters()]))[::-1]

    def _embed(self, side: Side, words: Tensor, places: Tensor | None, norm: nn.Module) -> Tensor:
        config, states = self.config, functional.embedding(side.ids, words)
        if side.masked is not None:
            states = states.masked_fill(side.masked[:, None], 0)
        if config.scale_embedding:
            states = states * config.dim**0.5
        if places is not None:
            # A search on a GPU may run a few steps past its limit, and drops what they give.
            states = states + functional.embedding(
                side.positions.clamp(max=len(places) - 1), places
            )
        elif config.absolute_positions:
            states = states + sinusoids(side.positions, config.dim, config.absolute == "fairseq")
        return self.input_dropout(norm(states))


class Stack(nn.ModuleList):
    """The layers of the encoder or the decoder: ours, or those that `model.NAME_layer` names."""

    def __init__(self, config: LayerConfig, name: str, cross: bool, recompute: bool) -> None:
        super().__init__()
        own: Any = getattr(config, f"{name}_layer")
        target = Target(f"model.{name}_layer", own, ["config"]) if own else None
        self.own, self.recompute = target.config if target else None, recompute
        self.reaches = [config.reach_of(n) for n in range(getattr(config, f"{name}_layers"))]
        for index in range(len(self.reaches)):
            changes: dict[str, Any] = {"index": index, f"{name}_layer": self.own}
            config = replace(config, **changes)
            self.append(_own_layer(target, config, cross) if target else Layer(config, cross))

    def forward(
        self,
        states: Tensor,
        side: Side,
        positions: Positions,
        source: Tensor | None = None,
        cross: Edges | Blocks | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """[tokens, dim] -> [tokens, dim]. In between, the spans have rows too."""
        contexts = {
            reach: LayerContext(graph, positions(side.positions, reach), source, cross, cache)
            for reach, graph in side.graphs.items()
        }
        if self.own:  # Our layers add and drop the spans' rows themselves.
            states = functional.pad(states, (0, 0, 0, side.graph.nodes - len(states)))
        for number, (layer, reach) in enumerate(zip(self, self.reaches, strict=True), 1):
            context = contexts[reach]
            if number == len(self) and not self.own:
                context = context._replace(drops_spans=True)
            if self.recompute and self.training:
                states = checkpoint(layer, states, context, use_reentrant=False)
            else:
                states = layer(states, context)
        return states[: side.graph.tokens] if self.own else states


def sublayers(layer: nn.Module, kind: type[M]) -> list[M]:
    return [module for module in layer.modules() if isinstance(module, kind)]


def _own_layer(target: Target, config: LayerConfig, cross: bool) -> nn.Module:
    try:
        layer: Any = target(config=config)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{target} cannot be built: {locate(error)}") from error
    if not isinstance(layer, nn.Module):
        raise UserError(f"{target} must make a torch.nn.Module, not a {type(layer).__name__}.")
    if not cross and sublayers(layer, CrossAttention):
        raise UserError(
            f"{target} has a CrossAttention, which only a decoder with an encoder can use."
        )
    return layer
