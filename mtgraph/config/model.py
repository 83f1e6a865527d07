"""The shape of the model, and how it searches for translations."""

from dataclasses import dataclass, field, replace
from typing import Any

from mtgraph.config.checks import Checks

# Each is well above the largest published translation model: T5-11B has a feed-forward width of
# 65,536 and 128 heads, mT5-XXL a width of 4,096.
MODEL_LIMITS = {
    "encoder_layers": 1024,
    "decoder_layers": 1024,
    "dim": 16_384,
    "ff_dim": 262_144,
    "heads": 1024,
    "kv_heads": 1024,
    "head_dim": 2048,
    "max_positions": 2**24,
    "buckets": 4096,
    "bucket_distance": 262_144,
}

BIASES = ("qkv", "attention_output", "feed_forward")
_LENGTH = "original_max_position_embeddings"
SCALINGS = {  # Each with the settings that it needs.
    "linear": ["factor"],
    "llama3": ["factor", _LENGTH, "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", _LENGTH],
}
# Of our graphs.
WITHOUT_SPANS = {"dense", "window", "strided", "dependency", "repeats", "recall", "routed"}
# These have the edge types of `dense`, and differ only in what they choose to read.
COMPLETE = [f"mtgraph.graphs.{name}" for name in ("dense", "recall", "routed")]
RECALL = "mtgraph.graphs.recall"
MATCHES, THRESHOLD, BEFORE = 2, 0.15, 1  # Its defaults.


@dataclass
class ModelConfig:
    """The shape of the Transformer.

    The defaults are the `base` of Vaswani et al., with pre-norm and relative positions.
    """

    # With none, the model is decoder-only, and reads the source in a prompt.
    encoder_layers: int = 6
    decoder_layers: int = 6  # The decoder's depth.
    dim: int = 512  # The width of the states.
    ff_dim: int = 2048  # The width of the feed-forward layer.
    heads: int = 8  # Attention heads. They must divide `dim`, unless `head_dim` is set.
    # Fewer heads of keys and values, each shared by a group of query heads. null is as many.
    kv_heads: int | None = None
    # The norm stands before each sublayer and ends each stack (`pre`), after it (`post`), or
    # `both`.
    norm: str = "pre"
    # `relative`, `absolute` or `both`, whatever the graph. The BP-Transformer paper's dense
    # baselines had absolute ones and its own models relative ones, which confounds the two.
    positions: str = "relative"
    # One table for source, target and output (`all`), for the last two (`target`), for the first
    # two (`inputs`), or `none`. With two vocabularies, the source keeps its own.
    tie: str = "all"
    dropout: float = 0.1  # On each sublayer's output.
    input_dropout: float | None = None  # On the embeddings. null follows `dropout`.
    activation_dropout: float = 0.0  # Inside the feed-forward layer.
    attention_dropout: float = 0.0  # On attention weights.
    classifier_dropout: float = 0.0  # Before the output projection.

    # A span has a state of its own (`learned`), or is the mean of its tokens (`pooled`). `auto`
    # pools those of `bpt`, alone or in a union of our graphs.
    spans: str = "auto"
    # A window has its start and end tokens once, as ordinary text does, not for each sentence.
    running_text: bool = False
    # With false, only the source has context. A mistake then cannot spread, but the model cannot
    # see which word it chose before.
    target_context: bool = True
    # Cross-attention also reads this many earlier source sentences, under a learnt bias that starts
    # at -6.
    cross_context: int = 0
    # For each layer in turn, and then again: it keeps the edges shorter than this. 0 keeps all.
    layer_windows: list[int] = field(default_factory=list)

    # The size of a head; null is dim / heads. `import` sets this key and those that follow.
    head_dim: int | None = None
    bias: bool = False  # A bias in every projection of the layers.
    output_bias: bool = False  # A bias on the logits.
    activation: str = "relu"  # `relu`, `gelu`, `gelu_tanh` or `silu`.
    gated: bool = False  # Multiply the activation by a second projection, as in SwiGLU.
    norm_type: str = "layer"  # `layer` or `rms`.
    norm_eps: float = 1e-5  # The norms' epsilon.
    embedding_norm: bool = True  # A norm on the embeddings.
    scale_embedding: bool = True  # Multiply the embeddings by sqrt(dim).
    scale_attention: bool = True  # Divide attention scores by sqrt(head size).
    scale_output: bool = False  # Divide the final states by sqrt(dim).
    # The kind of absolute positions: `sinusoids`, `fairseq`'s sinusoids, or `learned`.
    absolute: str = "sinusoids"
    # The rows of a `learned` table, or a decoder-only model's trained length.
    max_positions: int = 1024
    # The kind of relative positions: `vectors` for each layer and edge type, T5's `buckets`, or
    # `rotary` (RoPE).
    relative: str = "vectors"
    buckets: int = 32  # How many of T5's buckets.
    bucket_distance: int = 128  # The distance from which all tokens share the last bucket.
    # In running text, a decoder gives its farthest tokens the last bucket but one. t5-small's last
    # has biases of up to 48, so one far token would take all attention.
    spare_last_bucket: bool = False

    rotary_base: float = 10_000.0  # RoPE's base.
    # `rope_type` (`linear`, `llama3` or `yarn`) and its settings, as transformers names them.
    rotary_scaling: dict[str, Any] | None = None
    # Layers with a window turn by this base, and with no scaling.
    local_rotary_base: float | None = None
    # Where `bias` is false, those that have one: `qkv`, `attention_output`, `feed_forward`.
    biases: list[str] = field(default_factory=list)
    # A norm on each head's queries and keys, `before` or `after` their rotation.
    qk_norm: str | None = None
    # The factor of attention scores, in place of 1 / sqrt(head size).
    attention_scale: float | None = None
    attention_cap: float = 0.0  # An attention score x becomes cap * tanh(x / cap). 0 is no cap.
    logit_cap: float = 0.0  # The same for the logits.

    # The `_target_` and settings of your own encoder layer.
    encoder_layer: dict[str, Any] | None = None
    # The `_target_` and settings of your own decoder layer.
    decoder_layer: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check = Checks("model", self)
        check.at_least(1, *(key for key in MODEL_LIMITS if key != "encoder_layers"))
        check.at_least(0, "encoder_layers", "attention_cap", "logit_cap")
        for key, limit in MODEL_LIMITS.items():
            check.that(key, (getattr(self, key) or 0) <= limit, f"The limit is {limit:,}.")
        if self.head_dim is None:
            check.that("heads", self.dim % self.heads == 0, f"It must divide model.dim={self.dim}.")
            remedy = f"A head may have {MODEL_LIMITS['head_dim']:,} numbers. Use more heads."
            check.that("heads", self.head_size <= MODEL_LIMITS["head_dim"], remedy)
        check.that("kv_heads", self.heads % self.key_heads == 0, "It must divide model.heads.")
        check.that("layer_windows", all(n >= 0 for n in self.layer_windows), "Use 0 or more.")
        check.one_of("norm", ("pre", "post", "both"))
        check.one_of("norm_type", ("layer", "rms"))
        check.positive("norm_eps")
        check.one_of("activation", ("relu", "gelu", "gelu_tanh", "silu"))
        check.one_of("tie", ("all", "target", "inputs", "none"))
        check.fraction("dropout", "input_dropout", "activation_dropout")
        check.fraction("attention_dropout", "classifier_dropout")

        check.one_of("spans", ("auto", "learned", "pooled"))
        check.at_least(0, "cross_context")
        check.that("cross_context", self.cross_context <= 10**6, "The limit is 1,000,000.")

        check.one_of("positions", ("relative", "absolute", "both"))
        check.one_of("absolute", ("sinusoids", "fairseq", "learned"))
        check.one_of("relative", ("vectors", "buckets", "rotary"))
        check.positive("rotary_base")
        is_paired = self.relative != "rotary" or self.head_size % 2 == 0
        check.that("relative", is_paired, "It needs heads of an even size.")
        for kind, default in ("absolute", "sinusoids"), ("relative", "vectors"):
            is_used = self.positions in (kind, "both") or getattr(self, kind) == default
            check.that(kind, is_used, f"It needs model.positions={kind} or model.positions=both.")
        if self.absolute == "fairseq":
            remedy = "model.absolute=fairseq needs an even number, 4 or more."
            check.that("dim", self.dim % 2 == 0 and self.dim >= 4, remedy)
        check.positive("attention_scale", "local_rotary_base")
        check.that("qk_norm", self.qk_norm in (None, "before", "after"), "Use before or after.")
        check.that("biases", {*self.biases} <= {*BIASES}, f"Choose from: {', '.join(BIASES)}.")
        scaling = (self.rotary_scaling or {"rope_type": "linear"}).get("rope_type")
        check.that(
            "rotary_scaling", scaling in SCALINGS, f"Its rope_type is one of {', '.join(SCALINGS)}."
        )
        if self.rotary_scaling:
            keys = SCALINGS[str(scaling)]
            is_whole = all(isinstance(self.rotary_scaling.get(key), int | float) for key in keys)
            check.that("rotary_scaling", is_whole, f"It needs numbers for {', '.join(keys)}.")
        is_used = self.scale_attention or not self.attention_scale
        check.that("attention_scale", is_used, "It needs model.scale_attention=true.")
        has_terms = self.relative_positions in ("vectors", "buckets") or self.cross_context
        check.that(
            "attention_cap",
            not (self.attention_cap and has_terms),
            "It needs rotary or absolute positions, and no cross_context.",
        )
        if not self.encoder_layers:
            check.that(
                "absolute",
                self.absolute != "learned",
                "A model without an encoder has no table of positions.",
            )
            remedy = "It needs an encoder, and model.encoder_layers is 0."
            for key in ("running_text", "cross_context", "encoder_layer"):
                check.that(key, not getattr(self, key), remedy)
            check.that("target_context", self.target_context, remedy)
            check.that("tie", self.tie in ("all", "inputs"), f"{remedy} Use one vocabulary.")
        check.at_least(4, "buckets")
        check.at_least(self.buckets // 2 + 1, "bucket_distance")

    def for_graph(self, graph: dict[str, Any]) -> "ModelConfig":
        """With spans=auto settled. A user's spans may mean anything, so only ours are pooled."""
        parts = graph["of"] if isinstance(graph.get("of"), list) else [graph.get("_target_")]
        names = [str(part).removeprefix("mtgraph.graphs.") for part in parts]
        is_ours = "bpt" in names and not any("." in name for name in names)
        spans = "pooled" if is_ours else "learned"
        return replace(self, spans=spans) if self.spans == "auto" else self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    def has_bias(self, projection: str) -> bool:
        return self.bias or projection in self.biases

    def reach_of(self, layer: int) -> int:
        return self.layer_windows[layer % len(self.layer_windows)] if self.layer_windows else 0

    @property
    def absolute_positions(self) -> str | None:
        """The kind of absolute positions, if the model has any."""
        return None if self.positions == "relative" else self.absolute

    @property
    def relative_positions(self) -> str | None:
        """The kind of relative positions, if the model has any."""
        return None if self.positions == "absolute" else self.relative

    @property
    def types_by_distance(self) -> bool:
        """Whether each edge of a listed graph gets the bucket of its own distance."""
        return self.spans == "pooled" and self.relative_positions == "buckets"

    @property
    def is_anchored(self) -> bool:
        """Whether each token of a listed graph also reads the special tokens of its window."""
        return self.types_by_distance and self.running_text

    @property
    def targets(self) -> list[str]:
        """The users' code that building this model would import."""
        layers = self.encoder_layer, self.decoder_layer
        return [str(layer["_target_"]) for layer in layers if layer and layer.get("_target_")]

    def parameter_count(self, source_vocab: int, target_vocab: int, edge_types: int = 0) -> int:
        """The number of weights, without allocating them. A user's layer counts as one of ours."""
        dim, width, stacks = self.dim, self.heads * self.head_size, 1 + bool(self.encoder_layers)
        of_qkv, of_output, of_hidden = map(self.has_bias, BIASES)
        gains = 2 if self.norm_type == "layer" else 1
        norms = dim * gains * (2 if self.norm == "both" else 1)
        attention = norms + (dim + of_qkv) * (width + 2 * self.key_heads * self.head_size)
        attention += (width + of_output) * dim
        hidden = (1 + self.gated) * (dim + of_hidden) * self.ff_dim
        layer = attention + norms + hidden + (self.ff_dim + of_hidden) * dim
        layer += (self.relative_positions == "vectors") * edge_types * self.head_size
        layer += bool(self.qk_norm) * 2 * gains * self.head_size
        cross = (attention + bool(self.cross_context) * self.heads) * bool(self.encoder_layers)
        layers = self.encoder_layers * layer + self.decoder_layers * (layer + cross)

        rows = target_vocab * (2 if self.tie in ("inputs", "none") else 1)
        rows += source_vocab * (self.tie in ("target", "none"))
        side = dim * gains * (self.embedding_norm + (self.norm != "post"))
        side += (self.absolute_positions == "learned") * self.max_positions * dim
        side += (self.relative_positions == "buckets") * self.buckets * self.heads
        side += (self.types_by_distance * edge_types + self.is_anchored) * self.heads
        return layers + rows * dim + stacks * side + self.output_bias * target_vocab


DECODING_LIMITS = {
    "beam": 5000,
    "length_penalty": 20,
    "max_length_ratio": 20,
    "max_length_extra": 5000,
    "min_length": 5000,
    "no_repeat_ngram": 5000,
    # A huge value of these two means "never cut", and costs only what the input does.
    "max_source_tokens": 10**15,
    "batch_tokens": 10**15,
}


@dataclass
class DecodingConfig:
    """The settings of beam search, which are stored with a model."""

    beam: int = 5  # Hypotheses for each sentence. Each that finishes makes the beam one narrower.
    # A log-probability is divided by ((offset + length) / (offset + 1)) ^ penalty.
    length_penalty: float = 1.0
    length_offset: float = 5.0  # The offset in that formula.
    max_length_ratio: float = 2.0  # A translation has at most ratio * source tokens + extra tokens.
    max_length_extra: int = 10  # The extra tokens in that formula.
    min_length: int = 0  # A translation has at least this many tokens.
    no_repeat_ngram: int = 0  # No run of this many tokens comes twice. 0 allows any.
    # A longer sentence is cut between words, and translated in pieces.
    max_source_tokens: int = 256
    # Source tokens decoded at once; fewer for a beam above 5, and 8 times as many on a GPU.
    batch_tokens: int = 2048

    def __post_init__(self) -> None:
        check = Checks("decoding", self)
        check.at_least(1, "beam", "batch_tokens", "max_length_extra", "max_source_tokens")
        check.at_least(0, "length_penalty", "length_offset", "max_length_ratio")
        check.at_least(0, "min_length", "no_repeat_ngram")
        for key, limit in DECODING_LIMITS.items():
            check.that(key, getattr(self, key) <= limit, f"The limit is {limit:,}.")
