"""From a Hugging Face model to one of ours."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.convert.families import FIXED, POSITION_OFFSET, T5_FAMILIES, our_config, weight_names
from mtgraph.convert.hub import CONFIG, GENERATION_CONFIG, Repository
from mtgraph.errors import UserError
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.pretrained import TOKENIZER_FILES, PretrainedVocabulary
from mtgraph.tokenizers.subwords import Subwords
from mtgraph.tokenizers.tagging import is_same_language

log = logging.getLogger(__name__)

FAMILIES = "Marian (opus-mt), M2M100, NLLB, mBART, BART, T5, mT5 and Flan-T5"
MAX_VOCABULARY = 4_000_000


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
    pairs = _named_pairs(repository, vocabulary)
    if pairs and not any(all(map(is_same_language, pair, subwords.languages)) for pair in pairs):
        log.warning(
            f"{name} names the pairs {', '.join(map('-'.join, pairs))}, and not "
            f"{source_lang}-{target_lang}. It may need fine-tuning for that one."
        )
    if pairs and subwords.task:
        origin = origin | {"pairs": list(map("-".join, pairs))}

    theirs = {key.removeprefix("model."): w for key, w in repository.read_weights().items()}
    try:
        config, weights = _token_tables(theirs, config)
        if config.output_bias:
            bias = theirs.get("final_logits_bias", torch.zeros(len(subwords.target)))
            weights["output_bias"] = bias.flatten()
        for ours, parts in weight_names(vocabulary.family, config).items():
            weight = torch.cat([theirs.pop(part) for part in parts])
            weights[ours] = weight[POSITION_OFFSET:] if ours.endswith("_positions") else weight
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
    if str(theirs.get("model_type")) not in FIXED:
        kind = theirs.get("model_type", "unnamed")
        raise UserError(f"{name} has the architecture {kind}. mtgraph imports {FAMILIES}.")
    if "auto_map" in theirs:
        raise UserError(f"{name} needs code of its own, and mtgraph runs none. Use another model.")
    if "quantization_config" in theirs:
        raise UserError(f"{name} is quantised. Import the model that it was made from.")
    try:
        config, decoding = our_config(theirs), _decoding(repository)
    except KeyError as error:
        raise UserError(f"{name}: {CONFIG} lacks {error}. Copy the model again.") from error
    except (TypeError, AttributeError) as error:
        raise repository.damaged(CONFIG) from error
    except UserError as error:
        raise UserError(f"{name} cannot be imported: {error}") from error
    graph: dict[str, Any] = {"_target_": BUILT_IN["dense"]}
    if theirs["model_type"] in T5_FAMILIES:
        graph["max_distance"] = config.bucket_distance
    origin = repository.origin | {"family": theirs["model_type"]}
    return Description(config, Topology(graph).config, decoding, origin)


def _generation(repository: Repository) -> dict[str, Any]:
    """Older models keep the settings of `generate` in their config.json."""
    files = repository.read_json(CONFIG), repository.read_json(GENERATION_CONFIG)
    return {key: value for file in files for key, value in file.items() if value is not None}


def _decoding(repository: Repository) -> DecodingConfig:
    generation = _generation(repository)
    return DecodingConfig(
        beam=max(generation.get("num_beams", 1), 4),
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
    theirs = _generation(repository)
    family = theirs["model_type"]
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
        start = theirs["pad_token_id"] if family in (*T5_FAMILIES, "marian") else end
        words = [ids[0] for ids in theirs.get("bad_words_ids", []) if len(ids) == 1]
        vocabulary = PretrainedVocabulary(
            files,
            family,
            sizes=[size, size if is_shared else theirs.get("decoder_vocab_size", size)],
            start=theirs.get("decoder_start_token_id", start),
            end=end,
            forced=theirs.get("forced_bos_token_id"),
            banned=sorted({*words, *theirs.get("suppress_tokens", [])} - {end}),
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


def _token_tables(
    theirs: dict[str, Tensor], config: ModelConfig
) -> tuple[ModelConfig, dict[str, Tensor]]:
    """A tied table is stored under any one of its names. Tables that differ stay apart."""
    tied = "decoder.embed_tokens", "shared", "lm_head", "encoder.embed_tokens"
    names = [f"{name}.weight" for name in tied]
    target = theirs[next((name for name in names if name in theirs), "shared.weight")]
    source = theirs.get("encoder.embed_tokens.weight", theirs.get("shared.weight", target))
    output = theirs.get("lm_head.weight", target)
    tables = {"target_embedding": target}
    if config.tie in ("target", "none") or not torch.equal(source, target):
        tables["source_embedding"] = source
    if config.tie in ("inputs", "none") or not torch.equal(output, target):
        tables["output_embedding"] = output
    ties = {1: "all", 2: "target" if "source_embedding" in tables else "inputs", 3: "none"}
    return replace(config, tie=ties[len(tables)]), tables


def _named_pairs(repository: Repository, vocabulary: PretrainedVocabulary) -> list[list[str]]:
    """T5 and Marian take any languages, but know only those that they were trained on."""
    tasks = repository.read_json(CONFIG).get("task_specific_params") or {}
    prefix = "translation_"
    pairs = [task.removeprefix(prefix).split("_to_") for task in tasks if task.startswith(prefix)]
    if vocabulary.family == "marian":
        pair = [vocabulary.settings.get(f"{side}_lang") or "" for side in ("source", "target")]
        # A longer name may be that of a group of languages.
        pairs = [pair] if all(len(language) == 2 for language in pair) else []
    return pairs
