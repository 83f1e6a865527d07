"""Llama, and the decoder-only families that vary its layer: Mistral, Qwen, Gemma and Hunyuan."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from mtgraph.config.model import SCALINGS, ModelConfig
from mtgraph.errors import UserError
from mtgraph.families.family import (
    Family,
    Tables,
    TokenizerSpec,
    Weights,
    our_activation,
    their_activation,
)

if TYPE_CHECKING:
    from torch import Tensor

Settings = Mapping[str, Any]

FIXED = {
    "encoder_layers": 0,
    "norm": "pre",
    "norm_type": "rms",
    "bias": False,
    "gated": True,
    "embedding_norm": False,
    "scale_embedding": False,
    "scale_attention": True,
    "scale_output": False,
    "output_bias": False,
    "positions": "relative",
    "relative": "rotary",
    "qk_norm": None,
}
# Our key, and theirs.
KEYS = {
    "decoder_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "ff_dim": "intermediate_size",
    "heads": "num_attention_heads",
    "norm_eps": "rms_norm_eps",
    "max_positions": "max_position_embeddings",
}
# For each scaling, the settings that it reads.
SCALING_KEYS = {
    "linear": ["factor"],
    "llama3": ["factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", "original_max_position_embeddings", "attention_factor"],
}
YARN_OPTIONS = ("beta_fast", "beta_slow", "truncate")
LOCAL, GLOBAL = "sliding_attention", "full_attention"
# Settings that we lack, each with the value at which it does nothing.
LACKING = {
    "use_bidirectional_attention": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_cla": False,
    "use_qk_norm": True,
    "per_layer_config": {},
}


class Llama(Family):
    is_decoder_only = True
    # Most were trained in bf16, and have a few huge activations.
    overflows_fp16 = True
    smooths_labels = False
    start_key = "bos_token_id"

    # What transformers takes where a config.json is silent. A null is not silence.
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "hidden_act": "silu",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    activation_key = "hidden_act"
    # Their switch, and the projections that it gives a bias.
    bias_keys: ClassVar[Settings] = {
        "attention_bias": ["qkv", "attention_output"],
        "mlp_bias": ["feed_forward"],
    }
    # Ours, and theirs.
    norms: ClassVar[Settings] = {
        "self_attention.norm": "input_layernorm",
        "feed_forward.norm": "post_attention_layernorm",
    }
    head_norms = ("q_norm", "k_norm")

    def text_config(self, theirs: Settings) -> dict[str, Any]:
        return {**self.defaults, **theirs}

    def our_config(self, theirs: Settings) -> ModelConfig:
        for key, idle in LACKING.items():
            if theirs.get(key, idle) != idle:
                raise UserError(f"it sets {key} to {theirs[key]}, which mtgraph lacks.")
        ours = {key: theirs[name] for key, name in KEYS.items()}
        config = ModelConfig(
            **ours,
            **self.fixed,
            kv_heads=theirs.get("num_key_value_heads"),
            head_dim=theirs.get("head_dim"),
            activation=our_activation(theirs[self.activation_key]),
            tie="all" if theirs.get("tie_word_embeddings") else "inputs",
            spans="pooled",  # A span with a state of its own would have no position.
            dropout=0.0,
            attention_dropout=float(theirs.get("attention_dropout", 0)),
        )
        base, scaling = self._rotary(theirs, config, GLOBAL)
        biases = [part for key, own in self.bias_keys.items() if theirs.get(key) for part in own]
        return replace(
            config,
            rotary_base=base,
            rotary_scaling=scaling,
            biases=config.biases + biases,
            layer_windows=_shortest_period(self._windows(theirs, config.decoder_layers)),
        )

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        """With RoPE in the older keys, which every version of transformers reads."""
        return {name: getattr(config, key) for key, name in KEYS.items()} | {
            "num_key_value_heads": config.key_heads,
            "head_dim": config.head_size,
            self.activation_key: their_activation(config.activation),
            "tie_word_embeddings": config.tie == "all",
            "attention_dropout": config.attention_dropout,
            "rope_theta": config.rotary_base,
            "rope_scaling": config.rotary_scaling,
            "vocab_size": sizes[1],
            **{key: config.has_bias(own[0]) for key, own in self.bias_keys.items()},
        }

    def export_changes(self, config: ModelConfig, is_joint: bool) -> Iterator[str]:
        """Those that would be lost on the way there and back."""
        theirs = self.text_config(self.their_config(config, [1, 1]))
        back = self.our_config({key: value for key, value in theirs.items() if value is not None})
        keys = [*self.fixed, "local_rotary_base", "attention_scale", "attention_cap", "logit_cap"]
        for key in dict.fromkeys([*keys, "biases", "layer_windows"]):
            if _effect(config, key) != _effect(back, key):
                value = getattr(back, key)
                yield f"model.{key}={'null' if value is None else value}".lower().replace(" ", "")

    def their_name(self, stored: str) -> str | None:
        # Older files hold the rates of RoPE, which follow from the config.
        return None if stored.endswith("rotary_emb.inv_freq") else super().their_name(stored)

    def weight_names(self, config: ModelConfig) -> dict[str, list[str]]:
        modules = {ours: ([theirs], "") for ours, theirs in self.norms.items()} | {
            "self_attention.qkv": ([f"self_attn.{part}_proj" for part in "qkv"], "qkv"),
            "self_attention.output": (["self_attn.o_proj"], "attention_output"),
            "feed_forward.gate": (["mlp.gate_proj"], "feed_forward"),
            "feed_forward.expand": (["mlp.up_proj"], "feed_forward"),
            "feed_forward.output": (["mlp.down_proj"], "feed_forward"),
        }
        if config.qk_norm:
            for ours, theirs in zip(("query", "key"), self.head_norms, strict=True):
                modules[f"self_attention.{ours}_norm"] = [f"self_attn.{theirs}"], ""
        return {"decoder_norm.weight": ["norm.weight"]} | {
            f"decoder_layers.{n}.{ours}.{kind}": [f"layers.{n}.{part}.{kind}" for part in parts]
            for n in range(config.decoder_layers)
            for ours, (parts, projection) in modules.items()
            for kind in ["weight", "bias"][: 1 + config.has_bias(projection)]
        }

    def our_tables(
        self, theirs: Mapping[str, "Tensor"], config: ModelConfig, banned: Sequence[int]
    ) -> tuple[ModelConfig, Tables]:
        inputs, output = "embed_tokens.weight", "lm_head.weight"
        if config.tie == "all":
            stored = [name for name in (inputs, output) if name in theirs] or [inputs]
            if len(stored) == 1 or theirs[inputs].equal(theirs[output]):
                return config, {"target_embedding": stored[0]}
        tables = {"target_embedding": inputs, "output_embedding": output}
        return replace(config, tie="inputs"), tables

    def their_weights(self, config: ModelConfig, layers: Weights, tables: Weights) -> Weights:
        theirs = {f"model.{name}": weight for name, weight in layers.items()}
        theirs["model.embed_tokens.weight"] = tables["target_embedding"]
        if "output_embedding" in tables:
            theirs["lm_head.weight"] = tables["output_embedding"]
        return theirs

    def tokenizer(self, files: Mapping[str, bytes], settings: Settings, size: int) -> TokenizerSpec:
        return TokenizerSpec("PreTrainedTokenizerFast", specials=[], uses_json=True)

    def _windows(self, theirs: Settings, layers: int) -> list[int]:
        return []

    def _rope(self, theirs: Settings, layer_type: str) -> dict[str, Any]:
        """Its settings of RoPE, from the keys of transformers 4 or those of 5."""
        stated = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
        if LOCAL in stated or GLOBAL in stated:
            raise UserError("its rope_parameters differ by layer, which only Gemma 3's may.")
        return {"rope_theta": theirs["rope_theta"], **stated}

    def _rotary(
        self, theirs: Settings, config: ModelConfig, layer_type: str
    ) -> tuple[float, dict[str, Any] | None]:
        """The base and the scaling."""
        rope = {k: v for k, v in self._rope(theirs, layer_type).items() if v is not None}
        kind, base = rope.get("rope_type", rope.get("type", "default")), float(rope["rope_theta"])
        if rope.get("partial_rotary_factor", 1) != 1:
            raise UserError("it sets partial_rotary_factor, which mtgraph lacks.")
        # Dynamic scaling starts past the trained length, and there a document slides instead.
        if kind in ("default", "dynamic"):
            return base, None
        if kind not in SCALINGS:
            known = ", ".join(["dynamic", *SCALINGS])
            raise UserError(f"its RoPE is scaled by {kind}, not by one of {known}.")
        key = "original_max_position_embeddings"
        rope[key] = theirs.get(key, rope.get(key, config.max_positions))
        options = {}
        if kind == "yarn":
            options = {name: rope[name] for name in YARN_OPTIONS if name in rope}
            factor = rope.setdefault("factor", config.max_positions / rope[key])
            scales = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
            above, below = scales if all(scales) else (1, 0)
            gain = 0.1 * math.log(max(factor, 1))
            rope.setdefault("attention_factor", (1 + above * gain) / (1 + below * gain))
        return base, {"rope_type": kind, **{k: rope[k] for k in SCALING_KEYS[kind]}, **options}


class Mistral(Llama):
    defaults: ClassVar[Settings] = {
        **Llama.defaults,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    bias_keys: ClassVar[Settings] = {}

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        windows = _layer_types(config)
        if len({*windows["layer_types"]}) == 1:
            del windows["layer_types"]
        return super().their_config(config, sizes) | windows

    def _windows(self, theirs: Settings, layers: int) -> list[int]:
        # With layer_types, transformers loads it as a Ministral.
        return _typed_windows(theirs, [True] * layers)


class Qwen2(Llama):
    defaults: ClassVar[Settings] = {
        **Llama.defaults,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    bias_keys: ClassVar[Settings] = {}

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        theirs = super().their_config(config, sizes) | _layer_types(config)
        return theirs | {
            "use_sliding_window": any(config.layer_windows),
            "max_window_layers": theirs["layer_types"].count(GLOBAL),
        }

    def _windows(self, theirs: Settings, layers: int) -> list[int]:
        if not theirs.get("use_sliding_window"):
            return []
        return _typed_windows(theirs, [n >= theirs["max_window_layers"] for n in range(layers)])


class Qwen3(Qwen2):
    defaults: ClassVar[Settings] = {**Qwen2.defaults, "head_dim": 128}
    bias_keys: ClassVar[Settings] = {"attention_bias": ["qkv", "attention_output"]}


class Hunyuan(Llama):
    defaults: ClassVar[Settings] = {**Llama.defaults, "rms_norm_eps": 1e-5}
    bias_keys: ClassVar[Settings] = Qwen3.bias_keys
    head_norms = ("query_layernorm", "key_layernorm")

    def _rotary(
        self, theirs: Settings, config: ModelConfig, layer_type: str
    ) -> tuple[float, dict[str, Any] | None]:
        base, scaling = super()._rotary(theirs, config, layer_type)
        rope, size = self._rope(theirs, layer_type), config.head_size
        if rope.get("rope_type", rope.get("type")) == "dynamic" and rope.get("alpha"):
            base *= rope["alpha"] ** (size / (size - 2))
        return base, scaling


class Gemma2(Llama):
    gain_offset = 1.0
    # Gemma 3's config.json states only what differs from these.
    defaults: ClassVar[Settings] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 256_000,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
        "bos_token_id": 2,
        "eos_token_id": 1,
    }
    activation_key = "hidden_activation"
    bias_keys: ClassVar[Settings] = Qwen3.bias_keys
    norms: ClassVar[Settings] = {
        "self_attention.norm": "input_layernorm",
        "self_attention.update_norm": "post_attention_layernorm",
        "feed_forward.norm": "pre_feedforward_layernorm",
        "feed_forward.update_norm": "post_feedforward_layernorm",
    }

    def our_config(self, theirs: Settings) -> ModelConfig:
        return replace(
            super().our_config(theirs),
            attention_scale=theirs["query_pre_attn_scalar"] ** -0.5,
            attention_cap=float(theirs.get("attn_logit_softcapping", 0)),
            logit_cap=float(theirs.get("final_logit_softcapping", 0)),
        )

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        theirs = super().their_config(config, sizes) | _layer_types(config)
        return theirs | {
            "sliding_window": theirs["sliding_window"] or config.max_positions,
            "query_pre_attn_scalar": round(_effect(config, "attention_scale") ** -2),
            "attn_logit_softcapping": config.attention_cap or None,
            "final_logit_softcapping": config.logit_cap or None,
        }

    def _windows(self, theirs: Settings, layers: int) -> list[int]:
        return _typed_windows(theirs, [n % 2 == 0 for n in range(layers)])


class Gemma3(Gemma2):
    """Its larger models wrap the text model, beside one for images that is left out."""

    wrapper = "gemma3"
    defaults: ClassVar[Settings] = {
        **Gemma2.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    }

    def text_config(self, theirs: Settings) -> dict[str, Any]:
        if theirs.get("model_type") == self.wrapper:
            outer = {key: value for key, value in theirs.items() if value is not None}
            kept = {k: outer[k] for k in ("eos_token_id", "dtype", "torch_dtype") if k in outer}
            theirs = outer | (outer.get("text_config") or {}) | kept
        # transformers never applies this cap to Gemma 3.
        return super().text_config(theirs) | {"attn_logit_softcapping": None}

    def our_config(self, theirs: Settings) -> ModelConfig:
        config = super().our_config(theirs)
        base, scaling = self._rotary(theirs, config, LOCAL)
        if scaling:
            raise UserError("it scales the RoPE of its sliding layers, which mtgraph cannot.")
        return replace(config, local_rotary_base=base)

    def their_config(self, config: ModelConfig, sizes: Sequence[int]) -> dict[str, Any]:
        local = config.local_rotary_base or config.rotary_base
        return super().their_config(config, sizes) | {"rope_local_base_freq": local}

    def their_name(self, stored: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
            return None
        return super().their_name(re.sub(r"^(model\.)?language_model\.", "", stored))

    def _windows(self, theirs: Settings, layers: int) -> list[int]:
        period = theirs["sliding_window_pattern"]
        return _typed_windows(theirs, [(n + 1) % period > 0 for n in range(layers)])

    def _rope(self, theirs: Settings, layer_type: str) -> dict[str, Any]:
        stated = theirs.get("rope_parameters", {}).get(layer_type) or {}
        if layer_type == LOCAL:
            return {"rope_theta": theirs["rope_local_base_freq"], **stated}
        return {"rope_theta": theirs["rope_theta"], **stated, **theirs.get("rope_scaling", {})}


def _typed_windows(theirs: Settings, are_local: list[bool]) -> list[int]:
    """Each layer's window. are_local: which layers have one, unless the config lists them."""
    if types := theirs.get("layer_types"):
        if unknown := sorted({*types} - {LOCAL, GLOBAL}):
            raise UserError(f"its layer_types has {unknown[0]}, which mtgraph lacks.")
        if len(types) != len(are_local):
            raise UserError(f"its layer_types names {len(types)} of {len(are_local)} layers.")
        are_local = [kind == LOCAL for kind in types]
    return [theirs.get("sliding_window", 0) * is_local for is_local in are_local]


def _layer_types(config: ModelConfig) -> dict[str, Any]:
    windows = _effect(config, "layer_windows")
    types = [LOCAL if window else GLOBAL for window in windows]
    return {"layer_types": types, "sliding_window": max(windows) or None}


def _shortest_period(windows: list[int]) -> list[int]:
    if not any(windows):
        return []
    return next(windows[:n] for n in range(1, len(windows) + 1) if windows[n:] == windows[:-n])


def _effect(config: ModelConfig, key: str) -> Any:
    """A setting's value, in a form that is the same for all the ways of writing it."""
    if key == "layer_windows":
        return [config.reach_of(n) for n in range(config.decoder_layers)]
    if key == "attention_scale":
        return config.attention_scale or config.head_size**-0.5
    return {*config.biases} if key == "biases" else getattr(config, key)


_GEMMA = FIXED | {"norm": "both", "scale_embedding": True}
_NORMED = {"qk_norm": "before"}
FAMILIES = (
    Llama("llama", "Llama", "LlamaForCausalLM", FIXED),
    Mistral("mistral", "Mistral", "MistralForCausalLM", FIXED),
    Qwen2("qwen2", "Qwen2", "Qwen2ForCausalLM", FIXED | {"biases": ["qkv"]}),
    Qwen3("qwen3", "Qwen3", "Qwen3ForCausalLM", FIXED | _NORMED),
    Gemma2("gemma2", "Gemma 2", "Gemma2ForCausalLM", _GEMMA),
    Gemma3("gemma3_text", "Gemma 3", "Gemma3ForCausalLM", _GEMMA | _NORMED),
    Hunyuan(
        "hunyuan_v1_dense", "Hunyuan", "HunYuanDenseV1ForCausalLM", FIXED | {"qk_norm": "after"}
    ),
)
