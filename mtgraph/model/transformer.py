"""The encoder-decoder. It knows neither which graph it runs on nor which back end computes it."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtgraph.config.model import ModelConfig
from mtgraph.graphs.topology import Topology
from mtgraph.kernels.cpu.dropout import dropout
from mtgraph.model.batch import Batch, Side
from mtgraph.model.layers import DecoderLayer, EncoderLayer, Source
from mtgraph.model.loss import Loss, projected_loss
from mtgraph.model.r_drop import r_drop_loss


class Transformer(nn.Module):
    """`recompute` keeps only each layer's input, and runs the layer again for its gradient."""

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
        self.config, self.topology, self.recompute = config, topology, recompute
        self.target_embedding = _embedding(target_vocab, config.dim)
        self.source_embedding = (
            None if config.tie == "all" else _embedding(source_vocab, config.dim)
        )
        self.output_embedding = (
            _embedding(target_vocab, config.dim) if config.tie == "none" else None
        )
        self.source_norm = nn.LayerNorm(config.dim)
        self.target_norm = nn.LayerNorm(config.dim)

        def stack(layer: type[nn.Module], depth: int) -> nn.ModuleList:
            return nn.ModuleList(
                layer(config, topology.type_count, backend, index == depth - 1)
                for index in range(depth)
            )

        self.encoder_layers = stack(EncoderLayer, config.encoder_layers)
        self.decoder_layers = stack(DecoderLayer, config.decoder_layers)
        final_norm = nn.LayerNorm if config.norm == "pre" else nn.Identity
        self.encoder_norm = final_norm(config.dim)
        self.decoder_norm = final_norm(config.dim)

    @property
    def device(self) -> torch.device:
        return self.target_embedding.device

    @property
    def output_matrix(self) -> Tensor:
        """[target vocabulary, dim]"""
        return self.target_embedding if self.output_embedding is None else self.output_embedding

    def forward(self, batch: Batch, label_smoothing: float = 0.0, r_drop: float = 0.0) -> Loss:
        """With `r_drop`, the mean of two passes plus that many times their disagreement."""
        passes = [
            self._dropout(self.decode(batch), self.config.classifier_dropout)
            for _ in range(2 if r_drop else 1)
        ]
        if r_drop:
            return r_drop_loss(passes, self.output_matrix, batch.labels, label_smoothing, r_drop)
        return projected_loss(passes[0], self.output_matrix, batch.labels, label_smoothing)

    def logits(self, states: Tensor) -> Tensor:
        """[rows, dim] -> [rows, target vocabulary]"""
        return nn.functional.linear(states, self.output_matrix)

    def encode(self, source: Side) -> list[Tensor]:
        """For each decoder layer, the keys and values: [source tokens, 2, heads, head size]."""
        table = self.target_embedding if self.source_embedding is None else self.source_embedding
        states = self._embed(table, self.source_norm, source.ids, source.positions)
        for layer in self.encoder_layers:
            states = self._run(layer, states, source.graph)
        states = self.encoder_norm(states)
        layers = cast(list[DecoderLayer], self.decoder_layers)
        return [layer.cross_attention.read(states) for layer in layers]

    def decode(self, batch: Batch) -> Tensor:
        """The final state of every target token, given the true earlier ones: [tokens, dim]."""
        encoded = self.encode(batch.source)
        states = self.embed_target(batch.target.ids, batch.target.positions)
        for layer, keys_values in zip(self.decoder_layers, encoded, strict=True):
            states = self._run(layer, states, batch.target.graph, Source(keys_values, batch.cross))
        return self.decoder_norm(states)

    def embed_target(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._embed(self.target_embedding, self.target_norm, ids, positions)

    def _embed(self, table: Tensor, norm: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        states = nn.functional.embedding(ids, table) * config.dim**0.5
        if config.positions != "relative":
            states = states + sinusoids(positions, config.dim)
        rate = config.dropout if config.input_dropout is None else config.input_dropout
        return self._dropout(norm(states), rate)

    def _dropout(self, states: Tensor, rate: float) -> Tensor:
        return dropout(states, rate if self.training else 0.0)

    def _run(self, layer: nn.Module, *inputs: Any) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """[tokens] -> [tokens, dim], the absolute positions of Vaswani et al."""
    rates = 10_000 ** (-torch.arange(0, dim, 2, device=positions.device) / dim)
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]


def _embedding(vocabulary: int, dim: int) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(vocabulary, dim), std=dim**-0.5))
