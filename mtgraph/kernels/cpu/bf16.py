"""Matmuls of float32 tensors whose inputs are rounded to bf16. The sums stay in float32.

Autocast would keep the results in bf16 too, and torch compiles and keeps code for each new shape.

One instruction adds the products of a pair of bf16 numbers with another pair. So each input is
folded in half along the summed dimension, and then looks like float32 to the plain matmul's loops.
"""

# mypy: allow-untyped-defs
from typing import Any

import numpy as np
from llvmlite import ir
from torch import Tensor

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.matmul import by_tiles, inlined, matmul_by, tile_function
from mtgraph.kernels.cpu.simd import FEATURES, FLOAT, packed_product, x86

HAS_BF16 = "avx512bf16" in FEATURES
UPPER_HALF, QUIET_NAN, SIXTEEN = map(np.uint32, (0xFFFF0000, 0x7FC00000, 16))


def bf16_matmul(
    left: Tensor, right: Tensor, plus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """As `matmul`."""
    return matmul_by(multiply_pairs, folded, left, right, plus, out)


def folded(x: np.ndarray) -> np.ndarray:
    """[rows, K] -> [rows, K / 2]: the bits of x[i, k] beside those of x[i, k + K / 2]."""
    half = -(-x.shape[1] // 2)
    is_transposed = x.strides[0] == x.itemsize != x.strides[1]
    x = np.ascontiguousarray(x.T if is_transposed else x)
    down, right = (half, 0) if is_transposed else (0, half)
    pairs = np.empty((down or len(x), right or x.shape[1]), np.uint32)
    cpu.run(fold, cpu.thread_count(x.size), 1, x, down, right, pairs)
    return (pairs.T if is_transposed else pairs).view(np.float32)


@cpu.jitable
def fold(thread, threads, size, x, down, right, pairs):
    for i in range(thread * len(pairs) // threads, (thread + 1) * len(pairs) // threads):
        first, out = x[i], pairs[i]
        second = x[i + down, right:] if i + down < len(x) else first[:0]
        whole = min(len(second), len(out))
        for j in range(np.uint64(whole)):
            out[j] = rounded(first[j]) >> SIXTEEN | rounded(second[j])
        for j in range(whole, len(out)):  # The middle of an odd K is paired with zero.
            out[j] = rounded(first[j]) >> SIXTEEN


@inlined
def rounded(x):
    """The bits of the nearest bf16, or of the even one at a tie."""
    bits = np.float32(x).view(np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + (bits >> SIXTEEN & np.uint32(1)))
    return np.uint32(nearest & UPPER_HALF) if x == x else QUIET_NAN


@packed_product
def add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    words, floats = total.type, ir.VectorType(FLOAT, total.type.count)
    total = builder.bitcast(total, floats)
    if HAS_BF16:
        return builder.bitcast(x86(builder, "avx512bf16.dpbf16ps.512", floats, total, a, b), words)
    # The same sums on other processors, where such a run may be resumed.
    for shift, bits in (builder.and_, int(UPPER_HALF)), (builder.shl, 16):
        x, y = (builder.bitcast(shift(pair, words(bits)), floats) for pair in (a, b))
        total = builder.fadd(total, builder.fmul(x, y, flags=("contract",)), flags=("contract",))
    return builder.bitcast(total, words)


tile = tile_function(add_product)


@cpu.jitable
def multiply_pairs(thread, threads, size, left, right, plus, scratch, result):
    by_tiles(tile, thread, threads, size, left, right, plus, scratch, result)
