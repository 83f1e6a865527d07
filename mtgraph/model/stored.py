"""The model folder: all that translation needs, in safetensors, JSON and sentencepiece files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mtgraph import __version__, storage
from mtgraph.config.model import DecodingConfig, ModelConfig
from mtgraph.errors import UserError
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.model.folder import CONFIG, FORMAT_VERSION, WEIGHTS, damaged_weights, find_model
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.subwords import Subwords


@dataclass
class TranslationModel:
    """A Transformer with all else that translation needs: tokenizers, languages and search.

    sentence_tokens: a longer source line is translated sentence by sentence; None if not known.
    origin: the pretrained model that it was imported from, with its name and revision.
    reads_letterless: whether many training sources had no letters, as in a task on numbers.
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


def save_model(
    folder: Path, saved: TranslationModel, weights: Mapping[str, Tensor] | None = None
) -> None:
    """Fill `folder`, with `weights` in place of the network's own if they are given."""
    weights = saved.network.state_dict() if weights is None else weights
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    # Not `save_file`, which hides a full disk in its own error and makes the file private.
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors))
    saved.subwords.save(folder)
    description = {
        "mtgraph": __version__,
        "source_lang": saved.source_lang,
        "target_lang": saved.target_lang,
        "context": saved.context,
        "model": asdict(saved.network.config),
        "graph": saved.network.topology.config,
        "decoding": asdict(saved.decoding),
        "sentence_tokens": saved.sentence_tokens,
        "origin": saved.origin,
        "reads_letterless": saved.reads_letterless,
    }
    storage.write_json(folder / CONFIG, description, FORMAT_VERSION)


def load_model(path: Path | str, trust: Collection[str] = ()) -> TranslationModel:
    """Open a run folder, a checkpoint or a model folder, on the CPU and in eval mode.

    A graph from outside mtgraph is imported only if `trust` names it.
    """
    folder = find_model(Path(path))
    description = storage.read_json(folder / CONFIG, FORMAT_VERSION)
    subwords = Subwords.load(folder)
    try:
        target = description["graph"]["_target_"]
        if target not in BUILT_IN.values() and target not in trust:
            raise UserError(
                f"{folder} uses the graph {target}, and loading it would run that code. If you "
                f"trust it, add --trust {target} (in Python, trust=[{target!r}])."
            )
        config, topology = ModelConfig(**description["model"]), Topology(description["graph"])
        saved = TranslationModel(
            Transformer(config, topology, len(subwords.source), len(subwords.target)).eval(),
            subwords,
            description["source_lang"],
            description["target_lang"],
            description["context"],
            DecodingConfig(**description["decoding"]),
            description.get("sentence_tokens"),
            description.get("origin"),
            description.get("reads_letterless", False),
        )
        saved.network.load_state_dict(read_weights(folder))
    except (KeyError, TypeError, RuntimeError) as error:
        raise storage.DamagedError(
            f"{folder / CONFIG} does not describe the weights and subwords beside it. "
            "Copy the whole folder again."
        ) from error
    return saved


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(folder / WEIGHTS)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise damaged_weights(folder) from error


def average_weights(folders: Sequence[Path]) -> dict[str, Tensor]:
    sums = {name: tensor.double() for name, tensor in read_weights(folders[0]).items()}
    shapes = {name: tensor.shape for name, tensor in sums.items()}
    for folder in folders[1:]:
        weights = read_weights(folder)
        if {name: tensor.shape for name, tensor in weights.items()} != shapes:
            raise UserError(f"{folder} and {folders[0]} hold different models. Remove one.")
        for name, tensor in weights.items():
            sums[name] += tensor
    return {name: (total / len(folders)).to(torch.float32) for name, total in sums.items()}
