import numpy as np
import pytest
import torch
from stand_in import counting, on_gpu, on_stand_in

from mtgraph.graphs.edges import Blocks, Edges, bounds
from mtgraph.graphs.upload import ALIGNMENT, PinnedBatch

GPU = torch.device("cuda", 0)


def awkward_tensors():
    grid = torch.arange(15).view(3, 5)
    return [grid > 4, grid.T, grid[1:, ::2].int(), grid[:0], grid.sum(), grid / 7, grid.short()]


@pytest.mark.gpu
@on_gpu
def test_a_pinned_arrives_whole():
    blocks = Blocks(bounds([2, 3]), bounds([2, 3]), True, 2)
    edges, tensors = blocks.listed, awkward_tensors()
    arrived = PinnedBatch({"tensors": tensors, "graphs": (blocks, edges)}, GPU).upload()
    for ours, expected in zip(arrived["tensors"], tensors, strict=True):
        assert ours.device == GPU and ours.storage_offset() * ours.itemsize % ALIGNMENT == 0
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=0)
    new_blocks, new_edges = arrived["graphs"]
    assert new_blocks.device == GPU and new_blocks.listed is new_edges
    assert isinstance(new_edges, Edges) and isinstance(new_edges.key_bounds, np.ndarray)
    assert new_edges.sources.is_cuda and new_edges.sources.tolist() == edges.sources.tolist()
    assert edges.sources.is_cpu and blocks.device.type == "cpu"


@on_stand_in
def test_a_pinned_is_one_pinned_upload_and_no_wait():
    with counting() as counts:
        PinnedBatch(awkward_tensors(), GPU).upload()
    assert counts.uploads.total() == 1 and not counts.unpinned and not counts.waits, counts
