"""Which of torch's kernels serve `scaled_dot_product_attention` on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
