"""Reads run folders, finished or not."""

import fcntl
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import Direction, parse_direction
from mtgraph.config.run import dotted
from mtgraph.errors import UserError
from mtgraph.evaluation.test_sets import ScoredSet, TestSet
from mtgraph.metrics.tokenization import tokenizer_in
from mtgraph.model import folder as stored

if TYPE_CHECKING:
    from mtgraph.model.stored import TranslationModel


class Output(NamedTuple):
    """A system's translation of a test set, and the scores that its run stored for it."""

    lines: Sequence[str]
    stored: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Run:
    """A run folder's contents. A model or a file of translations has no settings and no results.

    settings: by dotted key. status: finished, running, failed or stopped.
    hits: for each contrastive set that it was scored on, which items it got right.
    named_as: the path that it was found under. label: the name that the user gave it.
    new_outputs: on other test sets than its own, in place of those.
    """

    folder: Path
    settings: dict[str, Any]
    status: str
    results: dict[str, Any]
    hits: dict[str, list[bool]] = field(default_factory=dict)
    named_as: str = ""
    label: str = ""
    new_outputs: dict[ScoredSet, Output] | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether it is a model or a file of translations, and no run."""
        return self.status == "finished" and not self.results

    @cached_property
    def outputs(self) -> dict[ScoredSet, Output]:
        if self.new_outputs is not None or not self.results.get("test"):
            return self.new_outputs or {}
        test, outputs = self.results["test"], []
        for direction, whole in test.get("directions", {"": test}).items():
            name, start = str(self.settings.get("dataset.name")), 0
            outputs.append(self._own(name, whole, 0, direction))
            for name, scores in whole.get("parts", {}).items():
                outputs.append(self._own(name, scores, start, direction))
                start += scores["sentences"]
        return dict(outputs)

    def curve(self, split: str, key: str) -> list[tuple[int, float]]:
        path = self.folder / stored.METRICS
        points = []
        for line in (
            path.read_bytes().splitlines() if not self.is_foreign and path.is_file() else []
        ):
            with suppress(ValueError):  # A live or killed run may have half a line.
                row = json.loads(line)
                if row["split"] == split and row.get(key) is not None:
                    points.append((row["step"], row[key]))
        return points

    def _own(
        self, name: str, scores: dict[str, Any], start: int, direction: str
    ) -> tuple[ScoredSet, Output]:
        """The lines of a direction's test files from `start` on, which have these scores."""
        count = int(re.findall(r"nrefs:(\d+)", scores["signature"])[0])
        files = [f"{stored.TEST_REFERENCES}{n if n > 1 else ''}" for n in range(1, count + 1)]
        sources, lines, *references = (
            self._test_lines(file, direction)[start : start + scores["sentences"]]
            for file in (stored.TEST_SOURCES, stored.TEST_HYPOTHESES, *files)
        )
        source_lang, target_lang = parse_direction(direction) or (
            str(self.settings.get(f"dataset.{side}_lang")) for side in ("source", "target")
        )
        all_starts = self.results.get("test_document_starts", {}).get(direction, [])
        starts = [line - start for line in all_starts if start <= line < start + len(sources)]
        test = ScoredSet(
            sources,
            tuple(references),
            tokenizer_in(scores["signature"]),
            name,
            (source_lang, target_lang),
            starts if 0 < len(starts) < len(sources) else None,
            parts=list(scores.get("parts", {})),
        )
        return test, Output(lines, scores)

    def _test_lines(self, name: str, direction: str) -> tuple[str, ...]:
        name, test = stored.test_file(name, direction), self.results["test"]
        path, count = self.folder / name, test.get("directions", {"": test})[direction]["sentences"]
        text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
        checksum = self.results.get("test_files", {}).get(name)  # Format 1 has none.
        is_changed = checksum not in (None, storage.text_checksum(text))
        if is_changed or text.count("\n") != count:
            raise UserError(
                f"{path} is missing or was changed. Delete {stored.RESULTS} beside it, and repeat "
                "the run's command to write both again."
            )
        return tuple(text.split("\n")[:-1])


def find_runs(paths: list[Path]) -> list[Run]:
    """The runs that these folders are or hold, each once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = run_folders(path) if path.is_dir() else []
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


def read_dev_set(path: Path, model: "TranslationModel") -> TestSet:
    """The dev set of a run, or of the run that a model or checkpoint lies in, from its cache."""
    from mtgraph.data.prepare import prepare  # Here, as a table of runs does not need it.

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
    direction = Direction(model.source_lang, model.target_lang)
    if dev.by_direction and direction not in dev.by_direction:
        raise UserError(f"{run} has no dev set for {direction}. Give --source and --reference.")
    dev = dev.by_direction.get(direction, dev)
    starts = dev.document_starts.tolist() if dev.has_documents else None
    return TestSet(dev.source_text(), dev.reference_texts(), [], starts)


def run_folders(path: Path, depth: int = 3) -> list[Path]:
    if (path / "checkpoints").is_dir() or any(
        (path / name).is_file() for name in (stored.RESULTS, stored.METRICS, stored.ERROR)
    ):
        return [path]
    children = [c for c in path.iterdir() if depth and c.is_dir() and not c.name.startswith(".")]
    children.sort(key=lambda child: child.name.zfill(8))
    return [folder for child in children for folder in run_folders(child, depth - 1)]


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
