"""No Triton kernel is used before it has matched plain torch here. This imports no Triton."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

# The error allowed, as a share of the largest value compared.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

Operation = Callable[[Tensor, Tensor], Tensor]

logger = logging.getLogger(__name__)
# For each elementwise kernel that has failed a trial in this process, the first error.
failures: dict[str, str] = {}
# For each variant that has been tried, the kernel, or None if it failed.
kernels: dict[tuple, Operation | None] = {}


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@contextmanager
def apart() -> Iterator[None]:
    """Sets the caller's modes aside. Activation checkpointing would count what a trial saves."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def use_local_caches() -> None:
    """Keep compiled code on this node. In a network home, ranks that compile at once collide."""
    folder = Path(tempfile.gettempdir(), f"mtgraph-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    # Code is loaded from there, so nobody else may write to it.
    is_private = folder.lstat().st_uid == os.getuid() and not folder.lstat().st_mode & 0o022
    if is_private and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))


def error_of(trial: Callable[[], object], retries: int = 2) -> str | None:
    """An OSError is tried again, as another process may have been writing the same cache."""
    try:
        use_local_caches()
        with apart():
            trial()
    except torch.OutOfMemoryError:  # Not the kernel's fault, so the next call tries again.
        raise
    except Exception as error:
        if retries and isinstance(error, OSError):
            return error_of(trial, retries - 1)
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def compare(ours: Sequence[Tensor], exact: Sequence[Tensor], tolerance: float) -> None:
    for one, other in zip(ours, exact, strict=True):
        margin = tolerance * max(1.0, float(other.abs().max()))
        torch.testing.assert_close(one.cpu().double(), other, rtol=0, atol=margin)


def fused(name: str, plain: Operation, x: Tensor, y: Tensor) -> Tensor:
    """plain(x, y), by the kernel of this name in elementwise.py if it passes its trial."""
    suits = x.dtype in TOLERANCE and y.dtype in TOLERANCE and x.ndim > 1 and x.numel() > 0
    if torch.compiler.is_compiling() or not (suits and (x.is_cuda or is_interpreted())):
        return plain(x, y)
    # SwiGLU takes any number of leading dimensions, and compiles for the last alone.
    kept = 2 if name == "rotate" else 1
    variant = name, x.device, *((t.dtype, t.shape[-kept:], t.requires_grad) for t in (x, y))
    if variant not in kernels:
        error = error_of(lambda: _check(_load(name), plain, (x, y), kept))
        kernels[variant] = None if error else _load(name)
        if error and name not in failures:
            failures[name] = error
            logger.warning(
                f"The kernel `{name}` failed its trial on {x.device} in {x.dtype} ({error}). "
                "Plain torch takes its place."
            )
    return (kernels[variant] or plain)(x, y)


def _load(name: str) -> Operation:
    return getattr(import_module("mtgraph.kernels.triton.elementwise"), name)


def _check(kernel: Operation, plain: Operation, like: Sequence[Tensor], kept: int) -> None:
    """Raises unless the output and gradients of three rows match those of a CPU in float64."""
    generator = torch.Generator().manual_seed(0)
    grad, *inputs = (
        torch.randn(3, *x.shape[-kept:], generator=generator).to(x.dtype) for x in (like[0], *like)
    )

    def results(operation: Operation, move: Callable[[Tensor], Tensor]) -> list[Tensor]:
        pairs = zip(inputs, like, strict=True)
        moved = [move(x.clone()).requires_grad_(real.requires_grad) for x, real in pairs]
        out, leaves = operation(*moved), [x for x in moved if x.requires_grad]
        return [out.detach(), *(torch.autograd.grad(out, leaves, move(grad)) if leaves else ())]

    ours, exact = results(kernel, lambda x: x.to(like[0].device)), results(plain, Tensor.double)
    compare(ours, exact, max(TOLERANCE[x.dtype] for x in like))
