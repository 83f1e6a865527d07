"""A model in the format of transformers, as one of that library's own architectures."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.convert.families import FIXED, POSITION_OFFSET, T5_FAMILIES, their_config, weight_names
from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG, WEIGHTS
from mtgraph.convert.to_ctranslate2 import NEVER
from mtgraph.errors import UserError, require
from mtgraph.model.positions import sinusoids
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.huggingface import JsonTokenizer
from mtgraph.tokenizers.pretrained import (
    JOINT_MODELS,
    JSON,
    MARIAN_MODELS,
    SETTINGS,
    TARGET_VOCAB,
    VOCAB,
    PretrainedVocabulary,
)
from mtgraph.tokenizers.sentencepiece import with_leading_space
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.tokenizers.tagging import find_tag, language_tags

TOKENIZER_CLASSES = {
    "t5": "T5Tokenizer",
    "marian": "MarianTokenizer",
    "m2m100": "M2M100Tokenizer",
    "nllb": "NllbTokenizer",
    "mbart25": "MBartTokenizer",
    "mbart50": "MBart50Tokenizer",
    "bart": "BartTokenizer",
}
MAX_LENGTH = 512


def write(model: TranslationModel, folder: Path) -> str:
    """Returns a Python program that translates with the export."""
    subwords, framing = model.subwords, model.subwords.framing
    family = _family(model)
    config = replace(model.network.config, **FIXED[family])
    order = _write_tokenizer(subwords, folder)
    weights = _weights(model.network, family, config, order)
    (folder / WEIGHTS[0]).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))

    pieces = subwords.target.pieces(order)
    place = {row: index for index, row in enumerate(order)}
    ids = {
        "decoder_start_token_id": place[framing.start],
        "eos_token_id": place[framing.end],
        "pad_token_id": pieces.index("<pad>"),
    }
    sizes = {"vocab_size": len(subwords.source)}
    if family == "marian":
        sizes["decoder_vocab_size"] = len(subwords.target)
    _write_json(folder / CONFIG, their_config(family, config) | ids | sizes)
    generation = {
        "num_beams": model.decoding.beam,
        "length_penalty": model.decoding.length_penalty,
        "max_length": min(MAX_LENGTH, config.max_positions),
        "min_length": 2 + len(framing.target_prefix),  # We never translate a line as nothing.
        "forced_bos_token_id": place[framing.target_prefix[0]] if framing.target_prefix else None,
        "suppress_tokens": [place[row] for row in subwords.target.forbidden] or None,
    }
    _write_json(folder / GENERATION_CONFIG, ids | generation)
    prefix = _text_prefix(subwords)
    return f"""\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
inputs = tokenizer({f"{prefix!r} + " if prefix else ""}line, return_tensors="pt")
translation = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"""


def replay(
    model: TranslationModel, folder: Path, lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`, from the files in `folder`."""
    transformers = require("transformers", "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    generation = network.generation_config
    forced = [] if generation.forced_bos_token_id is None else [generation.forced_bos_token_id]
    for line in lines:
        source = tokenizer(_text_prefix(model.subwords) + line, return_tensors="pt")["input_ids"]
        target = tokenizer(text_target=line, add_special_tokens=False)["input_ids"]
        given = torch.tensor([[generation.decoder_start_token_id, *forced, *target]])
        with torch.no_grad():
            logits = network(source, decoder_input_ids=given).logits[0, len(forced) :]
        logits[:, generation.suppress_tokens or []] = NEVER
        labels = torch.tensor([*target, generation.eos_token_id])
        log_probs = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
        yield log_probs, tokenizer.decode([*forced, *target], skip_special_tokens=True)


def _family(model: TranslationModel) -> str:
    """An imported model keeps its family. One of our own has the layers of mBART or BART."""
    config, pretrained = model.network.config, model.subwords.pretrained
    family = pretrained.family if pretrained else "mbart" if config.norm == "pre" else "bart"
    needed = dict(FIXED[family])
    # A missing bias is written as zeros, and sinusoids as a learnt table.
    for key in ("bias", "output_bias", "absolute"):
        if needed.get(key) in (True, "learned"):
            del needed[key]
    changes = [
        f"model.{key}={str(value).lower()}"
        for key, value in needed.items()
        if getattr(config, key) != value
    ]
    if family not in T5_FAMILIES and config.heads * config.head_size != config.dim:
        changes.append("model.head_dim=null")
    if family != "marian" and not model.subwords.joint:
        changes.append("dataset.joint_vocab=true")
    if changes:
        raise UserError(
            "transformers has no architecture for this model. Use --format ctranslate2, or train "
            f"it with {' '.join(changes)}."
        )
    return family


def _weights(
    network: Transformer, family: str, config: ModelConfig, order: list[int]
) -> dict[str, Tensor]:
    """config: the network's, with what the family adds. order: our id for each of theirs."""
    ours = network.state_dict()
    theirs: dict[str, Tensor] = {}
    for key, names in weight_names(family, config).items():
        if key.endswith("_positions"):
            places, is_fairseq = (
                torch.arange(config.max_positions),
                network.config.absolute == "fairseq",
            )
            table = ours[key] if key in ours else sinusoids(places, config.dim, is_fairseq)
            weight = functional.pad(table, (0, 0, POSITION_OFFSET, 0))
        elif key not in ours:
            weight = torch.zeros(len(ours[key.removesuffix("bias") + "weight"]))
        else:
            weight = ours[key]
        theirs |= dict(zip(names, weight.chunk(len(names)), strict=True))

    target = ours["target_embedding"][order]
    source = ours.get("source_embedding", target)
    if len(source) == len(target) and source is not target:
        source = source[order]
    is_split = family == "marian" and config.tie in ("target", "none")
    if not is_split:
        theirs["shared.weight"] = source
    if source is not target or (config.tie == "inputs" and family not in T5_FAMILIES):
        theirs |= {"encoder.embed_tokens.weight": source, "decoder.embed_tokens.weight": target}
    if family not in T5_FAMILIES:
        theirs = {f"model.{name}": weight for name, weight in theirs.items()}
    if config.tie != "all":
        theirs["lm_head.weight"] = network.output_matrix.detach()[order]
    if config.output_bias:
        theirs["final_logits_bias"] = ours.get("output_bias", torch.zeros(len(target)))[None, order]
    return {name: weight.clone() for name, weight in theirs.items()}


def _write_tokenizer(subwords: Subwords, folder: Path) -> list[int]:
    """Returns our id for each target id of the written tokenizer."""
    order, vocabulary = list(range(len(subwords.target))), subwords.pretrained
    if vocabulary is None:
        # Marian's class is the one that takes any sentencepiece model as it is.
        for name, model in zip(MARIAN_MODELS, subwords.sentencepiece_models(), strict=True):
            (folder / name).write_bytes(with_leading_space(model))
        _write_ids(folder / VOCAB, subwords.target.pieces(order))
        plain = {"tokenizer_class": "MarianTokenizer", "clean_up_tokenization_spaces": False}
        _write_json(folder / SETTINGS, plain)
        return order

    for name, content in vocabulary.files.items():
        (folder / name).write_bytes(content)
    settings = _settings(subwords, vocabulary)
    _write_json(folder / SETTINGS, settings)
    if not vocabulary.added and not _spells_in_bytes(vocabulary):
        return order
    source, target = vocabulary.tokenizers
    models = subwords.sentencepiece_models()
    if vocabulary.tagging == "marian":
        for name, model in zip(MARIAN_MODELS, models, strict=True):
            (folder / name).write_bytes(model)
        _write_ids(folder / VOCAB, source.table)
        if settings.get("separate_vocabs"):
            _write_ids(folder / TARGET_VOCAB, target.table)
        return order
    if vocabulary.tagging == "m2m100":
        # Its class puts the language tags right after vocab.json, so the new rows go before them.
        words, size = len(json.loads(vocabulary.files[VOCAB])), vocabulary.sizes[1]
        first = order[:words] + order[size:]
        order = first + order[words:size]
        (folder / JOINT_MODELS[1]).write_bytes(models[0])
        _write_ids(folder / VOCAB, target.pieces(first))
        listed = settings.get("added_tokens_decoder", {}).items()
        settings["added_tokens_decoder"] = {order.index(int(row)): token for row, token in listed}
        (folder / "added_tokens.json").unlink(missing_ok=True)
    else:
        settings |= _write_grown_json(subwords, vocabulary, folder)
    _write_json(folder / SETTINGS, settings)
    return order


def _spells_in_bytes(vocabulary: PretrainedVocabulary) -> bool:
    """mT5's sentencepiece model does so for a rare character, and T5Tokenizer would not."""
    is_older_t5 = vocabulary.tagging == "t5" and JSON not in vocabulary.files
    return is_older_t5 and "<0x00>" in vocabulary.tokenizers[1].ids


def _settings(subwords: Subwords, vocabulary: PretrainedVocabulary) -> dict[str, Any]:
    """The tokenizer_config.json, for the model's present languages."""
    settings = json.loads(vocabulary.files.get(SETTINGS, b"{}"))
    settings["tokenizer_class"] = TOKENIZER_CLASSES[vocabulary.tagging]
    settings["clean_up_tokenization_spaces"] = False
    tags = language_tags(vocabulary.tagging, vocabulary.tokenizers[0].table)
    if vocabulary.tagging == "marian":
        settings |= dict(zip(["source_lang", "target_lang"], subwords.languages, strict=True))
    elif tags:
        codes = [find_tag(language, tags).strip("_") for language in subwords.languages]
        settings |= dict(zip(["src_lang", "tgt_lang"], codes, strict=True))
        if not any(settings.get(f"{key}_special_tokens") for key in ("additional", "extra")):
            settings["additional_special_tokens"] = list(tags)  # or a translation would show one
    return settings


def _write_grown_json(
    subwords: Subwords, vocabulary: PretrainedVocabulary, folder: Path
) -> dict[str, Any]:
    """Replace the tokenizer in `folder` by one with the added tokens. Returns its settings."""
    grown = subwords.target
    if not isinstance(grown, JsonTokenizer):
        loaded = require("transformers", "export").AutoTokenizer.from_pretrained(folder)
        content = loaded.backend_tokenizer.to_str().encode()
        if _spells_in_bytes(vocabulary):
            raw = json.loads(content)
            raw["model"]["byte_fallback"] = True
            decoders = [{"type": "ByteFallback"}, raw["decoder"]]
            raw["decoder"] = {"type": "Sequence", "decoders": decoders}
            content = json.dumps(raw).encode()
        grown = JsonTokenizer(content, vocabulary.sizes[1], (), ()).with_tokens(vocabulary.added)
    for name in vocabulary.files.keys() - {"special_tokens_map.json"}:
        (folder / name).unlink()
    framing = subwords.framing
    prefix = () if subwords.task else framing.source_prefix
    (folder / JSON).write_bytes(grown.framed_json(prefix, framing.source_suffix))
    settings: dict[str, Any] = {"added_tokens_decoder": {}}
    if not grown.is_unigram or _spells_in_bytes(vocabulary):
        # The family's class would put its own rules in place of the file's.
        settings |= {f"{name}_token": f"<{name}>" for name in ("pad", "unk")}
        settings |= {"eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    return settings


def _text_prefix(subwords: Subwords) -> str:
    """What users of transformers write before a source: T5's task, or a tag like Marian's."""
    tags = subwords.source.pieces(subwords.framing.source_prefix)
    if not subwords.pretrained:
        return "".join(tags)  # Our vocabularies would read a space after it as text.
    if subwords.pretrained.tagging == "marian":
        return "".join(f"{tag} " for tag in tags)
    return subwords.task


def _write_ids(path: Path, pieces: Sequence[str]) -> None:
    _write_json(path, {piece: row for row, piece in enumerate(pieces)})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
