"""Graphs to attend over, and the comparison of two back ends on them."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from mtgraph.attention import attend, backends_used, planned
from mtgraph.graphs.batching import pack
from mtgraph.graphs.dgl_import import REFERENCE
from mtgraph.graphs.edges import Blocks, Edges, bounds, int32
from mtgraph.graphs.topology import Topology
from mtgraph.kernels.torch_settings import allows_tf32

TYPES = 33
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def packed(kind, lengths, causal=False):
    topology = Topology({"_target_": f"mtgraph.graphs.{kind}"})
    return pack(topology, [[length] for length in lengths], causal)


def scattered(queries=150, keys=400, most=20):
    """As in decoding: no blocks, repeated sources, and keys that nobody reads."""
    random = np.random.default_rng(0)
    offsets = bounds(random.integers(1, most, queries))
    sources = np.append(random.integers(keys // 2, size=offsets[-1] - 1), keys - 1)
    return Edges(int32(offsets), int32(sources), int32(random.integers(TYPES, size=len(sources))))


def bounded(edges):
    """As one block, which lets it have a plan."""
    sizes = len(edges.offsets) - 1, int(edges.sources.max()) + 1
    return replace(edges, query_bounds=bounds(sizes[:1])[None], key_bounds=bounds(sizes[1:])[None])


def sized(edges):
    """As with pooled spans."""
    return replace(edges, log_sizes=(1 + edges.sources % 5).log())


def blocks(heights, widths=None, causal=False, max_distance=3):
    return Blocks(bounds(heights), bounds(widths or heights), causal, max_distance)


LENGTHS = [1, 70, 2, 13, 29, 150, 5]
SPARSE = {
    "bpt": lambda: packed("bpt", LENGTHS).edges,
    "causal bpt": lambda: packed("bpt", LENGTHS, causal=True).edges,
    "last layer of bpt": lambda: packed("bpt", LENGTHS).token_edges,
    "window": lambda: packed("window", LENGTHS).edges,
    "scattered": scattered,
    "sized": lambda: sized(packed("bpt", LENGTHS).token_edges),
}
COMPLETE = {
    "even": lambda: blocks([9] * 12),
    "padded": lambda: blocks([3, 11, 1, 7]),
    "causal padded": lambda: blocks([3, 11, 1, 7], causal=True),
    "one by one": lambda: blocks([140, 1, 20]),
    "causal one by one": lambda: blocks([140, 1, 20], causal=True),
    "cross": lambda: blocks([3, 9, 1], [8, 2, 5], max_distance=None),
    "cross with an idle block": lambda: blocks([70, 0, 3, 0], [4, 6, 90, 2], max_distance=None),
}
GRAPHS = SPARSE | COMPLETE


def inputs(edges, heads=3, size=16, dtype=torch.float32, device="cpu", group=1):
    """Queries, keys and values as views of one projection, the table, and a gradient."""
    listed = edges.listed if isinstance(edges, Blocks) else edges
    queries = len(listed.offsets) - 1
    keys = int(listed.sources.max()) + 1 if edges.key_bounds is None else edges.key_bounds.max()
    generator = torch.Generator().manual_seed(1)
    shapes = (max(queries, keys), 3, heads, size), (TYPES, size), (queries, heads, size)
    fused, relative, grad = (torch.randn(s, generator=generator).to(device) for s in shapes)
    q, k, v = fused.to(dtype).requires_grad_().unbind(1)
    k, v = (x[:keys, : heads // group] for x in (k, v))
    return q[:queries], k, v, relative.requires_grad_(), grad.to(dtype)


def results(
    backend, edges, typed=True, dropout=0.0, device="cpu", function=attend, cap=0.0, **shape
):
    """The output and the gradients. `typed` is True for both tables, or the name of one."""
    q, k, v, relative, grad = inputs(edges, device=device, **shape)
    torch.manual_seed(2)
    own = torch.Generator().manual_seed(2)  # Callers on several threads share torch's.
    bias = torch.randn(TYPES, q.shape[1], generator=own).to(device).requires_grad_()
    tables = [
        x if typed in (True, name) else None for name, x in (("relative", relative), ("bias", bias))
    ]
    edges = (planned(edges) if device == "cuda" else edges).to(torch.device(device))
    out = function(q, k, v, edges, tables[0], dropout, backend, tables[1], None, cap)
    assert out.dtype == q.dtype
    grads = torch.autograd.grad(out, (q, k, v, relative, bias), grad, materialize_grads=True)
    return [x.detach().cpu() for x in (out, *grads)]


@contextmanager
def tf32():
    before, torch.backends.cuda.matmul.allow_tf32 = allows_tf32(), True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def assert_close(ours, reference):
    tolerance = TOLERANCE[reference[0].dtype]
    for one, other in zip(ours, reference, strict=True):
        margin = tolerance * max(1.0, float(other.abs().max()))
        torch.testing.assert_close(one, other, rtol=0, atol=margin)


def assert_equals_dgl(backend, edges, device="cpu", **options):
    assert_close(
        results(backend, edges, device=device, **options), results(REFERENCE, edges, **options)
    )


def assert_runs_and_equals_dgl(backend, edges, device="cpu", **options):
    """Or a kernel that failed its trial would pass on its fallback."""
    with backends_used() as names:
        assert_equals_dgl(backend, edges, device, **options)
    assert names == {backend, REFERENCE}
