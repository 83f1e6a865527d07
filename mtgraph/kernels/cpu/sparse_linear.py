"""The projections on either side of a ReLU, which skip its zeros.

In t5-small, some 95% of the ReLU's outputs are zero, and so are the gradients of its inputs.
Five of a feed-forward network's six matmuls then have a sparse side. Only the order of the sums
differs from the dense matmuls.
"""

# mypy: allow-untyped-defs
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.linear import linear
from mtgraph.kernels.cpu.simd import load, prefetch, store, total, zeros

MAX_DENSITY = 0.1  # Above this share of non-zeros, the dense matmuls are faster.
MIN_WEIGHTS = 2**19
MIN_TRANSPOSED_ROWS = 256  # Fewer rows do not repay a transposed copy of the weights.
VECTOR = 128  # The kernels take the model's width this many numbers at a time.
TILE_NUMBERS = 2**17  # They go through the weights in tiles that stay in the second-level cache.
AHEAD = 3  # Rows are fetched this far ahead, as their parts in a tile lie far apart.
index = np.uint64  # Numba tests every signed index for wrapping around.


def before_relu(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer whose output goes into a ReLU, so that its gradient may be sparse."""
    output = linear(rows, weight, bias)
    if output.requires_grad and _suits(rows, weight, weight.shape[1]) and _is_sparse(output):
        # In a list, as autograd would not let the ReLU overwrite an argument.
        return _SparseGradient.apply(rows, weight, bias, [output.detach()])
    return output


def after_relu(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on a ReLU's output. Zeros may get no gradient, as the ReLU passes none."""
    is_worth_it = len(rows) >= MIN_TRANSPOSED_ROWS or weight.stride(0) == 1
    if is_worth_it and _suits(rows, weight, len(weight)) and _is_sparse(rows):
        output = _SparseInput.apply(rows, weight)
        return output if bias is None else output.add_(bias)
    return linear(rows, weight, bias)


def _suits(rows: Tensor, weight: Tensor, dim: int) -> bool:
    return (
        not torch.compiler.is_compiling()
        and weight.numel() >= MIN_WEIGHTS
        and dim % VECTOR == 0
        and rows.is_cpu
        and rows.shape[1:] == weight.shape[1:]
        and rows.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _is_sparse(hidden: Tensor) -> bool:
    """By a sample of the rows and not by a timing, so that runs stay repeatable."""
    sample = cpu.shared(hidden)[:: 1 + len(hidden) // 16]
    return int(np.count_nonzero(sample > 0)) < MAX_DENSITY * sample.size


class _SparseGradient(torch.autograd.Function):
    """The gradients of an `output` that has been computed as rows @ weight.T + bias."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, _bias: Any, output: list[Tensor]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return output[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _run(sparse_matmul, grad, weight, rows.new_zeros(rows.shape)) if needs[0] else None,
            _run(transposed_matmul, grad, rows, rows.new_zeros(weight.shape)) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
            None,
        )


class _SparseInput(torch.autograd.Function):
    """hidden @ weight.T for a sparse `hidden`, with a gradient for its non-zeros only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        by_unit = weight.T.contiguous()
        ctx.save_for_backward(hidden, by_unit)
        return _run(sparse_matmul, hidden, by_unit, hidden.new_zeros(len(hidden), len(weight)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, by_unit = ctx.saved_tensors
        hidden_grad = _run(sampled_matmul, hidden, by_unit, hidden.new_zeros(hidden.shape), grad)
        if not ctx.needs_input_grad[1]:
            return hidden_grad, None
        by_unit_grad = _run(transposed_matmul, hidden, grad, torch.zeros_like(by_unit))
        return hidden_grad, by_unit_grad.T.contiguous()


def _run(kernel: Any, sparse: Tensor, dense: Tensor, out: Tensor, *more: Tensor) -> Tensor:
    """Fill `out`, which holds zeros. sparse: [rows, units]. The others are passed as vectors."""
    dim = dense.shape[1]
    tile = max(1, TILE_NUMBERS // dim)
    threads = cpu.thread_count(sparse.numel())
    found = np.empty((threads, tile + 16), np.uint32)  # Threads share no cache line.
    arrays = (cpu.array(x.contiguous()).reshape(-1, VECTOR) for x in (dense, *more))
    result = cpu.shared(out) if more else cpu.shared(out).reshape(-1, VECTOR)
    shape = tile, index(dim // VECTOR)
    cpu.run(kernel, threads, VECTOR, *shape, found, cpu.array(sparse.contiguous()), *arrays, result)
    return out


@cpu.jitable
def list_nonzeros(size, sparse, i, start, tile, found):
    """Put row i's non-zero units among a tile's into `found`, and return their number."""
    stop, count = min(start + tile, sparse.shape[1]), index(0)
    for unit in range(start, stop, VECTOR):
        prefetch(sparse[:, unit:], i + AHEAD, size)
    row = sparse[i]
    for unit in range(index(start), index(stop)):
        found[count] = unit
        count += index(row[unit] != 0)  # Not a branch, which would often be mispredicted.
    return np.int64(count)


@cpu.jitable
def sparse_matmul(thread, threads, size, tile, parts, found, sparse, weights, out):
    """out [rows, dim] = sparse @ weights. A row of `dim` numbers is `parts` vectors."""
    for start in range(0, sparse.shape[1], tile):
        for i in range(thread * len(sparse) // threads, (thread + 1) * len(sparse) // threads):
            row, count = sparse[i], list_nonzeros(size, sparse, i, start, tile, found[thread])
            for part in range(parts):
                result = load(out, index(i) * parts + part, size)
                for unit in found[thread, :count]:
                    result += load(weights, unit * parts + part, size) * row[unit]
                store(out, index(i) * parts + part, result)


@cpu.jitable
def transposed_matmul(thread, threads, size, tile, parts, found, sparse, rows, out):
    """out [units, dim] = sparse.T @ rows"""
    for start in range(thread * tile, sparse.shape[1], threads * tile):
        for i in range(len(sparse)):
            row, count = sparse[i], list_nonzeros(size, sparse, i, start, tile, found[thread])
            for part in range(parts):
                vector = load(rows, index(i) * parts + part, size)
                for unit in found[thread, :count]:
                    place = unit * parts + part
                    store(out, place, load(out, place, size) + vector * row[unit])


@cpu.jitable
def sampled_matmul(thread, threads, size, tile, parts, found, sparse, weights, rows, out):
    """out [rows, units] = rows @ weights.T, wherever `sparse` is not zero."""
    for start in range(0, sparse.shape[1], tile):
        for i in range(thread * len(sparse) // threads, (thread + 1) * len(sparse) // threads):
            count = list_nonzeros(size, sparse, i, start, tile, found[thread])
            for unit in found[thread, :count]:
                result = zeros(size)
                for part in range(parts):
                    vector = load(rows, index(i) * parts + part, size)
                    result += vector * load(weights, unit * parts + part, size)
                out[i, unit] = total(result)
