"""What the CPU kernel promises beyond equalling DGL."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import local

import numba
import numpy as np
import pytest
import torch
from attention import cases
from numba.core.registry import cpu_target

from mtgraph.attention import attend
from mtgraph.graphs.dgl_import import REFERENCE
from mtgraph.graphs.edges import Edges, int32
from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.simd import exp


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "size"), [(5, 1), (1, 20), (8, 64)])
def test_any_head_size_equals_dgl(heads, size):
    cases.assert_equals_dgl("numba", cases.GRAPHS["bpt"](), heads=heads, size=size, dropout=0.1)


def test_results_are_bit_identical_at_any_thread_count(monkeypatch):
    # The work is then divided as for that many threads, however few cores there are.
    most, set_threads = numba.config.NUMBA_NUM_THREADS, numba.set_num_threads
    monkeypatch.setattr(numba, "set_num_threads", lambda count: set_threads(min(count, most)))
    monkeypatch.setattr(cpu, "_pool", local())
    edges, runs = cases.packed("bpt", [300, 20, 64, 7] * 3).edges, []
    for threads in 1, 2, 7:
        monkeypatch.setattr(cpu, "thread_count", lambda _, threads=threads: threads)
        runs.append(cases.results("numba", edges, dropout=0.2, heads=8))
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


def test_callers_on_several_threads_do_not_mix():
    graphs = [cases.packed("bpt", [length] * 3).edges for length in (40, 90, 200, 300)] * 3
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda edges: cases.results("numba", edges), graphs))
    for edges, ours in zip(graphs, together, strict=True):
        assert all(map(torch.equal, ours, cases.results("numba", edges)))


@torch.no_grad()
def test_a_query_gets_the_same_bits_alone_as_in_a_batch():
    edges = cases.scattered()
    q, k, v, relative, _ = cases.inputs(edges)
    together = attend(q, k, v, edges, relative)
    torch.testing.assert_close(together, attend(q, k, v, edges, relative, backend=REFERENCE))
    for query in range(len(q)):
        ends = edges.offsets[query : query + 2]
        own = slice(*ends.tolist())
        alone = Edges(ends - ends[0], edges.sources[own], edges.types[own])
        assert torch.equal(attend(q[query, None], k, v, alone, relative)[0], together[query])


@torch.no_grad()
def test_decoding_does_not_copy_the_cache(monkeypatch):
    edges = cases.scattered(keys=50_000)
    q, k, v, relative, _ = cases.inputs(edges)
    attend(q, k, v, edges, relative)
    assert np.shares_memory(cpu.array(k), k.numpy())
    monkeypatch.setattr(cpu, "_scratch", np.empty(0, np.float32))
    tracemalloc.start()
    attend(q, k, v, edges, relative)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.numel() * 4 / 20


def test_huge_scores_stay_finite_and_nan_is_passed_on():
    edges = cases.GRAPHS["bpt"]()
    q, k, v, relative, _ = (x.detach() for x in cases.inputs(edges))
    ours, reference = (
        attend(q * 100, k, v, edges, relative, 0, name) for name in ("numba", REFERENCE)
    )
    torch.testing.assert_close(ours, reference, atol=1e-3, rtol=0)
    k[5, 1, 0] = torch.nan
    ours, reference = (attend(q, k, v, edges, relative, 0, name) for name in ("numba", "torch"))
    assert ours.isnan().any()
    assert torch.equal(ours.isnan(), reference.isnan())


@pytest.mark.parametrize(("source", "kind"), [(3, 0), (-1, 0), (0, 2), (0, -1)])
@torch.no_grad()
def test_an_edge_outside_its_tensor_is_refused(source, kind):
    edges = Edges(int32(np.array([0, 2])), int32(np.array([1, source])), int32(np.array([1, kind])))
    x = torch.randn(3, 2, 16)
    with pytest.raises(IndexError):
        attend(x[:1], x, x, edges, torch.randn(2, 16))


def test_exp_is_as_exact_as_it_says():
    x = np.linspace(-50, 0, 100_001, dtype=np.float32)
    ours = numba.vectorize(lambda value: exp(value))(x)
    np.testing.assert_allclose(ours, np.exp(x.astype(np.float64)), rtol=3e-7)


SCRIPT = """
import numba.core.event, torch
from mtgraph.attention import attend
from mtgraph.kernels.cpu.rowwise import dropout
from mtgraph.graphs.edges import Blocks, bounds
torch.set_num_threads(1)
x = torch.ones(4, 1, 16)
with numba.core.event.install_recorder("numba:run_pass") as passes, torch.no_grad():
    assert torch.equal(attend(x, x, x, Blocks(bounds([4]), bounds([4]))), x)
    assert dropout(x, 0.5).max() == 2
print(torch.get_num_threads(), "compiled" if passes.buffer else "loaded")
"""


def run_script(**variables):
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | variables
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


@pytest.mark.slow
def test_kernels_compile_once_and_leave_torchs_thread_count_alone(tmp_path):
    assert run_script(NUMBA_CACHE_DIR=str(tmp_path)) == ["1", "compiled"]
    assert run_script(NUMBA_CACHE_DIR=str(tmp_path)) == ["1", "loaded"]


def test_code_for_another_processor_never_shares_a_file_of_the_cache(monkeypatch):
    """Two first writers of one name both take its first file, and loading checks nothing."""
    codegen = type(cpu_target.target_context.codegen())

    def name_on(processor, features):
        monkeypatch.setattr(codegen, "magic_tuple", lambda _: ("x86_64", processor, features))
        named = cpu.compiled(lambda: 0, "kernel", __file__, lambda *_, **__: lambda f: f, None)
        return named.__qualname__

    nodes = [("znver3", "+avx2"), ("znver4", "+avx2"), ("znver4", "+avx2,+avx512f")]
    assert len({name_on(*node) for node in nodes * 2}) == 3


@pytest.mark.slow
def test_kernels_run_with_nowhere_to_cache_them(tmp_path):
    (tmp_path / "file").touch()
    only_this = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert run_script(NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"), **only_this)[0] == "1"
