"""What a family of pretrained models tells the rest of mtgraph.

"Theirs" is Hugging Face's side: the keys of a config.json, or the names of its weights.
Tokenizers ask a family too, so this package imports neither them nor torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
# Each is a weight, or its name among theirs, so that it need not be held.
Tables = Mapping[str, Any]
# Their name, and ours. An export takes the first that fits.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Slot(Enum):
    """A part of a framing whose ids depend on the model or on the languages."""

    START = auto()
    END = auto()
    FORCED = auto()  # The token that the model's config has it write first, if there is one.
    TASK = auto()
    SOURCE_TAG = auto()
    TARGET_TAG = auto()  # Like SOURCE_TAG, nothing if the vocabulary has no tags.


@dataclass(frozen=True)
class TokenizerSpec:
    """How a model's tokenizer files are read, and what stands around a sentence."""

    class_name: str  # in transformers
    specials: Sequence[str]
    # Its sentencepiece files: one for both sides, or the source's and the target's.
    models: Sequence[str] = ()
    # For each of them, the JSON file that gives its pieces their ids.
    id_files: Sequence[str] = ()
    # Without one, ids follow the model's order, but these replace its first three pieces.
    first_pieces: Sequence[str] = ()
    # The special tokens that follow the last piece.
    last_pieces: Sequence[str] = ()
    # Whether it is read from a tokenizer.json, or from the merges that stand for one.
    uses_json: bool = False

    # The fields of a `Framing`. A string is a piece.
    source_prefix: Sequence[Slot | str] = ()
    source_suffix: Sequence[Slot | str] = (Slot.END,)
    start: Slot = Slot.START
    target_prefix: Sequence[Slot | str] = ()
    # With the languages' English names as {source} and {target}.
    task: str = ""
    # The shape of a language tag. The group is the language.
    tag_pattern: str | None = None
    # The shape of other pieces that are no text, though the files do not say so.
    sentinel_pattern: str | None = None
    # A piece that marks a model which we cannot frame, and the reason.
    refusals: Mapping[str, str] = field(default_factory=dict)

    @property
    def tags_source(self) -> bool:
        return Slot.SOURCE_TAG in (*self.source_prefix, *self.source_suffix)


@dataclass(frozen=True)
class Family(ABC):
    """One `model_type` of Hugging Face."""

    name: str
    title: str  # as users know it
    architecture: str  # its class in transformers
    # The settings that are the same in all its models.
    fixed: Mapping[str, Any]

    is_decoder_only = False
    # The `model_type` of a larger model that holds one of these.
    wrapper = ""
    # What their norms add to a stored gain.
    gain_offset = 0.0
    overflows_fp16 = False
    fine_tuning_rate = 5e-5
    # Whether it learnt with label smoothing, and so may be fine-tuned with it.
    smooths_labels = True
    # The rows at the top of their table of positions that are never read.
    position_offset = 0
    # The key of their config with the decoder's first token, if decoder_start_token_id is missing.
    start_key = "eos_token_id"

    @abstractmethod
    def our_config(self, theirs: Mapping[str, Any]) -> ModelConfig: ...

    @abstractmethod
    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        """sizes: of the source's and the target's vocabulary."""

    @abstractmethod
    def weight_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """For each weight of ours but the token tables, theirs that it holds, stacked."""

    @abstractmethod
    def their_weights(self, config: ModelConfig, layers: Weights, tables: Weights) -> Weights:
        """All that their file holds. layers: by `weight_names`. tables: ours, by our names."""

    @abstractmethod
    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        """settings: its tokenizer_config.json. size: the rows of its table."""

    def text_config(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        """From its config.json, the settings of the model that reads and writes text."""
        return {**theirs}

    def their_name(self, stored: str) -> str | None:
        """A weight's name in their file, as the methods here know it. None if it is not needed."""
        return stored.removeprefix("model.")

    def graph_settings(self, config: ModelConfig) -> dict[str, Any]:
        """Those with which `dense` computes what the model does."""
        return {}

    def named_pairs(
        self, theirs: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> list[list[str]]:
        """The language pairs that its config and its tokenizer's say that it was trained on."""
        return []

    def export_changes(self, config: ModelConfig, is_joint: bool) -> Iterator[str]:
        """The settings that a model needs in order to be written as one of this family."""
        for key, value in self.fixed.items():
            # A missing bias is written as zeros, and sinusoids as a learnt table.
            is_filled = key in ("bias", "output_bias", "absolute") and value in (True, "learned")
            if getattr(config, key) != value and not is_filled:
                yield f"model.{key}={str(value).lower()}"
        if not is_joint:
            yield "dataset.joint_vocab=true"

    def our_tables(
        self, theirs: Mapping[str, "Tensor"], config: ModelConfig, banned: Sequence[int]
    ) -> tuple[ModelConfig, Tables]:
        """The weights with a row for each token, and `config` with the ties that they show.

        A tied table is stored under any one of its names. Tables that differ stay apart.
        """
        tied = "decoder.embed_tokens", "shared", "lm_head", "encoder.embed_tokens"
        names = [f"{name}.weight" for name in tied]
        target = theirs[next((name for name in names if name in theirs), "shared.weight")]
        source = theirs.get("encoder.embed_tokens.weight", theirs.get("shared.weight", target))
        output = theirs.get("lm_head.weight", target)
        tables = {"target_embedding": target}
        if config.tie in ("target", "none") or not source.equal(target):
            tables["source_embedding"] = source
        if config.tie in ("inputs", "none") or not output.equal(target):
            tables["output_embedding"] = output
        ties = {1: "all", 2: "target" if "source_embedding" in tables else "inputs", 3: "none"}
        config = replace(config, tie=ties[len(tables)])
        if config.output_bias:
            bias = theirs.get("final_logits_bias", target.new_zeros(len(target)))
            tables["output_bias"] = bias.flatten()
        return config, tables

    def banned_ids(self, theirs: Mapping[str, Any]) -> set[int]:
        """Those that the model never writes. theirs: with the settings of `generate`."""
        words = [ids[0] for ids in theirs.get("bad_words_ids", []) if len(ids) == 1]
        return {*words, *theirs.get("suppress_tokens", [])}


def our_activation(theirs: str) -> str:
    if theirs not in ACTIVATIONS:
        raise UserError(f"its activation is {theirs}, not one of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[theirs]


def their_activation(ours: str) -> str:
    return next(theirs for theirs, name in ACTIVATIONS.items() if name == ours)
