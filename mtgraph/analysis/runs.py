"""Reads run folders, finished or not."""

import fcntl
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.run import dotted
from mtgraph.errors import UserError
from mtgraph.model import folder as stored

if TYPE_CHECKING:
    from mtgraph.evaluation.test_sets import TestSet
    from mtgraph.model.stored import TranslationModel


class ScoredSet(NamedTuple):
    """What a run's test score was measured on. Runs are comparable only if all of it is equal."""

    sources: tuple[str, ...]
    references: tuple[tuple[str, ...], ...]
    signature: str


@dataclass(frozen=True)
class Run:
    """A run folder's contents.

    settings: by dotted key. status: finished, running, failed or stopped.
    hits: for each contrastive set that it was scored on, which items it got right.
    """

    folder: Path
    settings: dict[str, Any]
    status: str
    results: dict[str, Any]
    hits: dict[str, list[bool]] = field(default_factory=dict)

    @cached_property
    def test_set(self) -> ScoredSet | None:
        if not self.results.get("test"):
            return None
        signature = self.results["test"]["signature"]
        count = int(re.findall(r"nrefs:(\d+)", signature)[0])
        names = [f"{stored.TEST_REFERENCES}{n if n > 1 else ''}" for n in range(1, count + 1)]
        references = tuple(map(self._test_lines, names))
        return ScoredSet(self._test_lines(stored.TEST_SOURCES), references, signature)

    @cached_property
    def hypotheses(self) -> tuple[str, ...]:
        return self._test_lines(stored.TEST_HYPOTHESES)

    def curve(self, split: str, key: str) -> list[tuple[int, float]]:
        path = self.folder / stored.METRICS
        points = []
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            with suppress(ValueError):  # A live or killed run may have half a line.
                row = json.loads(line)
                if row["split"] == split and row.get(key) is not None:
                    points.append((row["step"], row[key]))
        return points

    def _test_lines(self, name: str) -> tuple[str, ...]:
        path = self.folder / name
        lines = path.read_bytes().decode(errors="replace").split("\n") if path.is_file() else []
        if len(lines) - 1 != self.results["test"]["sentences"]:
            raise UserError(
                f"{path} is missing or was changed. Delete {stored.RESULTS} beside it, and repeat "
                "the run's command to write both again."
            )
        return tuple(lines[:-1])


def find_runs(paths: list[Path]) -> list[Run]:
    """The runs that these folders are or hold, each once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = _run_folders(path) if path.is_dir() else []
        if not found:
            raise UserError(f"{path} holds no run. Name a run folder or a sweep's folder.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    return [read_run(folder) for folder in folders.values()]


def read_run(folder: Path) -> Run:
    path, results = folder / stored.RUN_CONFIG, {}
    try:
        settings = dotted(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, AttributeError):
        raise UserError(f"{path} is damaged. Restore it, or leave this run out.") from None
    if (folder / stored.RESULTS).is_file():
        status = "finished"
        results = storage.read_json(folder / stored.RESULTS, stored.FORMAT_VERSION)
    elif _is_locked(folder / stored.LOCK):
        status = "running"
    else:
        status = "failed" if (folder / stored.ERROR).is_file() else "stopped"
    return Run(folder, settings, status, results)


def read_dev_set(path: Path, model: "TranslationModel") -> "TestSet":
    """The dev set of a run, or of the run that a model or checkpoint lies in, from its cache."""
    # Here, as a table of runs needs neither torch nor the readers.
    from mtgraph.data.prepare import prepare
    from mtgraph.evaluation.test_sets import TestSet

    folder = stored.find_model(path).resolve()
    run = folder.parents[1] if folder.parent.name == "checkpoints" else folder.parent
    try:
        config = yaml.safe_load((run / stored.RUN_CONFIG).read_bytes())
        dataset, cache_dir = DatasetConfig(**config["dataset"]), Path(config["cache_dir"])
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
        raise UserError(
            f"{path} has no run's {stored.RUN_CONFIG} to name a dev set. Give --source and "
            "--reference."
        ) from None
    subwords = model.subwords if config.get("init_from") else None
    dev = prepare(dataset, cache_dir, subwords, model.network.topology.reads_annotations).dev
    starts = dev.document_starts.tolist() if dev.has_documents else None
    return TestSet(dev.source_text(), dev.reference_texts(), [], starts)


def _run_folders(path: Path, depth: int = 3) -> list[Path]:
    if (path / "checkpoints").is_dir() or any(
        (path / name).is_file() for name in (stored.RESULTS, stored.METRICS, stored.ERROR)
    ):
        return [path]
    children = [c for c in path.iterdir() if depth and c.is_dir() and not c.name.startswith(".")]
    children.sort(key=lambda child: child.name.zfill(8))
    return [folder for child in children for folder in _run_folders(child, depth - 1)]


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
