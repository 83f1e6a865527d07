"""The shape of the model, and how it searches for translations."""

from dataclasses import dataclass

from mtgraph.config.checks import Checks


@dataclass
class ModelConfig:
    """The defaults are the `base` of Vaswani et al., with pre-norm and relative positions."""

    encoder_layers: int = 6
    decoder_layers: int = 6
    dim: int = 512
    ff_dim: int = 2048
    heads: int = 8
    norm: str = "pre"
    positions: str = "relative"
    tie: str = "all"
    dropout: float = 0.1
    input_dropout: float | None = None
    activation_dropout: float = 0.0
    attention_dropout: float = 0.0
    classifier_dropout: float = 0.0

    def __post_init__(self) -> None:
        check = Checks("model", self)
        check.at_least(1, "encoder_layers", "decoder_layers", "dim", "ff_dim", "heads")
        check.that("heads", self.dim % self.heads == 0, f"It must divide model.dim={self.dim}.")
        check.one_of("norm", ("pre", "post"))
        check.one_of("positions", ("relative", "absolute", "both"))
        check.one_of("tie", ("all", "target", "none"))
        check.fraction("dropout", "input_dropout", "activation_dropout")
        check.fraction("attention_dropout", "classifier_dropout")


DECODING_LIMITS = {
    "beam": 5000,
    "length_penalty": 20,
    "max_length_ratio": 20,
    "max_length_extra": 5000,
    "max_source_tokens": 100_000,
    "batch_tokens": 1_000_000,
}


@dataclass
class DecodingConfig:
    """The settings of beam search, which are stored with a model."""

    beam: int = 5
    # A hypothesis's log-probability is divided by ((offset + length) / (offset + 1)) ^ penalty.
    length_penalty: float = 1.0
    length_offset: float = 5.0
    # A translation has at most ratio * source tokens + extra tokens.
    max_length_ratio: float = 2.0
    max_length_extra: int = 10
    # A longer line is translated in pieces.
    max_source_tokens: int = 256
    batch_tokens: int = 2048

    def __post_init__(self) -> None:
        check = Checks("decoding", self)
        check.at_least(1, "beam", "batch_tokens", "max_length_extra", "max_source_tokens")
        check.at_least(0, "length_penalty", "length_offset", "max_length_ratio")
        for key, limit in DECODING_LIMITS.items():
            check.that(key, getattr(self, key) <= limit, f"The limit is {limit:,}.")
