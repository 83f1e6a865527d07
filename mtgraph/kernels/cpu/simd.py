"""A vector of float32 for Numba kernels, which LLVM keeps in the registers of any processor.

Its length must be known when compiling, so kernels hand on its type as their argument `size`.

Numba has no such type. Its plain loops keep a head's sums in memory and call libm's `exp` for one
number at a time: the core of attention, on heads of 32, took about seven times as long that way.
"""

# Callers do not pass an intrinsic's first argument, which mypy cannot know.
# mypy: disable-error-code=call-arg
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_jitable, register_model

Generated = tuple[Any, Callable[..., Any]]  # What an intrinsic gives: a signature, and its code.
FLOAT, INT = ir.FloatType(), ir.IntType(32)
# The instructions that Numba compiles for: the processor's, unless NUMBA_CPU_FEATURES names others.
_named = config.CPU_FEATURES  # type: ignore[attr-defined]
_features = codegen.get_host_cpu_features() if _named is None else _named
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}


class Vector(types.Type):
    """The Numba type of `count` float32 numbers that are computed as one value."""

    def __init__(self, count: int) -> None:
        super().__init__(f"Vector{count}")
        self.llvm = ir.VectorType(FLOAT, count)

    def __reduce__(self) -> tuple:
        # Numba's cache is keyed by this pickle, which by default differs between processes.
        return Vector, (self.llvm.count,)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    """The data model that tells Numba how LLVM holds a `Vector`."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def row_address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """The address of array[row], these being the first two arguments. Nothing is checked."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    row = context.cast(builder, args[1], signature.args[1], types.intp)
    offset = builder.mul(row, builder.extract_value(array.strides, 0))
    start = builder.bitcast(array.data, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [offset]), pointee.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any, size: Any) -> Generated:
    """The vector that starts at array[row]."""
    vector = size.instance_type

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = row_address(context, builder, signature, args, vector.llvm)
        return builder.load(address, align=4, typ=vector.llvm)

    return vector(array, row, size), code


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Generated:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], row_address(context, builder, signature, args, vector.llvm), align=4)

    return types.void(array, row, vector), code


@intrinsic
def prefetch(_: Any, array: Any, row: Any, size: Any) -> Generated:
    """Start to bring the vector at array[row] into the cache. The row need not exist."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = row_address(context, builder, signature, args, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [start.type, INT, INT, INT])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, 4 * size.instance_type.llvm.count, 64):
            builder.call(fetch, [builder.gep(start, [INT(line)]), INT(0), INT(3), INT(1)])

    return types.void(array, row, size), code


@intrinsic
def zeros(_: Any, size: Any) -> Generated:
    vector = size.instance_type
    return vector(size), lambda *_: vector.llvm(None)


def pick(builder: Any, a: Any, places: Any, b: Any = None) -> Any:
    """The elements at these places of `a`, which `b` continues."""
    return builder.shuffle_vector(a, b or a, ir.VectorType(INT, len(places))(list(places)))


def broadcast(builder: Any, number: Any, kind: Any) -> Any:
    """A vector of this kind with `number` at every place."""
    return pick(builder, builder.insert_element(kind(None), number, INT(0)), [0] * kind.count)


@intrinsic
def total(_: Any, vector: Any) -> Generated:
    """The sum of the elements, by halves. LLVM's own sum is one long chain of waiting."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        while (count := x.type.count) > 1:
            half = 1 << (count - 1).bit_length() - 1
            halves = ([min(i, count) for i in range(start, start + half)] for start in (0, half))
            low, high = (pick(builder, x, places, x.type(None)) for places in halves)
            x = builder.fadd(low, high, flags=("contract",))
        return builder.extract_element(x, INT(0))

    return types.float32(vector), code


def define(operators: list[Callable[..., Any]], instruction: str) -> None:
    """Let these operators take two vectors, or a vector and then a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Generated:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = args
            if right != left:
                b = broadcast(builder, b, left.llvm)
            return getattr(builder, instruction)(a, b, flags=("contract",))

        return left(left, left if right == left else types.float32), code

    for function in operators:
        overload(function)(
            lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None
        )


define([operator.add, operator.iadd], "fadd")
define([operator.mul], "fmul")


def x86(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an instruction that LLVM would not find by itself."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
    return builder.call(function, operands)


def packed_product(add: Callable[..., Any]) -> Any:
    """sums + panel[k] * x, where each 32 bits of the two factors hold several small numbers.

    add(builder, sums, x, weights) writes the code for one register, whose lanes are int32.
    """

    @intrinsic
    def add_product(_: Any, sums: Any, panel: Any, k: Any, x: Any, size: Any) -> Generated:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            lanes, count = 16 if "avx512bw" in FEATURES else 8, sums.llvm.count
            words = ir.VectorType(INT, lanes)
            address = row_address(context, builder, sums(panel, k), args[1:], words)
            before = builder.bitcast(args[0], ir.VectorType(INT, count))
            inputs = broadcast(builder, builder.bitcast(args[3], INT), words)
            parts = [
                add(
                    builder,
                    pick(builder, before, range(n * lanes, (n + 1) * lanes)),
                    inputs,
                    builder.load(builder.gep(address, [INT(n)]), align=4, typ=words),
                )
                for n in range(count // lanes)
            ]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [pick(builder, a, range(2 * a.type.count), b) for a, b in pairs]
            return builder.bitcast(parts[0], sums.llvm)

        return sums(sums, panel, k, x, size), code

    return add_product


@intrinsic
def claim(_: Any, counter: Any) -> Generated:
    """counter[0], which is then raised by one. No two threads get the same number."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), code


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Generated:
    """2 to the integer that the lowest bits of a float hold."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.add(builder.bitcast(args[0], INT), INT(127))
        return builder.bitcast(builder.shl(biased, INT(23)), FLOAT)

    return types.float32(types.float32), code


LOG2_E, LN2_HIGH, LN2_LOW = map(np.float32, (1.442695041, 0.693359375, -2.12194440e-4))
ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in the lowest bits.
C1, C2, C3, C4, C5, C6 = (np.float32(1 / math.factorial(n)) for n in range(1, 7))
ZERO, NEGLIGIBLE = np.float32(0), np.float32(-50)


@register_jitable(fastmath={"contract"}, forceinline=True)
def exp(x: np.float32) -> np.float32:
    """e^x for x <= 0, within 3e-7 of its value. Unlike libm's, a loop over it is vectorised."""
    shifted = x * LOG2_E + ROUNDER
    n = shifted - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    series = C1 + r * (C1 + r * (C2 + r * (C3 + r * (C4 + r * (C5 + r * C6)))))
    # Zero for the tiniest, whose products would be denormal numbers, which are slow.
    return ZERO if x < NEGLIGIBLE else series * power_of_two(shifted)
