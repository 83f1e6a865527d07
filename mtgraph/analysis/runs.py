"""Reads run folders, finished or not."""

import fcntl
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mtgraph.config.directions import parse_direction
from mtgraph.config.run import dotted
from mtgraph.errors import UserError
from mtgraph.evaluation import run_sets
from mtgraph.evaluation.test_sets import ScoredSet, TestSet
from mtgraph.metrics.tokenization import tokenizer_in
from mtgraph.model import folder as stored


class Output(NamedTuple):
    """A system's translation of a test set, and the scores that its run stored for it."""

    lines: Sequence[str]
    stored: Mapping[str, Any] = {}
    cxmi: float | None = None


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
        if self.new_outputs is not None:
            return self.new_outputs
        outputs = {}
        for direction, scores in run_sets.test_scores(self.results).items():
            test = run_sets.read_own_set(
                self.folder, self.results, direction, may_read_corpus=False
            )
            lines = run_sets.read_test_file(
                self.folder, self.results, stored.TEST_HYPOTHESES, direction
            )
            name, remaining = str(self.settings.get("dataset.name")), iter(lines)
            outputs[self._scored(name, test, scores, direction)] = Output(lines, scores)
            for name, part in test.parts.items():
                own = Output(list(islice(remaining, len(part.sources))), scores["parts"][name])
                outputs[self._scored(name, part, own.stored, direction)] = own
        return outputs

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

    def _scored(
        self, name: str, test: TestSet, scores: Mapping[str, Any], direction: str
    ) -> ScoredSet:
        source_lang, target_lang = parse_direction(direction) or (
            str(self.settings.get(f"dataset.{side}_lang")) for side in ("source", "target")
        )
        return ScoredSet(
            tuple(test.sources),
            tuple(map(tuple, test.references)),
            tokenizer_in(scores["signature"]),
            name,
            (source_lang, target_lang),
            test.document_starts,
            parts=list(test.parts),
        )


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
    settings = dotted(stored.read_config(folder)) if (folder / stored.RUN_CONFIG).is_file() else {}
    if results := run_sets.results_of(folder):
        status = "finished"
    elif _is_locked(folder / stored.LOCK):
        status = "running"
    else:
        status = "failed" if (folder / stored.ERROR).is_file() else "stopped"
    return Run(folder, settings, status, results)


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
