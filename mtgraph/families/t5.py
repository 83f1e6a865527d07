"""T5, Flan-T5 and mT5. They are told the languages by a task in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtgraph.config.model import ModelConfig
from mtgraph.families.family import (
    Family,
    Slot,
    TokenizerSpec,
    Weights,
    our_activation,
    their_activation,
)

FIXED = {
    "norm": "pre",
    "norm_type": "rms",
    "bias": False,
    "embedding_norm": False,
    "scale_embedding": False,
    "scale_attention": False,
    "output_bias": False,
    "positions": "relative",
    "relative": "buckets",
}
# Our key, and theirs.
KEYS = {
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "dim": "d_model",
    "ff_dim": "d_ff",
    "heads": "num_heads",
    "head_dim": "d_kv",
    "norm_eps": "layer_norm_epsilon",
    "buckets": "relative_attention_num_buckets",
    "bucket_distance": "relative_attention_max_distance",
    "dropout": "dropout_rate",
}
# What transformers takes where an older config.json is silent.
DEFAULTS = {
    "layer_norm_epsilon": 1e-6,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "dropout_rate": 0.1,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
}
MADLAD = (
    "This T5 takes its language from a tag such as <2en>, as MADLAD-400 does, and mtgraph can only "
    "give it a task in words. Use another model."
)


class T5(Family):
    overflows_fp16 = True
    # Its weights are far larger than the other families', and need larger steps.
    fine_tuning_rate = 3e-4
    # With smoothing it would spend its first steps on raising 32,000 wrong tokens.
    smooths_labels = False
    start_key = "pad_token_id"

    def our_config(self, theirs: Mapping[str, Any]) -> ModelConfig:
        theirs = {**DEFAULTS, "num_decoder_layers": theirs["num_layers"], **theirs}
        ours = {key: theirs[name] for key, name in KEYS.items()}
        for key in ("attention_dropout", "activation_dropout", "classifier_dropout"):
            ours[key] = ours["dropout"]
        kind, is_tied = theirs["feed_forward_proj"], theirs["tie_word_embeddings"]
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        ours["activation"] = our_activation(theirs.get("dense_act_fn", activation))
        # It has hardly learnt from targets that reach the last bucket. In t5-small that has biases
        # of up to 48, against 5 in the others, so any token that far back would take all attention.
        ours["spare_last_bucket"] = True
        ours["gated"] = kind.startswith("gated-")
        # From version 5, transformers calls every T5 tied. Only those that scale really are.
        ours |= {"scale_output": theirs.get("scale_decoder_outputs", is_tied), **self.fixed}
        return ModelConfig(**ours, tie="all" if ours["scale_output"] and is_tied else "inputs")

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        return {name: getattr(config, key) for key, name in KEYS.items()} | {
            "d_kv": config.head_size,
            "feed_forward_proj": "gated-" * config.gated + their_activation(config.activation),
            # This is what scales the output. A separate lm_head is read either way.
            "tie_word_embeddings": config.scale_output,
            "vocab_size": sizes[0],
        }

    def weight_names(self, config: ModelConfig) -> dict[str, list[str]]:
        names = {}
        for stack in ("encoder", "decoder"):
            for n in range(getattr(config, f"{stack}_layers")):
                for ours, parts in _layer(stack == "decoder", config.gated).items():
                    theirs = [f"{stack}.block.{n}.layer.{part}.weight" for part in parts]
                    names[f"{stack}_layers.{n}.{ours}.weight"] = theirs
            names[f"{stack}_norm.weight"] = [f"{stack}.final_layer_norm.weight"]
            buckets = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            names[f"{stack}_positions.by_bucket"] = [buckets]
        return names

    def their_weights(self, config: ModelConfig, layers: Weights, tables: Weights) -> Weights:
        target = tables["target_embedding"]
        theirs = layers | {"shared.weight": tables.get("source_embedding", target)}
        if "source_embedding" in tables:
            theirs["encoder.embed_tokens.weight"] = tables["source_embedding"]
            theirs["decoder.embed_tokens.weight"] = target
        if config.tie != "all":
            theirs["lm_head.weight"] = tables.get("output_embedding", target)
        return theirs

    def tokenizer(
        self, files: Mapping[str, bytes], settings: Mapping[str, Any], size: int
    ) -> TokenizerSpec:
        return TokenizerSpec(
            "T5Tokenizer",
            specials=["<pad>", "</s>", "<unk>"],
            models=["spiece.model"],
            last_pieces=[f"<extra_id_{n}>" for n in range(settings.get("extra_ids", 100))][::-1],
            uses_json="tokenizer.json" in files,
            source_prefix=[Slot.TASK],
            task="translate {source} to {target}: ",
            sentinel_pattern=r"▁?<extra_id_\d+>",  # mT5 has them among its ordinary pieces.
            refusals={"<2en>": MADLAD},
        )

    def graph_settings(self, config: ModelConfig) -> dict[str, Any]:
        return {"max_distance": config.bucket_distance}

    def named_pairs(
        self, theirs: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> list[list[str]]:
        tasks = [task.split("_") for task in theirs.get("task_specific_params", {})]
        return [task[1::2] for task in tasks if task[0::2] == ["translation", "to"]]


class MT5(T5):
    def our_config(self, theirs: Mapping[str, Any]) -> ModelConfig:
        return super().our_config({"feed_forward_proj": "gated-gelu", **theirs})


def _layer(is_decoder: bool, gated: bool) -> dict[str, list[str]]:
    last = 2 if is_decoder else 1
    names = {
        "self_attention.norm": ["0.layer_norm"],
        "self_attention.qkv": [f"0.SelfAttention.{part}" for part in "qkv"],
        "self_attention.output": ["0.SelfAttention.o"],
        "feed_forward.norm": [f"{last}.layer_norm"],
        "feed_forward.expand": [f"{last}.DenseReluDense.{'wi_1' if gated else 'wi'}"],
        "feed_forward.output": [f"{last}.DenseReluDense.wo"],
    }
    if gated:
        names["feed_forward.gate"] = [f"{last}.DenseReluDense.wi_0"]
    if is_decoder:
        names["cross_attention.norm"] = ["1.layer_norm"]
        names["cross_attention.query"] = ["1.EncDecAttention.q"]
        names["cross_attention.key_value"] = [f"1.EncDecAttention.{part}" for part in "kv"]
        names["cross_attention.output"] = ["1.EncDecAttention.o"]
    return names


FAMILIES = (
    T5("t5", "T5, Flan-T5", "T5ForConditionalGeneration", FIXED),
    MT5("mt5", "mT5", "MT5ForConditionalGeneration", FIXED | {"scale_output": False}),
)
