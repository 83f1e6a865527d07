"""Whether a GPU may round the factors of a float32 product to TF32, which keeps 10 of 23 bits.

From torch 2.9 there are two switches, and reading the older raises once the newer has been set.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


@contextmanager
def float32_products(tf32: bool = False) -> Iterator[None]:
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
