"""What the defaults and the named recipes once were. A run keeps what it began with."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from mtgraph.cli.hydra.overrides import key_of
from mtgraph.config.run import dotted
from mtgraph.model.folder import CONFIG, RUN_CONFIG, list_checkpoints

log = logging.getLogger(__name__)
_BPT = {"model.activation_dropout": 0.0, "trainer.clip_norm": 2.0}
_VASWANI = {"trainer.micro_batch_tokens": 4096}
FORMER_VALUES: dict[str, dict[str, Any]] = {
    "bpt_wmt14": _BPT,
    "bpt_iwslt15": _BPT | {"model.tie": "target"},
    "bpt_multi30k": _BPT
    | {"model.tie": "all", "dataset.joint_vocab": True}
    | {"optimizer.weight_decay": 5e-5, "optimizer.l2": 0.0},
    "iwslt14": {"model.tie": "all", "trainer.clip_norm": 2.0}
    | {"optimizer.weight_decay": 0.0, "optimizer.epsilon": 1e-9},
    "vaswani_base": _VASWANI,
    "vaswani_big": _VASWANI,
}


def keep_former_values(composed: DictConfig, hydra_config: Any, run_dir: Path) -> None:
    """Write into `composed` the former values that this run has trained with, unless typed."""
    name = hydra_config.runtime.choices.get("experiment")
    if composed.model.spans == "auto":
        own = _stored_model(run_dir)
        jobs = run_dir.parent.glob("[0-9]*") if hydra_config.mode == RunMode.MULTIRUN else []
        # The first release had only learned spans, and did not name them. The new jobs of a sweep
        # that it began get them too, so that they can be compared with the old ones.
        if own or any(model and "spans" not in model for model in map(_stored_model, jobs)):
            composed.model.spans = own.get("spans", "learned")
    if name not in FORMER_VALUES or not list_checkpoints(run_dir):
        return
    try:
        stored = dotted(yaml.safe_load((run_dir / RUN_CONFIG).read_text("utf-8")))
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        return  # The checks on a resume then name each key that differs.
    typed = set(map(key_of, hydra_config.overrides.task))
    former = {key: value for key, value in FORMER_VALUES[name].items() if key not in typed}
    kept = {key: value for key, value in former.items() if stored.get(key, value) == value}
    for key, value in kept.items():
        OmegaConf.update(composed, key, value)
    if kept:
        shown = " ".join(f"{key}={value}" for key, value in kept.items())
        log.info(f"This run began with an earlier experiment={name}, and keeps {shown}")


def _stored_model(run_dir: Path) -> dict[str, Any]:
    """The `model` keys of the run's checkpoints. Empty if it has none."""
    for folder in list_checkpoints(run_dir):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return dict(json.loads((folder / CONFIG).read_bytes())["model"])
    return {}
