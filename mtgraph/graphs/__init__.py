"""Topologies, and the batcher that packs them."""
