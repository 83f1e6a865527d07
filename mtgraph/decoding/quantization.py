"""A network whose matrix products are in 8 bits, for decoding on a CPU."""

from mtgraph.kernels.cpu.int8 import Int8Linear
from mtgraph.kernels.cpu.linear import Projection
from mtgraph.model.transformer import Transformer


def quantize(network: Transformer) -> None:
    """Replace every projection, the output's too. The network can then only decode.

    An nn.Linear in a user's layer stays as it is, as we do not know how it is used.
    """
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, Projection):
                setattr(module, name, Int8Linear(child.weight, child.bias))
    # What all tokens share changes no probability, and would only take up levels.
    matrix = network.output_matrix.detach()
    output = Int8Linear(matrix - matrix.mean(0), network.output_bias)
    network.logits = output.forward  # type: ignore[method-assign,assignment]
