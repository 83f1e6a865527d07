"""Tries a user's own layer before training, so that a broken one cannot give wrong results."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtgraph.attention.routing import check_router
from mtgraph.config.model import ModelConfig
from mtgraph.data.windows import Window
from mtgraph.decoding.decoder import Decoder
from mtgraph.errors import UserError
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.transformer import Transformer
from mtgraph.targets import locate

VOCABULARY = 16
PAIRS = [
    Window([np.array([4, 5, 6, 7, 8, 9])], [np.array([10, 11, 12, 13, 4, 6, 8])]),
    Window([np.array([9, 7, 5])], [np.array([14, 12, 10, 9])]),
]
UNUSED_ID = 15
TOLERANCE = 1e-3  # Of the largest state. Rounding stays far below it.
ROW_RULE = "Mix rows only through SelfAttention and CrossAttention."


class ContractError(Exception):
    """What a layer does that it must not. `check_layers` adds which layer it was."""


def check_layers(config: ModelConfig, topology: Topology) -> None:
    """Refuse an own layer that fails, mixes sentences, sees the future or cannot be decoded."""
    if topology.routing and topology.routing.router:
        check_router(topology.routing.router, config.head_size, min(topology.routing.count, 64))
    if topology.reads_text:  # PAIRS are not text.
        topology = Topology({"_target_": BUILT_IN["bpt"]})
    for key, other in ("encoder_layer", "decoder_layer"), ("decoder_layer", "encoder_layer"):
        if (own := getattr(config, key)) is None:
            continue
        # The other side is built in, so it cannot be at fault. Unscaled attention on random
        # weights would magnify rounding errors.
        changes: dict[str, Any] = {
            other: None,
            f"{other}s": min(1, getattr(config, f"{other}s")),
            "scale_attention": True,
        }
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _seed()
            shape = replace(config, **changes)
            network = Transformer(shape, topology, VOCABULARY, VOCABULARY, "torch")
            name = f"model.{key}._target_={own['_target_']}"
            try:
                _try(network, getattr(network, f"{key}s"))
            except ContractError as error:
                raise UserError(f"{name} {error}") from None
            except Exception as error:
                raise UserError(f"{name} fails on a small batch: {locate(error)}") from error


def _try(network: Transformer, layers: nn.ModuleList) -> None:
    for layer in layers:
        layer.register_forward_hook(_check_output)
    for weight in layers.parameters():
        if not weight.any():  # A branch that starts at zero would hide what it does.
            nn.init.normal_(weight, std=0.1)
    network.train()(network.batch(PAIRS)).sum().backward()
    with torch.no_grad():
        _check_leaks(network.train())
        _check_leaks(network.eval())
        _check_decoding(network)


def _check_output(_layer: nn.Module, inputs: tuple, output: Any) -> None:
    shape = inputs[0].shape
    if not isinstance(output, Tensor) or output.shape != shape:
        got = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ContractError(f"must return states of the shape it gets, {list(shape)}, not {got}.")
    if not output.isfinite().all():
        raise ContractError("returns NaN or infinity. Look for a division by zero or a logarithm.")


def _check_leaks(network: Transformer) -> None:
    """Change one token, with the same dropout, and see which states change with it."""

    def states(side: str | None = None, row: int = 0) -> Tensor:
        batch = network.batch(PAIRS)
        if side:
            getattr(batch, side).ids[row] = UNUSED_ID
        _seed()
        return network.label_states(batch)

    before, first = states(), len(PAIRS[0].target[0]) + 1
    # Without an encoder, the decoder's rows hold the sources too.
    rows = network.batch(PAIRS).target.words[0]
    for side in ["target"] + ["source"] * bool(network.encoder_layers):
        from_second = _differ(states(side, -2)[:first], before[:first])
        if from_second or _differ(states(side, 2)[first:], before[first:]):
            raise ContractError(f"lets the sentences of a batch affect each other. {ROW_RULE}")
    if _differ(states("target", rows[1] - 1)[: first - 1], before[: first - 1]):
        raise ContractError(f"lets a target token see a later one. {ROW_RULE}")


def _check_decoding(network: Transformer) -> None:
    batch = network.batch(PAIRS)
    full = network.label_states(batch)
    if _differ(network.label_states(batch), full):
        raise ContractError("is random outside training. Make its noise depend on self.training.")
    alone = [network.label_states(network.batch([pair])) for pair in PAIRS]
    if _differ(torch.cat(alone), full):
        raise ContractError(f"gives a sentence other states in a batch than alone. {ROW_RULE}")

    decoder = Decoder(network, [PAIRS[0].source])
    tokens = batch.target.ids[: batch.target.words[0, 1]][-len(alone[0]) :]
    decoder.begin([0], [len(tokens)])
    decoder.admit(np.arange(1))
    steps = torch.cat([decoder.step(token[None]) for token in tokens])
    if _differ(steps, network.logits(alone[0])):
        raise ContractError(
            f"gives other states when decoding token by token than in training. {ROW_RULE} "
            "Call each SelfAttention once."
        )


def _seed() -> None:
    torch.default_generator.manual_seed(0)  # torch.manual_seed would also reset the GPUs'.


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() > TOLERANCE * other.abs().max())
