"""The model folder: all that translation needs, in safetensors, JSON and sentencepiece files."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mtgraph import __version__, migrations, storage
from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.errors import UserError
from mtgraph.graphs.parts import outside_functions
from mtgraph.graphs.topology import Topology
from mtgraph.model.folder import (
    CONFIG,
    CONSTANTS,
    FORMAT_VERSION,
    FROZEN,
    WEIGHTS,
    find_model,
    read_description,
)
from mtgraph.model.lora import merge_adapters
from mtgraph.model.tensor_files import (
    LazyTensor,
    Rows,
    Weights,
    open_tensors,
    read_tensors,
    stored_checksum,
    write_tensors,
)
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import (
    constants_of,
    first_difference,
    load_constants,
    move_into,
    rebuilding,
)
from mtgraph.redaction import redacted, restored
from mtgraph.tokenizers.subwords import Subwords

if TYPE_CHECKING:
    from mtgraph.data.translation_memory import Memory

# What a TranslationModel knows of its training, under the same names as in its description.
FACTS = ("sentence_tokens", "origin", "reads_letterless", "annotations", "parser", "pairs", "seed")
# The entries of a description that hold settings, which may come from the environment.
SETTINGS = ("model", "graph", "parser")


@dataclass
class TranslationModel:
    """A Transformer with all else that translation needs: tokenizers, languages and search.

    sentence_tokens: a longer source line is translated sentence by sentence; None if not known.
    origin: the pretrained model that it was imported from, with its name and revision.
    reads_letterless: whether many training sources had no letters, as in a task on numbers.
    context, overlap: how documents are cut into windows, as by the keys of `dataset`.
    annotations, parser: the kinds that its graph read in training, and the `dataset.parser`.
    pairs: the directions of a run that had several. The languages are then the first one's, and
        stand for no choice until it `is_directed`.
    seed, constants: what a user's layers were built from, and their arrays that are no weights.
    memories: the translation memory in use, by direction. None is stored with the model.
    """

    network: Transformer
    subwords: Subwords
    source_lang: str
    target_lang: str
    context: int
    decoding: DecodingConfig
    sentence_tokens: int | None = None
    origin: dict[str, Any] | None = None
    reads_letterless: bool = False
    overlap: float = 0.0
    annotations: list[str] | None = None
    parser: str | None = None
    pairs: list[str] | None = None
    is_directed: bool = False
    seed: int | None = None
    constants: dict[str, Tensor] = field(default_factory=dict)
    memories: dict[tuple[str, str], "Memory"] = field(default_factory=dict)

    def directed(self, source_lang: str, target_lang: str) -> "TranslationModel":
        """The same network, with the tags of these languages."""
        return replace(
            self,
            subwords=self.subwords.for_languages(source_lang, target_lang),
            source_lang=source_lang,
            target_lang=target_lang,
            is_directed=True,
        )


def save_model(folder: Path, model: TranslationModel, weights: Weights | None = None) -> None:
    """Fill `folder`, with `weights` in place of the network's own if they are given.

    Each file is replaced by one rename and checks itself. So a run may save into its model/ while
    others load it.
    """
    write_tensors(folder / WEIGHTS, model.network.state_dict() if weights is None else weights)
    save_description(folder, model)


def save_description(folder: Path, model: TranslationModel, **more: Any) -> None:
    """All but the weights."""
    model.subwords.save(folder)
    if model.constants:
        write_tensors(folder / CONSTANTS, model.constants)
    description = describe(model) | {"has_constants": bool(model.constants)} | more
    description |= redacted({key: description[key] for key in (*SETTINGS, "origin")})
    storage.write_json(folder / CONFIG, description, FORMAT_VERSION, checked=True)


def describe(model: TranslationModel) -> dict[str, Any]:
    return {
        "mtgraph": __version__,
        "source_lang": model.source_lang,
        "target_lang": model.target_lang,
        "context": model.context,
        "overlap": model.overlap,
        "model": asdict(model.network.config),
        "graph": model.network.topology.config,
        "decoding": asdict(model.decoding),
        **{name: getattr(model, name) for name in FACTS},
    }


def load_model(
    path: Path | str, trust: Collection[str] = (), as_stored: bool = False
) -> TranslationModel:
    """Open a run folder, a checkpoint or a model folder, on the CPU and in eval mode.

    A graph or a layer from outside mtgraph is imported only if `trust` names it.
    as_stored: weights keep the precision of their file, in which the network may not run.
    """
    folder = find_model(Path(path))
    description = read_description(folder)
    subwords = Subwords.load(folder)
    try:
        description |= restored({key: description[key] for key in SETTINGS})
        config = ModelConfig(**description["model"])
        outside = outside_targets(config, description["graph"])
        if untrusted := [target for target in outside if target not in trust]:
            flags = " ".join(f"--trust {shlex.quote(target)}" for target in outside)
            raise UserError(
                f"{folder} uses {' and '.join(untrusted)}, and loading it would run that code. If "
                f"you trust it, add {flags} (in Python, trust={outside!r})."
            )
        sizes = len(subwords.source), len(subwords.target)
        topology = Topology(description["graph"], subwords.source)

        def build(seed: int) -> Transformer:
            with rebuilding(config, seed):
                return Transformer(config, topology, *sizes).eval()

        network = build(description["seed"] or 0)
        is_guessed = config.targets and description["seed"] is None
        if is_guessed and (name := first_difference(network, build(1))):
            raise UserError(
                f"{name} was drawn from the seed of the run that trained {folder}. Open the model "
                f'in that run\'s folder, or add the seed to its {CONFIG}, as in "seed": 1.'
            )
        load_constants(network, read_constants(folder, description))
        weights = open_weights(folder, description)
        if config.targets:  # A user's layer may load its state in a way of its own.
            network.load_state_dict({name: weight[...] for name, weight in weights.items()})
        else:
            move_into(network, weights, as_stored)
        return TranslationModel(
            network,
            subwords,
            description["source_lang"],
            description["target_lang"],
            description["context"],
            DecodingConfig(**description["decoding"]),
            **{name: description[name] for name in (*FACTS, "overlap")},
            constants=constants_of(network) if config.targets else {},
        )
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise storage.DamagedError(
            f"{folder / CONFIG} does not describe the weights and subwords beside it. "
            "Copy the whole folder again."
        ) from error


def outside_targets(config: ModelConfig, graph: Mapping[str, Any]) -> list[str]:
    """The code from outside mtgraph that a model needs."""
    return list(dict.fromkeys([*outside_functions(graph), *config.targets]))


def open_part(path: Path, description: Mapping[str, Any], check: bool = True) -> Weights:
    """One tensor file of the model or checkpoint that has this description."""
    return migrations.tensors(open_tensors(path, check), description)


def open_weights(
    folder: Path, description: Mapping[str, Any] | None = None, check: bool = True
) -> Weights:
    """Those of a plain network: with the frozen ones, and with LoRA's adapters merged in."""
    description = description or read_description(folder)
    weights = open_unmerged(folder, description, check)
    part = description.get("partial")
    return merge_adapters(weights, part["lora_scale"]) if part else weights


def open_unmerged(folder: Path, description: Mapping[str, Any], check: bool = True) -> Weights:
    own = open_part(folder / WEIGHTS, description, check)
    return {**open_frozen(folder, description, check), **own}


def open_frozen(checkpoint: Path, description: Mapping[str, Any], check: bool = True) -> Weights:
    """The weights that a checkpoint leaves out, since its run did not train them."""
    if not (part := description.get("partial")):
        return {}
    path = checkpoint.resolve().parent.parent / FROZEN
    if not path.is_file() or stored_checksum(path) != part["frozen"]:
        raise storage.DamagedError(
            f"{checkpoint} holds only the weights that its run trained, and needs that run's "
            f"{FROZEN} at {path}. To move a model alone, take the run's model/ folder."
        )
    return open_part(path, description, check)


def read_constants(folder: Path, description: Mapping[str, Any]) -> dict[str, Tensor]:
    return read_tensors(folder / CONSTANTS) if description.get("has_constants") else {}


def average_weights(folders: Sequence[Path], check: bool = True) -> Weights:
    first, *others = (open_weights(folder, None, check) for folder in folders)
    for folder, weights in zip(folders[1:], others, strict=True):
        if {k: w.shape for k, w in weights.items()} != {k: w.shape for k, w in first.items()}:
            raise UserError(f"{folder} and {folders[0]} hold different models. Remove one.")

    def mean(name: str, rows: Rows) -> Tensor:
        total = first[name][rows].to(torch.float64, copy=True)
        for weights in others:
            total += weights[name][rows]
        return (total / len(folders)).to(first[name].dtype)

    means = {name: LazyTensor(w.shape, w.dtype, partial(mean, name)) for name, w in first.items()}
    return means if others else first
