"""How the process gets its memory, and how much it has held."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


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
