"""Building a network whose weights are about to be loaded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_FILLS = (
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
    Tensor.normal_,
    Tensor.uniform_,
)


class uninitialized(TorchFunctionMode):
    """A context in which new weights are left unfilled. Drawing them takes longer than loading.

    Not torch's meta device, which would also empty the buffers that no file restores.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function in RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))
