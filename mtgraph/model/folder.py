"""Where things lie in run, checkpoint and model folders. This needs no torch."""

import re
import shlex
from pathlib import Path

from mtgraph.errors import UserError
from mtgraph.storage import DamagedError

FORMAT_VERSION = 2

# In a model folder, and so in a checkpoint.
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
# In a checkpoint.
TRAINING_RECORD = "training.json"
# In a run folder.
# The weights that training leaves alone, which its checkpoints then need not repeat.
FROZEN = "frozen.safetensors"
RUN_CONFIG = "config.yaml"
PROVENANCE = "provenance.jsonl"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
TEST_SOURCES, TEST_REFERENCES, TEST_HYPOTHESES = "test.src", "test.ref", "test.hyp"
ERROR = "error.txt"
LOCK = ".lock"


def test_file(name: str, direction: str) -> str:
    """In a run of several directions, test.hyp is test.en-de.hyp."""
    return name.replace(".", f".{direction}.") if direction else name


def find_model(path: Path, wanted: str = "model") -> Path:
    """The model folder that `path` is or holds: a run's model/, or else its latest checkpoint."""
    if path.name == WEIGHTS:
        path = path.parent
    for folder in [path, path / "model", *reversed(list_checkpoints(path))]:
        if (folder / WEIGHTS).is_file() or (folder / CONFIG).is_file():
            _refuse_hugging_face(folder)
            return folder
    problem = f"holds no {wanted}" if path.exists() else "does not exist"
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


def _refuse_hugging_face(folder: Path) -> None:
    """Their folders have a config.json and a model.safetensors too."""
    text = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    if b'"model_type"' in text and b'"format_version"' not in text:
        name = shlex.quote(str(folder))
        raise UserError(
            f"{folder} is a Hugging Face model. Import it first, as in `mtgraph import {name} -o "
            f"imported --source-lang en --target-lang de`, or fine-tune it by init_from=hf:{name}."
        )
