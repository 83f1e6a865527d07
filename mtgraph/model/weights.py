"""Building a network again, for weights that are about to be loaded.

A user's layer may draw more than weights: buffers that are not persistent, plain tensors, arrays
and numbers. So it is always built in full and from a seed, and its arrays are stored with it.
"""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from mtgraph.config.model import ModelConfig
from mtgraph.model.tensor_files import Weights
from mtgraph.model.transformer import Stack

RANDOM_FILLS = (
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
    Tensor.normal_,
    Tensor.uniform_,
)
LAYER = re.compile(r"layers\.\d+")
MODULE_INTERNALS = vars(nn.Module()).keys()


class uninitialized(TorchFunctionMode):
    """A context in which our own weights are left unfilled. Drawing takes longer than loading.

    Not torch's meta device, which would also empty the buffers that no file restores.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function in RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@contextmanager
def drawing(seed: int) -> Iterator[None]:
    """Seed torch. NumPy and Python draw alike under any seed, and then go on where they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def rebuilding(config: ModelConfig, seed: int) -> Iterator[None]:
    """For a network that was first built while `drawing(seed)`."""
    with torch.random.fork_rng([]), drawing(seed) if config.targets else uninitialized():
        yield


@contextmanager
def layer_by_layer(take: Callable[[nn.Module], None] = lambda _: None) -> Iterator[None]:
    """Each layer that is built goes to `take`, and then its weights go to the meta device."""

    def finished(parent: nn.Module, _name: str, layer: nn.Module) -> None:
        if isinstance(parent, Stack):
            take(layer)
            for weight in layer.parameters():
                empty(weight, "meta")

    with register_module_module_registration_hook(finished):
        yield


def empty(weight: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> None:
    """Give the same parameter new memory, which is not filled."""
    new = torch.empty(weight.shape, dtype=dtype or weight.dtype, device=device)
    torch.utils.swap_tensors(weight, nn.Parameter(new, weight.requires_grad))


def move_into(network: nn.Module, weights: Weights, as_stored: bool) -> None:
    """Load a tensor at a time, so that no weight is held twice."""
    own = network.state_dict(keep_vars=True)
    if {k: w.shape for k, w in own.items()} != {k: w.shape for k, w in weights.items()}:
        raise KeyError("The weights do not fit the network.")
    for name, weight in own.items():
        empty(weight, "cpu", weights[name].dtype if as_stored else None)
        weight.detach().copy_(weights[name][...])


def constants_of(network: nn.Module) -> dict[str, Tensor]:
    """A copy of the arrays that its layers hold beside their state_dict."""
    return {name: torch.as_tensor(array).detach().clone() for name, array in _arrays(network)}


def load_constants(network: nn.Module, constants: Mapping[str, Tensor]) -> None:
    """Those that still fit the layers' code."""
    for name, array in _arrays(network):
        own, stored = torch.as_tensor(array).detach(), constants.get(name)  # It shares the memory.
        if stored is not None and stored.shape == own.shape and not stored.equal(own):
            own.copy_(stored)


def first_difference(one: nn.Module, other: nn.Module) -> str | None:
    """The name of something in their layers, beside the state_dict, that is not the same."""
    theirs = dict(_unsaved(other))
    for name, value in _unsaved(one):
        if name not in theirs or _as_bytes(value) != _as_bytes(theirs[name]):
            return name
    return None


def _arrays(network: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((k, v) for k, v in _unsaved(network) if isinstance(v, Tensor | np.ndarray))


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Tensor):
        return value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return np.asarray(value).tobytes()


def _unsaved(network: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each number and array that the layers hold, however deep, and that no state_dict has."""
    seen = {id(tensor): tensor for tensor in network.state_dict(keep_vars=True).values()}

    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, int | float | np.number):
            yield name, value if isinstance(value, float | np.number) else str(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if _is_plain_array(value):
                yield name, value
            for key, part in _parts(value):
                yield from within(f"{name}.{key}", part)

    seen[id(network)] = network
    for name, module in network.named_modules():
        if LAYER.search(name):
            yield from within(name, module)


def _is_plain_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.flags.writeable and value.flags.forc
    return isinstance(value, Tensor) and value.layout == torch.strided


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        yield from ((k, v) for k, v in vars(value).items() if k not in MODULE_INTERNALS)
        yield from (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
        yield from value.named_children()
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | set):
        yield from enumerate(value)
    elif isinstance(value, FunctionType):
        yield from enumerate(cell.cell_contents for cell in value.__closure__ or ())
    elif not isinstance(value, type | ModuleType) and type(value).__module__[:8] != "mtgraph.":
        yield from getattr(value, "__dict__", {}).items()
