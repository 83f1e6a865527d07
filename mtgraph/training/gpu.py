"""What only GPUs need: strict determinism, and their state after an error."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mtgraph.runs.provenance import output_of

log = logging.getLogger(__name__)


@contextmanager
def strictly_deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it as it starts.
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def state_logged_on_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(word in str(error) for word in ("CUDA", "NCCL", "CUBLAS", "cuDNN")):
            # Asked of the driver, since CUDA itself may answer nothing after an error.
            log.error("The GPUs now:\n%s", output_of("nvidia-smi") or "nvidia-smi did not answer.")
        raise
