"""Counts the launches of `big` in half precision with no GPU, which takes about a minute:

    PYTHONPATH=tests:scripts python -m stand_in.launches

Plain steps run on the stand-in at a small width, and an operation counts as one launch, though some
take several. For compiled steps, the layers' own operations give way to the calls in the code that
Inductor writes for an H100, at the full width and 4,096 tokens. No kernel of either kind is run.
"""

# ruff: noqa: E402 (the device comes before torch)
import re
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from stand_in import build, counting, install

install(build())
import torch
from functorch.compile import make_boxed_func
from measuring import running_trainer
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from mtgraph.cli.hydra.compose import compose
from mtgraph.graphs.batching import BatchedGraph
from mtgraph.model.layers import Layer, LayerContext
from mtgraph.training.compiling import INDUCTOR, CompiledLayers
from stand_in.tensors import count

SMALL = "model=big model.dim=64 model.ff_dim=64 trainer.batch_tokens=512 model.heads=4"
CALL = r"triton_\w+\.run\(|extern_kernels\.\w+\(|= torch\.ops\.aten\."
NO_GPU = {
    "triton.runtime.interpreter.GridExecutor.__call__": lambda *_, **__: count("operations"),
    "mtgraph.attention.dispatch.passes": lambda *_: True,
    "torch.utils._triton.triton_hash_with_backend": lambda: "",
    "torch._inductor.codecache.CacheBase.get_system": lambda *_: {"hash": ""},
    "torch._inductor.fx_passes.joint_graph.lazy_init": lambda *_: None,
}


class NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.inputs = inputs[:3]
        return torch.empty_like(inputs[0], memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx, _):
        return tuple(x.new_empty(x.shape) for x in ctx.inputs)


def both_passes(layer, tokens):
    shapes = [(rows, layer.feed_forward.config.dim) for rows in (tokens, tokens - 8)]
    states, source = (torch.empty(shape, device="cuda", requires_grad=True) for shape in shapes)
    edges = SimpleNamespace(pools=None)
    context = LayerContext(
        BatchedGraph(tokens, tokens, edges, edges), (None, None), source, edges, None
    )
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        output = layer(states, context)
    leaves = states, source, *layer.parameters()
    torch.autograd.grad(output, leaves, torch.empty_like(output), allow_unused=True)


def plain_calls(layer):
    skipped = mock.patch("mtgraph.model.layers.attend", lambda *x: NoAttention.apply(*x[:3]))
    with skipped, counting() as counts:
        both_passes(layer, 64)
    return counts.operations.total()


def compiled_calls(config, cross):
    def note(lowering):
        calls.extend(re.findall(CALL, lowering.codegen()[0].value.split("def call(")[1]))
        raise InterruptedError  # Before it builds the kernels.

    def write_only(graph, inputs, **options):
        try:
            compile_fx_inner(graph, inputs, **options)
        except Exception as error:
            if "InterruptedError" not in repr(error):
                raise
        return make_boxed_func(graph)

    calls, options = (
        [],
        {"force_disable_caches": True, "compile_threads": 1, "joint_graph_constant_folding": False},
    )
    with _disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("cuda:0"):
            layer = Layer(replace(config, dim=1024, ff_dim=4096, heads=16), cross)
        network = SimpleNamespace(encoder_layers=[layer], decoder_layers=[])
        layers = CompiledLayers(network, lambda *x: compile_fx(*x, write_only, INDUCTOR | options))
        layers._passes = lambda *_: True
        with mock.patch.object(GraphLowering, "compile_to_module", note):
            both_passes(layer, 4096)
    return len(calls)


def main():
    for name, replacement in NO_GPU.items():
        mock.patch(name, replacement).start()
    config = compose(SMALL.split())
    with running_trainer(config) as trainer, closing(trainer.loader.shards(0, 0)) as shards:
        trainer.step(next(shards), 0)
        with counting() as counts:
            trainer.step(next(shards), 0)
    network, total = trainer.state.network, counts.operations.total()
    print(f"A training step: {total}")
    for stack in network.encoder_layers, network.decoder_layers:
        before = plain_calls(stack[0])
        after = compiled_calls(stack[0].feed_forward.config, stack is network.decoder_layers)
        print(f"A layer without its attention: {before}, and compiled {after}")
        total += (after - before) * len(stack)
    print(f"A compiled training step: {total}")


if __name__ == "__main__":
    main()
