"""Where things lie in run, checkpoint and model folders, and their text. This needs no torch."""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

import safetensors
import yaml

from mtgraph import migrations, storage
from mtgraph.errors import UserError
from mtgraph.storage import DamagedError

log = logging.getLogger(__name__)
FORMAT_VERSION = 3

# In a model folder, and so in a checkpoint.
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
# The arrays of a user's layers that are no weights, if there are any.
CONSTANTS = "constants.safetensors"
# In a checkpoint.
TRAINING_RECORD = "training.json"
# In a run folder.
# The weights that training leaves alone, which its checkpoints then need not repeat.
FROZEN = "frozen.safetensors"
RUN_CONFIG = "config.yaml"
PROVENANCE = "provenance.jsonl"
CODE = "code"  # A copy of the user's own, in a folder for each checksum.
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


def read_description(folder: Path) -> dict[str, Any]:
    """The config.json of a model or a checkpoint."""
    stored = storage.read_json(folder / CONFIG, FORMAT_VERSION)
    if not storage.is_intact(stored):
        log.warning(
            f"{folder / CONFIG} was changed after it was saved. If you did not edit it, it is "
            'damaged: restore it. If you did, delete its "crc32" entry.'
        )
    try:
        return migrations.description(stored, folder)
    except AttributeError:
        raise DamagedError(f"{folder / CONFIG} is damaged. Restore it from a copy.") from None


def read_config(run_dir: Path) -> dict[str, Any]:
    """As it is stored: `redaction.restored` fills in what came from the environment."""
    try:
        return migrations.config(yaml.safe_load((run_dir / RUN_CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise DamagedError(f"{run_dir / RUN_CONFIG} is missing or damaged. Restore it.") from None


def read_results(run_dir: Path) -> dict[str, Any]:
    return migrations.results(storage.read_json(run_dir / RESULTS, FORMAT_VERSION))


def shards_of(path: Path, metadata: dict[str, str]) -> list[Path]:
    """The files that hold the tensors of `path`, if its own metadata lists any."""
    return [path.with_name(name) for name in json.loads(metadata.get("shards", "[]"))]


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    try:
        metadata = safetensors.safe_open(folder / WEIGHTS, "numpy").metadata() or {}
        for path in shards_of(folder / WEIGHTS, metadata) or [folder / WEIGHTS]:
            file = safetensors.safe_open(path, "numpy")
            for name in file.keys():  # noqa: SIM118
                shape, earlier = file.get_slice(name).get_shape(), shapes.get(name)
                shapes[name] = [earlier[0] + shape[0], *shape[1:]] if earlier else shape
    except (safetensors.SafetensorError, FileNotFoundError, ValueError) as error:
        raise damaged_weights(folder) from error
    return shapes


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
