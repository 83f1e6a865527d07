"""Starting from another model: its weights and vocabulary, and which weights then learn."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtgraph.config.model import ModelConfig
from mtgraph.config.run import HUB_PREFIX, RunConfig
from mtgraph.config.training import FinetuneConfig
from mtgraph.convert.importing import open_pretrained
from mtgraph.convert.tokens import TOKEN_TABLES, grow_tables, network_with
from mtgraph.data.prepare import prepare
from mtgraph.data.vocabulary import for_dataset
from mtgraph.errors import UserError
from mtgraph.graphs.parts import outside_functions, targets_of
from mtgraph.graphs.topology import Topology
from mtgraph.model import lora
from mtgraph.model.folder import find_model
from mtgraph.model.positions import matching_types
from mtgraph.model.stored import describe, open_weights, outside_targets, read_description
from mtgraph.model.tensor_files import Weights
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import SPACE_MARK
from mtgraph.tokenizers.subwords import NewRows, Subwords
from mtgraph.training import new_characters

log = logging.getLogger(__name__)
# A text with this share of new characters is in a new script. For fewer, the layers learn to use
# the new rows as they are, and LoRA need not train the tables.
NEW_SCRIPT_SHARE = 0.2
TYPE_TABLES = (".relative", ".by_type")  # These weights have a row for each edge type.


@dataclass
class InitialModel:
    """The model of init_from, read but not built, so that its own code is never imported.

    description: as in a model folder's config.json.
    has_new_tokens: whether its token tables have rows that must learn.
    """

    description: dict[str, Any]
    subwords: Subwords
    weights: dict[str, Any]  # Most are LazyTensors.
    has_new_tokens: bool = False


def read_initial_model(config: RunConfig, check: bool = True) -> InitialModel:
    """With its vocabulary made ready for the run's corpus. `check` verifies the weights' sum."""
    start, languages = (
        str(config.init_from),
        (config.dataset.source_lang, config.dataset.target_lang),
    )
    if config.dataset.vocab_from and not config.finetune.new_vocabulary:
        raise UserError(
            "init_from brings its own vocabulary. Leave out dataset.vocab_from, or add "
            "finetune.new_vocabulary=true."
        )
    if start.startswith(HUB_PREFIX):
        name, revision = hub_name(start)
        prompt = config.finetune.prompt
        model, theirs = open_pretrained(name, *languages, revision, prompt, must_fit=False)
        initial = InitialModel(describe(model), model.subwords, theirs.by_rows())
    else:
        folder = find_model(Path(start))
        description = read_description(folder)
        subwords = Subwords.load(folder)
        initial = InitialModel(description, subwords, {**open_weights(folder, description, check)})
    vocabulary, prompt = initial.subwords.pretrained, config.finetune.prompt
    if initial.subwords.is_prompted and config.finetune.new_vocabulary:
        raise UserError(
            "A language model needs its own vocabulary for its prompt, and spells any text in it. "
            "Leave out finetune.new_vocabulary."
        )
    if prompt is not None:
        if not (vocabulary and vocabulary.is_prompted):
            raise UserError("finetune.prompt is for imported decoder-only models. Leave it out.")
        initial.subwords = Subwords.of_pretrained(replace(vocabulary, prompt=prompt), *languages)
    if config.finetune.new_vocabulary:
        _replace_vocabulary(initial, prepare(config.dataset, Path(config.cache_dir)).subwords)
        return initial
    _grow(initial, *for_dataset(initial.subwords, config.dataset), "tags")
    if tokens := config.finetune.add_tokens:
        _grow(initial, *initial.subwords.with_tokens(tokens), "tokens")
    _add_characters(initial, config)
    return initial


def _grow(
    initial: InitialModel,
    subwords: Subwords,
    rows: list[NewRows],
    what: str,
    must_learn: bool = True,
) -> None:
    initial.subwords = subwords
    if any(rows):
        initial.weights = grow_tables(initial.weights, rows)
        initial.has_new_tokens |= must_learn
        log.info("The vocabulary gains %d %s.", max(map(len, rows)), what)


def hub_name(init_from: str) -> tuple[str, str | None]:
    """The name or folder in hf:NAME or hf:NAME@REVISION, and the revision."""
    whole = init_from.removeprefix(HUB_PREFIX)
    name, _, revision = whole.partition("@")
    return (whole, None) if whole.startswith("/") else (name, revision or None)


def fitting_weights(initial: InitialModel, network: Transformer) -> tuple[Weights, set[str]]:
    """The weights to load, and the names of those that have yet to learn something."""
    own = {k: w for k, w in network.state_dict().items() if not k.endswith((lora.DOWN, lora.UP))}
    weights = dict(initial.weights)
    graph, topology = initial.description["graph"], network.topology
    # A table of the same size still means other edges in another kind of graph.
    is_same_graph = targets_of(graph) == targets_of(topology.config)
    kept_types = topology.types_shared_with(graph)
    carried = {}
    if network.config.spans == "pooled" and not kept_types:
        carried = _carried_positions(initial, topology)
    weights |= carried
    fresh = {
        name
        for name, tensor in own.items()
        if name not in weights
        or weights[name].shape != tensor.shape
        or (name.endswith(TYPE_TABLES) and not is_same_graph and name not in carried)
    }
    for name in fresh:
        # Zero, or the new positions would drown what the model knows.
        if name.endswith((*TYPE_TABLES, ".by_bucket", "_positions")):
            weights[name] = torch.zeros(own[name].shape)
        else:
            weights.pop(name, None)
    # A union that begins with the old graph has the old types first.
    grown = {name for name in fresh if kept_types and name.endswith(TYPE_TABLES)} & {
        *initial.weights
    }
    for name in grown:
        weights[name][:kept_types] = initial.weights[name][:kept_types]
    # A new bias starts where it changes nothing, which needs no warning.
    lost = {
        name
        for name in fresh - grown
        if not name.endswith((".by_type", ".of_context", ".context_bias"))
    }
    for names, fate in (lost, "start afresh"), (weights.keys() - own.keys(), "are left out"):
        if names:
            log.warning(
                f"The graph, positions or layers differ from those of init_from, so {len(names)} "
                f"tables {fate}, such as {min(names)}."
            )
    unlearnt = fresh | set(carried) | set(TOKEN_TABLES if initial.has_new_tokens else ())
    return {name: weights[name] for name in own if name in weights}, unlearnt


def _carried_positions(initial: InitialModel, topology: Topology) -> dict[str, Tensor]:
    """Tables in which each new edge type has the vector of the old type at its distance."""
    graph, weights = initial.description["graph"], initial.weights
    names = [name for name in weights if name.endswith(".relative")]
    if not names or graph == topology.config or outside_functions(graph):
        return {}
    old = Topology(graph, initial.subwords.source)
    rows = [matching_types(old, topology, causal) for causal in (False, True)]
    # Row -1 is the zeros that are added, for the types that have no distance.
    return {
        name: functional.pad(weights[name][...], (0, 0, 0, 1))[rows[name.startswith("decoder")]]
        for name in names
    }


def add_lora(config: FinetuneConfig, network: Transformer) -> None:
    linears = {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear)}
    for name in _matching("lora_targets", config.lora_targets, linears):
        lora.add_adapter(linears[name], config.lora_rank, config.lora_scale)


def frozen_names(config: FinetuneConfig, network: Transformer, fresh: set[str]) -> set[str]:
    """Those that `freeze` matches, and with LoRA also all that init_from had trained."""
    names = [name for name, _ in network.named_parameters()]
    frozen = set(_matching("freeze", config.freeze, names))
    if config.lora_rank:
        frozen |= {name for name in names if not name.endswith((lora.DOWN, lora.UP))} - fresh
    if len(frozen) == len(names):
        raise UserError(f"finetune.freeze={config.freeze} leaves nothing to train. Narrow it.")
    return frozen


def _matching(key: str, patterns: list[str], names: Collection[str]) -> list[str]:
    """In their own order. A pattern also matches all that lies within what it names."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            example = next(name for name in names if "_layers." in name)
            raise UserError(
                f"finetune.{key} has {pattern}, which matches nothing. Names look like {example}, "
                "and * stands for any text. `mtgraph inspect` lists a model's."
            )
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


def _add_characters(initial: InitialModel, config: RunConfig) -> None:
    if not (vocabulary := initial.subwords.pretrained):
        return  # Our own vocabularies spell any character in bytes.
    characters, share = new_characters.lost_characters(vocabulary, config)
    if not characters:
        return
    first, is_new_script = len(initial.subwords.target), share > NEW_SCRIPT_SHARE
    _grow(initial, *initial.subwords.with_tokens(characters), "characters", is_new_script)
    shape, graph = ModelConfig(**initial.description["model"]), initial.description["graph"]
    # A model that needs its own code, or annotations, is not run here.
    if outside_targets(shape, graph) or initial.description.get("annotations"):
        return
    written = initial.subwords.target.pieces(range(first, len(initial.subwords.target)))
    if written and (examples := new_characters.examples_of(written, initial.subwords, config)):
        network = network_with(initial.weights, shape, graph, initial.subwords)
        new_characters.aim_rows(network, examples, first, vocabulary.tokenizers[1].unknown)
        initial.weights |= {k: w for k, w in network.state_dict().items() if k in TOKEN_TABLES}


def _replace_vocabulary(initial: InitialModel, new: Subwords) -> None:
    """Each new token starts as the mean of the old tokens that spell it."""
    for name in filter(initial.weights.__contains__, TOKEN_TABLES):
        side = TOKEN_TABLES[name]
        before, after, table = (
            getattr(initial.subwords, side),
            getattr(new, side),
            initial.weights[name][...].float(),
        )
        known = {piece: row for row, piece in enumerate(before.pieces(range(len(before))))}
        pieces = after.pieces(range(len(after)))
        spellings = before.encode([piece.replace(SPACE_MARK, " ").strip() for piece in pieces])
        rows = [
            [known[p]] if p in known else ids or [0]
            for p, ids in zip(pieces, spellings, strict=True)
        ]
        rows[new.framing.start], rows[new.framing.end] = (
            [initial.subwords.framing.start],
            [initial.subwords.framing.end],
        )
        initial.weights[name] = torch.stack([table[ids].mean(0) for ids in rows])
    initial.subwords, initial.has_new_tokens = new, True
