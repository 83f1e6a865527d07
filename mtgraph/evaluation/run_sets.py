"""A run's own test and dev sets, with the documents that its plain test files do not show."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import parse_direction
from mtgraph.errors import UserError
from mtgraph.evaluation.test_sets import TestSet
from mtgraph.model import folder as stored

Results = dict[str, Any]


def run_of(path: Path) -> Path:
    """The folder of a run, given that or its model or one of its checkpoints."""
    folder = stored.find_model(path.expanduser()).resolve()
    return folder.parents[1] if folder.parent.name == "checkpoints" else folder.parent


def test_scores(results: Results) -> dict[str, dict[str, Any]]:
    """By direction. A run of one direction has them under ""."""
    return test.get("directions", {"": test}) if (test := results.get("test")) else {}


def read_own_set(run: Path, results: Results, direction: str) -> TestSet:
    def references(scores: dict[str, Any]) -> int:
        return int(re.findall(r"nrefs:(\d+)", scores["signature"])[0])

    whole = test_scores(results)[direction]
    numbers = ["", *range(2, references(whole) + 1)]
    sources, *streams = (
        read_test_file(run, results, name, direction)
        for name in (stored.TEST_SOURCES, *(f"{stored.TEST_REFERENCES}{n}" for n in numbers))
    )
    starts = results.get("test_document_starts", {}).get(direction)
    test, first = TestSet(sources, streams, [], starts), 0
    for name, scores in whole.get("parts", {}).items():
        own = slice(first, first := first + scores["sentences"])
        within = [line - own.start for line in starts or [] if own.start <= line < own.stop]
        test.parts[name] = TestSet(
            sources[own],
            [stream[own] for stream in streams[: references(scores)]],
            [],
            within if 0 < len(within) < scores["sentences"] else None,
        )
    return test


def read_test_file(run: Path, results: Results, name: str, direction: str) -> list[str]:
    path = run / stored.test_file(name, direction)
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    checksum = results.get("test_files", {}).get(path.name)  # Format 1 has none.
    is_changed = checksum not in (None, storage.text_checksum(text))
    if is_changed or text.count("\n") != test_scores(results)[direction]["sentences"]:
        raise UserError(
            f"{path} is missing or was changed. Delete {stored.RESULTS} beside it, and repeat "
            "the run's command to write both again."
        )
    return text.split("\n")[:-1]


def find_test_source(
    lines: Callable[[], Iterable[str]], count: int, runs: Sequence[Path]
) -> Iterable[tuple[Path, Results, str]]:
    """Each run and direction whose test.src has these `count` lines."""
    for run in dict.fromkeys(runs):
        with suppress(UserError):  # It is no run, or an unfinished one.
            results = storage.read_json(run / stored.RESULTS, stored.FORMAT_VERSION)
            for direction, scores in test_scores(results).items():
                name = stored.test_file(stored.TEST_SOURCES, direction)
                if scores["sentences"] == count and results.get("test_files", {}).get(name) == (
                    storage.text_checksum("".join(f"{line}\n" for line in lines()))
                ):
                    yield run, results, direction


def own_documents(
    run: Path, results: Results, direction: str, may_read_corpus: bool
) -> list[int] | None:
    """Where the documents of a run's test set start. If it did not record them, its corpus does."""
    starts = results.get("test_document_starts", {}).get(direction)
    if starts or not may_read_corpus or "document_bleu" not in test_scores(results)[direction]:
        return starts
    return read_prepared_test(run, results, direction).document_starts


def read_prepared_test(
    run: Path, results: Results, direction: str, annotated: bool = False
) -> TestSet:
    test = read_prepared(run, "test", direction, annotated)
    if test.sources != read_test_file(run, results, stored.TEST_SOURCES, direction):
        raise UserError(
            f"The test set of {run} needs documents or annotations from its corpus, which has "
            "changed. Give the original files as --source and --reference."
        )
    return test


def read_prepared(run: Path, split: str, direction: str, annotated: bool) -> TestSet:
    """A run's dev or test set from its cache, or else from its corpus."""
    from mtgraph.data.prepare import prepare  # Here, as few commands need these.
    from mtgraph.tokenizers.subwords import Subwords

    remedy = "Give --source and --reference."
    try:
        config = yaml.safe_load((run / stored.RUN_CONFIG).read_bytes())
        dataset, cache_dir = DatasetConfig(**config["dataset"]), Path(config["cache_dir"])
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
        raise UserError(
            f"{run} has no run's {stored.RUN_CONFIG} to name a {split} set. {remedy}"
        ) from None
    subwords = Subwords.load(stored.find_model(run)) if config.get("init_from") else None
    own = getattr(prepare(dataset, cache_dir, subwords, annotated), split)
    if own and own.by_direction:
        own = own.by_direction.get(parse_direction(direction))
    if not own:
        raise UserError(f"{run} has no {split} set for {direction or 'its languages'}. {remedy}")
    starts = own.document_starts.tolist() if own.has_documents else None
    return TestSet(own.source_text(), own.reference_texts(), [], starts)
