"""The parts from which users build their own encoder or decoder layer. These names are stable."""

from mtgraph.model.layers import CrossAttention, FeedForward, Layer, LayerConfig, SelfAttention

__all__ = ["CrossAttention", "DecoderLayer", "EncoderLayer", "FeedForward", "SelfAttention"]


class EncoderLayer(Layer):
    """The built-in layer without cross-attention."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config, cross=False)


class DecoderLayer(Layer):
    """The built-in layer with cross-attention, if the model has an encoder."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config, cross=config.encoder_layers > 0)
