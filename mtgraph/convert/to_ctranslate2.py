"""A model in CTranslate2's format, with its tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
from torch import Tensor, nn

from mtgraph.config.model import ModelConfig
from mtgraph.errors import UserError, require
from mtgraph.graphs.edges import distance_types
from mtgraph.model.positions import sinusoids
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.huggingface import ImportedTokenizer, JsonTokenizer
from mtgraph.tokenizers.pretrained import JSON, MARIAN_MODELS
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer
from mtgraph.tokenizers.sentencepiece import with_leading_space
from mtgraph.tokenizers.subwords import Subwords

ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}
POSITIONS = 2048  # rows of sinusoids: twice the longest input that CTranslate2 takes by default
NEVER = -1e4  # the output bias of a forbidden token, which float16 can still hold


def write(model: TranslationModel, folder: Path) -> str:
    """Returns a Python program that translates with the export."""
    subwords, framing = model.subwords, model.subwords.framing
    spec = _spec(model.network, subwords.target.forbidden)
    source, target = _table(subwords.source), _table(subwords.target)
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.config.decoder_start_token = target[framing.start]
    spec.config.eos_token = spec.config.bos_token = target[framing.end]
    spec.config.layer_norm_epsilon = model.network.config.norm_eps
    prefix = () if subwords.task else framing.source_prefix
    if models := subwords.sentencepiece_models():
        for name, content in zip(MARIAN_MODELS, models, strict=True):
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
    return _usage(model)


def replay(
    model: TranslationModel, folder: Path, lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`, from the files in `folder`."""
    subwords = model.subwords
    translator = require("ctranslate2", "export").Translator(str(folder))
    forced = subwords.target.pieces(subwords.framing.target_prefix)
    known = {*_table(subwords.target)} - {"<unk>"}
    if has_json := (folder / JSON).exists():
        tokenizer = require("tokenizers", "export").Tokenizer.from_file(str(folder / JSON))
    else:
        cutters = [sentencepiece.SentencePieceProcessor(str(folder / n)) for n in MARIAN_MODELS]
    for line in lines:
        if has_json:
            source = tokenizer.encode(subwords.task + line).tokens
            encoded = tokenizer.encode(line, add_special_tokens=False)
            target, text = encoded.tokens, tokenizer.decode(encoded.ids)
        else:
            source = cutters[0].encode(subwords.task + line, out_type=str) + _own_suffix(subwords)
            target = cutters[1].encode(line, out_type=str)
            text = cutters[1].decode([piece for piece in target if piece in known])
            text = text.replace(SPACE_MARK, " ")
        scored = translator.score_batch([source], [forced + target], max_input_length=0)[0]
        yield torch.tensor(scored.log_probs[len(forced) :]), text


def _spec(network: Transformer, forbidden: list[int]) -> Any:
    specs, config = require("ctranslate2", "export").specs, network.config
    if config.positions == "both":
        raise UserError(
            "CTranslate2 cannot express model.positions=both. To export a model, train it with "
            "model.positions=relative or model.positions=absolute."
        )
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
    source = network.source_embedding
    encoder.embeddings[0].weight = _array(network.target_embedding if source is None else source)
    decoder.embeddings.weight = _array(network.target_embedding)
    _fill_stack(encoder, network, "encoder", "source")
    _fill_stack(decoder, network, "decoder", "target")

    matrix, own = network.output_matrix, network.output_bias
    decoder.projection.weight = _array(matrix)
    if own is not None or forbidden:
        bias = torch.zeros(len(matrix)) if own is None else own.detach().clone()
        bias[forbidden] = NEVER
        decoder.projection.bias = _array(bias)
    if config.scale_output:
        decoder.scale_outputs = config.dim**-0.5
    return specs.TransformerSpec(encoder, decoder)


def _fill_stack(spec: Any, network: Transformer, stack: str, side: str) -> None:
    config = network.config
    spec.scale_embeddings = config.scale_embedding
    if config.absolute_positions == "learned":
        spec.position_encodings.encodings = _array(getattr(network, f"{side}_positions"))
    elif config.absolute_positions:
        table = sinusoids(torch.arange(POSITIONS), config.dim, config.absolute == "fairseq")
        spec.position_encodings.encodings = _array(table)
    if config.embedding_norm:
        _fill_norm(spec.layernorm_embedding, getattr(network, f"{side}_norm"))
    if config.norm == "pre":
        _fill_norm(spec.layer_norm, getattr(network, f"{stack}_norm"))

    for theirs, ours in zip(spec.layer, getattr(network, f"{stack}_layers"), strict=True):
        attention = theirs.self_attention
        _fill_attention(attention, ours.self_attention, ["qkv", "output"], config)
        if stack == "decoder":
            names = ["query", "key_value", "output"]
            _fill_attention(theirs.attention, ours.cross_attention, names, config)
        if config.relative_positions == "buckets":
            attention.relative_attention_bias = _array(getattr(network, f"{stack}_position_bias"))
            attention.relative_attention_max_distance = np.int32(config.bucket_distance)
        elif config.relative_positions:
            # Their rows run from the farthest key on the left to the farthest on the right.
            far = network.topology.settings["max_distance"]
            types = distance_types(np.arange(far, -far - 1, -1), far)
            attention.relative_position_keys = _array(ours.self_attention.relative[types])
            # Shaw et al. add vectors to the values too, and we do not.
            attention.relative_position_values = np.zeros_like(attention.relative_position_keys)
        feed_forward = ours.feed_forward
        _fill_norm(theirs.ffn.layer_norm, feed_forward.norm)
        _fill_linear(
            theirs.ffn.linear_0, feed_forward.gate if config.gated else feed_forward.expand
        )
        if config.gated:
            _fill_linear(theirs.ffn.linear_0_noact, feed_forward.expand)
        _fill_linear(theirs.ffn.linear_1, feed_forward.output)


def _fill_attention(spec: Any, attention: Any, names: list[str], config: ModelConfig) -> None:
    _fill_norm(spec.layer_norm, attention.norm)
    spec.queries_scale = config.head_size**-0.5 if config.scale_attention else 1.0
    for linear, name in zip(spec.linear, names, strict=True):
        _fill_linear(linear, getattr(attention, name))


def _fill_linear(spec: Any, linear: nn.Linear) -> None:
    spec.weight = _array(linear.weight)
    if linear.bias is not None:
        spec.bias = _array(linear.bias)


def _fill_norm(spec: Any, norm: nn.LayerNorm) -> None:
    spec.gamma = _array(norm.weight)
    if hasattr(spec, "beta"):
        spec.beta = _array(norm.bias)


def _array(weight: Tensor) -> np.ndarray:
    return weight.detach().numpy()


def _table(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.table
    return tokenizer.pieces(range(len(tokenizer)))


def _own_suffix(subwords: Subwords) -> list[str]:
    """What the caller adds to the pieces. CTranslate2 cannot put mBART-25's tag after the end."""
    suffix = subwords.framing.source_suffix
    return subwords.source.pieces(suffix) if len(suffix) > 1 else []


def _usage(model: TranslationModel) -> str:
    subwords = model.subwords
    text = f"{subwords.task!r} + line" if subwords.task else "line"
    options = f"beam_size={model.decoding.beam}"
    if forced := subwords.target.pieces(subwords.framing.target_prefix):
        options += f", target_prefix=[{forced!r}], min_decoding_length=2"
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
