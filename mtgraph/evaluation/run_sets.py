"""A run's own test and dev sets, with the documents that its plain test files do not show."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import parse_direction
from mtgraph.errors import UserError
from mtgraph.evaluation.test_sets import TestSet
from mtgraph.model import folder as stored
from mtgraph.redaction import restored

if TYPE_CHECKING:
    from mtgraph.data.prepare import PreparedData

Results = dict[str, Any]
REMEDY = "Give --source and --reference."


def run_of(path: Path) -> Path:
    """The folder of a run, given that or its model or one of its checkpoints."""
    folder = stored.find_model(path.expanduser()).resolve()
    return folder.parents[1] if folder.parent.name == "checkpoints" else folder.parent


def results_of(run: Path) -> Results:
    """Empty unless it is finished."""
    return stored.read_results(run) if (run / stored.RESULTS).is_file() else {}


def test_scores(results: Results) -> dict[str, dict[str, Any]]:
    """By direction. A run of one direction has them under ""."""
    return test.get("directions", {"": test}) if (test := results.get("test")) else {}


def read_own_set(run: Path, results: Results, direction: str, may_read_corpus: bool) -> TestSet:
    def references(scores: dict[str, Any]) -> int:
        return int(re.findall(r"nrefs:(\d+)", scores["signature"])[0])

    whole = test_scores(results)[direction]
    numbers = ["", *range(2, references(whole) + 1)]
    sources, *streams = (
        read_test_file(run, results, name, direction)
        for name in (stored.TEST_SOURCES, *(f"{stored.TEST_REFERENCES}{n}" for n in numbers))
    )
    starts = own_documents(run, results, direction, may_read_corpus)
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
    checksum = results["test_files"].get(path.name)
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
        with suppress(UserError, OSError):  # It is no run, or has lost its files.
            for direction, scores in test_scores(results := results_of(run)).items():
                if scores["sentences"] == count:
                    name = stored.test_file(stored.TEST_SOURCES, direction)
                    checksum = results["test_files"].get(name) or storage.file_checksum(run / name)
                    if checksum == storage.text_checksum("".join(f"{s}\n" for s in lines())):
                        yield run, results, direction


def own_documents(
    run: Path, results: Results, direction: str, may_read_corpus: bool
) -> list[int] | None:
    """Where the documents of a run's test set start. If it did not record them, its corpus does."""
    starts = results["test_document_starts"].get(direction)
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
    """A run's dev or test set."""
    own = getattr(prepared_data(run, split, annotated)[0], split)
    if own and own.by_direction:
        own = own.by_direction.get(parse_direction(direction))
    if not own:
        raise UserError(f"{run} has no {split} set for {direction or 'its languages'}. {REMEDY}")
    starts = own.document_starts.tolist() if own.has_documents else None
    return TestSet(own.source_text(), own.reference_texts(), [], starts)


def prepared_data(
    run: Path, split: str, annotated: bool, needs_ids: bool = False
) -> tuple["PreparedData", Path]:
    """A run's data from its cache or else from its corpus, and that cache.

    split: the set that is wanted, for messages. needs_ids: they must be those of the run's model.
    """
    from mtgraph.data.prepare import prepare  # Here, as few commands need these.
    from mtgraph.tokenizers.subwords import Subwords

    if not (run / stored.RUN_CONFIG).is_file():
        raise UserError(f"{run} has no run's {stored.RUN_CONFIG} to name a {split} set. {REMEDY}")
    config = stored.read_config(run)
    try:
        dataset = DatasetConfig(**restored(config["dataset"]))
        cache_dir = Path(restored(config["cache_dir"]))
    except (KeyError, TypeError):
        raise UserError(f"{run / stored.RUN_CONFIG} is damaged. {REMEDY}") from None
    is_given = needs_ids or config.get("init_from")
    subwords = Subwords.load(stored.find_model(run)) if is_given else None
    data = prepare(dataset, cache_dir, subwords, annotated)
    checksums = results_of(run).get("checksums", data.checksums)
    if set(checksums.values()) != set(data.checksums.values()):
        raise UserError(f"The corpus of {run} has changed since it was trained. {REMEDY}")
    return data, cache_dir
