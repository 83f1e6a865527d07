"""Matmuls in float32, with the widest vectors that the processor has.

Six rows of the left side meet one panel of the right side's columns at a time, and their sums stay
in registers. Each sum is taken in one order, whatever the number of threads and of other rows.
"""

# mypy: allow-untyped-defs
from collections.abc import Callable

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.simd import FEATURES, load, prefetch, store, zeros

# The sums of a tile fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
ROWS, PANEL = 6, 64 if "avx512f" in FEATURES else 16
DEPTH = 128 if PANEL == 64 else 256  # The rows of a panel, which stays in the first-level cache.
BLOCK = 1020  # The most rows of the left side that share one copy of a panel.
NOTHING = np.zeros((1, 0, 0), np.float32)
inlined = register_jitable(fastmath={"contract"}, forceinline=True, **cpu.OPTIONS)


def matmul(
    left: Tensor, right: Tensor, plus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """left @ right + plus, with no gradient. left: [M, K]. right: [K, N]. plus: [N] or [M, N].

    `out` is contiguous, and may be `plus`.
    """
    return matmul_by(multiply, np.asarray, left, right, plus, out)


def matmul_by(
    kernel: Callable,
    form: Callable,
    left: Tensor,
    right: Tensor,
    plus: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """`matmul` by another kernel. `form` turns an input, as [M or N, K], into what that reads."""
    (count, depth), width = left.shape, right.shape[1]
    if len(right) != depth or (plus is not None and plus.shape not in ((width,), (count, width))):
        raise ValueError(f"{list(left.shape)} does not fit {list(right.shape)}.")
    out = left.new_empty(count, width) if out is None else out
    assert out.shape == (count, width) and out.is_contiguous()
    added = NOTHING if plus is None else cpu.array(plus).reshape(1, -1, width)
    threads = cpu.thread_count(count * depth * width // 8)
    a, b = form(cpu.shared(left))[None], form(cpu.shared(right).T).T[None]
    panels = cpu.scratch(threads, (DEPTH + 1) * PANEL).reshape(-1, PANEL)
    cpu.run(kernel, threads, PANEL, a, b, added, panels, cpu.shared(out)[None])
    return out


def tile_function(add_product):
    """For any kind of number: add_product(sums, panel, k, x) is sums + panel[k] * x."""

    @inlined
    def tile(size, a, panel):
        """The six rows of a[:6] @ panel. If `a` has fewer, its last is repeated."""
        last = len(a) - 1
        a0, a1, a2 = a[0], a[min(1, last)], a[min(2, last)]
        a3, a4, a5 = a[min(3, last)], a[min(4, last)], a[min(5, last)]
        s0 = s1 = s2 = s3 = s4 = s5 = zeros(size)
        for k in range(np.uint64(len(panel))):
            s0 = add_product(s0, panel, k, a0[k], size)
            s1 = add_product(s1, panel, k, a1[k], size)
            s2 = add_product(s2, panel, k, a2[k], size)
            s3 = add_product(s3, panel, k, a3[k], size)
            s4 = add_product(s4, panel, k, a4[k], size)
            s5 = add_product(s5, panel, k, a5[k], size)
        return s0, s1, s2, s3, s4, s5

    return tile


@inlined
def tasks(thread, threads, rows, columns, most):
    """This thread's tasks, and a task's rows. Task t has block t // panels and panel t % panels."""
    blocks, panels = -(-rows // most), -(-columns // PANEL)
    if rows >= 32 * ROWS * threads or panels < threads:
        blocks = -(-blocks // threads) * threads
    count, height = blocks * panels, -(-rows // (blocks * ROWS)) * ROWS
    return range(thread * count // threads, (thread + 1) * count // threads), panels, height


@inlined
def add_product(sums, panel, k, x, size):
    return sums + load(panel, k, size) * x


tile = tile_function(add_product)


@cpu.jitable
def multiply(thread, threads, size, left, right, plus, scratch, result):
    by_tiles(tile, thread, threads, size, left, right, plus, scratch, result)


@inlined
def by_tiles(tile, thread, threads, size, left, right, plus, scratch, result):
    a, b, out = left[0], right[0], result[0]
    own = scratch[thread * (DEPTH + 1) : (thread + 1) * (DEPTH + 1)]
    mine, panels, height = tasks(thread, threads, len(a), b.shape[1], BLOCK)
    for task in mine:
        top, column = task // panels * height, task % panels * PANEL
        for k in range(0, len(b), DEPTH):
            panel = own[1 : 1 + min(DEPTH, len(b) - k)]
            pack(size, b[k:, column:], panel)
            added = out if k else plus[0]
            for row in range(top, min(top + height, len(a)), ROWS):
                for i in range(row, row + ROWS):
                    prefetch(out[:, column:], i, size)
                sums = tile(size, a[row:, k:], panel)
                for i in range(min(ROWS, len(a) - row)):
                    put(size, sums[i], added[:, column:], row + i, own, out[:, column:])


@inlined
def pack(size, b, panel):
    """Copy the corner of `b`. Columns that it lacks are zeros."""
    width = min(PANEL, b.shape[1])
    if width == PANEL and b.strides[1] == 4:
        for k in range(len(panel)):
            prefetch(b, k + 8, size)
            store(panel, k, load(b, k, size))
        return
    if width < PANEL:
        for k in range(len(panel)):
            store(panel, k, zeros(size))
    for start in range(0, len(panel), 16):
        for j in range(np.uint64(width)):
            for k in range(np.uint64(start), np.uint64(min(start + 16, len(panel)))):
                panel[k, j] = b[k, j]


@inlined
def put(size, sums, added, row, spare, out):
    """out[row] = sums + added[row]. `added` may have one row for all, or none."""
    source = min(row, len(added) - 1)
    if out.shape[1] >= PANEL:
        store(out, row, sums + load(added, source, size) if len(added) else sums)
        return
    store(spare, 0, sums)
    for j in range(out.shape[1]):
        out[row, j] = spare[0, j] + added[source, j] if len(added) else spare[0, j]
