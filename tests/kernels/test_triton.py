"""The Triton kernels: interpreted and compiled without a GPU, and run where there is one."""

import os
import subprocess
import sys
from copy import copy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from attention import cases

from mtgraph.accelerate import FAST
from mtgraph.attention import attend, backends_used, dispatch, planned, trial
from mtgraph.attention.routing import choose
from mtgraph.attention.trial import Call
from mtgraph.graphs.routes import Routes, Routing
from mtgraph.kernels.dropout_mask import DropoutMask
from mtgraph.kernels.triton import trial as elementwise_trial
from mtgraph.model.layers import Activation
from mtgraph.model.positions import Rotate

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The most bytes that a program may have on an H100, an A100, and an A10 or an RTX card.
SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024, 86: 99 * 1024}
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@needs_triton
@pytest.mark.slow
def test_interpreted_kernel_equals_dgl():
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    script = Path(__file__).with_name("interpreted.py")
    subprocess.run([sys.executable, script], env=variables, check=True, timeout=300)


def compile_only(capability, monkeypatch):
    """From now on Triton builds each kernel from the very arguments passed, into the result."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = {}, jit.JITFunction.run

    def build(kernel, *args, warmup, **options):
        kernels[kernel.__name__] = run(kernel, *args, warmup=True, **options)

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(jit.JITFunction, "run", build)
    return kernels


def compiled_kernels(backend, call, capability, monkeypatch):
    kernels = compile_only(capability, monkeypatch)
    blocks = cases.blocks([5])
    listed = cases.sized(blocks.listed) if call.sized else blocks.listed
    edges = blocks if call.complete else listed
    trial.runner(dispatch.load(backend), edges, call, trial.random_inputs(listed, call))()
    return kernels


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "capability", "dtype", "terms"),
    [
        ("triton", 80, "fp16", "relative bias sized"),
        ("triton", 90, "bf16", "grouped capped wide"),
        ("tiles", 90, "bf16", "complete grouped capped wide"),
        ("tiles", 80, "bf16", "grouped capped wide"),
        ("tiles", 90, "bf16", "relative sized dropout"),
        ("tiles", 80, "fp16", "complete bias"),
        ("tiles", 86, "fp32", "relative sized"),
    ],
)
def test_kernels_compile_for_gpus(backend, capability, dtype, terms, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    flags = dict.fromkeys(terms.split(), True)
    size, group = 256 if flags.pop("wide", False) else 64, 2 if flags.pop("grouped", False) else 1
    call = Call(torch.device("cpu"), DTYPES[dtype], 4, size, group=group, **flags)
    kernels = compiled_kernels(backend, call, capability, monkeypatch)
    # Heads of 64 must also fit the smallest GPU that runs sm_80 code.
    limit = SHARED_MEMORY[86 if (capability, size) == (80, 64) else capability]
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= limit
    if backend == "triton":
        assert set(kernels) == {"forward", "differentiate", "collect"}
        return
    for name in "forward", "backward_by_query", "backward_by_key":
        assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in kernels[name].asm["ptx"]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_rope_and_swiglu_compile_once_for_any_number_of_rows(capability, monkeypatch, tmp_path):
    from mtgraph.kernels.triton import elementwise

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels, hashes = compile_only(capability, monkeypatch), set()
    for rows in 1, 7, 16:
        x = torch.ones(rows, 3, 64, dtype=torch.bfloat16, requires_grad=True)
        turned = elementwise.rotate(x[:, :2], torch.ones(rows, 2, 32)).flatten(1)
        elementwise.swiglu(turned, turned).sum().backward()
        hashes |= {kernel.hash for kernel in kernels.values()}
    assert set(kernels) == {"rotate_pairs", "swiglu_forward", "swiglu_backward"}
    assert len(hashes) == 3


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(90, "bf16"), (80, "fp32")])
def test_routed_compiles_for_tensor_cores(capability, dtype, monkeypatch, tmp_path):
    from mtgraph.kernels.triton import routed

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels, is_plain = compile_only(capability, monkeypatch), dtype == "fp32"
    routing = Routing(0, 1, 2) if is_plain else Routing(0, 1, 2).moving(np.ones(32), 128)
    routes = Routes.of_windows(routing, [[50, 20]], True)
    x = torch.ones(70, 2, 64, dtype=DTYPES[dtype], requires_grad=True)
    terms, mask = torch.ones(70, 2, 5 * is_plain), DropoutMask.draw(0.1 * is_plain)
    out = routed.attend(x, x, x, terms, routes, choose(x, x, routes), mask, float(not is_plain))
    built = [kernels["routed"]]
    out.sum().backward()
    for kernel in *built, kernels["routed"]:
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_MEMORY[86]


def crashes(x, y):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("plain", "kernel", "shape"),
    [
        (Rotate(), crashes, (2, 3)),
        (Rotate(), lambda x, rotation: Rotate()(x, rotation.flip(1)), (2, 3)),
        (Activation("silu"), lambda x, up: Activation("silu")(x.detach() + 0 * x, up), (4, 6)),
    ],
)
def test_a_wrong_rope_or_swiglu_is_replaced_with_one_warning(
    plain, kernel, shape, monkeypatch, caplog
):
    fakes = {"failures": {}, "kernels": {}, "_load": lambda _: kernel, "is_interpreted": lambda: 1}
    for name, fake in fakes.items():
        monkeypatch.setattr(elementwise_trial, name, fake)
    torch.manual_seed(0)
    module = copy(plain)
    module.__class__ = FAST[type(plain)]
    for dtype in torch.float16, torch.bfloat16:
        x, y = torch.randn(5, 4, 6, dtype=dtype).requires_grad_(), torch.randn(5, *shape)
        ours, expected = (
            [out, *torch.autograd.grad(out.sum(), x)] for out in (module(x, y), plain(x, y))
        )
        assert all(map(torch.equal, ours, expected))
    assert caplog.text.count("failed its trial") == 1


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tiles", "triton", "sdpa"])
@pytest.mark.parametrize(("dtype", "size"), [("bf16", 256), ("fp32", 64)])
def test_grouped_keys_and_the_cap_on_a_gpu_equal_dgl(backend, dtype, size):
    options = {"typed": False, "dtype": DTYPES[dtype], "size": size, "heads": 6, "group": 3}
    for name in ["padded", "causal one by one"] + ["sized"] * (backend != "sdpa"):
        cap = 0.0 if backend == "sdpa" else 1.5
        cases.assert_runs_and_equals_dgl(backend, cases.GRAPHS[name](), "cuda", cap=cap, **options)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "typed", "dropout", "size"),
    [
        ("tiles", "bf16", "relative", 0.0, 64),
        ("tiles", "fp16", "bias", 0.3, 32),
        ("tiles", "fp32", True, 0.0, 12),
        ("triton", "bf16", "relative", 0.0, 64),
        ("triton", "fp16", False, 0.3, 128),
        ("triton", "fp32", True, 0.3, 12),
        ("torch", "bf16", True, 0.3, 64),
        ("sdpa", "bf16", False, 0.0, 64),
        ("sdpa", "fp32", True, 0.0, 64),
    ],
)
def test_back_ends_on_a_gpu_equal_dgl(backend, dtype, typed, dropout, size):
    options = {"typed": typed, "dropout": dropout, "dtype": DTYPES[dtype], "size": size}
    for name, graph in (cases.COMPLETE if backend == "sdpa" else cases.GRAPHS).items():
        edges = cases.bounded(graph()) if name == "scattered" else graph()
        cases.assert_runs_and_equals_dgl(backend, edges, "cuda", **options)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tiles", "triton"])
def test_kernels_pass_their_trial_under_tf32_on_a_gpu(backend):
    call = Call(torch.device("cuda", 0), torch.float32, 4, 32, relative=True, tf32=True)
    with cases.tf32():
        assert dispatch.passes(backend, call), dispatch.failures


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bpt", "dense"])
def test_long_sequences_on_a_gpu_repeat_exactly_and_never_wait(kind):
    edges = planned(cases.packed(kind, [2048, 700, 31]).edges)
    shape = {"size": 64, "dtype": torch.bfloat16}
    q, k, v, relative, grad = cases.inputs(edges, device="cuda", **shape)

    def results(backend, edges):
        out = attend(q, k, v, edges, relative, backend=backend)
        return [out, *torch.autograd.grad(out, (q, k, v, relative), grad)]

    first, fresh = (planned(edges).to(q.device) for _ in range(2))
    expected, ours = results("torch", first), results("tiles", first)
    cases.assert_close([x.detach() for x in ours], [x.detach() for x in expected])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with backends_used() as names:
            again = results("tiles", fresh)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert names == {"tiles"}
    assert all(map(torch.equal, ours, again))
