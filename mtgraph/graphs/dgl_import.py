"""The one place that imports DGL, which needs some care."""

import os
import sys
from importlib.metadata import version
from types import ModuleType

# Without this, the first import prints to the terminal and writes to the home folder.
os.environ["DGLBACKEND"] = "pytorch"
# DGL 2's graphbolt, which we do not use, loads only beside the torch it was built for.
if not version("dgl").startswith("1."):
    sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))

import dgl

__all__ = ["dgl"]
