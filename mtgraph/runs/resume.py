"""What must stay the same when a run is continued, or when a new one starts from its model."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from mtgraph.config.model import ModelConfig
from mtgraph.config.run import RunConfig
from mtgraph.data.prepare import PreparedData
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology
from mtgraph.model.transformer import Transformer

log = logging.getLogger(__name__)
TRAINER_KEYS = (
    *("batch_tokens", "label_smoothing", "clip_norm", "clip_percentile"),
    *("ema", "r_drop", "subword_sampling"),
)
FINGERPRINT, FILES = "dataset.fingerprint", "dataset.files"


def identity_of(config: RunConfig, data: PreparedData) -> dict[str, Any]:
    """The settings that define the trained weights, by their dotted keys."""
    settings = asdict(config) | {"graph": Topology(config.graph).config}
    identity = {
        f"{section}.{key}": value
        for section in ("dataset", "model", "graph", "optimizer")
        for key, value in settings[section].items()
    }
    del identity["optimizer.decay_steps"]  # It moves with the limits.
    identity |= {f"trainer.{key}": settings["trainer"][key] for key in TRAINER_KEYS}
    identity |= {"seed": config.seed, "init_from": config.init_from}
    identity |= {FINGERPRINT: data.fingerprint, FILES: list(data.checksums.values())}
    return json.loads(json.dumps(identity))


def has_same_sources(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether the same files were prepared with the same settings, whatever came of it."""
    keys = {key for key in stored if key.startswith("dataset.")} - {FINGERPRINT, "dataset.path"}
    return all(stored[key] == wanted.get(key) for key in keys)


def check_resumable(run_dir: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    # A key that only one side knows comes from another version, except among a graph's arguments.
    keys = [k for k in stored | wanted if (k in stored and k in wanted) or k.startswith("graph.")]
    changed = [key for key in keys if stored.get(key) != wanted.get(key)]
    if FINGERPRINT in changed:
        named = [key for key in changed if key.startswith("dataset.") and key != FINGERPRINT]
        changed = [key for key in changed if key != FINGERPRINT or not named]
    else:  # The same data, wherever it lies now.
        changed = [k for k in changed if not k.startswith("dataset.") or k == "dataset.context"]
    if changed:
        raise UserError(
            f"{run_dir} holds a run with other settings:\n{_differences(changed, stored, wanted)}\n"
            "Restore them to continue it, or choose another run_dir. With init_from, a new run "
            "can start from its weights."
        )


def check_initial_model(config: RunConfig, initial: dict[str, Any]) -> None:
    """Dropout, the graph and the context may change; the shape and the languages may not."""

    def fixed(model: ModelConfig, languages: dict[str, Any]) -> dict[str, Any]:
        shape = {f"model.{k}": v for k, v in asdict(model).items() if not k.endswith("dropout")}
        return shape | {f"dataset.{k}": languages[k] for k in ("source_lang", "target_lang")}

    stored = fixed(ModelConfig(**initial["model"]), initial)
    wanted = fixed(config.model, asdict(config.dataset))
    if changed := [key for key in stored if stored[key] != wanted[key]]:
        raise UserError(
            f"init_from={config.init_from} is another kind of model:\n"
            f"{_differences(changed, stored, wanted)}\nSet these keys as they were."
        )


def copy_initial_weights(weights: dict[str, Tensor], graph: str, network: Transformer) -> None:
    own = network.state_dict()
    # A table of the same size still means other edges in another kind of graph.
    same_kind = graph == network.topology.target
    fresh = [
        name
        for name in own
        if name.endswith(".relative")
        and not (same_kind and name in weights and weights[name].shape == own[name].shape)
    ]
    if fresh:
        log.warning("The graph has other edge types, so %d tables start afresh.", len(fresh))
    network.load_state_dict({name: own[name] if name in fresh else weights[name] for name in own})


def _differences(keys: list[str], stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    return "\n".join(
        "  the dataset's files hold other text"
        if key in (FINGERPRINT, FILES)
        else f"  {key} was {stored.get(key)}, and is now {wanted.get(key)}"
        for key in keys
    )
