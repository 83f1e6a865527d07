"""Topologies, and the batcher that packs them."""

from mtgraph.graphs.builtin import bpt, dense, strided, window

__all__ = ["bpt", "dense", "strided", "window"]
