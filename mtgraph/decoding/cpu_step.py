"""A decoding step of the built-in layers, on arrays.

It computes what `Transformer.run_decoder` does. A step has few rows, so on a CPU the modules and
their checks would take longer than the arithmetic.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mtgraph.attention.dispatch import note_use
from mtgraph.decoding.cache import KVCache
from mtgraph.graphs.edges import Edges
from mtgraph.kernels.cpu.attention import StepAttention
from mtgraph.kernels.cpu.int8 import Int8Linear
from mtgraph.kernels.cpu.rms_norm import RMSNorm, normalised
from mtgraph.kernels.cpu.threads import array
from mtgraph.model.batch import Side
from mtgraph.model.layers import ACTIVATIONS, DecoderLayer, Sublayer
from mtgraph.model.transformer import Encoded, Transformer, sublayers

OnArrays = Callable[[np.ndarray], np.ndarray]


def suits(network: Transformer) -> bool:
    return (
        network.device.type == "cpu"
        and network.target_embedding.dtype == torch.float32
        and network.config.decoder_layer is None
        and network.backend in ("auto", "numba")
        and not (network.training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


class CpuStep:
    """The decoder of one batch, with its sources and caches."""

    def __init__(
        self, network: Transformer, encoded: Encoded, caches: Sequence[Sequence[KVCache]]
    ) -> None:
        self.network, self.bias = network, by_head(network.position_bias("decoder"))
        parts = zip(sublayers(network.decoder_layers, DecoderLayer), encoded, caches, strict=True)
        self.layers = [Layer(layer, source, cache) for layer, (source,), (cache,) in parts]

    @np.errstate(all="ignore")  # The search reports a model that gives no numbers.
    def __call__(self, target: Side, cross: Edges) -> Tensor:
        """The final state of each target token: [tokens, dim]."""
        note_use("numba")
        graph, config = target.graph, self.network.config
        attention = partial(StepAttention, is_scaled=config.scale_attention)
        within, across = attention(graph.edges), attention(cross)
        states = np.zeros((graph.nodes, config.dim), np.float32)
        states[: graph.tokens] = self.network.embed_target(target).numpy()
        for layer in self.layers:
            if layer is self.layers[-1] and graph.nodes > graph.tokens:
                within = attention(graph.token_edges)
            states = layer.self_attention(states, within, graph.pools, self.bias)
            layer.cross_attention(states[: graph.tokens], across)
            layer.feed_forward(states)
        return self.network.final_states(torch.from_numpy(states))


class Layer:
    """A `DecoderLayer` that changes its states, [nodes, dim], in place."""

    def __init__(self, layer: DecoderLayer, source: Tensor, cache: KVCache) -> None:
        own, cross, feed = layer.self_attention, layer.cross_attention, layer.feed_forward
        self.own, self.cross, self.feed = Residual(own), Residual(cross), Residual(feed)
        self.qkv, self.query, self.expand = map(on_arrays, (own.qkv, cross.query, feed.expand))
        self.gate = feed.gate and on_arrays(feed.gate)
        self.activation = on_arrays(ACTIVATIONS[own.config.activation])
        self.relative = None if own.relative is None else array(own.relative)
        self.source, self.cache = source.numpy(), cache
        self.cross_bias = by_head(cross.sentence_bias())
        self.heads = own.config.heads, own.config.head_size

    def self_attention(
        self,
        states: np.ndarray,
        attend: StepAttention,
        pools: Edges | None,
        bias: np.ndarray | None,
    ) -> np.ndarray:
        """Returns the states of the nodes that attend."""
        projected = self.qkv(self.own.before(states)).reshape(-1, 3, *self.heads)
        stored, states = self.cache.extend(projected[:, 1:], pools), states[: attend.queries]
        self.own.add(states, attend(projected[: len(states), 0], stored, self.relative, bias))
        return states

    def cross_attention(self, states: np.ndarray, attend: StepAttention) -> None:
        queries = self.query(self.cross.before(states)).reshape(-1, *self.heads)
        self.cross.add(states, attend(queries, self.source, None, self.cross_bias))

    def feed_forward(self, states: np.ndarray) -> None:
        inputs = self.feed.before(states)
        hidden = self.activation((self.gate or self.expand)(inputs))
        self.feed.add(states, hidden * self.expand(inputs) if self.gate else hidden)


class Residual:
    """A sublayer's norm and its output projection."""

    def __init__(self, sublayer: Sublayer) -> None:
        self.norm, self.output = on_arrays(sublayer.norm), on_arrays(sublayer.output)
        self.is_pre = sublayer.config.norm == "pre"

    def before(self, states: np.ndarray) -> np.ndarray:
        return self.norm(states) if self.is_pre else states

    def add(self, states: np.ndarray, hidden: np.ndarray) -> None:
        states += self.output(hidden)
        if not self.is_pre:
            states[...] = self.norm(states)


def on_arrays(module: nn.Module | Callable[[Tensor], Tensor]) -> OnArrays:
    if isinstance(module, Int8Linear):
        return module.product
    if isinstance(module, RMSNorm):
        gain, eps = array(module.weight), module.eps
        return lambda x: normalised(x, gain, eps)[0]
    return lambda x: module(torch.from_numpy(x)).numpy()


def by_head(bias: Tensor | None) -> np.ndarray | None:
    """[types, heads] -> [heads, types]"""
    return None if bias is None else array(bias.T.contiguous())
