"""Matmuls in 8 bits, with one scale for each row of the weights and of the input.

One scale for the whole input would make a translation depend on its batch. The sums are exact.

A few huge numbers in a row, as T5 has, would leave the others hardly any levels. Two changes of
basis, which cancel in the matmul, spread them out first. Each input is scaled by the size of its
weights (as in SmoothQuant, Xiao et al. 2023), and then mixed with others by a Hadamard matrix
(as in QuaRot, Ashkboos et al. 2024).
"""

# mypy: allow-untyped-defs
# mypy: disable-error-code=call-arg
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn import functional

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.matmul import PANEL, ROWS, put, tasks, tile_function
from mtgraph.kernels.cpu.simd import (
    FEATURES,
    INT,
    Generated,
    load,
    packed_product,
    pick,
    prefetch,
    store,
    x86,
)

# VNNI adds up the products of four unsigned bytes with four signed ones.
HAS_VNNI = "avx512vnni" in FEATURES or (PANEL == 16 and "avxvnni" in FEATURES)
# AVX2 first adds up pairs of them, in 16 bits. That cannot overflow if no pair of weights sums to
# over 128, so those are scaled as if each pair's sum were a weight too. It costs them half a bit.
IN_PAIRS = "avx2" in FEATURES and not HAS_VNNI
PAIR_SUMS = {
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
GROUP, SHIFT = 4, 128
LEVELS, TINY, LANES = np.float32(127), np.float32(1e-30), 16
BLOCK = 384  # The most rows that go through the weights together.


class Int8Linear(nn.Module):
    """A projection that can only decode. weight: [outputs, inputs].

    sizes: [inputs], how large each usually is. Without them, small weights stand for large inputs.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, sizes: Tensor | None = None) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        weight = functional.pad(weight.detach(), (0, 0, 0, -self.outputs % PANEL))
        gains = weight.norm(dim=0).clamp_min(1e-12)  # Tinier squares underflow.
        if sizes is not None:  # The rounding errors of both sides are then least.
            gains = (gains / (sizes + 0.2 * sizes.mean() + 1e-12)).sqrt()
        self.gains = gains.numpy()
        rounded, scales = rounded_rows(cpu.array(weight), 1 / self.gains, IN_PAIRS)
        rounded = (rounded - SHIFT).astype(np.int8)
        # In the order in which the kernel reads them: by panel, then by group, then by output.
        by_panel = rounded.reshape(len(rounded) // PANEL, PANEL, -1, GROUP).swapaxes(1, 2)
        self.panels = cpu.empty(rounded.size // 4).view(np.int8).reshape(-1, PANEL * GROUP)
        self.panels.reshape(by_panel.shape)[...] = by_panel
        self.shifts, self.scales = SHIFT * rounded.sum(1, dtype=np.int32), scales
        self.added = cpu.array(weight[:0] if bias is None else bias[None])

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        if inputs.shape[-1:] != (self.inputs,):  # The kernel would read outside its arrays.
            raise ValueError(f"{list(inputs.shape)} is not rows of {self.inputs} numbers.")
        x, x_scales = rounded_rows(
            cpu.array(inputs.contiguous()).reshape(-1, self.inputs), self.gains
        )
        out = np.empty((len(x), self.outputs), np.float32)
        threads = cpu.thread_count(x.size * self.outputs // 8)
        own = self.panels, self.shifts, self.scales, self.added, cpu.scratch(threads, PANEL)
        cpu.run(multiply, threads, PANEL, x.view(np.int32), x_scales, *own, out)
        return torch.from_numpy(out.reshape(*inputs.shape[:-1], self.outputs))


def rounded_rows(
    x: np.ndarray, gains: np.ndarray, in_pairs: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The mixed rows of x * gains as integers plus SHIFT, in whole groups, and each row's scale."""
    rounded = np.empty((len(x), len(gains) + -len(gains) % GROUP), np.uint8)
    scales, threads = np.empty(len(x), np.float32), cpu.thread_count(4 * x.size)
    scratch = cpu.scratch(threads, len(gains))
    pairs = len(gains) // 2 * in_pairs
    cpu.run(round_rows, threads, LANES, x, gains, pairs, scratch, rounded, scales)
    return rounded, scales


@cpu.jitable
def round_rows(thread, threads, size, x, gains, pairs, scratch, rounded, scales):
    row = scratch[thread]
    bits = row.view(np.int32)
    for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
        given, result, peak = x[i], rounded[i], np.int32(0)
        for j in range(len(row)):
            row[j] = given[j] * gains[j]
        shrink = hadamard(size, row)
        for j in range(len(row)):  # Sizes compare as their bits do, and NaN is then the largest.
            peak = max(peak, np.int32(bits[j] & 0x7FFFFFFF))
        for j in range(0, 2 * pairs, 2):
            peak = max(peak, np.float32(abs(row[j] + row[j + 1])).view(np.int32))
        step = np.int32(peak).view(np.float32) / LEVELS + TINY
        scales[i], factor = step * shrink, np.float32(1) / step
        for j in range(len(row)):
            result[j] = np.int32(np.rint(row[j] * factor)) + SHIFT
        for j in range(len(row), len(result)):
            result[j] = SHIFT


@cpu.jitable
def hadamard(size, row):
    """Replace halves by their sum and difference, again and again while they are whole vectors,
    and then within each vector.

    Returns the factor that gives the row its length back.
    """
    if len(row) % LANES:
        return np.float32(1)
    half = len(row)
    while half % (2 * LANES) == 0:
        half //= 2
        for start in range(0, len(row), 2 * half):
            for j in range(start, start + half, LANES):
                a, b = load(row, j, size), load(row, j + half, size)
                store(row, j, a + b)
                store(row, j + half, a + b * np.float32(-1))
    for j in range(0, len(row), LANES):
        store(row, j, butterflies(load(row, j, size)))
    return np.float32(np.sqrt(half / LANES / len(row)))


@intrinsic
def butterflies(_: Any, vector: Any) -> Generated:
    """A vector times the Hadamard matrix of its size."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        for bit in (1 << n for n in range(LANES.bit_length() - 1)):
            partners = pick(builder, x, [lane ^ bit for lane in range(LANES)])
            signs = x.type([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            x = builder.fadd(partners, builder.fmul(x, signs))
        return x

    return vector(vector), code


@packed_product
def add_product(builder: Any, total: Any, inputs: Any, weights: Any) -> Any:
    """Add to each integer sum the products of its GROUP weights with the inputs."""
    words, lanes = total.type, total.type.count
    if HAS_VNNI:  # The name is also that of AVX-VNNI's.
        return x86(builder, f"avx512.vpdpbusd.{32 * lanes}", words, total, inputs, weights)
    octets, halves = (ir.VectorType(ir.IntType(n), 32 * lanes // n) for n in (8, 16))
    inputs, weights = builder.bitcast(inputs, octets), builder.bitcast(weights, octets)
    if IN_PAIRS:
        of_bytes, of_words = PAIR_SUMS[lanes]
        pairs = x86(builder, of_bytes, halves, inputs, weights)
        return builder.add(total, x86(builder, of_words, words, pairs, halves(1)))
    wide = ir.VectorType(INT, GROUP * lanes)
    products = builder.mul(builder.zext(inputs, wide), builder.sext(weights, wide))
    for first in range(GROUP):
        total = builder.add(total, pick(builder, products, range(first, GROUP * lanes, GROUP)))
    return total


@intrinsic
def difference(_: Any, a: Any, b: Any) -> Generated:
    """a - b as floats, of two vectors whose bits are integers."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = (builder.bitcast(vector, ir.VectorType(INT, PANEL)) for vector in args)
        return builder.sitofp(builder.sub(*integers), a.llvm)

    return a(a, b), code


tile = tile_function(add_product)


@cpu.jitable
def multiply(thread, threads, size, x, x_scales, weights, shifts, scales, bias, spare, out):
    mine, panels, height = tasks(thread, threads, len(x), out.shape[1], BLOCK)
    for task in mine:
        top, column = task // panels * height, task % panels * PANEL
        panel = weights[task % panels * x.shape[1] :][: x.shape[1]]
        for row in range(top, min(top + height, len(x)), ROWS):
            for i in range(row, row + ROWS):
                prefetch(out[:, column:], i, size)
            sums = tile(size, x[row:], panel)
            shift, scale = load(shifts, column, size), load(scales, column, size)
            for i in range(min(ROWS, len(x) - row)):
                result = difference(sums[i], shift) * scale * x_scales[row + i]
                put(size, result, bias[:, column:], row + i, spare[thread:], out[:, column:])
