"""RoPE and SwiGLU in one pass each, computed in float32.

A program takes a part of one row. The number of rows is only in the grid, so it compiles nothing.
"""

# mypy: allow-untyped-defs
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mtgraph.kernels.triton.attention import with_packed_heads

MAX_BLOCK = 1024


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x: [tokens, heads, head size]. rotation: [tokens, 2, head size / 2], cosines and sines."""
    if rotation.shape != (len(x), 2, x.shape[2] / 2):  # The kernel would read outside it.
        raise ValueError(f"A rotation of {list(rotation.shape)} does not fit {list(x.shape)}.")
    return _Rotate.apply(x, rotation.contiguous(), 1.0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two of one shape."""
    if gate.shape != up.shape:
        raise ValueError(f"A gate of {list(gate.shape)} does not fit {list(up.shape)}.")
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Tensor, direction: float) -> Tensor:
        ctx.rotation, ctx.direction = rotation, direction
        x, out, half = with_packed_heads(x), x.new_empty(x.shape), rotation.shape[2]
        args = x, x.stride(0), rotation, direction, out
        _launch(rotate_pairs, len(x), x.shape[1] * half, *args, HALF=half)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, ctx.rotation, -ctx.direction), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate, dtype=torch.result_type(gate, up))
        _launch(swiglu_forward, gate.shape[:-1].numel(), gate.shape[-1], gate, up, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        args = gate, up, grad.contiguous(), *grads
        _launch(swiglu_backward, gate.shape[:-1].numel(), gate.shape[-1], *args)
        return grads


def _launch(kernel: Any, rows: int, width: int, *args: Any, **constants: int) -> None:
    block = min(MAX_BLOCK, triton.next_power_of_2(width))
    with torch.cuda.device_of(args[0]):
        kernel[rows, triton.cdiv(width, block)](*args, WIDTH=width, BLOCK=block, **constants)


@triton.jit
def task(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's row, its columns, and which of them exist."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < WIDTH


@triton.jit
def read(at, real):
    return tl.load(at, real, 0.0).to(tl.float32)


@triton.jit
def rotate_pairs(
    x, x_stride, rotation, direction, out,
    HALF: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A column is a pair of numbers, HALF apart in one head."""
    row, pairs, real = task(WIDTH, BLOCK)
    angles, place = rotation + row * 2 * HALF + pairs % HALF, pairs // HALF * HALF + pairs
    cos, sin = read(angles, real), read(angles + HALF, real) * direction
    source, target = x + row * x_stride + place, out + row * 2 * WIDTH + place
    first, second = read(source, real), read(source + HALF, real)
    tl.store(target, first * cos - second * sin, real)
    tl.store(target + HALF, second * cos + first * sin, real)


@triton.jit
def swiglu_forward(gate, up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, real = task(WIDTH, BLOCK)
    at = row * WIDTH + columns
    x = read(gate + at, real)
    tl.store(out + at, x * tl.sigmoid(x) * read(up + at, real), real)


@triton.jit
def swiglu_backward(gate, up, grad, dgate, dup, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, real = task(WIDTH, BLOCK)
    at = row * WIDTH + columns
    x, dout = read(gate + at, real), read(grad + at, real)
    share = tl.sigmoid(x)
    tl.store(dup + at, dout * x * share, real)
    tl.store(dgate + at, dout * read(up + at, real) * share * (1 + x * (1 - share)), real)
