"""Where a run goes on from, and what must stay the same for that."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.checks import Role
from mtgraph.config.run import HUB_PREFIX, RunConfig, dotted, role_of
from mtgraph.data.prepare import PreparedData
from mtgraph.errors import UserError
from mtgraph.model.folder import CODE, RESULTS, list_checkpoints
from mtgraph.redaction import redacted
from mtgraph.runs import checkpoints
from mtgraph.runs.folder import last_start

log = logging.getLogger(__name__)
FINGERPRINT, FILES = "dataset.fingerprint", "dataset.files"
WINDOW_KEYS = ("dataset.context", "dataset.overlap")
VOCABULARY_SOURCE = "dataset.vocab_from"
VOCABULARY_KEYS = ("dataset.vocab_size", "dataset.joint_vocab", "dataset.vocab_sample")


def find_checkpoint(run_dir: Path) -> Path | None:
    """The checkpoint to go on from, or None for a new run."""
    folder = checkpoints.latest(run_dir)
    if folder is None and any((run_dir / name).exists() for name in ("model", RESULTS)):
        raise UserError(
            f"{run_dir} holds a model but no whole checkpoint to go on from, and a new run would "
            "replace it. Set another run_dir, perhaps with init_from this one."
        )
    if folder is None and list_checkpoints(run_dir):
        log.warning("No whole checkpoint is left, so training starts again.")
    return folder


def identity_of(config: RunConfig, data: PreparedData) -> dict[str, Any]:
    """The settings that define the trained weights, by their dotted keys."""
    content = {FINGERPRINT: data.fingerprint, FILES: list(data.checksums.values())}
    return _weight_settings(json.loads(json.dumps(dotted(asdict(config))))) | content


def hidden_settings(config: RunConfig) -> dict[str, str]:
    """Those that config.yaml does not show in full, as texts that tell two runs apart."""
    settings = json.loads(json.dumps(dotted(asdict(config))))
    shown = redacted(settings)
    return {key: text for key, text in _weight_settings(settings).items() if text != shown[key]}


def has_same_sources(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether the same files were prepared with the same settings, whatever came of it."""
    stored = _weight_settings(stored)
    keys = {key for key in stored if key.startswith("dataset.")} - {FINGERPRINT, "dataset.path"}
    return all(stored[key] == wanted.get(key) for key in keys)


def check_resumable(run_dir: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    stored = _weight_settings(stored)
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


def check_code(run_dir: Path, checksum: str, is_over: bool) -> None:
    """Results are never passed off as those of other code. Training may go on with it."""
    earlier = last_start(run_dir).get("code")
    if not earlier or earlier == checksum:
        return
    copy = run_dir / CODE / earlier
    if is_over and (run_dir / RESULTS).exists():
        raise UserError(
            f"{run_dir} is finished, and your code has changed since. Set another run_dir to train "
            f"with the new code. The run's own is in {copy}."
        )
    log.warning(
        f"Your code has changed since this run was stopped, and the run goes on with the new code. "
        f"The earlier code is in {copy}."
    )


def _weight_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Redacted. A few bits of a digest still tell a hidden value from another, and no more.

    The dataset's need none: the files count, and not where or with which token they were got.
    """
    public = redacted({key: v for key, v in settings.items() if role_of(key) is Role.WEIGHTS})
    for key, value in public.items():
        if value != settings[key] and (key == VOCABULARY_SOURCE or not key.startswith("dataset.")):
            digest = hashlib.sha256(str(settings[key]).encode()).hexdigest()
            public[key] = f"{value} (#{digest[:4]})"
    return public
