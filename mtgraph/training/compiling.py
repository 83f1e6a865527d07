"""`trainer.compile`: torch.compile on each layer, for any shapes, and only after a trial.

Layers of one kind share their compiled code. It never sees a batch's edges, only their `Handle`s.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mtgraph.attention import Handle
from mtgraph.attention.trial import seconds_of
from mtgraph.config.training import TrainerConfig
from mtgraph.kernels.triton.trial import apart, error_of, use_local_caches
from mtgraph.model.layers import LayerContext
from mtgraph.model.transformer import Transformer

log = logging.getLogger(__name__)
INDUCTOR: dict[str, Any] = {
    # The plain path's dropout masks, so that compiling does not change a run.
    "fallback_random": True,
    # Attention keeps its inputs for backward without the compiler's knowledge.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    # It compiles again when a batch passes a certain size.
    "triton.mix_order_reduction": False,
}
# The error allowed, as a share of a tensor's norm. In half precision, some ReLUs flip.
TOLERANCE = 0.1
# Compiling spares a GPU memory traffic, but hardly any Python. A narrower model waits for Python.
MIN_DIM = 1024
MAX_GRAPHS = 64  # In a process, which may train many models. torch's own limit is 8.


def compile_layers(network: Transformer, trainer: TrainerConfig, device: torch.device) -> None:
    """As `trainer.compile` says. Left open, it is tried where it is safe and may gain."""
    # A trial might change the state of a user's layer, and takes memory that a model whose weights
    # are sharded or in half precision may lack. An exact repeat cannot ask a clock.
    is_safe = network.has_fixed_weights and not (network.config.targets or trainer.deterministic)
    may_gain = device.type == "cuda" and network.config.dim >= MIN_DIM
    if trainer.compile:
        CompiledLayers(network)
    elif trainer.compile is None and is_safe and may_gain:
        CompiledLayers(network, must_win=True)


class CompiledLayers:
    """Takes over the `forward` of a network's layers. Hooks on them, as FSDP's, stay outside.

    must_win: they are left plain unless the first layer is faster compiled.
    verdicts: for each layer and form of its input, whether it runs compiled. None of them ever
        changes, because `trainer.recompute` must run a layer twice in the same way.
    """

    def __init__(
        self, network: Transformer, backend: str | Callable = "inductor", must_win: bool = False
    ) -> None:
        use_local_caches()
        torch._dynamo.config.recompile_limit = MAX_GRAPHS
        torch._dynamo.config.skip_nnmodule_hook_guards = False  # LoRA is a hook.
        # It would keep a `CastProjection`'s cast for backward, and so a copy of the whole model.
        torch._functorch.config.cse = False
        options = None
        if backend == "inductor":  # An older torch lacks the last option, and its reason.
            options = {k: v for k, v in INDUCTOR.items() if k in torch._inductor.list_options()}
        self.function = torch.compile(_with_sizes, backend=backend, options=options)
        self.verdicts: dict[tuple, bool] = {}
        self.must_win, self.is_off = must_win, False
        for layer in [*network.encoder_layers, *network.decoder_layers]:
            layer.forward = partial(self._forward, layer)

    def _forward(self, layer: nn.Module, states: Tensor, context: LayerContext) -> Tensor:
        graph, source = context.graph, context.source
        sizes = graph.tokens, graph.nodes - graph.tokens, 0 if source is None else len(source)
        # torch would compile once more for a size of 1.
        if not torch.is_grad_enabled() or context.cache or 1 in sizes:
            return _plain(layer, states, context)
        if (form := (layer, layer.training, graph.nodes > graph.tokens)) not in self.verdicts:
            self.verdicts[form] = self._passes(layer, states, context)
        return (self._compiled if self.verdicts[form] else _plain)(layer, states, context)

    def _compiled(self, layer: nn.Module, states: Tensor, context: LayerContext) -> Tensor:
        graph, device = context.graph, states.device
        edges = tokens = Handle.of(graph.edges, graph.nodes, device)
        if has_spans := graph.nodes > graph.tokens:
            tokens = Handle.of(graph.token_edges, graph.tokens, device)
        cross: Any = context.cross_edges and Handle.of(context.cross_edges, 1, device)
        for rows in states, edges.tensor, tokens.tensor, context.source, context.placement[1]:
            if rows is not None:
                torch._dynamo.maybe_mark_dynamic(rows, 0)
        handles: dict[str, Any] = {"edges": edges, "token_edges": tokens}
        hidden = context._replace(
            graph=replace(graph, **handles),
            cross_edges=cross,
            drops_spans=context.drops_spans and has_spans,
        )
        return self.function(layer, states, hidden)

    def _passes(self, layer: nn.Module, states: Tensor, context: LayerContext) -> bool:
        if self.is_off:
            return False
        if is_first := not self.verdicts:
            log.info("Compiling the layers. trainer.compile=false starts sooner.")
        run = _runner(layer, states, context)
        if error := error_of(lambda: _compare(run(self._compiled), run(_plain))):
            log.warning(f"A compiled layer failed its trial ({error}). Plain torch goes on.")
            self.is_off = True
        elif self.must_win and is_first:
            with apart():
                ours = seconds_of(lambda: run(self._compiled), states.device)
                share = ours / seconds_of(lambda: run(_plain), states.device)
            self.is_off = share > 1
            choice = "Plain torch goes on" if self.is_off else "The layers run compiled"
            log.info(f"A compiled layer takes {share:.0%} of a plain one's time. {choice}.")
        return not self.is_off


def _plain(layer: nn.Module, states: Tensor, context: LayerContext) -> Tensor:
    return type(layer).forward(layer, states, context)


def _with_sizes(layer: nn.Module, states: Tensor, context: Any) -> Tensor:
    """The compiler would take a number as fixed, but not a tensor's length."""
    graph = context.graph
    graph = replace(graph, tokens=len(graph.token_edges.tensor), nodes=len(graph.edges.tensor))
    return _plain(layer, states, context._replace(graph=graph))


def _runner(layer: nn.Module, states: Tensor, context: LayerContext) -> Callable:
    """A function that gives a `forward`'s output and gradients, with the same dropout each time."""
    device = states.device
    inputs = [
        x if x is None else x.detach().requires_grad_(x.requires_grad)
        for x in (states, context.source, *context.placement)
    ]
    context = context._replace(source=inputs[1], placement=(inputs[2], inputs[3]))
    leaves = [x for x in (*inputs, *layer.parameters()) if x is not None and x.requires_grad]

    def run(forward: Callable) -> list[Tensor]:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            output = forward(layer, inputs[0], context)
            grad = torch.randn_like(output)
        with torch.autocast(device.type, enabled=False):
            gradients = leaves and torch.autograd.grad(output, leaves, grad, materialize_grads=True)
        return [output.detach(), *gradients]

    return run


def _compare(ours: list[Tensor], plain: list[Tensor]) -> None:
    pairs = zip(ours, plain, strict=True)
    norms = [torch.stack([(a - b).float().norm(), b.float().norm()]) for a, b in pairs]
    errors, sizes = torch.stack(norms).cpu().T
    # A gradient that cancels to zero is all rounding.
    if not (worst := (errors / (sizes + 1e-3 * sizes.max())).max()) <= TOLERANCE:
        raise ArithmeticError(f"its output or a gradient is off by {worst:.0%}")
