"""A decoder-only model in CTranslate2's format, for its Generator."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph.config.model import ModelConfig
from mtgraph.convert import to_causal_lm
from mtgraph.convert.hub import GENERATION_CONFIG
from mtgraph.convert.to_ctranslate2 import ACTIVATIONS, NEVER, fill_linear, fill_norm, token_table
from mtgraph.convert.to_transformers import write_json
from mtgraph.errors import UserError, require
from mtgraph.model.stored import TranslationModel
from mtgraph.tokenizers.pretrained import JSON

# Where a layer has norms around both its blocks: their names, and ours.
FOUR_NORMS = {
    "input_layer_norm": "self_attention.norm",
    "post_attention_layer_norm": "self_attention.update_norm",
    "pre_feedforward_layer_norm": "feed_forward.norm",
    "post_feedforward_layer_norm": "feed_forward.update_norm",
}


def obstacles(model: TranslationModel) -> list[tuple[str, str]]:
    config, found = model.network.config, to_causal_lm.obstacles(model)
    if config.qk_norm == "after":
        found += [("Hunyuan's norm on queries and keys after RoPE", "a model of another family")]
    if (config.rotary_scaling or {}).get("rope_type") == "yarn":
        found += [("RoPE that is scaled by YaRN", "model.rotary_scaling=null")]
    return found


def write(model: TranslationModel, folder: Path) -> None:
    specs, config = require("ctranslate2", "export").specs, model.network.config
    weights = {name: weight.numpy() for name, weight in model.network.state_dict().items()}
    spec = specs.TransformerDecoderModelSpec.from_config(
        config.decoder_layers,
        config.heads,
        activation=specs.Activation[ACTIVATIONS[config.activation]],
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config.rotary_base,
        **_scaling(specs, config),
        pre_post_layer_norm=config.norm == "both",
        num_heads_kv=config.key_heads,
        head_dim=config.head_size,
        **({"qk_norm": True} if config.qk_norm else {}),
    )
    decoder = spec.decoder
    table = decoder.embeddings.weight = weights["target_embedding"]
    decoder.scale_embeddings = config.scale_embedding
    fill_norm(decoder.layer_norm, weights, "decoder_norm")
    decoder.projection.weight = weights.get("output_embedding", table)
    if forbidden := model.subwords.target.forbidden:
        decoder.projection.bias = np.zeros_like(table[:, 0])
        decoder.projection.bias[forbidden] = NEVER
    if config.logit_cap:
        _set_newer(decoder, "final_logit_softcapping", np.float32(config.logit_cap))
    for index, layer in enumerate(decoder.layer):
        _fill_layer(layer, weights, f"decoder_layers.{index}", config)
        _fill_attention(layer.self_attention, config, config.reach_of(index))

    tokens = token_table(model.subwords.target)
    spec.register_vocabulary(tokens)
    end = tokens[model.subwords.framing.end]
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = end
    spec.config.layer_norm_epsilon = config.norm_eps
    spec.validate()
    dtype = to_causal_lm.exact_dtype(list(model.network.state_dict().values()))
    spec.optimize(str(dtype).removeprefix("torch."))
    spec.save(str(folder))
    (folder / JSON).write_bytes(to_causal_lm.tokenizer_json(model))
    write_json(folder / GENERATION_CONFIG, to_causal_lm.generation_config(model))


def usage(model: TranslationModel, steps: int | None = None) -> str:
    """A Python program that translates `line` with the export in `folder`, in at most `steps`."""
    decoding = model.decoding
    return f"""\
import json

import ctranslate2
import tokenizers

generator = ctranslate2.Generator(folder, compute_type="float32")
tokenizer = tokenizers.Tokenizer.from_file(f"{{folder}}/{JSON}")
with open(f"{{folder}}/{GENERATION_CONFIG}") as file:
    ends = json.load(file)["eos_token_id"]
{to_causal_lm.prompt_program(model, steps, ".ids")}
result = generator.generate_batch(
    [[tokenizer.id_to_token(row) for row in ids]],
    beam_size={decoding.beam},
    length_penalty={decoding.length_penalty},
    min_length={1 if steps else max(decoding.min_length, 1)},
    max_length=limit,
    end_token=ends,
    return_end_token=True,
    include_prompt_in_result=False,
)[0]
translation = tokenizer.decode(result.sequences_ids[0]).partition("\\n")[0].strip()"""


def replay(
    model: TranslationModel, opened: dict[str, Any], lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`, by the variables of the `usage` program."""
    tokenizer, end = opened["tokenizer"], model.subwords.framing.end
    for line, target in zip(lines, model.subwords.target.encode(lines), strict=True):
        tokens = list(map(tokenizer.id_to_token, [*opened["prompt_ids"](line), *target, end]))
        scored = opened["generator"].score_batch([tokens], max_input_length=0)[0]
        yield torch.tensor(scored.log_probs[-len(target) - 1 :]), tokenizer.decode(target)


def _fill_layer(spec: Any, weights: dict[str, np.ndarray], ours: str, config: ModelConfig) -> None:
    attention, ffn = spec.self_attention, spec.ffn
    if config.norm == "both":
        norms = [(getattr(spec, theirs), name) for theirs, name in FOUR_NORMS.items()]
    else:
        norms = [
            (attention.layer_norm, "self_attention.norm"),
            (ffn.layer_norm, "feed_forward.norm"),
        ]
    if config.qk_norm:
        norms += [(attention.q_norm, "self_attention.query_norm")]
        norms += [(attention.k_norm, "self_attention.key_norm")]
    for norm, name in norms:
        fill_norm(norm, weights, f"{ours}.{name}")
    fill_linear(attention.linear[0], weights, f"{ours}.self_attention.qkv")
    fill_linear(attention.linear[1], weights, f"{ours}.self_attention.output")
    fill_linear(ffn.linear_0, weights, f"{ours}.feed_forward.gate")
    fill_linear(ffn.linear_0_noact, weights, f"{ours}.feed_forward.expand")
    fill_linear(ffn.linear_1, weights, f"{ours}.feed_forward.output")


def _scaling(specs: Any, config: ModelConfig) -> dict[str, Any]:
    if not (scaling := config.rotary_scaling):
        return {}
    return {
        "rotary_scaling_type": specs.attention_spec.RotaryScalingType[scaling["rope_type"].title()],
        "rotary_scaling_factor": scaling["factor"],
        "original_max_position_embeddings": scaling.get("original_max_position_embeddings", 0),
    }


def _fill_attention(spec: Any, config: ModelConfig, window: int) -> None:
    spec.queries_scale = config.attention_scale or config.head_size**-0.5
    if config.attention_cap:
        _set_newer(spec, "attn_logit_softcapping", np.float32(config.attention_cap))
    if window:
        _set_newer(spec, "absolute_window", True)
        spec.sliding_window = np.int32(window)
    if (scaling := config.rotary_scaling) and scaling["rope_type"] == "llama3":
        spec.rotary_low_freq_factor = float(scaling["low_freq_factor"])
        spec.rotary_high_freq_factor = float(scaling["high_freq_factor"])
    if window and config.local_rotary_base:
        spec.rotary_base, spec.rotary_scaling_factor = float(config.local_rotary_base), 1.0


def _set_newer(spec: Any, name: str, value: Any) -> None:
    """An older version would ignore the setting, and the check's lines may be too short to tell."""
    if not hasattr(spec, name):
        raise UserError(f"This ctranslate2 lacks {name}, which the model needs. Upgrade it.")
    setattr(spec, name, value)
