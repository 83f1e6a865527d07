"""The model folder: all that translation needs, in safetensors, JSON and sentencepiece files."""

import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtgraph import __version__, storage
from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.errors import UserError
from mtgraph.graphs.parts import outside_functions
from mtgraph.graphs.topology import Topology
from mtgraph.model.folder import CONFIG, FORMAT_VERSION, FROZEN, WEIGHTS, find_model
from mtgraph.model.lora import merge_adapters
from mtgraph.model.tensor_files import checksum, read_tensors, write_tensors
from mtgraph.model.transformer import Transformer
from mtgraph.model.weights import uninitialized
from mtgraph.tokenizers.subwords import Subwords

log = logging.getLogger(__name__)
# Fields of a TranslationModel that format 1 lacks.
OPTIONAL_FACTS = ("sentence_tokens", "origin", "reads_letterless", "annotations", "parser", "pairs")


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

    def directed(self, source_lang: str, target_lang: str) -> "TranslationModel":
        """The same network, with the tags of these languages."""
        return replace(
            self,
            subwords=self.subwords.for_languages(source_lang, target_lang),
            source_lang=source_lang,
            target_lang=target_lang,
            is_directed=True,
        )


def save_model(
    folder: Path, model: TranslationModel, weights: Mapping[str, Tensor] | None = None
) -> None:
    """Fill `folder`, with `weights` in place of the network's own if they are given.

    Each file is replaced by one rename and checks itself. So a run may save into its model/ while
    others load it.
    """
    write_tensors(folder / WEIGHTS, model.network.state_dict() if weights is None else weights)
    save_description(folder, model)


def save_description(folder: Path, model: TranslationModel, **more: Any) -> None:
    """All but the weights."""
    model.subwords.save(folder)
    storage.write_json(folder / CONFIG, describe(model) | more, FORMAT_VERSION, checked=True)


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
        **{name: getattr(model, name) for name in OPTIONAL_FACTS},
    }


def load_model(path: Path | str, trust: Collection[str] = ()) -> TranslationModel:
    """Open a run folder, a checkpoint or a model folder, on the CPU and in eval mode.

    A graph or a layer from outside mtgraph is imported only if `trust` names it.
    """
    folder = find_model(Path(path))
    description = read_description(folder)
    subwords = Subwords.load(folder)
    try:
        config = ModelConfig(**description["model"])
        outside = outside_targets(config, description["graph"])
        if untrusted := [target for target in outside if target not in trust]:
            flags = " ".join(f"--trust {shlex.quote(target)}" for target in outside)
            raise UserError(
                f"{folder} uses {' and '.join(untrusted)}, and loading it would run that code. If "
                f"you trust it, add {flags} (in Python, trust={outside!r})."
            )
        sizes = len(subwords.source), len(subwords.target)
        topology, weights = Topology(description["graph"], subwords.source), read_weights(folder)
        with uninitialized():
            network = Transformer(config, topology, *sizes).eval()
        network.load_state_dict(weights)
        return TranslationModel(
            network,
            subwords,
            description["source_lang"],
            description["target_lang"],
            description["context"],
            DecodingConfig(**description["decoding"]),
            **optional_facts(description),
            overlap=description.get("overlap", 0.0),
        )
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise storage.DamagedError(
            f"{folder / CONFIG} does not describe the weights and subwords beside it. "
            "Copy the whole folder again."
        ) from error


def optional_facts(description: Mapping[str, Any]) -> dict[str, Any]:
    return {name: description[name] for name in OPTIONAL_FACTS if name in description}


def outside_targets(config: ModelConfig, graph: Mapping[str, Any]) -> list[str]:
    """The code from outside mtgraph that a model needs."""
    return list(dict.fromkeys([*outside_functions(graph), *config.targets]))


def read_description(folder: Path) -> dict[str, Any]:
    description = storage.read_json(folder / CONFIG, FORMAT_VERSION)
    if not storage.is_intact(description):
        log.warning(
            f"{folder / CONFIG} was changed after it was saved. If you did not edit it, it is "
            'damaged: restore it. If you did, delete its "crc32" entry.'
        )
    return description


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Those of a plain network: with the frozen ones, and with LoRA's adapters merged in."""
    weights = read_tensors(folder / WEIGHTS)
    if partial := storage.read_json(folder / CONFIG, FORMAT_VERSION).get("partial"):
        return merge_adapters(read_frozen_weights(folder) | weights, partial["lora_scale"])
    return weights


def read_frozen_weights(checkpoint: Path) -> dict[str, Tensor]:
    """The weights that a checkpoint leaves out, since its run did not train them."""
    partial = storage.read_json(checkpoint / CONFIG, FORMAT_VERSION).get("partial")
    if not partial:
        return {}
    path = checkpoint.resolve().parent.parent / FROZEN
    if not path.is_file() or checksum(frozen := read_tensors(path)) != partial["frozen"]:
        raise storage.DamagedError(
            f"{checkpoint} holds only the weights that its run trained, and needs that run's "
            f"{FROZEN} at {path}. To move a model alone, take the run's model/ folder."
        )
    return frozen


def average_weights(folders: Sequence[Path]) -> dict[str, Tensor]:
    first = read_weights(folders[0])
    if len(folders) == 1:
        return {name: tensor.clone() for name, tensor in first.items()}
    sums = {name: tensor.to(torch.float64, copy=True) for name, tensor in first.items()}
    shapes = {name: tensor.shape for name, tensor in sums.items()}
    for folder in folders[1:]:
        weights = read_weights(folder)
        if {name: tensor.shape for name, tensor in weights.items()} != shapes:
            raise UserError(f"{folder} and {folders[0]} hold different models. Remove one.")
        for name, tensor in weights.items():
            sums[name] += tensor
    return {name: (total / len(folders)).to(first[name].dtype) for name, total in sums.items()}
