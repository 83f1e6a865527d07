"""A topology that fails on rank 1 alone, once training has begun."""

import os

from mtgraph.graphs import builtin


def window(length, causal):
    if os.environ.get("SLURM_PROCID") == "1" and os.path.exists(os.environ["FAULT_AFTER"]):  # noqa: PTH110
        raise ZeroDivisionError("the fault on rank 1")
    return builtin.window(length, causal)
