"""Groups runs into tables: one for each test set, with one row for each setting over its seeds."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from sacrebleu.significance import PairedTest

from mtgraph.analysis.runs import Run
from mtgraph.config.roles import Role
from mtgraph.config.run import RunConfig, dotted, role_of
from mtgraph.errors import UserError
from mtgraph.evaluation.tokenization import bleu_metric, tokenizer_in

# A row is a mean over seeds, and a corpus is known by its checksums, not by where it lies.
NEVER_SHOWN = ("seed", "dataset.path", "dataset.mirror")
RESAMPLES = 1000
SIGNIFICANCE_LEVEL = 0.05


@dataclass
class Row:
    """One line of a table: the runs that differ only in their seed.

    p_values: for each seed, the paired bootstrap of BLEU against the baseline's run of that seed.
    """

    settings: dict[str, str]
    runs: list[Run]
    is_baseline: bool = False
    p_values: list[float] = field(default_factory=list)
    is_significant: bool = False

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def name(self) -> str:
        named = [f"{key}={value}" for key, value in self.settings.items() if value]
        return " ".join(named) or str(self.runs[0].folder)

    @property
    def status(self) -> str:
        unfinished = Counter(run.status for run in self.runs if run.status != "finished")
        return ", ".join([str(len(self.finished)), *(f"{n} {s}" for s, n in unfinished.items())])

    def statistic(self, read: Callable[[dict], Any]) -> tuple[float | None, float | None]:
        """The mean over the finished runs, and their sample standard deviation."""
        values = [value for run in self.finished if (value := read(run.results)) is not None]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


@dataclass
class Table:
    """The comparison of all runs on one test set. `parts` names the sets that it is pooled from."""

    title: str
    rows: list[Row]
    parts: list[str] = field(default_factory=list)


def compare(runs: list[Run], baseline: str | None = None) -> list[Table]:
    """`baseline` is a run's folder or KEY=VALUE. By default it is each table's first run."""
    named = _named(runs, baseline) if baseline else []
    test_set_of_dataset = {_dataset(run): run.test_set for run in runs if run.test_set}
    groups = defaultdict(list)
    for run in runs:
        groups[run.test_set or test_set_of_dataset.get(_dataset(run))].append(run)
    return [_table(group, named) for group in groups.values()]


def _table(runs: list[Run], baselines: list[Run]) -> Table:
    shown = [_shown_settings(run) for run in runs]
    if len({str(run.results["checksums"]) for run in runs if "checksums" in run.results}) > 1:
        # Runs on different data get different rows, even if their settings are equal.
        for run, own in zip(runs, shown, strict=True):
            own["corpus"] = _corpus(run)
    differing = _differing_keys(shown)
    by_settings: dict[tuple[str, ...], Row] = {}
    for run, own in zip(runs, shown, strict=True):
        settings = {key: own.get(key, "") for key in differing}
        identity = (*settings.values(), "" if own else str(run.folder))
        by_settings.setdefault(identity, Row(settings, [])).runs.append(run)
    rows = list(by_settings.values())

    scored = [row for row in rows if any(run.test_set for run in row.runs)]
    if not scored:
        return Table("No test scores", rows)
    named = [row for row in scored if any(run in baselines for run in row.runs)]
    reference = (named or scored)[0]
    reference.is_baseline = True
    for row in scored:
        if row is not reference:
            _test_against(row, reference)
    rows.sort(key=lambda row: (row not in scored, -(row.statistic(test_score("bleu"))[0] or 0)))
    first = reference.finished[0]
    languages = "-".join(str(first.settings.get(f"dataset.{s}_lang")) for s in ("source", "target"))
    test = first.results["test"]
    parts = list(test.get("parts", {}))
    pooled = f" pooled from {', '.join(parts)}" if parts else ""
    title = (
        f"{first.settings.get('dataset.name')} {languages}, {test['sentences']} test sentences"
        f"{pooled}, BLEU {test['signature']}"
    )
    return Table(title, rows, parts)


def _differing_keys(runs: list[dict[str, str]]) -> list[str]:
    """The keys that tell these runs' settings apart."""
    keys = dict.fromkeys(key for own in runs for key in own)
    disputed = [key for key in keys if len({own[key] for own in runs if key in own}) > 1]
    # `dense` has no graph.k, which needs no column if all `bpt` runs agree on it. But a key that
    # one run sets, and an otherwise equal run leaves at its default, does need one.
    values = defaultdict(set)
    for own in filter(None, runs):
        for key in keys:
            values[key, tuple(map(own.get, disputed))].add(own.get(key))
    optional = {key for (key, _), found in values.items() if len(found) > 1}
    return [key for key in keys if key in disputed or key in optional]


def test_score(name: str, part: str | None = None) -> Callable[[dict], float | None]:
    """A function that reads this score from results.json: the whole test set's, or one part's."""

    def read(results: dict) -> float | None:
        scores = results["test"] or {}
        return (scores.get("parts", {}).get(part, {}) if part else scores).get(name)

    return read


def _test_against(row: Row, baseline: Row) -> None:
    """Significant only if it is so for every seed, and all seeds differ in the same direction."""
    by_seed = {run.settings.get("seed"): run for run in baseline.finished}
    gains = []
    for index, run in enumerate(row.finished):
        stand_in = baseline.finished[index % len(baseline.finished)]
        other = by_seed.get(run.settings.get("seed"), stand_in)
        row.p_values.append(paired_bootstrap(run, other))
        gains.append(run.results["test"]["bleu"] - other.results["test"]["bleu"])
    is_consistent = min(gains) > 0 or max(gains) < 0
    row.is_significant = is_consistent and max(row.p_values) < SIGNIFICANCE_LEVEL


def paired_bootstrap(run: Run, baseline: Run) -> float:
    assert run.test_set
    # For two equal outputs, sacreBLEU would report its smallest p-value.
    if run.results["test"]["bleu"] == baseline.results["test"]["bleu"]:
        return 1.0
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    systems = [("baseline", baseline.hypotheses), ("system", run.hypotheses)]
    metrics = {"BLEU": bleu_metric(tokenizer_in(run.test_set.signature))}
    _, scores = PairedTest(systems, metrics, run.test_set.references, "bs", RESAMPLES)()  # type: ignore[arg-type]
    return float(scores["BLEU"][1].p_value)  # type: ignore[union-attr,arg-type]


def _shown_settings(run: Run) -> dict[str, str]:
    # A run that is older than a key counts as having its default. A graph has its own keys.
    defaults = dotted(asdict(RunConfig()) | {"graph": {}}) if run.settings else {}
    return {
        key.removesuffix("._target_"): _as_typed(value).removeprefix("mtgraph.graphs.")
        for key, value in (defaults | run.settings).items()
        if key not in NEVER_SHOWN and role_of(key) is not Role.BOOKKEEPING
    }


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def _corpus(run: Run) -> str:
    checksums = run.results.get("checksums")
    digest = hashlib.sha256(str(checksums).encode()).hexdigest()[:6] if checksums else "?"
    return f"{Path(run.settings.get('dataset.path') or '').name} ({digest})".strip()


def _dataset(run: Run) -> tuple[str, ...]:
    keys = ("name", "path", "test", "source_lang", "target_lang")
    return tuple(str(run.settings.get(f"dataset.{key}")) for key in keys)


def _named(runs: list[Run], name: str) -> list[Run]:
    """The runs that `--baseline` means: by an override as it was typed, a setting or a folder."""
    key, _, value = name.partition("=")
    scored = [run for run in runs if run.test_set]
    typed = [r for r in scored if name in (o.lstrip("+") for o in r.results.get("overrides", []))]
    found = typed or [
        run
        for run in scored
        if _shown_settings(run).get(key) == value or run.folder.resolve() == Path(name).resolve()
    ]
    if not found:
        raise UserError(f"--baseline {name} is no finished run here. Give a folder or KEY=VALUE.")
    return found
