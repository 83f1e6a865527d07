"""torch.nn.Transformer on padded, length-sorted batches: what a careful user of torch would write.

It has the shape, dropout, loss and optimizer of a config of ours, and sinusoidal positions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData
from mtgraph.kernels.torch_settings import without_cudnn_attention
from mtgraph.model.positions import sinusoids
from mtgraph.training.precision import Precision

PADDING, MAX_LENGTH = -1, 4096


class Padded(NamedTuple):
    """source, target: [sentences, length]. The target has its start and its end."""

    source: Tensor
    target: Tensor
    target_tokens: int


class Network(nn.Module):
    """The Transformer with one table for both embeddings and the output."""

    def __init__(self, config: ModelConfig, vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Parameter(torch.randn(vocabulary, config.dim) * config.dim**-0.5)
        self.register_buffer("positions", sinusoids(torch.arange(MAX_LENGTH), config.dim))
        self.register_buffer("future", torch.ones(MAX_LENGTH, MAX_LENGTH, dtype=bool).triu(1))
        shape = config.heads, config.encoder_layers, config.decoder_layers, config.ff_dim
        style = {"batch_first": True, "norm_first": config.norm == "pre", "bias": config.bias}
        self.body = nn.Transformer(config.dim, *shape, config.dropout, **style)
        # torch has one rate for all three kinds, and would pay for dropout that we do not apply.
        for module in self.body.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = config.attention_dropout
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = config.activation_dropout

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        length, padding = target.shape[1], source == PADDING
        states = self.body(
            self.embed(source),
            self.embed(target),
            tgt_mask=self.future[:length, :length],
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return functional.linear(states, self.table)

    def embed(self, ids: Tensor) -> Tensor:
        states = functional.embedding(ids.clamp(min=0), self.table) * self.config.dim**0.5
        return functional.dropout(states + self.positions[: ids.shape[1]], self.config.dropout)


class Baseline:
    """The network with its optimizer and its batches, which are all made beforehand."""

    def __init__(
        self, config: RunConfig, data: PreparedData, device: torch.device, precision: Precision
    ) -> None:
        self.config, self.device, self.precision = config.trainer, device, precision
        vocabulary = max(len(data.subwords.source), len(data.subwords.target))
        self.network = Network(config.model, vocabulary).to(device)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 1e-4, fused=True)
        self.data = data

    def batches(self, steps: int) -> list[list[Padded]]:
        """For each step, as many micro-batches as ours has, of as many real tokens."""
        count = -(-self.config.batch_tokens // self.config.micro_batch_tokens)
        drawn = self._drawn(min(self.config.batch_tokens, self.config.micro_batch_tokens))
        return [[next(drawn) for _ in range(count)] for _ in range(steps)]

    def step(self, micro_batches: list[Padded]) -> int:
        """Returns the real target tokens."""
        tokens = sum(batch.target_tokens for batch in micro_batches)
        self.optimizer.zero_grad()
        for batch in micro_batches:
            source, target = (ids.to(self.device, non_blocking=True) for ids in batch[:2])
            with self.precision.matmuls():
                # cuDNN would plan for each of its shapes, as it would for ours.
                with self.precision.autocast(self.device), without_cudnn_attention():
                    loss = functional.cross_entropy(
                        self.network(source, target[:, :-1]).flatten(0, 1),
                        target[:, 1:].flatten(),
                        ignore_index=PADDING,
                        reduction="sum",
                        label_smoothing=self.config.label_smoothing,
                    )
                (loss / tokens).backward()
        if self.config.clip_norm:
            nn.utils.clip_grad_norm_(self.network.parameters(), self.config.clip_norm)
        self.optimizer.step()
        return tokens

    def _drawn(self, tokens: int) -> Iterator[Padded]:
        split, framing = self.data.train, self.data.subwords.framing
        # By the longer side and then the target, which pads less than by either side alone.
        sizes = split.target.lengths + 1
        order = np.lexsort([sizes, np.maximum(split.source.lengths + 1, sizes)])
        numbers = sizes[order].cumsum() // tokens
        groups = np.split(order, np.flatnonzero(np.diff(numbers)) + 1)
        random = np.random.default_rng(0)
        while True:
            for number in random.permutation(len(groups)):
                rows = groups[number]
                source = self._pad([[*split.source[n].tolist(), framing.end] for n in rows])
                target = [[framing.start, *split.target[n].tolist(), framing.end] for n in rows]
                yield Padded(source, self._pad(target), int(sizes[rows].sum()))

    def _pad(self, sentences: list[list[int]]) -> Tensor:
        ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, sentences)], True, PADDING)
        return ids.pin_memory() if self.device.type == "cuda" else ids
