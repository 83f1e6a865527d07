"""The parts from which users build their own encoder or decoder layer. These names are stable."""

from mtgraph.model.layers import (
    CrossAttention,
    DecoderLayer,
    EncoderLayer,
    FeedForward,
    SelfAttention,
)

__all__ = ["CrossAttention", "DecoderLayer", "EncoderLayer", "FeedForward", "SelfAttention"]
