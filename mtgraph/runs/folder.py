"""Taking a run folder: one live run at a time, and nothing of anyone else's overwritten."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from mtgraph import storage
from mtgraph.errors import UserError
from mtgraph.model import folder as stored
from mtgraph.model.folder import list_checkpoints
from mtgraph.training import checkpoints

log = logging.getLogger(__name__)
# The processes of a run that was just killed may take a moment to go.
LOCK_SECONDS = 3
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def own(run_dir: Path) -> Iterator[None]:
    """Be the only run in the folder. The kernel frees the lock of a process that dies."""
    _spare_foreign_files(run_dir)
    try:
        (run_dir / "checkpoints").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {run_dir}: {error.strerror}. Set another run_dir.") from error
    lock = filelock.FileLock(run_dir / stored.LOCK)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except filelock.Timeout:
        raise UserError(
            f"Another live run is using {run_dir}. Stop it, or set another run_dir."
        ) from None
    try:
        storage.remove_partials(run_dir)
        storage.remove_partials(run_dir / "checkpoints")
        (run_dir / stored.ERROR).unlink(missing_ok=True)
        yield
    except Exception as error:
        stored.note_failure(run_dir, error)
        if not isinstance(error, OSError) or error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"Cannot write {error.filename or run_dir}: {error.strerror}. The earlier checkpoints "
            "are whole. Make room, and the same command goes on from the last of them."
        ) from error
    finally:
        lock.release()


def find_checkpoint(run_dir: Path) -> str | None:
    has_model = (run_dir / "model").exists() and not any((run_dir / "checkpoints").iterdir())
    is_finished = (run_dir / stored.RESULTS).exists()
    if has_model or (is_finished and not any(map(checkpoints.is_whole, list_checkpoints(run_dir)))):
        raise UserError(
            f"{run_dir} holds a model but no checkpoint to go on from, and a new run would "
            "replace it. Set another run_dir, perhaps with init_from this one."
        )
    had_checkpoints = bool(list_checkpoints(run_dir))
    folder = checkpoints.latest(run_dir)
    if had_checkpoints and folder is None:
        log.warning("No whole checkpoint is left, so training starts again.")
    return str(folder) if folder else None


def _spare_foreign_files(run_dir: Path) -> None:
    if (run_dir / stored.PROVENANCE).exists() or list_checkpoints(run_dir):
        return
    tests = stored.TEST_SOURCES, stored.TEST_REFERENCES, stored.TEST_HYPOTHESES
    for name in (stored.RUN_CONFIG, stored.METRICS, stored.RESULTS, "model", *tests):
        if (run_dir / name).exists():
            raise UserError(f"A run would replace {run_dir / name}. Set another run_dir.")
