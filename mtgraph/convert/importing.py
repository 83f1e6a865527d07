"""From a Hugging Face model to one of ours."""

import logging
from typing import Any, NamedTuple

import torch

from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG, Repository
from mtgraph.errors import UserError
from mtgraph.families import FAMILIES
from mtgraph.families.family import Slot
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.pretrained import TOKENIZER_FILES, PretrainedVocabulary
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.tokenizers.tagging import is_same_language

log = logging.getLogger(__name__)

MAX_VOCABULARY = 4_000_000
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
    name: str, source_lang: str, target_lang: str, revision: str | None = None
) -> TranslationModel:
    """name: of a model at Hugging Face, or of a folder that `save_pretrained` wrote."""
    repository = Repository(name, revision)
    config, graph, decoding, origin = _describe(repository)
    # Before the weights, so that a wrong language costs no long download.
    vocabulary = _vocabulary(repository)
    subwords = Subwords.of_pretrained(vocabulary, source_lang, target_lang)
    subwords.warn_if_script_is_lost(target_lang)
    family, settings = FAMILIES[vocabulary.family], _settings(repository)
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

    theirs = {key.removeprefix("model."): w for key, w in repository.read_weights().items()}
    try:
        config, weights = family.our_tables(theirs, config, vocabulary.banned)
        for ours, parts in family.weight_names(config).items():
            unread = family.position_offset if ours.endswith("_positions") else 0
            weights[ours] = torch.cat([theirs.pop(part) for part in parts])[unread:]
    except KeyError as error:
        raise UserError(
            f"{name} lacks the weight {error.args[0]}. Import a whole encoder-decoder."
        ) from error
    if left := [key for key in theirs if ".layers." in key or key.endswith("layer_norm.weight")]:
        raise UserError(f"{name} has the weight {left[0]}, for which its {CONFIG} has no place.")
    sizes = len(subwords.source), len(subwords.target)
    with uninitialized():
        network = Transformer(config, Topology(graph), *sizes).eval()
    for key, expected in network.state_dict().items():
        if weights[key].shape != expected.shape:
            raise UserError(
                f"{name}: the weights do not fit {CONFIG}. {key} has the shape "
                f"{list(weights[key].shape)}, not {list(expected.shape)}. Copy the model again."
            )
    network.load_state_dict(weights)
    return TranslationModel(network, subwords, source_lang, target_lang, 0, decoding, origin=origin)


def _describe(repository: Repository) -> Description:
    name, theirs = repository.name, repository.read_json(CONFIG)
    if "mtgraph" in theirs:
        raise UserError(f"{name} is an mtgraph model already. Use it as it is, without an import.")
    kind = str(theirs.get("model_type", "unnamed"))
    if not (family := FAMILIES.get(kind)):
        known = ", ".join(family.title for family in FAMILIES.values())
        raise UserError(f"{name} has the architecture {kind}. mtgraph imports {known}.")
    if "auto_map" in theirs:
        raise UserError(f"{name} needs code of its own, and mtgraph runs none. Use another model.")
    if "quantization_config" in theirs:
        raise UserError(f"{name} is quantised. Import the model that it was made from.")
    try:
        config, decoding = family.our_config(_settings(repository)), _decoding(repository)
    except KeyError as error:
        raise UserError(f"{name}: {CONFIG} lacks {error}. Copy the model again.") from error
    except (TypeError, AttributeError) as error:
        raise repository.damaged(CONFIG) from error
    except UserError as error:
        raise UserError(f"{name} cannot be imported: {error}") from error
    graph = Topology({"_target_": BUILT_IN["dense"], **family.graph_settings(config)}).config
    return Description(config, graph, decoding, repository.origin | {"family": family.name})


def _settings(repository: Repository) -> dict[str, Any]:
    """Its config.json, with the settings of `generate`. Older models keep those in the config."""
    files = [repository.read_json(CONFIG), repository.read_json(GENERATION_CONFIG)]
    tasks = (files[0].get("task_specific_params") or {}).items()
    if own := [settings for task, settings in tasks if task.startswith("translation")]:
        # transformers' pipeline applies those of the task. We take what all its pairs agree on.
        files += [{k: v for k, v in own[0].items() if all(v == other.get(k) for other in own)}]
    return {key: value for file in files for key, value in file.items() if value is not None}


def _decoding(repository: Repository) -> DecodingConfig:
    generation = _settings(repository)
    # Their min_length counts the start token, and both settings count a forced prefix.
    min_length = generation.get("min_new_tokens", generation.get("min_length", 0) - 1)
    if min_length > 0:
        vocabulary = _vocabulary(repository)
        is_forced = vocabulary.forced is not None
        min_length -= sum(is_forced or s is not Slot.FORCED for s in vocabulary.spec.target_prefix)
    return DecodingConfig(
        beam=max(generation.get("num_beams", 1), 4),
        min_length=max(min_length, 0),
        no_repeat_ngram=generation.get("no_repeat_ngram_size", 0),
        # They divide by the plain length.
        length_penalty=max(generation.get("length_penalty", 1.0), 0.0),
        length_offset=0.0,
        # A vocabulary that was learnt mostly from English cuts other languages finely.
        max_length_ratio=3.0,
        max_source_tokens=min(
            DecodingConfig.max_source_tokens, generation.get("max_position_embeddings", 1024) - 2
        ),
    )


def _vocabulary(repository: Repository) -> PretrainedVocabulary:
    theirs = _settings(repository)
    family = FAMILIES[theirs["model_type"]]
    files = {name: path.read_bytes() for name, path in repository.fetch(TOKENIZER_FILES).items()}
    for name in files:
        if name.endswith(".json"):
            repository.read_json(name)
    try:
        size, end = theirs["vocab_size"], theirs["eos_token_id"]
        is_shared = theirs.get("share_encoder_decoder_embeddings", True)
        for key in ("vocab_size", "decoder_vocab_size"):
            if type(theirs.get(key, 1)) is not int or theirs.get(key, 1) > MAX_VOCABULARY:
                raise UserError(f"{repository.name}: {key} must be at most {MAX_VOCABULARY:,}.")
        end = end[0] if isinstance(end, list) else end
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
