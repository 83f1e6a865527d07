"""What the Hugging Face families call our settings and our weights. Import and export read it."""

from typing import Any

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError

T5_FAMILIES = ("t5", "mt5")
_T5 = {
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
_BART = {
    "norm_type": "layer",
    "norm_eps": 1e-5,
    "bias": True,
    "embedding_norm": True,
    "scale_attention": True,
    "scale_output": False,
    "output_bias": True,
    "gated": False,
    "positions": "absolute",
    "absolute": "learned",
}
# By `model_type`: the settings that are the same in every model of the family.
FIXED: dict[str, dict[str, Any]] = {
    "t5": _T5,
    "mt5": _T5 | {"scale_output": False},
    "bart": _BART | {"norm": "post"},
    "mbart": _BART | {"norm": "pre"},
    "marian": _BART | {"norm": "post", "embedding_norm": False, "absolute": "sinusoids"},
    "m2m_100": _BART
    | {"norm": "pre", "embedding_norm": False, "absolute": "fairseq", "output_bias": False},
}
ARCHITECTURES = {
    "t5": "T5ForConditionalGeneration",
    "mt5": "MT5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
    "mbart": "MBartForConditionalGeneration",
    "marian": "MarianMTModel",
    "m2m_100": "M2M100ForConditionalGeneration",
}
# Our key, and theirs.
_T5_KEYS = {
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
_BART_KEYS = {
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "dim": "d_model",
    "ff_dim": "encoder_ffn_dim",
    "heads": "encoder_attention_heads",
    "max_positions": "max_position_embeddings",
    "scale_embedding": "scale_embedding",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
# What transformers takes where an older config.json is silent.
_DEFAULTS = {
    "layer_norm_epsilon": 1e-6,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "dropout_rate": 0.1,
    "max_position_embeddings": 1024,
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
}
# Their name, and ours. An export takes the first that fits.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
# The first two rows of BART's learnt positions are never read.
POSITION_OFFSET = 2


def our_config(theirs: dict[str, Any]) -> ModelConfig:
    family = theirs["model_type"]
    theirs = _DEFAULTS | {key: value for key, value in theirs.items() if value is not None}
    is_tied = theirs.get("tie_word_embeddings", True)
    if family in T5_FAMILIES:
        theirs.setdefault("num_decoder_layers", theirs["num_layers"])
        ours = {key: theirs[name] for key, name in _T5_KEYS.items()}
        for key in ("attention_dropout", "activation_dropout", "classifier_dropout"):
            ours[key] = ours["dropout"]
        kind = theirs.get("feed_forward_proj", "relu" if family == "t5" else "gated-gelu")
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        activation = theirs.get("dense_act_fn", activation)
        # From version 5, transformers calls every T5 tied. Only those that scale really are.
        scales = family == "t5" and theirs.get("scale_decoder_outputs", is_tied)
        ours |= {"gated": kind.startswith("gated-"), "scale_output": scales}
        ours["tie"] = "all" if scales and is_tied else "inputs"
    else:
        for key in ("ffn_dim", "attention_heads"):
            if theirs[f"encoder_{key}"] != theirs[f"decoder_{key}"]:
                raise UserError(f"encoder_{key} and decoder_{key} differ, and ours are one key.")
        theirs.setdefault("scale_embedding", family == "m2m_100")
        ours = {key: theirs[name] for key, name in _BART_KEYS.items()}
        activation = theirs.get("activation_function", "relu" if family == "m2m_100" else "gelu")
        if theirs.get("share_encoder_decoder_embeddings", True):
            ours["tie"] = "all" if is_tied else "inputs"
        else:
            ours["tie"] = "target" if is_tied else "none"
    if activation not in _ACTIVATIONS:
        raise UserError(f"its activation is {activation}, not one of {', '.join(_ACTIVATIONS)}.")
    return ModelConfig(**ours | FIXED[family], activation=_ACTIVATIONS[activation])


def their_config(family: str, config: ModelConfig) -> dict[str, Any]:
    activation = next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation)
    keys = _T5_KEYS if family in T5_FAMILIES else _BART_KEYS
    theirs = {"model_type": family, "architectures": [ARCHITECTURES[family]]}
    theirs |= {name: getattr(config, key) for key, name in keys.items()}
    if family in T5_FAMILIES:
        return theirs | {
            "d_kv": config.head_size,
            "feed_forward_proj": "gated-" * config.gated + activation,
            # This is what scales the output. A separate lm_head is read either way.
            "tie_word_embeddings": config.scale_output,
        }
    is_split = family == "marian" and config.tie in ("target", "none")
    return theirs | {
        "activation_function": activation,
        "decoder_ffn_dim": config.ff_dim,
        "decoder_attention_heads": config.heads,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
        "tie_word_embeddings": config.tie == ("target" if is_split else "all"),
        **({"share_encoder_decoder_embeddings": not is_split} if family == "marian" else {}),
    }


def weight_names(family: str, config: ModelConfig) -> dict[str, list[str]]:
    """For each weight of ours but the token tables, theirs that it holds, one below the other."""
    is_t5 = family in T5_FAMILIES
    names: dict[str, list[str]] = {}

    def module(ours: str, *theirs: str) -> None:
        for kind in ["weight"] if is_t5 else ["weight", "bias"]:
            names[f"{ours}.{kind}"] = [f"{name}.{kind}" for name in theirs]

    for stack, side in [("encoder", "source"), ("decoder", "target")]:
        for n in range(getattr(config, f"{stack}_layers")):
            prefix = f"{stack}.block.{n}.layer." if is_t5 else f"{stack}.layers.{n}."
            is_decoder = stack == "decoder"
            layer = _t5_layer(is_decoder, config.gated) if is_t5 else _bart_layer(is_decoder)
            for ours, theirs in layer.items():
                module(f"{stack}_layers.{n}.{ours}", *(prefix + name for name in theirs))
        if config.norm == "pre":
            module(f"{stack}_norm", f"{stack}.{'final_' * is_t5}layer_norm")
        if config.embedding_norm:
            module(f"{side}_norm", f"{stack}.layernorm_embedding")
        if is_t5:
            table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            names[f"{stack}_position_bias"] = [table]
        elif config.absolute == "learned":
            names[f"{side}_positions"] = [f"{stack}.embed_positions.weight"]
    return names


def _t5_layer(is_decoder: bool, gated: bool) -> dict[str, list[str]]:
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


def _bart_layer(is_decoder: bool) -> dict[str, list[str]]:
    names = {
        "self_attention.norm": ["self_attn_layer_norm"],
        "self_attention.qkv": [f"self_attn.{part}_proj" for part in "qkv"],
        "self_attention.output": ["self_attn.out_proj"],
        "feed_forward.norm": ["final_layer_norm"],
        "feed_forward.expand": ["fc1"],
        "feed_forward.output": ["fc2"],
    }
    if is_decoder:
        names["cross_attention.norm"] = ["encoder_attn_layer_norm"]
        names["cross_attention.query"] = ["encoder_attn.q_proj"]
        names["cross_attention.key_value"] = [f"encoder_attn.{part}_proj" for part in "kv"]
        names["cross_attention.output"] = ["encoder_attn.out_proj"]
    return names
