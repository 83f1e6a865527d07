"""Runs the Triton kernels in Triton's interpreter, which needs TRITON_INTERPRET=1 from the start.

On a GPU, a stray access ends the process, and no trial can catch that. So each is checked here.
"""

import numpy as np
import pytest
import torch
from attention import cases, test_routed
from small_models import LIKE_GEMMA, LIKE_T5, PROMPTED, network, shaken, windows
from torch.utils._pytree import tree_leaves
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from mtgraph.attention import attend, backends_used, dispatch, routed, trial
from mtgraph.graphs.routes import Routes, Routing
from mtgraph.kernels.triton import trial as elementwise_trial
from mtgraph.model.layers import Activation
from mtgraph.model.positions import Rotate
from mtgraph.tokenizers.protocol import Framing


def guard_memory():
    """Makes a kernel raise if it touches an address outside the tensors that it was given."""
    extents, launch = [], GridExecutor.__call__

    def guarded_launch(self, *args, **options):
        storages = [x.untyped_storage() for x in tree_leaves(args) if torch.is_tensor(x)]
        extents[:] = np.array([(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]).T
        return launch(self, *args, **options)

    def guarded(access, mask_place):
        def checked(self, pointers, *args):
            addresses = pointers.data[args[mask_place].data.astype(bool)].astype(np.int64)[:, None]
            if not ((extents[0] <= addresses) & (addresses < extents[1])).any(1).all():
                raise IndexError("a stray access")
            return access(self, pointers, *args)

        return checked

    GridExecutor.__call__ = guarded_launch
    InterpreterBuilder.create_masked_load = guarded(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = guarded(InterpreterBuilder.create_masked_store, 1)
    torch.set_deterministic_debug_mode("error")  # Fills new tensors with NaN.


def check_guard():
    x, short, edges = torch.ones(2, 1, 8), torch.ones(2, 1), cases.blocks([2]).listed
    with pytest.raises(InterpreterError, match="a stray access"):
        attend(x, x, x, edges, bias=short, backend="tiles")


def check_graphs():
    bpt, blocks = cases.packed("bpt", [2, 45]), cases.blocks
    fp32, fp16, bf16 = torch.float32, torch.float16, torch.bfloat16
    for backend, edges, typed, dropout, dtype in [
        ("triton", cases.sized(cases.packed("bpt", [2, 7]).token_edges), True, 0.0, fp32),
        ("triton", cases.scattered(queries=4, keys=6, most=50), "relative", 0.3, bf16),
        ("triton", blocks([4, 2], causal=True), "bias", 0.0, fp16),
        ("triton", blocks([3, 2], [2, 3], max_distance=None), False, 0.3, fp32),
        ("tiles", cases.packed("bpt", [2, 14, 22]).edges, "relative", 0.0, bf16),
        ("tiles", cases.sized(bpt.token_edges), "bias", 0.3, fp32),
        ("tiles", cases.bounded(cases.scattered(queries=6, keys=8, most=50)), True, 0.3, fp32),
        ("tiles", blocks([2, 110]), True, 0.3, fp32),
        ("tiles", blocks([70, 3], causal=True), "bias", 0.0, fp16),
        ("tiles", blocks([70, 0, 3, 0], [4, 6, 9, 70], max_distance=None), False, 0.3, fp32),
    ]:
        options = {"typed": typed, "dropout": dropout, "dtype": dtype}
        cases.assert_runs_and_equals_dgl(backend, edges, heads=2, size=12, **options)


def check_groups_and_caps():
    bpt, blocks = cases.packed("bpt", [2, 9]), cases.blocks
    fp32, bf16 = torch.float32, torch.bfloat16
    for backend, edges, typed, cap, dtype, heads, group, size in [
        ("triton", cases.scattered(queries=3, keys=4, most=30), True, 0.0, fp32, 6, 3, 12),
        ("triton", cases.sized(blocks([3]).listed), False, 1.5, fp32, 4, 2, 256),
        ("triton", blocks([3], causal=True), False, 5000, fp32, 2, 2, 12),
        ("tiles", bpt.edges, True, 0.0, fp32, 6, 3, 12),
        ("tiles", cases.sized(bpt.token_edges), False, 1.5, fp32, 4, 2, 12),
        ("tiles", blocks([35], causal=True), False, 1.5, bf16, 2, 2, 256),
    ]:
        options = {"typed": typed, "dropout": 0.3, "cap": cap, "dtype": dtype, "group": group}
        cases.assert_runs_and_equals_dgl(backend, edges, heads=heads, size=size, **options)


def check_elementwise():
    torch.manual_seed(0)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        rows = torch.randn(2, 5, 12, dtype=dtype, requires_grad=True)
        gate, up = (8 * torch.randn(2, 2, 1, 1030, dtype=dtype, requires_grad=True)).unbind(1)
        for name, plain, inputs in [
            ("rotate", Rotate(), (rows[:, 1:4], torch.randn(2, 2, 6))),
            ("swiglu", Activation("silu"), (gate, up)),
        ]:
            grad, leaves = torch.randn_like(inputs[0]), [x for x in inputs if x.requires_grad]
            outs = elementwise_trial.fused(name, plain, *inputs), plain(*inputs)
            assert type(outs[0].grad_fn) is not type(outs[1].grad_fn), elementwise_trial.failures
            cases.assert_close(*([x.detach(), *torch.autograd.grad(x, leaves, grad)] for x in outs))


def check_model(graph, framing, settings):
    def gradients(backend):
        model = shaken(network(graph, backend=backend, **settings))
        with backends_used() as names:
            loss = model(model.batch(windows([(9, 6), (4, 7)], [(3, 2)]), framing).planned()).sum()
        assert names == {backend}
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    torch.testing.assert_close(gradients("tiles"), gradients(cases.REFERENCE), atol=1e-4, rtol=1e-4)


def check_routed():
    """The trial, which compares with the CPU's kernel, and then what it leaves out."""
    call = trial.Call(torch.device("cpu"), torch.float32, 2, 20, bias=True, dropout=True, group=2)
    assert routed._passes(call, True), dispatch.failures
    routed._passes = lambda *_: True
    routes = Routes.of_windows(Routing(3, 1, 5), [[20, 9, 40], [5]], causal=False)
    inputs = test_routed.tensors(74, 1, 1)
    for own, terms in (routes, ["relative"]), (routes.within(9), ["cap"]):
        both = [test_routed.results(name, own, inputs, terms) for name in ("tiles", "torch")]
        torch.testing.assert_close(*both, atol=1e-4, rtol=0)


if __name__ == "__main__":
    guard_memory()
    call = trial.Call(torch.device("cpu"), torch.bfloat16, 1, 64, complete=True, relative=True)
    assert dispatch.passes("tiles", call), dispatch.failures
    mixed = torch.float32, torch.bfloat16
    call = trial.Call(
        call.device, torch.float32, 2, 8, capped=True, group=2, key_value_dtypes=mixed
    )
    assert dispatch.passes("triton", call), dispatch.failures
    # The comparisons are stricter than the other trials, and the interpreter is slow.
    dispatch.passes = lambda *_: True
    check_guard()
    check_routed()
    check_elementwise()
    check_groups_and_caps()
    check_graphs()
    layers = {"encoder_layers": 1, "decoder_layers": 1}
    check_model("bpt", Framing(), LIKE_T5 | layers | {"spans": "pooled"})
    check_model("dense", PROMPTED, LIKE_GEMMA | {"decoder_layers": 2})
