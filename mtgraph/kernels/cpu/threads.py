"""Running Numba kernels on torch's threads, compiled once and then loaded from disk.

Numba would compile a kernel four more times to put it in a parallel loop. So one small loop
serves them all, and is given the addresses of a kernel and of its arguments.
"""

# Callers do not pass an intrinsic's first argument, which mypy cannot know.
# mypy: disable-error-code=call-arg
import inspect
import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock, local
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from mtgraph.kernels.cpu.simd import Generated, Vector
from mtgraph.kernels.dropout_mask import scramble

# Kernels neither allocate nor raise: a division by zero gives inf, and NaN stays NaN.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
jitable = register_jitable(fastmath={"contract"}, **OPTIONS)
jitable(scramble)

PARALLEL_WORK = 2**16  # For fewer multiplications, waking threads costs more than they save.
CACHE_LINE, HUGE_PAGE = 64, 2**21
SMALL = 2**13  # To align fewer numbers would take longer than it saves.
CALLBACK = numba.void(numba.intp, numba.intp, numba.intp)

_launchers: dict[tuple[Callable[..., None], int], Callable[..., None]] = {}
_scratch = np.empty(0, np.float32)
_pool = local()  # Numba keeps a number of threads for each caller, and is slow to set it.
lock = Lock()  # The scratch memory and some of Numba's thread pools take one caller at a time.
# FSDP sets this. It frees a weight by resizing its storage, which `.numpy()` forbids for good.
storages_resize = False


def run(kernel: Callable[..., None], threads: int, size: int, *args: Any) -> None:
    """Call kernel(thread, threads, Vector(size), *args) on each thread.

    The arguments must have the same types at every call. Arrays of three dimensions may have
    any strides, and the others must be contiguous.
    """
    if has_torch_function_unary(None):  # A `Tape` may be recording.
        handle_torch_function(run, (), kernel, threads, size, *args)
        return
    with lock:
        if (kernel, size) not in _launchers:
            _launchers[kernel, size] = launcher(kernel, size, args)
        if threads > 1 and threads != getattr(_pool, "threads", 0):
            numba.set_num_threads(threads)
            _pool.threads = threads
        _launchers[kernel, size](threads, args)


def again(kernel: Callable[..., None], threads: int, size: int, *args: Any) -> Callable[[], None]:
    """A `run` that this thread has just made, to be repeated while it holds `lock`."""
    return partial(_launchers[kernel, size], threads, args)


def thread_count(work: int) -> int:
    most = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    return most if work >= PARALLEL_WORK else 1


def launcher(kernel: Callable[..., None], size: int, args: tuple) -> Callable[..., None]:
    vector, kinds = Vector(size), [numba.typeof(arg) for arg in args]
    kind = numba.types.Tuple(
        [k.copy(layout="A") if getattr(k, "ndim", 0) == 3 else k for k in kinds]
    )

    def work(thread: int, threads: int, data: Any) -> None:
        kernel(thread, threads, vector, *data[0])

    def launch(loop: int, worker: int, threads: int, args: tuple) -> None:
        if threads == 1:
            call(worker, 0, 1, address_of(args))
        else:
            call(loop, worker, threads, address_of(args))

    name, source = f"{kernel.__name__}_{size}", inspect.getfile(kernel)
    signature = numba.void(numba.intp, numba.intp, numba.types.CPointer(kind))
    worker = compiled(work, name, source, numba.cfunc, signature, **OPTIONS)
    entry = compiled(launch, name, source, numba.njit, (*CALLBACK.args, kind), nogil=True)
    entry.worker = worker  # Its code lives only as long as it does.
    return partial(entry, parallel_loop().address, worker.address)


@cache
def parallel_loop() -> Any:
    def loop(worker: int, threads: int, data: int) -> None:
        for thread in numba.prange(threads):
            call(worker, np.intp(thread), threads, data)

    # Starting Numba's OpenMP pool, which is also torch's, resets the number of threads.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return compiled(loop, "parallel", __file__, numba.cfunc, CALLBACK, parallel=True)


def compiled(
    function: Any, name: str, source: str, jit: Any, signature: Any, **options: Any
) -> Any:
    # Numba's cache notices edits to one file only, and can mix up the code that two processes
    # write at once, even for different processors. It names its files after the function, so
    # each kernel gets a name of its own, with a checksum of all that its machine code depends on.
    sources = (
        Path(source),
        *map(Path(__file__).with_name, ["simd.py", "matmul.py", "attention_kernel.py"]),
        Path(__file__).parents[1] / "dropout_mask.py",
        Path(__file__).parents[2] / "graphs" / "routes.py",
    )
    target = numba.__version__, cpu_target.target_context.codegen().magic_tuple()
    checksum = zlib.crc32(b"".join([repr(target).encode(), *map(Path.read_bytes, sources)]))
    function.__qualname__ = f"{name}_{function.__name__}_{checksum:08x}"
    with suppress(RuntimeError, OSError):  # There is no folder to write to, or no room in it.
        return jit(signature, cache=True, **options)(function)
    return jit(signature, **options)(function)


@intrinsic
def address_of(_: Any, value: Any) -> Generated:
    """The address of a copy of `value`, which lasts until the calling function returns."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.get_value_as_data(builder, value, args[0])
        return builder.ptrtoint(cgutils.alloca_once_value(builder, data), cgutils.intp_t)

    return numba.intp(value), code


@intrinsic
def call(_: Any, address: Any, a: Any, b: Any, c: Any) -> Generated:
    """Call the C function of three words at this address."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * 3)
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return numba.void(numba.intp, *CALLBACK.args), code


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line or, if it is large, on a huge page.

    NumPy asks the system for huge pages and torch does not, which spares most page faults.
    """
    if (size := math.prod(shape)) < SMALL:
        return np.empty(shape, np.float32)
    unit = HUGE_PAGE if 4 * size >= 4 * HUGE_PAGE else CACHE_LINE
    memory = np.empty(size + unit // 4, np.float32)
    start = -memory.ctypes.data % unit // 4
    return memory[start : start + size].reshape(shape)


def scratch(*shape: int) -> np.ndarray:
    """Like `empty`, but the same memory each time. It is good for the length of one `run`."""
    global _scratch
    size, memory = math.prod(shape), _scratch
    if len(memory) < size:
        _scratch = memory = empty(max(size, SMALL))
    return memory[:size].reshape(shape)


def array(x: Tensor) -> np.ndarray:
    """A tensor as float32 with a contiguous last dimension, copied only if it is not."""
    return shared(x if x.dtype is torch.float32 and x.stride(-1) == 1 else x.float().contiguous())


def shared(x: Tensor) -> np.ndarray:
    """A tensor's own memory, for a kernel. Unlike `.numpy()`, it lets a step be replayed."""
    if has_torch_function_unary(x):
        return handle_torch_function(shared, (x,), x)
    if storages_resize:
        return torch.from_dlpack(x.detach()).numpy()
    return (x.detach() if x.requires_grad else x).numpy()
