"""The Triton kernel: interpreted and compiled without a GPU, and run where there is one."""

import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
from attention import cases
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import attend, dispatch, scatter

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def check_in_interpreter(dtype):
    shape = {"heads": 2, "size": 12, "dtype": dtype}
    for edges, typed, dropout in [
        (cases.sized(cases.packed("bpt", [2, 14]).token_edges), True, 0.0),
        (cases.scattered(queries=6, keys=8, most=50), True, 0.3),
        (cases.blocks([5, 2], causal=True), "bias", 0.0),
        (cases.blocks([20, 2], [2, 5], max_distance=None), False, 0.3),
    ]:
        assert dispatch.choose("triton", cases.inputs(edges, **shape)[0], edges, True) == "triton"
        cases.assert_equals_dgl("triton", edges, typed=typed, dropout=dropout, **shape)


@needs_triton
@pytest.mark.slow
def test_interpreted_kernel_equals_dgl():
    # Triton reads the variable when it is first imported, so this takes a process of its own.
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True, timeout=300)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "capability"), [("fp32", 90), ("fp16", 80), ("bf16", 90)])
def test_kernels_compile_for_gpus(capability, dtype, monkeypatch, tmp_path):
    """With the very arguments that the back end passes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    built = set()

    def build(kernel, *args, grid, warmup, num_warps, **constants):
        signature = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        target = GPUTarget("cuda", capability, 32)
        assert triton.compile(source, target, {"num_warps": num_warps}).asm["cubin"]
        built.add(kernel.__name__)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", build)
    for size, typed in (64, True), (12, False):
        dispatch.trial("triton", torch.device("cpu"), DTYPES[dtype], 2, size, typed)
    assert built == {"forward", "differentiate", "collect"}


@pytest.fixture
def stand_in(monkeypatch):
    """Puts a function in the Triton kernel's place, on the CPU."""
    load = dispatch.load

    def install(function):
        for module in ("mtgraph.attention", "mtgraph.attention.dispatch"):
            monkeypatch.setattr(f"{module}.load", lambda n: function if n == "triton" else load(n))

    # Loading torch's compiler imports Triton, which must not happen in the interpreter's mode.
    checkpoint(torch.exp, torch.ones(1), use_reentrant=False)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    dispatch.triton_passes.cache_clear()
    yield install
    dispatch.triton_passes.cache_clear()


def crashes(*args):
    raise RuntimeError("no kernel image")


def has_a_wrong_gradient(q, k, *args):
    return scatter.attend(q, 2 * k - k.detach(), *args)


@pytest.mark.parametrize("kernel", [crashes, has_a_wrong_gradient])
def test_kernel_that_fails_its_trial_is_replaced_with_one_warning(kernel, stand_in, caplog):
    stand_in(kernel)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            cases.assert_equals_dgl("triton", cases.scattered())
    assert caplog.text.count("failed its trial") == 1


def test_trial_disturbs_neither_checkpointing_nor_dropout(stand_in, caplog):
    def recomputed(*args):
        return checkpoint(attend, *args, use_reentrant=False)

    stand_in(scatter.attend)
    cases.assert_equals_dgl("triton", cases.scattered(), dropout=0.3, function=recomputed)
    with torch.inference_mode():
        assert dispatch.triton_passes(torch.device("cpu"), torch.float32, 1, 8)
    assert not caplog.text


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["triton", "torch", "auto"])
def test_back_ends_on_a_gpu_equal_dgl(backend, dtype):
    for graph, typed in product(cases.GRAPHS, (False, True)):
        dropout = 0.3 if graph in cases.SPARSE else 0.0
        options = {"typed": typed, "dropout": dropout, "dtype": DTYPES[dtype], "size": 64}
        edges = cases.GRAPHS[graph]()
        if backend != "auto":  # Or a kernel that failed its trial would pass on the fallback.
            queries = cases.inputs(edges, size=64, dtype=DTYPES[dtype], device="cuda")[0]
            assert dispatch.choose(backend, queries, edges, True) == backend
        cases.assert_equals_dgl(backend, edges, "cuda", **options)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_auto_takes_the_kernel_on_a_gpu(dtype):
    edges = cases.scattered()
    for size in 12, 32, 64, 128:
        queries = cases.inputs(edges, size=size, dtype=DTYPES[dtype], device="cuda")[0]
        assert dispatch.choose("auto", queries, edges, True) == "triton"


if __name__ == "__main__":
    for dtype in DTYPES.values():
        check_in_interpreter(dtype)
