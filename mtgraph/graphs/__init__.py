"""Topologies, and the batcher that packs them."""

from mtgraph.graphs.builtin import bpt, dense, strided, window
from mtgraph.graphs.linked import dependency, repeats

__all__ = ["bpt", "dense", "dependency", "repeats", "strided", "window"]
