"""Which back end takes a call. Each is imported on first use, as some take seconds."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from mtgraph.config.training import BACKENDS
from mtgraph.errors import UserError, suggest
from mtgraph.graphs.edges import Blocks, Edges, bounds
from mtgraph.kernels.dropout_mask import DropoutMask

MODULES = {
    "dgl": "mtgraph.attention.reference",
    "torch": "mtgraph.attention.scatter",
    "sdpa": "mtgraph.attention.sdpa",
    "numba": "mtgraph.kernels.cpu.attention",
    "triton": "mtgraph.kernels.triton.attention",
}
# Up to this many keys a query, the CPU kernel beats matmuls on complete blocks. It holds out
# longer where torch has no fused form of them.
SHORT_DEGREE, UNFUSED_SHORT_DEGREE = 80, 192
# Of the largest value compared: the error allowed to the Triton kernel on trial.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}

logger = logging.getLogger(__name__)


@cache
def load(name: str) -> Callable[..., Tensor]:
    return import_module(MODULES[name]).attend


def choose(wish: str, queries: Tensor, edges: Edges | Blocks, unfused: bool) -> str:
    """The back end wished for if it can take the call, or else the fastest that can.

    unfused: the call has relative positions, a bias or dropout.
    """
    if wish not in BACKENDS:
        raise UserError(f"There is no attention back end {wish!r}. {suggest(wish, BACKENDS)}")
    if not len(queries):
        return "torch"
    if wish != "auto" and is_able(wish, queries, edges):
        return wish
    if is_able("numba", queries, edges):
        return "numba" if isinstance(edges, Edges) or is_short(edges, unfused) else "sdpa"
    if isinstance(edges, Blocks):
        return "sdpa"
    if queries.is_cuda and is_able("triton", queries, edges):
        return "triton"
    return "torch"


def is_able(name: str, queries: Tensor, edges: Edges | Blocks) -> bool:
    if name == "sdpa":
        return isinstance(edges, Blocks)
    if name == "numba":
        return queries.is_cpu and queries.dtype != torch.float64
    if name == "triton":
        runs_here = queries.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
        kind = queries.device, queries.dtype, *queries.shape[1:]
        return runs_here and queries.dtype in TOLERANCE and triton_passes(*kind)
    return name == "torch" or queries.is_cpu  # The DGL on PyPI has no GPU code.


def is_short(blocks: Blocks, unfused: bool) -> bool:
    heights, widths = np.diff(blocks.query_bounds), np.diff(blocks.key_bounds)
    degree = heights @ widths / heights.sum() / (2 if blocks.causal else 1)

    return degree <= (UNFUSED_SHORT_DEGREE if unfused else SHORT_DEGREE)


@cache
def triton_passes(device: torch.device, dtype: torch.dtype, heads: int, size: int) -> bool:
    """Whether the Triton kernel equals the plain back end here, on a small graph."""
    try:
        for typed in (False, True):
            ours, plain = (trial(n, device, dtype, heads, size, typed) for n in ("triton", "torch"))
            # One margin for all: a table's gradient is a small sum, with its large terms' errors.
            margin = TOLERANCE[dtype] * max(float(x.abs().max()) for x in plain)
            torch.testing.assert_close(ours, plain, rtol=0, atol=margin)
    except Exception as error:  # Missing, unable to compile or wrong: the remedy is the same.
        problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        logger.warning(
            f"The Triton attention kernel failed its trial on {device} in {dtype} ({problem}). "
            "Plain torch takes its place, with the same results at a lower speed."
        )
        return False
    return True


def trial(
    name: str, device: torch.device, dtype: torch.dtype, heads: int, size: int, typed: bool
) -> list[Tensor]:
    """A result and its gradients, whatever the caller's modes, and leaving its generators alone."""
    # These hooks replace those of activation checkpointing, which counts what is saved.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        edges = Blocks(bounds([2, 3]), bounds([3, 37]), False, 2, device).listed
        if typed:
            edges = replace(edges, log_sizes=(edges.sources % 3).float())
        generator = torch.Generator().manual_seed(0)
        shapes = [(rows, heads, size) for rows in (5, 5, 40, 40)] + [(5, size), (5, heads)] * typed
        grad, *inputs = (torch.randn(s, generator=generator).to(device, dtype) for s in shapes)
        q, k, v, *tables = (x.requires_grad_() for x in inputs)
        dropout_mask = DropoutMask(seed=12345, threshold=2**29, scale=4 / 3)
        out = load(name)(q, k, v, edges, *(tables or (None, None)), dropout_mask).to(dtype)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]
