"""8-bit matrix products for decoding on a CPU."""

import warnings

import torch
from torch import Tensor, nn

from mtgraph.errors import UserError
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.model.transformer import Transformer


class Int8Linear(nn.Module):
    """A projection with one scale for each row of the weights and each row of the input.

    torch's dynamic quantisation takes one input scale for the whole batch, which would make a
    translation depend on its neighbours.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        scales = weight.abs().amax(1).clamp_min(1e-12) / 127
        zeros = torch.zeros(len(weight), dtype=torch.long)
        with warnings.catch_warnings():
            # Deprecated, but torch has no other int8 product that is fast without VNNI.
            warnings.simplefilter("ignore", UserWarning)
            rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)

    def forward(self, inputs: Tensor) -> Tensor:
        scales = inputs.abs().amax(1, keepdim=True).clamp_min_(1e-12)
        scaled = inputs.new_empty(len(inputs) + 1, inputs.shape[1])
        torch.div(inputs, scales, out=scaled[:-1])
        # One more row pins the batch's range to [-1, 1].
        scaled[-1], scaled[-1, 0] = 1, -1
        # Seven bits for the inputs, since AVX2's 16-bit sums of pairs would saturate with eight.
        product = torch.ops.quantized.linear_dynamic(scaled, self.packed, True)[:-1].mul_(scales)
        return product if self.bias is None else product.add_(self.bias)


def quantize(network: Transformer) -> None:
    """Replace every projection, the output's too. The network can then only decode.

    An nn.Linear in a user's layer stays as it is, as we do not know how it is used.
    """
    if not hasattr(torch.ops.quantized, "linear_dynamic"):
        raise UserError(f"torch {torch.__version__} has no int8 product. Translate without int8.")
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = torch.backends.quantized.supported_engines[0]
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, Projection):
                setattr(module, name, Int8Linear(child.weight, child.bias))
    network.logits = Int8Linear(network.output_matrix, network.output_bias).forward  # type: ignore[method-assign,assignment]
