"""The tiles hold each edge once, and few cells besides."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention import cases
from small_models import network, windows

from mtgraph.attention.scatter import with_spans
from mtgraph.graphs.edges import Edges, bounds, int32
from mtgraph.kernels import plans
from mtgraph.kernels.plans import COLUMNS, ROWS, plan_of, planned


@pytest.mark.parametrize("graph", cases.SPARSE)
def test_each_edge_has_a_cell_of_its_own_between_its_query_and_its_key(graph):
    edges = cases.SPARSE[graph]()
    edges = cases.bounded(edges) if edges.key_bounds is None else edges
    plan, ends = planned(edges).plan, (edges.destinations().int(), edges.sources)
    counts = len(edges.offsets) - 1, edges.key_bounds.max()
    for tiling, (rows, columns), count in zip(
        (plan.by_query, plan.by_key), (ends, ends[::-1]), counts, strict=True
    ):
        assert len(tiling.cells.unique()) == len(rows)
        assert tiling.rows[tiling.rows >= 0].sort().values.tolist() == list(range(count))
        tile, row, lane = np.unravel_index(
            tiling.cells.numpy(), (len(tiling.columns), ROWS, COLUMNS)
        )
        column, (starts, stops) = tile * COLUMNS + lane, tiling.runs.numpy().T
        group = ((starts <= column[:, None]) & (column[:, None] < stops)).argmax(1)
        assert torch.equal(tiling.rows[group, row], rows)
        assert torch.equal(tiling.columns[column], columns)


@pytest.mark.parametrize("graph", cases.COMPLETE)
def test_runs_of_blocks_cover_their_edges_and_number_them_as_the_list_does(graph):
    blocks = cases.COMPLETE[graph]()
    plan, queries, keys = plan_of(blocks), blocks.listed.destinations(), blocks.listed.sources
    assert torch.equal(plan.reach[queries, 2] + keys, torch.arange(len(keys)).int())
    for tiling, rows, columns in (plan.by_query, queries, keys), (plan.by_key, keys, queries):
        for group, (start, stop) in zip(tiling.rows, tiling.runs, strict=True):
            read = columns[torch.isin(rows, group)]
            assert not len(read) or (start, stop) == (read.min(), read.max() + 1)


def test_a_long_bpt_has_far_fewer_cells_than_pairs_of_tokens():
    plan = planned(cases.packed("bpt", [2048]).edges).plan
    assert len(plan.by_query.columns) * ROWS < 2048**2 / 5
    assert len(plan.by_key.columns) * ROWS < 2048**2 / 3


def test_graphs_that_do_not_suit_tiles_get_no_plan(monkeypatch):
    unshared = Edges(int32(bounds([4] * 256)), int32(np.arange(1024)))
    assert planned(unshared).plan is None  # It has no blocks, as in decoding.
    edges = cases.bounded(unshared)
    assert planned(edges).plan is not None
    assert planned(replace(edges, types=edges.sources + plans.MAX_TYPES)).plan is None
    monkeypatch.setattr(plans, "SPARE_CELLS", 0)
    assert planned(edges).plan is None


def test_a_plan_moves_with_its_edges_and_is_dropped_when_they_change():
    meta = torch.device("meta")
    edges, blocks = planned(cases.GRAPHS["window"]()), planned(cases.blocks([3, 5]))
    assert edges.to(meta).plan.by_key.cells.is_meta
    assert blocks.to(meta).plan.padding.real_keys.is_meta
    assert replace(edges, sources=edges.sources.flip(0)).plan is None
    assert replace(blocks, causal=True).plan is None


def test_planned_spans_have_the_same_means_and_gradients():
    model = network("bpt", spans="pooled")
    edges = model.batch(windows([(21, 2)], [(13, 2)])).source.graph.edges
    rows = torch.randn(edges.query_bounds.max(), 3, 2, 4, requires_grad=True)
    grad, results = torch.randn(edges.key_bounds.max(), 2, 4), []
    assert len(grad) > len(rows) and planned(edges).plan.pooling
    for own in edges, planned(edges):
        keys = with_spans(rows[:, 1], own)
        results.append((keys, torch.autograd.grad(keys, rows, grad)))
    torch.testing.assert_close(*results)
