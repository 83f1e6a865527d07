"""Running Numba kernels on torch's threads, compiled once and then loaded from disk."""

import inspect
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

# Marks a function that kernels may call. Division by zero gives inf, and NaN stays NaN.
jitable = numba.extending.register_jitable(error_model="numpy", fastmath={"contract"})

# Below this many multiplications, waking other threads costs more than they save.
PARALLEL_WORK = 2**16
_launchers: dict[tuple[Callable[..., None], int], Callable[..., None]] = {}
_lock = Lock()  # Where Numba has no OpenMP, its thread pool takes one caller at a time.


def run(kernel: Callable[..., None], *args: Any, threads: int, variant: int = 0) -> None:
    """Call kernel(thread, threads, *args) on each thread.

    Calls with the same `variant` must have arguments of the same types. Arrays of three
    dimensions may have any strides, and the others must be contiguous.
    """
    with _lock:
        if (kernel, variant) not in _launchers:
            _launchers[kernel, variant] = compiled(kernel, variant, args)
        if threads > 1:
            numba.set_num_threads(threads)
        _launchers[kernel, variant](threads, *args)


def thread_count(work: int) -> int:
    most = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    return most if work >= PARALLEL_WORK else 1


def compiled(kernel: Callable[..., None], variant: int, args: tuple) -> Callable[..., None]:
    def launch(threads: int, *args: Any) -> None:
        if threads == 1:
            kernel(0, 1, *args)
        else:
            for thread in numba.prange(threads):
                kernel(np.int64(thread), threads, *args)

    # Numba's cache notices edits to one file only, and can mix up two variants that two
    # processes write at once. It names its files after the function, so this mends both.
    here = Path(__file__)
    sources = Path(inspect.getfile(kernel)), here.with_name("simd.py"), here.with_name("noise.py")
    checksum = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    launch.__qualname__ = f"{kernel.__name__}_{variant}_{checksum:08x}"

    # Starting Numba's OpenMP pool, which is also torch's, resets the number of threads.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)

    signature = (numba.int64, numba.types.StarArgTuple([argument_type(arg) for arg in args]))
    with suppress(RuntimeError, OSError):  # There is no folder to write to, or no room in it.
        return numba.njit(signature, parallel=True, nogil=True, cache=True)(launch)
    return numba.njit(signature, parallel=True, nogil=True)(launch)


def argument_type(arg: Any) -> Any:
    kind = numba.typeof(arg)
    return kind.copy(layout="A") if getattr(kind, "ndim", 0) == 3 else kind


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line.

    NumPy asks the system for huge pages and torch does not, which spares most page faults.
    """
    size = int(np.prod(shape))
    memory = np.empty(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


def array(x: Tensor) -> np.ndarray:
    """A tensor as float32 with a contiguous last dimension, copied only if it is not."""
    x = x.detach().float()
    return (x if x.stride(-1) == 1 else x.contiguous()).numpy()
