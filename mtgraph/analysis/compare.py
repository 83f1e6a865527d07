"""Groups runs into tables: one for each test set, with one row for each setting over its seeds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mtgraph.analysis.runs import Run
from mtgraph.config.roles import Role
from mtgraph.config.run import RunConfig, dotted, role_of
from mtgraph.errors import UserError
from mtgraph.evaluation.significance import SIGNIFICANCE_LEVEL, mcnemar, paired_bootstrap

# A row is a mean over seeds, and a corpus is known by its checksums, not by where it lies.
NEVER_SHOWN = ("seed", "dataset.path", "dataset.mirror")
# The end of a contrastive set's name, where it was scored with another context than its own.
CONTEXT_SUFFIXES = {"own": "", "none": ", context none", "other": ", context other"}


@dataclass
class Significance:
    """A paired test of one score, made for each seed. The baseline's is empty."""

    p_values: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)

    @property
    def is_significant(self) -> bool:
        """Only if it is so for every seed, and all seeds differ in the same direction."""
        if not self.gains:
            return False
        is_consistent = min(self.gains) > 0 or max(self.gains) < 0
        return is_consistent and max(self.p_values) < SIGNIFICANCE_LEVEL


@dataclass
class Row:
    """One line of a table: the runs that differ only in their seed.

    tests: of "BLEU", and of each contrastive set by its name.
    """

    settings: dict[str, str]
    runs: list[Run]
    is_baseline: bool = False
    tests: dict[str, Significance] = field(default_factory=dict)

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

    def statistic(self, read: Callable[[Run], Any]) -> tuple[float | None, float | None]:
        """The mean over the finished runs, and their sample standard deviation."""
        values = [value for run in self.finished if (value := read(run)) is not None]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


@dataclass
class Table:
    """The comparison of all runs on one test set. `parts` names the sets that it is pooled from."""

    title: str
    rows: list[Row]
    parts: list[str] = field(default_factory=list)

    @property
    def contrastive(self) -> list[str]:
        """The names of the contrastive sets that its runs were scored on."""
        return list({name: None for row in self.rows for run in row.runs for name in run.hits})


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

    scored = [row for row in rows if any(map(_is_scored, row.runs))]
    if not scored:
        return Table("No test scores", rows)
    named = [row for row in scored if any(run in baselines for run in row.runs)]
    reference = (named or scored)[0]
    reference.is_baseline = True
    for row in scored:
        _test_against(row, reference)
    first = next((run for row in [reference, *scored] for run in row.runs if run.test_set), None)
    if not first:
        return Table("No test set", rows)
    rows.sort(key=lambda row: (row not in scored, -(row.statistic(test_score("bleu"))[0] or 0)))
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


def test_score(name: str, part: str | None = None) -> Callable[[Run], float | None]:
    """A function that reads this score from results.json: the whole test set's, or one part's."""

    def read(run: Run) -> float | None:
        scores = run.results["test"] or {}
        return (scores.get("parts", {}).get(part, {}) if part else scores).get(name)

    return read


def contrastive_accuracy(name: str) -> Callable[[Run], float | None]:
    return lambda run: 100 * fmean(run.hits[name]) if name in run.hits else None


def _is_scored(run: Run) -> bool:
    return bool(run.test_set or run.hits)


def _test_against(row: Row, baseline: Row) -> None:
    """Each run against the baseline's run of its seed, and a wrong context against its own."""
    by_seed = {run.settings.get("seed"): run for run in baseline.finished}
    for index, run in enumerate(row.finished):
        stand_in = baseline.finished[index % len(baseline.finished)]
        other = by_seed.get(run.settings.get("seed"), stand_in)
        if run.test_set and other.test_set:
            test = row.tests.setdefault("BLEU", Significance())
            if row is not baseline:
                _, references, signature = run.test_set
                lines = run.hypotheses, other.hypotheses
                test.p_values.append(paired_bootstrap(*lines, references, signature))
                test.gains.append(run.results["test"]["bleu"] - other.results["test"]["bleu"])
        for name, hits in run.hits.items():
            test = row.tests.setdefault(name, Significance())
            own = name.removesuffix(CONTEXT_SUFFIXES["none"]).removesuffix(
                CONTEXT_SUFFIXES["other"]
            )
            if own != name or row is not baseline:
                theirs = (other if own == name else run).hits[own]
                test.p_values.append(mcnemar(hits, theirs))
                test.gains.append(sum(hits) - sum(theirs))


def _shown_settings(run: Run) -> dict[str, str]:
    # A run that is older than a key counts as having its default. A graph has its own keys.
    defaults = dotted(asdict(RunConfig()) | {"graph": {}}) if run.settings else {}
    settings = defaults | run.settings
    if settings.get("graph._target_") == "mtgraph.graphs.union":  # As typed: graph=bpt+repeats.
        settings["graph._target_"] = "+".join(settings.pop("graph.of"))
        for key in [key for key in settings if key.startswith("graph.")]:
            settings |= dotted({key: settings.pop(key)})
    return {
        key.removesuffix("._target_"): _as_typed(value).removeprefix("mtgraph.graphs.")
        for key, value in settings.items()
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
    scored = list(filter(_is_scored, runs))
    typed = [r for r in scored if name in (o.lstrip("+") for o in r.results.get("overrides", []))]
    found = typed or [
        run
        for run in scored
        if _shown_settings(run).get(key) == value or run.folder.resolve() == Path(name).resolve()
    ]
    if not found:
        raise UserError(f"--baseline {name} is no finished run here. Give a folder or KEY=VALUE.")
    return found
