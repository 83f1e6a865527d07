"""Every back end against DGL, and DGL against the formula."""

from importlib import import_module

import numpy as np
import pytest
import torch
from attention import cases
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mtgraph.attention import attend, dispatch, edge_weights, scatter, sdpa
from mtgraph.attention.trial import Call
from mtgraph.errors import UserError
from mtgraph.graphs.dgl_import import REFERENCE
from mtgraph.graphs.edges import Edges, int32

CALLS = [(REFERENCE, "bpt"), ("torch", "bpt"), ("numba", "bpt"), ("sdpa", "causal padded")]


@pytest.mark.parametrize(("scale", "factor"), [(None, 1 / 4), (1.0, 1)])
def test_dgl_and_the_edge_weights_follow_the_formula(scale, factor):
    edges = cases.scattered(queries=20)
    q, k, v, relative, _ = cases.inputs(edges)
    bias = torch.randn(cases.TYPES, 3, generator=torch.Generator().manual_seed(0))
    out = attend(q, k, v, edges, relative, 0.0, REFERENCE, bias, scale)
    weights = edge_weights(q, k, edges, relative, bias, scale)
    for query in range(len(q)):
        own = slice(*edges.offsets[query : query + 2].tolist())
        keys = k[edges.sources[own]] + relative[edges.types[own], None]
        expected = ((q[query] * keys).sum(-1) * factor + bias[edges.types[own]]).softmax(0)
        torch.testing.assert_close(weights[own], expected)
        torch.testing.assert_close(out[query], (expected[..., None] * v[edges.sources[own]]).sum(0))


@pytest.mark.parametrize("causal", [False, True])
def test_dgl_on_complete_blocks_equals_torchs_own_attention(causal):
    edges = cases.blocks([11], causal=causal)
    q, k, v, _, _ = cases.inputs(edges)
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=causal)
    torch.testing.assert_close(attend(q, k, v, edges, backend=REFERENCE), expected.transpose(0, 1))


@pytest.mark.parametrize(("typed", "cap"), [(True, 0.0), (False, 1.5)])
def test_dgl_with_grouped_keys_equals_dgl_with_their_copies(typed, cap):
    def copied(q, k, v, *args):
        return attend(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), *args)

    edges, options = cases.scattered(20), {"dropout": 0.3, "cap": cap, "heads": 6, "group": 3}
    expected = cases.results(REFERENCE, edges, typed, function=copied, **options)
    cases.assert_close(cases.results(REFERENCE, edges, typed, **options), expected)


def test_dgl_caps_the_scaled_scores():
    edges = cases.blocks([7])
    q, k, v, _, _ = cases.inputs(edges)
    weights = (2 * (torch.einsum("qhd,khd->qhk", q, k) * 0.4 / 2).tanh()).softmax(2)
    out = attend(q, k, v, edges, backend=REFERENCE, scale=0.4, cap=2)
    torch.testing.assert_close(out, torch.einsum("qhk,khd->qhd", weights, v))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("graph", ["sized", "scattered", "causal padded"])
@pytest.mark.parametrize(("typed", "cap", "group"), [(True, 0.0, 3), (False, 1.5, 6)])
def test_grouped_keys_and_the_cap_equal_dgl(typed, cap, group, graph, backend):
    options = {"typed": typed, "dropout": 0.3, "cap": cap, "heads": 6, "group": group}
    cases.assert_runs_and_equals_dgl(backend, cases.GRAPHS[graph](), **options)


@pytest.mark.parametrize("graph", ["even", "padded", "causal one by one"])
@pytest.mark.parametrize(("typed", "cap"), [(False, 0.0), (True, 0.0), (False, 1.5)])
def test_sdpa_takes_grouped_keys_and_hands_on_a_cap(typed, cap, graph):
    cases.assert_equals_dgl("sdpa", cases.GRAPHS[graph](), typed=typed, cap=cap, heads=6, group=3)


@pytest.mark.parametrize("graph", cases.GRAPHS)
@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    ("typed", "dropout"),
    [(False, 0.0), (False, 0.3), ("relative", 0.0), ("bias", 0.0), (True, 0.3)],
)
def test_edge_back_ends_equal_dgl(dropout, typed, backend, graph, monkeypatch):
    monkeypatch.setattr(scatter, "CPU_CHUNK", 50_000)
    cases.assert_equals_dgl(backend, cases.GRAPHS[graph](), typed=typed, dropout=dropout)


@pytest.mark.parametrize("graph", cases.COMPLETE)
@pytest.mark.parametrize("typed", [False, "relative", "bias", True])
def test_sdpa_equals_dgl(typed, graph):
    cases.assert_equals_dgl("sdpa", cases.COMPLETE[graph](), typed=typed)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("max_distance", [0, 1, 16])
def test_sdpa_in_chunks_equals_dgl(max_distance, causal, monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_CHUNK", 1)
    cases.assert_equals_dgl("sdpa", cases.blocks([390], causal=causal, max_distance=max_distance))


def test_sdpa_differentiates_the_dropout_that_it_applied(monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_CHUNK", 1)
    edges = cases.blocks([130, 3], causal=True)

    def function(q, k, v, relative):
        torch.manual_seed(0)
        return attend(q, k, v, edges, relative, 0.3, "sdpa")

    inputs = [x.detach().double().requires_grad_() for x in cases.inputs(edges, 1, 2)[:4]]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("backend", ["numba", "sdpa"])
def test_dropout_drops_its_share_of_the_weights_and_scales_the_rest(backend):
    edges, flat = cases.blocks([16] * 40), torch.zeros(640, 4, 16)
    one_hot = torch.eye(16).repeat(40, 1)[:, None].expand(-1, 4, -1)
    weights = attend(flat, flat, one_hot, edges, dropout=0.25, backend=backend)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 16 / 0.75]))
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert not torch.equal(weights[:, 0], weights[:, 1])
    assert not torch.equal(weights, attend(flat, flat, one_hot, edges, None, 0.25, backend))


@pytest.mark.parametrize(("backend", "graph"), CALLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("typed", [False, True])
def test_half_precision_under_autocast_stays_close(typed, dtype, backend, graph):
    edges = cases.GRAPHS[graph]()
    with torch.autocast("cpu", dtype):
        ours = cases.results(backend, edges, typed, dtype=dtype)
    exact = cases.results(REFERENCE, edges, typed)
    cases.assert_close(ours, [x.to(like.dtype) for x, like in zip(exact, ours, strict=True)])


@pytest.mark.parametrize(("backend", "graph"), CALLS)
def test_recomputation_repeats_the_dropout(backend, graph):
    def recomputed(*args):
        return checkpoint(attend, *args, use_reentrant=False)

    edges = cases.GRAPHS[graph]()
    ours = cases.results(backend, edges, dropout=0.3, function=recomputed)
    cases.assert_close(ours, cases.results(backend, edges, dropout=0.3))


def test_a_compiled_caller_gets_the_same_result():
    compiled = torch.compile(lambda q, *args: attend(q * 1, *args), backend="aot_eager")
    edges = cases.GRAPHS["bpt"]()
    ours = cases.results("auto", edges, dropout=0.3, function=compiled)
    cases.assert_close(ours, cases.results(REFERENCE, edges, dropout=0.3))


class Largest(TorchDispatchMode):
    """The most elements that torch gave any tensor."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("typed", "dropout"), [(False, 0.0), (True, 0.0), (False, 0.1)])
def test_long_blocks_never_have_all_their_scores_in_memory(typed, dropout):
    edges, x = cases.blocks([4096], causal=True), torch.randn(4096, 1, 8, requires_grad=True)
    relative, saved = torch.randn(7, 8) if typed else None, []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t.detach(), lambda t: t
    )
    with Largest() as largest, hooks:
        attend(x, x, x, edges, relative, dropout).sum().backward()
    assert max(largest.elements, sum(saved)) <= 4096**2 // 8


def test_plain_back_end_makes_no_tensor_of_edges_by_width():
    edges = cases.packed("bpt", [1024]).edges
    with Largest() as largest:
        cases.results("torch", edges, heads=2, size=64)
    assert largest.elements < len(edges.sources) * 2 * 64 // 8


@pytest.mark.parametrize("backend", [REFERENCE, "torch", "numba"])
def test_a_decoding_step_makes_no_copy_of_the_keys_for_each_head(backend):
    q, cache = torch.ones(2, 6, 16), torch.ones(400, 2, 16)
    with torch.no_grad(), Largest() as largest:
        attend(q, cache, cache, cases.scattered(queries=2), backend=backend)
    assert largest.elements <= cache.numel()


@pytest.mark.parametrize("graph", ["bpt", "padded", "causal one by one"])
def test_other_devices_are_never_asked_for_a_value(graph, monkeypatch):
    """A tensor on the meta device has none, so any wait for the device would raise."""
    import_module("torch._dynamo")  # The meta device loads it, and it needs the real Generator.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    monkeypatch.setattr(torch, "Generator", lambda *_, make=torch.Generator: make())
    edges = cases.GRAPHS[graph]()
    q, k, v, relative, grad = cases.inputs(edges, device="meta")
    out = attend(q, k, v, edges.to(torch.device("meta")), relative, 0.1)
    assert torch.autograd.grad(out, q, grad)[0].shape == q.shape


@pytest.mark.parametrize(
    ("wish", "edges", "unfused", "dtype", "expected"),
    [
        ("auto", cases.scattered(), False, torch.float32, "numba"),
        ("auto", cases.scattered(), False, torch.float64, "torch"),
        ("auto", cases.blocks([15, 20]), False, torch.bfloat16, "numba"),
        ("auto", cases.blocks([128]), False, torch.float32, "sdpa"),
        ("auto", cases.blocks([128]), True, torch.float32, "numba"),
        ("auto", cases.blocks([2048] + [5] * 100), True, torch.float32, "sdpa"),
        ("sdpa", cases.scattered(), False, torch.float32, "numba"),
        ("triton", cases.scattered(), False, torch.float32, "numba"),
        ("tiles", cases.blocks([9]), False, torch.float32, "numba"),
        *[(n, cases.blocks([9]), False, torch.float32, n) for n in (REFERENCE, "torch", "sdpa")],
    ],
)
def test_choice_of_back_end(wish, edges, unfused, dtype, expected):
    call = Call(torch.device("cpu"), dtype, 2, 16, dropout=unfused)
    assert dispatch.choose(wish, edges, call) == expected


def test_misspelt_back_end_is_refused_with_the_nearest_name():
    with pytest.raises(UserError, match="Did you mean numba"):
        cases.results("nunba", cases.scattered())


def test_tensors_that_do_not_fit_the_edges_are_refused():
    edges = cases.GRAPHS["bpt"]()
    q, k, v, relative, _ = cases.inputs(edges)
    for wrong in (q[1:], k, v), (q, k[1:], v[1:]), (q, k, v[:, 1:]), (q[..., 1:], k, v):
        with pytest.raises(ValueError, match="do not fit"):
            attend(*wrong, edges)
    with pytest.raises(ValueError, match="do not fit"):
        attend(q, k, v, edges, relative[:, 1:])
    with pytest.raises(ValueError, match="do not fit"):
        attend(q, k, v, edges, bias=relative[:, :2])
    with pytest.raises(IndexError, match="no row"):
        attend(q, k, v, edges, backend="numba", bias=relative[:2, :3])


def test_no_queries_give_no_rows():
    edges, x = Edges(int32(np.zeros(1)), int32(np.zeros(0))), torch.randn(3, 2, 16)
    assert attend(x[:0], x, x, edges).shape == (0, 2, 16)
