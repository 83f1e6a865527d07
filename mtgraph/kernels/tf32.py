"""Whether a GPU may round the factors of a float32 product to TF32, which keeps 10 of 23 bits."""

import torch


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading the older switch raises once the newer one has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"
