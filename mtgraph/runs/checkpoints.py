"""A run's checkpoints. Each is a model folder, plus the rest of the training state."""

import json
import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mtgraph import migrations, storage
from mtgraph.config.training import TrainerConfig
from mtgraph.model.folder import FORMAT_VERSION, TRAINING_RECORD, list_checkpoints

log = logging.getLogger(__name__)
TRAINING_TENSORS = "training.safetensors"


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


@contextmanager
def new(run_dir: Path, step: int, record: dict[str, Any], sums: dict[str, str]) -> Iterator[Path]:
    """Yield a folder to fill. It then gets `record` and its files' checksums, and appears.

    sums: those that are known by then.
    """
    with storage.atomic_folder(folder_of(run_dir, step)) as folder:
        yield folder
        others = [file for file in sorted(folder.iterdir()) if file.name not in sums]
        sums |= {file.name: storage.file_checksum(file) for file in others}
        content = record | {"checksums": sums}
        storage.write_json(folder / TRAINING_RECORD, content, FORMAT_VERSION, checked=True)


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / TRAINING_RECORD
    with suppress(FileNotFoundError, ValueError, AttributeError, KeyError, TypeError):
        # Before the format's version is read, which damage may have raised.
        if storage.is_intact(json.loads(path.read_bytes())):
            record = migrations.record(storage.read_json(path, FORMAT_VERSION), folder)
            if migrations.file_checks(record)[0]:
                return record
    raise storage.DamagedError(f"{path} is missing or damaged.")


def newest_record(run_dir: Path) -> dict[str, Any] | None:
    """None if the run has not begun."""
    for folder in reversed(list_checkpoints(run_dir)):
        with suppress(storage.DamagedError):
            return read_record(folder)
    return None


def is_whole(folder: Path) -> bool:
    try:
        _verify(folder)
    except storage.DamagedError as error:
        log.warning("Skipping the damaged checkpoint %s: %s", folder.name, error)
        return False
    return True


def latest(run_dir: Path) -> Path | None:
    """The newest whole checkpoint."""
    return next(filter(is_whole, reversed(list_checkpoints(run_dir))), None)


def set_aside_after(run_dir: Path, whole: Path | None) -> None:
    """Rename the damaged checkpoints that follow `whole`. They are never deleted."""
    for folder in list_checkpoints(run_dir):
        if whole is None or step_of(folder) > step_of(whole):
            folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:4]}"))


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


def steps_to_average(run_dir: Path, config: TrainerConfig) -> list[int]:
    """The last checkpoint and the scheduled ones before it.

    Those saved by the clock, on a signal or as the best are left out, or the final model would
    depend on when the run was interrupted.
    """
    *earlier, last = list_checkpoints(run_dir)
    count = min(config.average_last, config.keep_last or config.average_last)
    chosen = [*_scheduled(earlier, config), last][-count:]
    return [step_of(folder) for folder in chosen if len(chosen) == 1 or is_whole(folder)]


def _scheduled(folders: list[Path], config: TrainerConfig) -> list[Path]:
    return [f for f in folders if step_of(f) > 0 and step_of(f) % config.save_every == 0]


def _verify(folder: Path) -> None:
    expected, measure = migrations.file_checks(read_record(folder))
    for name in expected:
        if not (folder / name).is_file():
            raise storage.DamagedError(f"{folder / name} is missing.")
        if measure(folder / name) != expected[name]:
            raise storage.DamagedError(f"{folder / name} is cut short or was changed.")
