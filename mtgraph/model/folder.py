"""Where things lie in run, checkpoint and model folders. This needs no torch."""

import re
import traceback
from contextlib import suppress
from pathlib import Path

from mtgraph.errors import UserError
from mtgraph.storage import DamagedError, write_text

FORMAT_VERSION = 1

# In a model folder, and so in a checkpoint.
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
# In a checkpoint.
TRAINING_RECORD = "training.json"
# In a run folder.
RUN_CONFIG = "config.yaml"
PROVENANCE = "provenance.jsonl"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
TEST_SOURCES, TEST_REFERENCES, TEST_HYPOTHESES = "test.src", "test.ref", "test.hyp"
ERROR = "error.txt"
LOCK = ".lock"


def find_model(path: Path) -> Path:
    """The model folder that `path` is or holds: a run's model/, or else its latest checkpoint."""
    if path.name == WEIGHTS:
        path = path.parent
    for folder in [path, path / "model", *reversed(list_checkpoints(path))]:
        if (folder / WEIGHTS).is_file() or (folder / CONFIG).is_file():
            return folder
    problem = "holds no model" if path.exists() else "does not exist"
    raise UserError(f"{path} {problem}. Name a run folder, a checkpoint or a model folder.")


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = (run_dir / "checkpoints").glob("step-*")
    found = [folder for folder in folders if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(found, key=lambda folder: int(folder.name.removeprefix("step-")))


def damaged_weights(folder: Path) -> DamagedError:
    return DamagedError(
        f"{folder / WEIGHTS} is missing or cut short. Copy it again, or use another checkpoint."
    )


def note_failure(run_dir: Path, error: Exception) -> None:
    """For `compare`, and for whoever looks into a sweep later."""
    text = f"{error}\n" if isinstance(error, UserError) else traceback.format_exc()
    with suppress(OSError):
        if not (run_dir / RESULTS).exists():  # A refused command leaves a finished run as it is.
            write_text(run_dir / ERROR, text)
