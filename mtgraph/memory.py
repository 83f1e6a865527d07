"""How the process gets its memory, and how much it has held."""

import ctypes
import gc
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
GLIBC_DEFAULTS = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}
# What Python, torch and the kernels take at the least, before any model.
PROCESS_BYTES = 200 * 2**20


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def share_heap() -> None:
    """Give later threads the main one's heap. Their own would return each tensor over 64 MiB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Undo `reuse_freed_memory`."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in GLIBC_DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def is_exhausted(error: BaseException) -> bool:
    """Whether this error is a lack of memory. On a CPU, torch raises a plain RuntimeError."""
    import torch

    on_cpu = "can't allocate memory" in str(error) or "bad_alloc" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def process_limit() -> float:
    """The bytes that `ulimit -v` allows each process."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def machine_limit() -> float:
    """The machine's bytes of memory, or its container's if they are fewer."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


@contextmanager
def loading() -> Iterator[None]:
    """Spare the garbage collector the libraries' many objects, which live as long as we do."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def peak_memory() -> dict[str, int]:
    """The most bytes that this process has held: under "cpu", and under "cuda" if it uses one."""
    import torch  # Here, so that `loading` can cover its import.

    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"cpu": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    return peaks | (
        {"cuda": torch.cuda.max_memory_allocated()} if torch.cuda.is_initialized() else {}
    )
