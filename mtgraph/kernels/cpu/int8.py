"""Matrix products in 8 bits, with one scale for each row of the weights and of the input.

One scale for the whole input would make a translation depend on its batch. The sums are exact,
so the instructions that a processor has change only the speed.

A few huge numbers in a row, as T5 has, would leave the others hardly any levels. Two changes of
basis, which cancel in the product, spread them out first. Each input is scaled by the size of its
weights (as in SmoothQuant, Xiao et al. 2023), and then mixed with others by a Hadamard matrix
(as in QuaRot, Ashkboos et al. 2024).
"""

# mypy: allow-untyped-defs
# mypy: disable-error-code=call-arg
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn import functional

from mtgraph.kernels.cpu import threads as cpu
from mtgraph.kernels.cpu.matmul import PANEL, ROWS, put, tasks, tile_function
from mtgraph.kernels.cpu.simd import FEATURES, INT, Generated, load, prefetch, row_address, store

# VNNI multiplies four unsigned bytes by four signed ones. Other processors take two pairs of
# 16 bits, which unlike AVX2's product of bytes cannot overflow.
HAS_VNNI = "avx512vnni" in FEATURES or (PANEL == 16 and "avxvnni" in FEATURES)
GROUP, INPUT_TYPE, SHIFT = (4, np.uint8, 128) if HAS_VNNI else (2, np.int16, 0)
LEVELS, TINY, LANES = np.float32(127), np.float32(1e-30), 16
BLOCK = 384  # The most rows that go through the weights together.


class Int8Linear(nn.Module):
    """A projection that can only decode. weight: [outputs, inputs]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        weight = functional.pad(weight.detach(), (0, 0, 0, -self.outputs % PANEL))
        self.gains = weight.norm(dim=0).clamp_min(1e-12).numpy()  # Tinier squares underflow.
        rounded, scales = rounded_rows(cpu.array(weight), 1 / self.gains)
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
        rows = self.product(cpu.array(inputs.reshape(-1, self.inputs).contiguous()))
        return torch.from_numpy(rows).view(*inputs.shape[:-1], self.outputs)

    def product(self, inputs: np.ndarray) -> np.ndarray:
        x, x_scales = rounded_rows(inputs, self.gains)
        out = np.empty((len(x), self.outputs), np.float32)
        threads = cpu.thread_count(x.size * self.outputs // 8)
        own = self.panels, self.shifts, self.scales, self.added, cpu.scratch(threads, PANEL)
        cpu.run(multiply, threads, PANEL, x.view(np.int32), x_scales, *own, out)
        return out


def rounded_rows(x: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mixed rows of x * gains as integers plus SHIFT, in whole groups, and each row's scale."""
    rounded = np.empty((len(x), len(gains) + -len(gains) % GROUP), INPUT_TYPE)
    scales, threads = np.empty(len(x), np.float32), cpu.thread_count(4 * x.size)
    cpu.run(round_rows, threads, LANES, x, gains, cpu.scratch(threads, len(gains)), rounded, scales)
    return rounded, scales


@cpu.jitable
def round_rows(thread, threads, size, x, gains, scratch, rounded, scales):
    row = scratch[thread]
    bits = row.view(np.int32)
    for i in range(thread * len(x) // threads, (thread + 1) * len(x) // threads):
        given, result, peak = x[i], rounded[i], np.int32(0)
        for j in range(len(row)):
            row[j] = given[j] * gains[j]
        shrink = hadamard(size, row)
        for j in range(len(row)):  # Sizes compare as their bits do, and NaN is then the largest.
            peak = max(peak, np.int32(bits[j] & 0x7FFFFFFF))
        step = np.int32(peak).view(np.float32) / LEVELS + TINY
        scales[i], factor = step * shrink, np.float32(1) / step
        for j in range(len(row)):
            result[j] = np.int32(np.rint(row[j] * factor)) + SHIFT
        for j in range(len(row), len(result)):
            result[j] = SHIFT


@cpu.jitable
def hadamard(size, row):
    """Replace halves by their sum and difference, again and again while they are whole vectors.

    Returns the factor that gives the row its length back.
    """
    half = len(row)
    while half % (2 * LANES) == 0:
        half //= 2
        for start in range(0, len(row), 2 * half):
            for j in range(start, start + half, LANES):
                a, b = load(row, j, size), load(row, j + half, size)
                store(row, j, a + b)
                store(row, j + half, a + b * np.float32(-1))
    return np.float32(np.sqrt(half / len(row)))


@intrinsic
def add_product(_: Any, sums: Any, panel: Any, k: Any, x: Any, size: Any) -> Generated:
    """Add to each sum the products of its GROUP weights in panel[k] with the inputs in `x`.

    The bits of `sums` are integers.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, packed = ir.VectorType(INT, PANEL), ir.VectorType(ir.IntType(8), PANEL * GROUP)
        address = row_address(context, builder, sums(panel, k), args[1:], packed)
        weights = builder.load(address, align=4, typ=packed)
        before = builder.bitcast(args[0], words)

        def pick(a: Any, places: Any, b: Any = None) -> Any:
            return builder.shuffle_vector(a, b or a, ir.VectorType(INT, len(places))(list(places)))

        inputs = pick(builder.insert_element(words(None), args[3], INT(0)), [0] * PANEL)
        if not HAS_VNNI:
            halves, wide = (ir.VectorType(ir.IntType(n), 2 * PANEL) for n in (16, 32))
            inputs = builder.sext(builder.bitcast(inputs, halves), wide)
            products = builder.mul(inputs, builder.sext(weights, wide))
            even, odd = (pick(products, range(first, 2 * PANEL, 2)) for first in (0, 1))
            return builder.bitcast(builder.add(before, builder.add(even, odd)), sums.llvm)
        lanes = 16 if "avx512vnni" in FEATURES else 8
        kind = ir.FunctionType(ir.VectorType(INT, lanes), [ir.VectorType(INT, lanes)] * 3)
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"  # Also that of AVX-VNNI's.
        dot = cgutils.get_or_insert_function(builder.module, kind, name)
        operands = before, inputs, builder.bitcast(weights, words)
        parts = [
            builder.call(dot, [pick(v, range(start, start + lanes)) for v in operands])
            for start in range(0, PANEL, lanes)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [pick(a, range(2 * a.type.count), b) for a, b in pairs]
        return builder.bitcast(parts[0], sums.llvm)

    return sums(sums, panel, k, x, size), code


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
