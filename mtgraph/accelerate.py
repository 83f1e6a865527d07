"""The CPU's fast paths, applied to a network from outside. Each replaces one plain operation.

A module keeps its weights and its name, and only changes its class. So a user's layer gains as ours
do. On a GPU, RoPE and SwiGLU run in Triton, and the others fall back on torch.
"""

from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from mtgraph.data.windows import Window
from mtgraph.graphs.edges import Edges
from mtgraph.kernels.cpu import attention, linear, rowwise, sparse_linear
from mtgraph.kernels.cpu.int8 import Int8Linear
from mtgraph.kernels.triton.trial import fused
from mtgraph.model.cache import Cache, KeysValues
from mtgraph.model.layers import Activation, Dropout, FeedForward, Projection
from mtgraph.model.log_probs import Head
from mtgraph.model.positions import Rotate
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.tokenizers.protocol import Framing


class FastProjection(Projection):
    def forward(self, input: Tensor) -> Tensor:
        return linear.linear(input, self.weight, self.bias)


class BeforeRelu(Projection):
    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear.before_relu(input, self.weight, self.bias)


class AfterRelu(Projection):
    def forward(self, input: Tensor) -> Tensor:
        return sparse_linear.after_relu(input, self.weight, self.bias)


class FastRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rowwise.rms_norm(x, self.weight, self.eps)


class FastDropout(Dropout):
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return rowwise.dropout(input, self.p if self.training else 0.0, residual)


class FastActivation(Activation):
    def forward(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None or self.name != "silu" or x.shape != up.shape:
            return super().forward(x, up)
        if rowwise.suits(x, up):
            return rowwise.swiglu(x, up)
        return fused("swiglu", super().forward, x, up)


class FastRotate(Rotate):
    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        if rotation.requires_grad:  # The kernels give it no gradient.
            return super().forward(x, rotation)
        if rowwise.suits(x, rotation):
            return rowwise.rotate(x, rotation)
        return fused("rotate", super().forward, x, rotation)


class FastHead(Head):
    def linear(self, states: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return linear.linear(states, matrix, bias)

    def softmax(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        is_fused = logits.is_cpu and logits.dtype == torch.float32
        return (rowwise.softmax if is_fused else super().softmax)(logits, labels, weights)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        linear.add_matmul(total, left, right)


class Int8Head(FastHead):
    projection: Int8Linear

    def linear(self, states: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return self.projection(states)


class FastCache(Cache):
    def write(self, both: KeysValues, new: KeysValues, pools: Edges | None) -> None:
        if rowwise.suits(*both):
            attention.write_rows(both, new, self.new, pools)
        else:
            super().write(both, new, pools)


FAST: dict[type[nn.Module], type[nn.Module]] = {
    Projection: FastProjection,
    nn.RMSNorm: FastRMSNorm,
    Dropout: FastDropout,
    Activation: FastActivation,
    Rotate: FastRotate,
    Head: FastHead,
}


def accelerate(network: Transformer, without: Collection[type] = ()) -> Transformer:
    """`without` names the plain classes to leave alone, for benchmarks and tests."""
    for block in sublayers(network, FeedForward) * (FeedForward not in without):
        is_ours = (
            type(block).forward is FeedForward.forward
            and type(block.expand) is type(block.output) is Projection
        )
        if is_ours and block.config.activation == "relu" and not block.config.gated:
            block.expand.__class__, block.output.__class__ = BeforeRelu, AfterRelu
    for module in network.modules():
        if type(module) in FAST and type(module) not in without:
            module.__class__ = FAST[type(module)]
    return network


def store_by_column(network: Transformer) -> None:
    """Lay out the decoder's matrices as a CPU multiplies them fastest by a few rows."""
    layers = sublayers(network.decoder_layers, Projection)
    for matrix in network.output_matrix, *(layer.weight for layer in layers):
        if matrix.numel() >= 2**18:  # Smaller ones stay in the cache, and gain nothing.
            matrix.data = matrix.data.T.contiguous().T


def quantize(network: Transformer, framing: Framing | None = None) -> None:
    """Put every projection into 8 bits, the output's too. The network can then only decode.

    An nn.Linear in a user's layer stays as it is, as we do not know how it is used.
    """
    sizes = _input_sizes(network, framing) if framing and not network.encoder_layers else {}
    for module in sublayers(network, nn.Module):
        for name, child in module.named_children():
            if isinstance(child, Projection):
                setattr(module, name, Int8Linear(child.weight, child.bias, sizes.get(child)))
    # What all tokens share changes no probability, and would only take up levels.
    matrix, head = network.output_matrix.detach(), Int8Head(network.config.logit_cap)
    matrix = matrix if head.cap else matrix - matrix.mean(0)
    head.projection = Int8Linear(matrix, network.output_bias, sizes.get(network.head))
    network.head = head


@torch.no_grad()
def _input_sizes(network: Transformer, framing: Framing) -> dict[nn.Module, Tensor]:
    """How large each input of each projection is, in the model's prompt around made-up text.

    In a language model a few are always huge. Low ids are the common tokens.
    """
    sizes = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes[module] = nn.functional.normalize(inputs[0].flatten(0, -2), dim=1).norm(dim=0)

    ids = list(np.random.default_rng(0).integers(200, 3000, (4, 40)) % len(network.output_matrix))
    with ExitStack() as hooks:
        for module in network.head, *sublayers(network, Projection):
            hooks.enter_context(module.register_forward_pre_hook(note))
        network.logits(network.label_states(network.batch([Window(ids[:2], ids[2:])], framing)))
    return sizes
