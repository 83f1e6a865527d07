"""The one place that imports DGL. It takes seconds to load, and has no wheels after Python 3.12."""

import os
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from types import ModuleType

from mtgraph.errors import UserError


def _major_version() -> int:
    try:
        return int(version("dgl").partition(".")[0]) if find_spec("dgl") else 0
    except PackageNotFoundError:
        return 0


_MAJOR_VERSION = _major_version()
# On newer Pythons `pip install dgl` finds version 0.1, which is of no use.
HAS_DGL = _MAJOR_VERSION >= 1
# The attention back end that the others are compared with.
REFERENCE = "dgl" if HAS_DGL else "torch"
WHERE_IT_EXISTS = "DGL is not installed, and has wheels only up to Python 3.12"

# These two are set at once, because a user's graph may be the first to import DGL.
# Without this, the first import prints to the terminal and writes to the home folder.
os.environ["DGLBACKEND"] = "pytorch"
# DGL 2's graphbolt, which we do not use, loads only beside the torch it was built for.
if _MAJOR_VERSION >= 2:
    sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))


def import_dgl() -> ModuleType:
    """Only the `dgl` attention back end cannot do without it. All else asks `HAS_DGL` first."""
    if not HAS_DGL:
        raise UserError(
            f"trainer.attention=dgl is not possible: {WHERE_IT_EXISTS}. "
            "Use trainer.attention=torch, which gives the same results."
        )
    try:
        import dgl
    except (ImportError, OSError) as error:
        raise UserError(
            f"DGL is installed, but cannot be imported ({error}). Install it again, or remove it "
            "with `pip uninstall dgl`: mtgraph also runs without it."
        ) from None
    return dgl
