"""torch's own switches for a GPU: TF32, which keeps 10 of 23 bits, and the kernels of SDPA.

From torch 2.9 TF32 has two switches, and reading the older raises once the newer has been set.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


@contextmanager
def float32_matmuls(tf32: bool = False) -> Iterator[None]:
    """Exact ones, or TF32 on a GPU, whatever a user's program or container has switched on."""
    with ExitStack() as undo:
        for backend in torch.backends.cuda, torch.backends.mkldnn:
            with suppress(AttributeError):
                undo.callback(
                    setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision
                )
        older = "highest"
        with suppress(RuntimeError):
            older = torch.get_float32_matmul_precision()
        undo.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = tf32
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN, which torch prefers on an H100, plans anew for each shape, and ours seldom repeat.

    FlashAttention and the memory-efficient kernel, which take its place, need no plan.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
