"""Where a run goes on from, and what must stay the same for that."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.roles import Role
from mtgraph.config.run import HUB_PREFIX, RunConfig, dotted, role_of
from mtgraph.data.prepare import PreparedData
from mtgraph.errors import UserError
from mtgraph.model.folder import RESULTS, list_checkpoints
from mtgraph.runs import checkpoints

log = logging.getLogger(__name__)
FINGERPRINT, FILES = "dataset.fingerprint", "dataset.files"
WINDOW_KEYS = ("dataset.context", "dataset.overlap")
VOCABULARY_SOURCE = "dataset.vocab_from"
VOCABULARY_KEYS = ("dataset.vocab_size", "dataset.joint_vocab", "dataset.vocab_sample")


def find_checkpoint(run_dir: Path) -> Path | None:
    """The checkpoint to go on from, or None for a new run."""
    folder = checkpoints.latest(run_dir)
    has_only_model = (run_dir / "model").exists() and not any((run_dir / "checkpoints").iterdir())
    if folder is None and (has_only_model or (run_dir / RESULTS).exists()):
        raise UserError(
            f"{run_dir} holds a model but no checkpoint to go on from, and a new run would "
            "replace it. Set another run_dir, perhaps with init_from this one."
        )
    if folder is None and list_checkpoints(run_dir):
        log.warning("No whole checkpoint is left, so training starts again.")
    return folder


def stored_defaults(run_dir: Path) -> dict[str, Any] | None:
    """What init_from brought when the run began; None if it has not. Format 1 inherited nothing."""
    for folder in reversed(list_checkpoints(run_dir)):
        with suppress(storage.DamagedError):
            return checkpoints.read_record(folder).get("inherited", {})
    return None


def identity_of(config: RunConfig, data: PreparedData) -> dict[str, Any]:
    """The settings that define the trained weights, by their dotted keys."""
    content = {FINGERPRINT: data.fingerprint, FILES: list(data.checksums.values())}
    return _weight_settings(config) | content


def has_same_sources(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether the same files were prepared with the same settings, whatever came of it."""
    stored = _with_newer_keys(stored)
    keys = {key for key in stored if key.startswith("dataset.")} - {FINGERPRINT, "dataset.path"}
    return all(stored[key] == wanted.get(key) for key in keys)


def check_resumable(run_dir: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    stored = _with_newer_keys(stored)
    changed = [key for key in stored | wanted if stored.get(key) != wanted.get(key)]
    if FINGERPRINT in changed:
        named = [key for key in changed if key.startswith("dataset.") and key != FINGERPRINT]
        changed = [key for key in changed if key != FINGERPRINT or not named]
    else:  # The same data, wherever it lies now.
        used = [*WINDOW_KEYS, VOCABULARY_SOURCE]
        used += VOCABULARY_KEYS * bool(wanted.get("finetune.new_vocabulary"))
        changed = [key for key in changed if not key.startswith("dataset.") or key in used]
    # The folder in hf:FOLDER is made absolute only while it exists.
    name = str(wanted.get("init_from")).removeprefix(HUB_PREFIX)
    if stored["init_from"] == HUB_PREFIX + storage.absolute(name):
        changed = [key for key in changed if key != "init_from"]
    if changed:
        differences = "\n".join(
            "  the dataset's files hold other text or annotations"
            if key in (FINGERPRINT, FILES)
            else f"  {key} was {stored.get(key)}, and is now {wanted.get(key)}"
            for key in changed
        )
        raise UserError(
            f"{run_dir} holds a run with other settings:\n{differences}\nRestore them to continue "
            "it, or choose another run_dir. With init_from, a new run can start from its weights."
        )


def _with_newer_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """A key that came after the run began has the default that does what was done before."""
    newer = {k: v for k, v in _weight_settings(RunConfig()).items() if not k.startswith("graph.")}
    return newer | stored


def _weight_settings(config: RunConfig) -> dict[str, Any]:
    settings = json.loads(json.dumps(dotted(asdict(config))))
    return {key: value for key, value in settings.items() if role_of(key) is Role.WEIGHTS}
