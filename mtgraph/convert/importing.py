"""From a Hugging Face model to one of ours."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtgraph import memory
from mtgraph.config.model import COMPLETE, DecodingConfig, ModelConfig
from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG, Repository
from mtgraph.data.windows import NO_LIMIT
from mtgraph.errors import UserError, suggest
from mtgraph.families import FAMILIES
from mtgraph.families.family import Family, Slot
from mtgraph.graphs.parts import BUILT_IN, UNION
from mtgraph.graphs.topology import Topology
from mtgraph.model.stored import TranslationModel
from mtgraph.model.tensor_files import LazyTensors
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import layer_by_layer, move_into, uninitialized
from mtgraph.tokenizers.pretrained import TOKENIZER_FILES, PretrainedVocabulary
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.tokenizers.tagging import is_same_language

log = logging.getLogger(__name__)

MAX_VOCABULARY = 4_000_000
# What the keys and values of a batch may take, at four of them for each source token.
CACHE_BYTES = 2**31
# Settings of `generate` that our search lacks, each with the value at which it does nothing.
NOT_TAKEN_OVER = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "exponential_decay_length_penalty": [],
    "num_beam_groups": 1,
    "do_sample": False,
}


class Description(NamedTuple):
    """A pretrained model in our terms, as far as its config files tell."""

    model: ModelConfig
    graph: dict[str, Any]
    decoding: DecodingConfig
    origin: dict[str, Any]


def describe(name: str, revision: str | None = None) -> Description:
    """This downloads and reads no weights."""
    return _describe(Repository(name, revision))


def import_model(
    name: str,
    source_lang: str,
    target_lang: str,
    revision: str | None = None,
    prompt: str | None = None,
    graph: str = "dense",
) -> TranslationModel:
    """name: of a model at Hugging Face, or of a folder that `save_pretrained` wrote."""
    model, weights = open_pretrained(name, source_lang, target_lang, revision, prompt, graph)
    move_into(model.network, weights, as_stored=False)
    return model


def open_pretrained(
    name: str,
    source_lang: str,
    target_lang: str,
    revision: str | None = None,
    prompt: str | None = None,
    graph: str = "dense",
    output: Path | None = None,
    must_fit: bool = True,
) -> tuple[TranslationModel, LazyTensors]:
    """The model with its network left unfilled, and its weights in their own precision.

    output: a folder on the disk that the weights will be written to.
    must_fit: whether one process is going to hold all the weights.
    """
    repository = Repository(name, revision)
    config, graph_config, decoding, origin = _describe(repository, graph)
    family, settings = FAMILIES[origin["family"]], _settings(repository)
    if prompt is not None and not family.is_decoder_only:
        raise UserError(f"{name} has an encoder, and takes no prompt. Leave out --prompt.")
    _check_room(repository, config, output, must_fit)
    # Before the weights, so that a wrong language costs no long download.
    vocabulary = _vocabulary(repository, prompt)
    subwords = Subwords.of_pretrained(vocabulary, source_lang, target_lang)
    subwords.warn_if_script_is_lost(target_lang)
    if lacking := [key for key, idle in NOT_TAKEN_OVER.items() if settings.get(key, idle) != idle]:
        log.warning(f"{name} searches with {' and '.join(lacking)}, which mtgraph does without.")
    pairs = family.named_pairs(settings, vocabulary.settings)
    if pairs and not any(all(map(is_same_language, pair, subwords.languages)) for pair in pairs):
        log.warning(
            f"{name} names the pairs {', '.join(map('-'.join, pairs))}, and not "
            f"{source_lang}-{target_lang}. It may need fine-tuning for that one."
        )
    if pairs and subwords.task:
        origin = origin | {"pairs": list(map("-".join, pairs))}

    topology = Topology(graph_config, subwords.source)
    config, weights = _our_weights(repository, family, config, vocabulary)
    with uninitialized(), layer_by_layer():
        network = Transformer(config, topology, len(subwords.source), len(subwords.target)).eval()
    for key, own in network.state_dict().items():
        # Another graph brings biases of its own, which start at zero.
        weights.makers.setdefault(key, partial(torch.zeros, own.shape))
        if (shape := weights[key].shape) != own.shape:
            raise UserError(
                f"{name}: the weights do not fit {CONFIG}. {key} has the shape "
                f"{list(shape)}, not {list(own.shape)}. Copy the model again."
            )
    context = NO_LIMIT * family.is_decoder_only
    languages = source_lang, target_lang
    return TranslationModel(
        network, subwords, *languages, context, decoding, origin=origin
    ), weights


def _our_weights(
    repository: Repository, family: Family, config: ModelConfig, vocabulary: PretrainedVocabulary
) -> tuple[ModelConfig, LazyTensors]:
    """With `config` tied as the weights are."""
    stored = repository.read_weights().makers.items()
    theirs = LazyTensors({name: make for key, make in stored if (name := family.their_name(key))})

    def stacked(key: str, parts: list[str]) -> Tensor:
        try:
            weight = torch.cat([theirs[part] for part in parts]) if parts[1:] else theirs[parts[0]]
        except RuntimeError as error:
            raise UserError(
                f"{repository.name}: {' and '.join(parts)} differ in shape. Copy the model again."
            ) from error
        if family.gain_offset and key.endswith("norm.weight"):
            return weight.float() + family.gain_offset  # Half precision would round the sum.
        return weight[family.position_offset :] if key.endswith("_positions") else weight

    try:
        config, tables = family.our_tables(theirs, config, vocabulary.banned)
        names = family.weight_names(config) | {k: [t] for k, t in tables.items() if type(t) is str}
        left = {**theirs.makers}
        for parts in names.values():
            for part in parts:
                del left[part]
    except KeyError as error:
        whole = "causal language model" if family.is_decoder_only else "encoder-decoder"
        raise UserError(
            f"{repository.name} lacks the weight {error.args[0]}. Import a whole {whole}."
        ) from error
    if extra := [key for key in left if "layers." in key or key.endswith("layer_norm.weight")]:
        raise UserError(
            f"{repository.name} has the weight {extra[0]}, for which its {CONFIG} has no place."
        )
    makers = {key: table.detach for key, table in tables.items() if key not in names}
    return config, LazyTensors(makers | {k: partial(stacked, k, p) for k, p in names.items()})


def _check_room(
    repository: Repository, config: ModelConfig, output: Path | None, must_fit: bool
) -> None:
    theirs = _settings(repository)
    rows = _vocabulary_size(repository)
    count = config.parameter_count(rows, rows)
    is_half = theirs.get("dtype", theirs.get("torch_dtype")) in ("float16", "bfloat16")
    size = count * (2 if is_half else 4)
    # Only a stored model, on its way to a GPU, is loaded in its own precision.
    needed = size if output and torch.cuda.is_available() else 4 * count
    if must_fit and needed > (limit := min(memory.machine_limit(), memory.process_limit())):
        raise UserError(
            f"{repository.name} has {count:,} parameters and needs {needed / 2**30:,.1f} GiB of "
            f"memory, where this machine has {limit / 2**30:,.1f} GiB. Use a smaller model or a "
            "larger machine."
        )
    repository.check_disk(size, output)


def _describe(repository: Repository, graph: str = "dense") -> Description:
    name, theirs = repository.name, repository.read_json(CONFIG)
    if "mtgraph" in theirs:
        raise UserError(f"{name} is an mtgraph model already. Use it as it is, without an import.")
    kind = str(theirs.get("model_type", "unnamed"))
    if not (family := _family(theirs)):
        known = ", ".join(family.title for family in FAMILIES.values())
        raise UserError(f"{name} has the architecture {kind}. mtgraph imports {known}.")
    if "auto_map" in theirs:
        raise UserError(f"{name} needs code of its own, and mtgraph runs none. Use another model.")
    if "quantization_config" in theirs:
        raise UserError(f"{name} is quantised. Import the model that it was made from.")
    try:
        config = family.our_config(_settings(repository))
        decoding = _decoding(repository, config)
    except KeyError as error:
        raise UserError(f"{name}: {CONFIG} lacks {error}. Copy the model again.") from error
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise repository.damaged(CONFIG) from error
    except UserError as error:
        raise UserError(f"{name} cannot be imported: {error}") from error
    if BUILT_IN.get(graph) in COMPLETE:
        settings = {"_target_": BUILT_IN[graph], **family.graph_settings(config)}
    else:
        config, settings = replace(config, spans="pooled"), _graph_config(graph)
    origin = repository.origin | {"family": family.name}
    return Description(config.for_graph(settings), Topology(settings).config, decoding, origin)


def _family(theirs: Mapping[str, Any]) -> Family | None:
    kind = theirs.get("model_type") or None
    return next((own for own in FAMILIES.values() if kind in (own.name, own.wrapper)), None)


def _graph_config(graph: str) -> dict[str, Any]:
    """graph: a name, or several that are joined by +."""
    names = graph.split("+")
    for name in names:
        if name not in BUILT_IN:
            raise UserError(f"There is no graph {name}. {suggest(name, BUILT_IN)}")
    return {"_target_": UNION, "of": names} if names[1:] else {"_target_": BUILT_IN[graph]}


def _settings(repository: Repository) -> dict[str, Any]:
    """Its config.json, with the settings of `generate`. Older models keep those in the config."""
    theirs = repository.read_json(CONFIG)
    family = _family(theirs)
    files = [
        family.text_config(theirs) if family else theirs,
        repository.read_json(GENERATION_CONFIG),
    ]
    tasks = (files[0].get("task_specific_params") or {}).items()
    if own := [settings for task, settings in tasks if task.startswith("translation")]:
        # transformers' pipeline applies those of the task. We take what all its pairs agree on.
        files += [{k: v for k, v in own[0].items() if all(v == other.get(k) for other in own)}]
    return {key: value for file in files for key, value in file.items() if value is not None}


def _decoding(repository: Repository, config: ModelConfig) -> DecodingConfig:
    generation = _settings(repository)
    shared = DecodingConfig(
        beam=generation.get("num_beams", 1),
        no_repeat_ngram=generation.get("no_repeat_ngram_size", 0),
        # They divide by the plain length.
        length_penalty=max(generation.get("length_penalty", 1.0), 0.0),
        length_offset=0.0,
        # A vocabulary that was learnt mostly from English cuts other languages finely.
        max_length_ratio=3.0,
    )
    if not config.encoder_layers:
        of_token = 2 * config.decoder_layers * config.key_heads * config.head_size * 4
        return replace(
            shared,
            min_length=generation.get("min_new_tokens", 0),
            max_source_tokens=max(min(1024, config.max_positions // 2), 1),
            batch_tokens=max(min(shared.batch_tokens, CACHE_BYTES // (4 * of_token)), 1),
        )
    # Their min_length counts the start token, and both settings count a forced prefix.
    min_length = generation.get("min_new_tokens", generation.get("min_length", 0) - 1)
    if min_length > 0:
        vocabulary = _vocabulary(repository)
        is_forced = vocabulary.forced is not None
        min_length -= sum(is_forced or s is not Slot.FORCED for s in vocabulary.spec.target_prefix)
    return replace(
        shared,
        beam=max(shared.beam, 4),
        min_length=max(min_length, 0),
        max_source_tokens=min(
            DecodingConfig.max_source_tokens, generation.get("max_position_embeddings", 1024) - 2
        ),
    )


def _vocabulary_size(repository: Repository) -> int:
    theirs = _settings(repository)
    for key in ("vocab_size", "decoder_vocab_size"):
        if type(theirs.get(key, 1)) is not int or theirs.get(key, 1) > MAX_VOCABULARY:
            raise UserError(f"{repository.name}: {key} must be at most {MAX_VOCABULARY:,}.")
    if "vocab_size" not in theirs:
        raise UserError(f"{repository.name}: {CONFIG} lacks 'vocab_size'. Copy it again.")
    return theirs["vocab_size"]


def _vocabulary(repository: Repository, prompt: str | None = None) -> PretrainedVocabulary:
    theirs = _settings(repository)
    family = _family(theirs)
    assert family
    files = {name: path.read_bytes() for name, path in repository.fetch(TOKENIZER_FILES).items()}
    for name in files:
        if name.endswith(".json"):
            repository.read_json(name)
    try:
        size, end = _vocabulary_size(repository), theirs["eos_token_id"]
        is_shared = theirs.get("share_encoder_decoder_embeddings", True)
        end = end[0] if isinstance(end, list) else end
        stated = [
            family.text_config(repository.read_json(CONFIG)).get("eos_token_id"),
            theirs["eos_token_id"],
        ]
        ends = {row for ids in stated for row in (ids if isinstance(ids, list) else [ids])}
        theirs["eos_token_id"] = end
        sizes = [size, size if is_shared else theirs.get("decoder_vocab_size", size)]
        vocabulary = PretrainedVocabulary(
            files,
            family.name,
            sizes,
            start=theirs.get("decoder_start_token_id", theirs.get(family.start_key, end)),
            end=end,
            forced=theirs.get("forced_bos_token_id"),
            banned=sorted(row for row in family.banned_ids(theirs) - {end} if row < sizes[1]),
            prompt=prompt,
            ends=sorted(row for row in ends if row is not None) if family.is_decoder_only else (),
        )
    except KeyError as error:
        raise UserError(f"{repository.name}: {CONFIG} lacks {error}. Copy it again.") from error
    try:
        _ = vocabulary.tokenizers
    except UserError as error:
        raise UserError(f"{repository.name}: {error}") from error
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise UserError(
            f"{repository.folder} has a damaged tokenizer ({error}). Copy the model again."
        ) from error
    return vocabulary
