"""A model in the format of transformers, as one of that library's own architectures."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG, WEIGHTS
from mtgraph.convert.to_ctranslate2 import NEVER, SIDE_MODELS
from mtgraph.convert.tokens import TOKEN_TABLES
from mtgraph.data.sampler import budget_cuts
from mtgraph.errors import require
from mtgraph.families import FAMILIES
from mtgraph.families.bart import BART, MBART
from mtgraph.families.family import Family, Slot
from mtgraph.model.positions import sinusoids
from mtgraph.model.stored import TranslationModel
from mtgraph.model.tensor_files import Weights, write_tensors
from mtgraph.tokenizers.huggingface import JsonTokenizer
from mtgraph.tokenizers.pretrained import JSON, SETTINGS, VOCAB, PretrainedVocabulary
from mtgraph.tokenizers.sentencepiece import with_leading_space
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.tokenizers.tagging import find_tag

MAX_LENGTH = 512
SHARD_BYTES = 5 * 10**9
# In a tokenizer's settings, these end the keys of paths on the machine that saved it.
PATH_KEYS = ("_file", "_spm", "_path")


def obstacles(model: TranslationModel) -> list[tuple[str, str]]:
    changes = " ".join(_family(model).export_changes(model.network.config, model.subwords.joint))
    return [("this architecture", changes)] if changes else []


def write(model: TranslationModel, folder: Path) -> None:
    subwords, framing, decoding = model.subwords, model.subwords.framing, model.decoding
    family = _family(model)
    config = replace(model.network.config, **family.fixed)
    order = _write_tokenizer(subwords, folder)
    weights = _weights(model, family, config, order)
    write_weights(folder, weights)

    pieces = subwords.target.pieces(order)
    place = {row: index for index, row in enumerate(order)}
    ids = {
        "decoder_start_token_id": place[framing.start],
        "eos_token_id": place[framing.end],
        "pad_token_id": pieces.index("<pad>"),
    }
    theirs = {"model_type": family.name, "architectures": [family.architecture]}
    theirs |= family.their_config(config, [len(subwords.source), len(subwords.target)])
    write_json(folder / CONFIG, theirs | ids)
    generation = {
        "num_beams": decoding.beam,
        "length_penalty": decoding.length_penalty,
        "no_repeat_ngram_size": decoding.no_repeat_ngram,
        "max_length": min(MAX_LENGTH, config.max_positions),
        # Theirs counts the start and the prefix. We never translate a line as nothing.
        "min_length": 1 + len(framing.target_prefix) + max(decoding.min_length, 1),
        "forced_bos_token_id": place[framing.target_prefix[0]] if framing.target_prefix else None,
        "suppress_tokens": [place[row] for row in subwords.target.forbidden] or None,
    }
    write_json(folder / GENERATION_CONFIG, ids | generation)


def usage(model: TranslationModel, steps: int | None = None) -> str:
    """A Python program that translates `line` with the export in `folder`, in at most `steps`."""
    prefix = _text_prefix(model.subwords)
    limit = f", min_length=0, max_length={steps + 1}" if steps else ""
    return f"""\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
inputs = tokenizer({f"{prefix!r} + " if prefix else ""}line, return_tensors="pt")
translation = tokenizer.decode(model.generate(**inputs{limit})[0], skip_special_tokens=True)"""


def replay(
    model: TranslationModel, opened: dict[str, Any], lines: Sequence[str]
) -> Iterator[tuple[Tensor, str]]:
    """As `exporting._replay`. opened: the variables of the `usage` program."""
    tokenizer, network = opened["tokenizer"], opened["model"]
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


def _family(model: TranslationModel) -> Family:
    """An imported model keeps its family. One of our own has the layers of mBART or BART."""
    if pretrained := model.subwords.pretrained:
        return FAMILIES[pretrained.family]
    return MBART if model.network.config.norm == "pre" else BART


def _weights(
    model: TranslationModel, family: Family, config: ModelConfig, order: list[int]
) -> dict[str, Tensor]:
    """config: the network's, with what the family adds. order: our id for each of theirs."""
    ours = model.network.state_dict()
    layers: dict[str, Tensor] = {}
    for key, names in family.weight_names(config).items():
        if key.endswith("_positions"):
            places, kind = torch.arange(config.max_positions), model.network.config.absolute
            table = ours[key] if key in ours else sinusoids(places, config.dim, kind == "fairseq")
            weight = functional.pad(table, (0, 0, family.position_offset, 0))
        elif key not in ours:
            weight = torch.zeros(len(ours[key.removesuffix("bias") + "weight"]))
        else:
            weight = ours[key]
        layers |= dict(zip(names, weight.chunk(len(names)), strict=True))
    tables = {key: ours[key] for key in TOKEN_TABLES if key in ours}
    tables |= {key: table[order] for key, table in tables.items() if len(table) == len(order)}
    return family.their_weights(config, layers, tables)


def _write_tokenizer(subwords: Subwords, folder: Path) -> list[int]:
    """Returns our id for each target id of the written tokenizer."""
    order, vocabulary = list(range(len(subwords.target))), subwords.pretrained
    if vocabulary is None:
        # Marian's class is the one that takes any sentencepiece model as it is.
        for name, model in zip(SIDE_MODELS, subwords.sentencepiece_models(), strict=True):
            (folder / name).write_bytes(with_leading_space(model))
        _write_ids(folder / VOCAB, subwords.target.pieces(order))
        plain = {"tokenizer_class": "MarianTokenizer", "clean_up_tokenization_spaces": False}
        write_json(folder / SETTINGS, plain)
        return order

    for name, content in vocabulary.files.items():
        (folder / name).write_bytes(content)
    settings = tokenizer_settings(subwords, vocabulary)
    write_json(folder / SETTINGS, settings)
    if not vocabulary.added and not _spells_in_bytes(vocabulary):
        return order
    if vocabulary.spec.id_files:
        order = _write_grown_pieces(vocabulary, settings, folder)
    else:
        settings |= _write_grown_json(subwords, vocabulary, folder)
    write_json(folder / SETTINGS, settings)
    return order


def _spells_in_bytes(vocabulary: PretrainedVocabulary) -> bool:
    """Some sentencepiece models do so for a rare character. Converted to JSON, they would not."""
    is_converted = not (vocabulary.spec.uses_json or vocabulary.spec.id_files)
    return is_converted and "<0x00>" in vocabulary.tokenizers[1].ids


def tokenizer_settings(subwords: Subwords, vocabulary: PretrainedVocabulary) -> dict[str, Any]:
    """The tokenizer_config.json, for the model's present languages."""
    stored = json.loads(vocabulary.files.get(SETTINGS, b"{}"))
    # Even a null there would hide the file of that kind from transformers 4.
    settings = {key: value for key, value in stored.items() if not key.endswith(PATH_KEYS)}
    if isinstance(settings.get("extra_special_tokens"), list):  # Only transformers 5 reads that.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["tokenizer_class"] = vocabulary.spec.class_name
    settings["clean_up_tokenization_spaces"] = False
    # In transformers 4, the plain class adds token_type_ids, which `generate` refuses.
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if vocabulary.spec.tags_source:
        codes = [find_tag(language, vocabulary.tags).strip("_") for language in subwords.languages]
        settings |= dict(zip(["src_lang", "tgt_lang"], codes, strict=True))
        if not settings.get("additional_special_tokens"):
            # Or a translation would show one.
            settings["additional_special_tokens"] = list(vocabulary.tags)
    elif "source_lang" in settings:
        settings |= dict(zip(["source_lang", "target_lang"], subwords.languages, strict=True))
    return settings


def _write_grown_pieces(
    vocabulary: PretrainedVocabulary, settings: dict[str, Any], folder: Path
) -> list[int]:
    """Write sentencepiece models and id files with the added tokens. Returns the ids' order."""
    spec, order = vocabulary.spec, list(range(len(vocabulary.tokenizers[1])))
    for name, model in zip(spec.models, vocabulary.sentencepiece_models(), strict=False):
        (folder / name).write_bytes(model)
    if not spec.last_pieces:
        for name, tokenizer in zip(spec.id_files, vocabulary.tokenizers, strict=False):
            _write_ids(folder / name, tokenizer.table)
        return order
    # Their class puts those right after the id file's, so the new rows go before them.
    words, size = len(json.loads(vocabulary.files[spec.id_files[0]])), vocabulary.sizes[1]
    first = order[:words] + order[size:]
    order = first + order[words:size]
    _write_ids(folder / spec.id_files[0], vocabulary.tokenizers[1].pieces(first))
    listed = settings.get("added_tokens_decoder", {}).items()
    settings["added_tokens_decoder"] = {order.index(int(row)): token for row, token in listed}
    (folder / "added_tokens.json").unlink(missing_ok=True)
    return order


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
    """What users of transformers write before a source: a task, or the target's tag."""
    tags = subwords.source.pieces(subwords.framing.source_prefix)
    if not subwords.pretrained:
        return "".join(tags)  # Our vocabularies would read a space after it as text.
    if Slot.TARGET_TAG in subwords.pretrained.spec.source_prefix:
        return "".join(f"{tag} " for tag in tags)
    return subwords.task


def _write_ids(path: Path, pieces: Sequence[str]) -> None:
    write_json(path, {piece: row for row, piece in enumerate(pieces)})


def write_weights(folder: Path, weights: Weights) -> None:
    """In one file, or if they are large in shards with an index, as transformers does."""
    sizes = [weight.shape.numel() * weight.dtype.itemsize for weight in weights.values()]
    names, cuts = list(weights), budget_cuts(sizes, SHARD_BYTES)
    places: dict[str, str] = {}
    for number, (start, stop) in enumerate(pairwise(cuts), 1):
        file = f"model-{number:05d}-of-{len(cuts) - 1:05d}.safetensors" if cuts[2:] else WEIGHTS[0]
        write_tensors(folder / file, {name: weights[name] for name in names[start:stop]})
        places |= dict.fromkeys(names[start:stop], file)
    if cuts[2:]:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
        write_json(folder / f"{WEIGHTS[0]}.index.json", index)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
