"""Taking a run folder: one live run at a time, and nothing of anyone else's overwritten."""

import errno
import json
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from mtgraph import storage
from mtgraph.errors import UserError
from mtgraph.model import folder as files
from mtgraph.redaction import redact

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
    lock = filelock.FileLock(run_dir / files.LOCK)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except filelock.Timeout:
        raise UserError(
            f"Another live run is using {run_dir}. Stop it, or set another run_dir."
        ) from None
    starts = count_starts(run_dir)
    try:
        for folder in (run_dir, run_dir / "checkpoints", run_dir / "model"):
            storage.remove_partials(folder)
        yield
    except Exception as error:
        # A command that is refused before it starts is no failure of the run.
        if count_starts(run_dir) > starts or not isinstance(error, UserError):
            _write_error(run_dir, error)
        if not isinstance(error, OSError) or error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"Cannot write {error.filename or run_dir}: {error.strerror}. The earlier checkpoints "
            "are whole. Make room, and the same command goes on from the last of them."
        ) from error
    finally:
        if not count_starts(run_dir):
            with suppress(OSError):
                (run_dir / "checkpoints").rmdir()  # `compare` would take it for a run.
        lock.release()


def count_starts(run_dir: Path) -> int:
    path = run_dir / files.PROVENANCE
    return path.read_bytes().count(b"\n") if path.is_file() else 0


def last_start(run_dir: Path) -> dict[str, Any]:
    """Its line of the provenance. Without that file, the results still know the command."""
    with suppress(OSError, ValueError, IndexError, TypeError):
        return dict(json.loads((run_dir / files.PROVENANCE).read_bytes().splitlines()[-1]))
    with suppress(storage.DamagedError):
        return files.read_results(run_dir)
    return {}


def note_failure(run_dir: Path, error: Exception) -> None:
    """For the supervisor of a run whose rank 0 was killed before it could do so itself."""
    with suppress(OSError), filelock.FileLock(run_dir / files.LOCK, timeout=0):
        if not (run_dir / files.ERROR).exists():
            _write_error(run_dir, error)


def _write_error(run_dir: Path, error: Exception) -> None:
    """For `compare`, and for whoever looks into a sweep later."""
    text = f"{error}\n" if isinstance(error, UserError) else traceback.format_exc()
    with suppress(OSError):
        if not (run_dir / files.RESULTS).exists():
            storage.write_text(run_dir / files.ERROR, redact(text))


def _spare_foreign_files(run_dir: Path) -> None:
    if count_starts(run_dir) or files.list_checkpoints(run_dir):
        return
    tests = [files.TEST_SOURCES, files.TEST_REFERENCES, files.TEST_HYPOTHESES]
    tests += [path.name for name in tests for path in run_dir.glob(files.test_file(name, "*-*"))]
    for name in (files.RUN_CONFIG, files.METRICS, files.RESULTS, files.FROZEN, "model", *tests):
        if (run_dir / name).exists():
            raise UserError(f"A run would replace {run_dir / name}. Set another run_dir.")
