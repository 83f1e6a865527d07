"""A model in CTranslate2's format, with its tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph.errors import require
from mtgraph.graphs.edges import distance_types
from mtgraph.model.positions import sinusoids
from mtgraph.model.stored import TranslationModel
from mtgraph.tokenizers.huggingface import ImportedTokenizer, JsonTokenizer
from mtgraph.tokenizers.pretrained import JSON
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer
from mtgraph.tokenizers.sentencepiece import with_leading_space
from mtgraph.tokenizers.subwords import Subwords

ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}
POSITIONS = 2048  # rows of sinusoids: twice the longest input that CTranslate2 takes by default
NEVER = -1e4  # the output bias of a forbidden token, which float16 can still hold
SIDE_MODELS = ("source.spm", "target.spm")
# Our names of an attention's matrices, in the order of theirs.
MATRICES = {
    "self_attention": ["qkv", "output"],
    "cross_attention": ["query", "key_value", "output"],
}

Arrays = dict[str, np.ndarray]


def obstacles(model: TranslationModel) -> list[tuple[str, str]]:
    remedy = "model.positions=relative or model.positions=absolute"
    return [("both kinds of positions", remedy)] * (model.network.config.positions == "both")


def write(model: TranslationModel, folder: Path) -> None:
    subwords, framing = model.subwords, model.subwords.framing
    spec = _spec(model)
    source, target = token_table(subwords.source), token_table(subwords.target)
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.config.decoder_start_token = target[framing.start]
    spec.config.eos_token = spec.config.bos_token = target[framing.end]
    spec.config.layer_norm_epsilon = model.network.config.norm_eps
    prefix = () if subwords.task else framing.source_prefix
    if models := subwords.sentencepiece_models():
        for name, content in zip(SIDE_MODELS, models, strict=True):
            (folder / name).write_bytes(
                content if subwords.pretrained else with_leading_space(content)
            )
        # CTranslate2 then adds the language tag and the end token to the pieces.
        spec.config.add_source_eos = not _own_suffix(subwords)
        if prefix:
            spec.config.add_source_bos, spec.config.bos_token = True, source[prefix[0]]
    else:
        assert isinstance(subwords.source, JsonTokenizer)
        (folder / JSON).write_bytes(subwords.source.framed_json(prefix, framing.source_suffix))
    spec.validate()
    spec.optimize()
    spec.save(str(folder))


def replay(
    model: TranslationModel, opened: dict[str, Any], lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`, by the variables of the `usage` program."""
    subwords, translator = model.subwords, opened["translator"]
    forced = subwords.target.pieces(subwords.framing.target_prefix)
    known = {*token_table(subwords.target)} - {"<unk>"}
    for line in lines:
        if tokenizer := opened.get("tokenizer"):
            source = tokenizer.encode(subwords.task + line).tokens
            encoded = tokenizer.encode(line, add_special_tokens=False)
            target, text = encoded.tokens, tokenizer.decode(encoded.ids)
        else:
            source = opened["source"].encode(subwords.task + line, out_type=str)
            source += _own_suffix(subwords)
            target = opened["target"].encode(line, out_type=str)
            text = opened["target"].decode([piece for piece in target if piece in known])
            text = text.replace(SPACE_MARK, " ")
        scored = translator.score_batch([source], [forced + target], max_input_length=0)[0]
        yield torch.tensor(scored.log_probs[len(forced) :]), text


def _spec(model: TranslationModel) -> Any:
    specs, config = require("ctranslate2", "export").specs, model.network.config
    weights = {name: weight.numpy() for name, weight in model.network.state_dict().items()}
    options = {
        "num_heads": config.heads,
        "pre_norm": config.norm == "pre",
        "activation": specs.Activation[ACTIVATIONS[config.activation]],
        "layernorm_embedding": config.embedding_norm,
        "relative_position": config.relative_positions == "vectors",
        "relative_attention_bias": config.relative_positions == "buckets",
        "ffn_glu": config.gated,
        "rms_norm": config.norm_type == "rms",
    }
    encoder = specs.TransformerEncoderSpec(config.encoder_layers, **options)
    decoder = specs.TransformerDecoderSpec(config.decoder_layers, **options)
    table = decoder.embeddings.weight = weights["target_embedding"]
    encoder.embeddings[0].weight = weights.get("source_embedding", table)
    _fill_stack(encoder, model, weights, "encoder", "source")
    _fill_stack(decoder, model, weights, "decoder", "target")

    decoder.projection.weight = weights.get("output_embedding", table)
    if (forbidden := model.subwords.target.forbidden) or config.output_bias:
        decoder.projection.bias = weights.get("output_bias", np.zeros_like(table[:, 0])).copy()
        decoder.projection.bias[forbidden] = NEVER
    if config.scale_output:
        decoder.scale_outputs = config.dim**-0.5
    return specs.TransformerSpec(encoder, decoder)


def _fill_stack(spec: Any, model: TranslationModel, weights: Arrays, stack: str, side: str) -> None:
    config = model.network.config
    spec.scale_embeddings = config.scale_embedding
    if config.absolute_positions == "learned":
        spec.position_encodings.encodings = weights[f"{side}_positions"]
    elif config.absolute_positions:
        table = sinusoids(torch.arange(POSITIONS), config.dim, config.absolute == "fairseq")
        spec.position_encodings.encodings = table.numpy()
    if config.embedding_norm:
        fill_norm(spec.layernorm_embedding, weights, f"{side}_norm")
    if config.norm == "pre":
        fill_norm(spec.layer_norm, weights, f"{stack}_norm")

    for index, theirs in enumerate(spec.layer):
        ours, attention = f"{stack}_layers.{index}", theirs.self_attention
        parts = {"self_attention": attention}
        if stack == "decoder":
            parts["cross_attention"] = theirs.attention
        for name, part in parts.items():
            fill_norm(part.layer_norm, weights, f"{ours}.{name}.norm")
            part.queries_scale = config.head_size**-0.5 if config.scale_attention else 1.0
            for linear, matrix in zip(part.linear, MATRICES[name], strict=True):
                fill_linear(linear, weights, f"{ours}.{name}.{matrix}")
        if config.relative_positions == "buckets":
            attention.relative_attention_bias = weights[f"{stack}_positions.by_bucket"]
            attention.relative_attention_max_distance = np.int32(config.bucket_distance)
        elif config.relative_positions:
            # Their rows run from the farthest key on the left to the farthest on the right.
            far = model.network.topology.settings["max_distance"]
            types = distance_types(np.arange(far, -far - 1, -1), far)
            attention.relative_position_keys = weights[f"{ours}.self_attention.relative"][types]
            # Shaw et al. add vectors to the values too, and we do not.
            attention.relative_position_values = np.zeros_like(attention.relative_position_keys)
        ffn, ours = theirs.ffn, f"{ours}.feed_forward"
        fill_norm(ffn.layer_norm, weights, f"{ours}.norm")
        fill_linear(ffn.linear_0, weights, f"{ours}.{'gate' if config.gated else 'expand'}")
        if config.gated:
            fill_linear(ffn.linear_0_noact, weights, f"{ours}.expand")
        fill_linear(ffn.linear_1, weights, f"{ours}.output")


def fill_linear(spec: Any, weights: Arrays, name: str) -> None:
    spec.weight = weights[f"{name}.weight"]
    if f"{name}.bias" in weights:
        spec.bias = weights[f"{name}.bias"]


def fill_norm(spec: Any, weights: Arrays, name: str) -> None:
    spec.gamma = weights[f"{name}.weight"]
    if hasattr(spec, "beta"):
        spec.beta = weights[f"{name}.bias"]


def token_table(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.table
    return tokenizer.pieces(range(len(tokenizer)))


def _own_suffix(subwords: Subwords) -> list[str]:
    """What the caller adds to the pieces. CTranslate2 cannot put mBART-25's tag after the end."""
    suffix = subwords.framing.source_suffix
    return subwords.source.pieces(suffix) if len(suffix) > 1 else []


def usage(model: TranslationModel, steps: int | None = None) -> str:
    """A Python program that translates `line` with the export in `folder`, in at most `steps`."""
    subwords, decoding = model.subwords, model.decoding
    text = f"{subwords.task!r} + line" if subwords.task else "line"
    forced = subwords.target.pieces(subwords.framing.target_prefix)
    # Each of our values, and their default.
    settings: dict[str, tuple[Any, Any]] = {
        "beam_size": (decoding.beam, None),
        "length_penalty": (decoding.length_penalty, 1),
        "no_repeat_ngram_size": (decoding.no_repeat_ngram, 0),
        "target_prefix": ([forced], [[]]),
        "min_decoding_length": (1 if steps else len(forced) + max(decoding.min_length, 1), 1),
        "max_decoding_length": (steps, None),
    }
    options = ", ".join(f"{key}={v!r}" for key, (v, default) in settings.items() if v != default)
    found = "result.hypotheses[0]" + "[1:]" * len(forced)
    if subwords.sentencepiece_models():
        library = "sentencepiece"
        setup = [
            f'{side} = sentencepiece.SentencePieceProcessor(f"{{folder}}/{side}.spm")'
            for side in ("source", "target")
        ]
        suffix = _own_suffix(subwords)
        pieces = f"source.encode({text}, out_type=str)" + f" + {suffix!r}" * bool(suffix)
        if subwords.pretrained:
            found = f'[piece for piece in {found} if piece != "<unk>"]'
        translation = f"target.decode({found})"
        if subwords.pretrained and subwords.source is not subwords.target:
            translation += f'.replace("{SPACE_MARK}", " ").strip()'
    else:
        library = "tokenizers"
        setup = [f'tokenizer = tokenizers.Tokenizer.from_file(f"{{folder}}/{JSON}")']
        pieces = f"tokenizer.encode({text}).tokens"
        translation = f"tokenizer.decode([tokenizer.token_to_id(p) for p in {found}])"
    return "\n".join(
        [
            f"import ctranslate2\nimport {library}\n",
            "translator = ctranslate2.Translator(folder)",
            *setup,
            f"pieces = {pieces}",
            f"result = translator.translate_batch([pieces], {options})[0]",
            f"translation = {translation}",
        ]
    )
