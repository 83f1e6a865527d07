"""Checkpoints: a model folder, plus the rest of the training state."""

import logging
import shutil
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from mtgraph import storage
from mtgraph.config.training import TrainerConfig
from mtgraph.model.folder import FORMAT_VERSION, TRAINING_RECORD, list_checkpoints
from mtgraph.model.stored import TranslationModel, read_weights, save_model
from mtgraph.training.state import State

log = logging.getLogger(__name__)
TENSORS = "training.safetensors"


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def save(run_dir: Path, state: State, saved: TranslationModel, identity: dict[str, Any]) -> None:
    with storage.atomic_folder(folder_of(run_dir, state.progress.step)) as folder:
        save_model(folder, saved)
        tensors = {name: tensor.cpu() for name, tensor in state.private_tensors().items()}
        (folder / TENSORS).write_bytes(safetensors.torch.save(tensors))
        record = {
            "progress": asdict(state.progress),
            "stability": asdict(state.stability),
            "identity": identity,
            "sizes": {file.name: file.stat().st_size for file in sorted(folder.iterdir())},
        }
        storage.write_json(folder / TRAINING_RECORD, record, FORMAT_VERSION)


def read_record(folder: Path) -> dict[str, Any]:
    """Raises DamagedError unless every file of the checkpoint is whole."""
    record = storage.read_json(folder / TRAINING_RECORD, FORMAT_VERSION)
    for name, size in record["sizes"].items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != size:
            raise storage.DamagedError(f"{file} is missing or cut short.")
    for name in [name for name in record["sizes"] if name.endswith(".safetensors")]:
        try:
            safetensors.safe_open(folder / name, "pt")
        except safetensors.SafetensorError as error:
            raise storage.DamagedError(f"{folder / name} is damaged.") from error
    return record


def is_whole(folder: Path) -> bool:
    try:
        read_record(folder)
    except storage.DamagedError as error:
        log.warning("Skipping the damaged checkpoint %s: %s", folder.name, error)
        return False
    return True


def latest(run_dir: Path) -> Path | None:
    """The newest whole checkpoint. Damaged ones after it are renamed, never deleted."""
    for folder in reversed(list_checkpoints(run_dir)):
        if is_whole(folder):
            return folder
        folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:4]}"))
    return None


def load_tensors(folder: Path, state: State) -> None:
    state.published.load_state_dict(read_weights(folder))
    stored = safetensors.torch.load_file(folder / TENSORS)
    for name, tensor in state.private_tensors().items():
        tensor.copy_(stored[name])


def prune(run_dir: Path, config: TrainerConfig, best_step: int | None) -> None:
    """Keep the best, the last scheduled ones, and the last two of any kind."""
    count = config.keep_last or max(2, config.average_last)
    folders = list_checkpoints(run_dir)
    kept = {*_scheduled(folders, config)[-count:], *folders[-min(2, count) :]}
    for folder in folders:
        if folder not in kept and step_of(folder) != best_step:
            # Renamed first, so that a kill leaves no half of a checkpoint.
            shutil.rmtree(
                folder.rename(folder.with_name(f".{folder.name}{storage.PARTIAL_SUFFIX}"))
            )


def to_average(run_dir: Path, config: TrainerConfig) -> list[Path]:
    """The last checkpoint and the scheduled ones before it.

    Those saved by the clock, on a signal or as the best are left out, or the final model would
    depend on when the run was interrupted.
    """
    *earlier, last = list_checkpoints(run_dir)
    count = min(config.average_last, config.keep_last or config.average_last)
    return [folder for folder in [*_scheduled(earlier, config), last][-count:] if is_whole(folder)]


def _scheduled(folders: list[Path], config: TrainerConfig) -> list[Path]:
    return [folder for folder in folders if step_of(folder) % config.save_every == 0]
