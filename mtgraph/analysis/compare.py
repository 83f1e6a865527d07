"""Groups systems into tables: one for each test set, with a row for each setting over its seeds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from mtgraph.analysis.runs import Run
from mtgraph.config.checks import Role
from mtgraph.config.model import WITHOUT_SPANS
from mtgraph.config.run import dotted, role_of
from mtgraph.errors import UserError
from mtgraph.evaluation.consistency import term_consistency
from mtgraph.evaluation.kept import Kept
from mtgraph.evaluation.metrics import joined
from mtgraph.evaluation.significance import (
    SIGNIFICANCE_LEVEL,
    mcnemar,
    paired_bootstrap,
    paired_randomization,
)
from mtgraph.evaluation.test_sets import ScoredSet
from mtgraph.metrics import DEFAULT_METRICS, metric_named
from mtgraph.metrics.metric import Lines, Metric, Streams

SYSTEM, DOCUMENT_BLEU, TERMS, CXMI = "system", "doc BLEU", "term consistency", "CXMI"
DOCUMENT_SCORES = {DOCUMENT_BLEU: ".2f", TERMS: ".1f", CXMI: ".4f"}  # With their number formats.
# The accuracy on a run's own contrastive set. In `--columns`, it also names those on other sets.
CONTRASTIVE = "contrastive"
BETTER, WORSE = "*", "†"
# A row is a mean over seeds, and a corpus is known by its checksums, not by where it lies.
NEVER_SHOWN = ("seed", "dataset.path", "dataset.mirror")
# The end of a contrastive set's name, where it was scored with another context than its own.
CONTEXT_SUFFIXES = {"own": "", "none": ", context none", "other": ", context other"}


@dataclass
class Significance:
    """A paired test of one score, made for each seed. The baseline's is empty.

    gains: above 0 where the score is better, even if that is lower.
    """

    p_values: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)

    @property
    def mark(self) -> str:
        """There is one only if every seed differs significantly, and in the same direction."""
        if not self.gains or max(self.p_values) >= SIGNIFICANCE_LEVEL:
            return ""
        return BETTER if min(self.gains) > 0 else WORSE if max(self.gains) < 0 else ""


@dataclass
class Row:
    """One line of a table: the runs that differ only in their seed.

    place: its number in the order given, which is the same in all tables of a group.
    scores, statistics: by a metric's title or a contrastive set's name, those of each finished run.
    items: the size of each contrastive set.
    """

    settings: dict[str, str]
    runs: list[Run]
    place: int
    is_baseline: bool = False
    scores: dict[str, list[float]] = field(default_factory=dict)
    statistics: dict[str, list[np.ndarray]] = field(default_factory=dict)
    items: dict[str, int] = field(default_factory=dict)
    tests: dict[str, Significance] = field(default_factory=dict)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def name(self) -> str:
        named = [v if key == SYSTEM else f"{key}={v}" for key, v in self.settings.items() if v]
        return " ".join(named) or str(self.runs[0].folder)

    @property
    def status(self) -> str:
        unfinished = Counter(run.status for run in self.runs if run.status != "finished")
        return ", ".join([str(len(self.finished)), *(f"{n} {s}" for s, n in unfinished.items())])


@dataclass
class Table:
    """The comparison of systems on one test set. Tables that share a system share their `group`."""

    test_set: ScoredSet | None
    rows: list[Row]
    metrics: list[Metric]
    group: int

    @property
    def title(self) -> str:
        if not (test := self.test_set):
            return "No test set" if self.contrastive else "No test scores"
        pair = f" {'-'.join(test.languages)}" if all(test.languages) else ""
        pooled = f" pooled from {', '.join(test.parts)}" if test.parts else ""
        return f"{test.name}{pair}, {len(test.sources)} test sentences{pooled}"

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.is_baseline), None)

    @property
    def scored_rows(self) -> list[Row]:
        """Those that have translated its test set."""
        return [row for row in self.rows if row.statistics]

    @property
    def contrastive(self) -> list[str]:
        """The names of the contrastive sets that its runs were scored on."""
        return list({name: None for row in self.rows for run in row.runs for name in run.hits})


def compare(
    runs: list[Run],
    baseline: str | None = None,
    metrics: Sequence[str] = DEFAULT_METRICS,
    cache_dir: Path | None = None,
    device: str | None = None,
) -> list[Table]:
    """`baseline` is a system's name or path, or KEY=VALUE. By default it is each table's first."""
    named = _named(runs, baseline) if baseline else []
    # A run that is not finished stands with the finished ones of its dataset.
    of_dataset = {_dataset(run): run.outputs for run in runs if run.outputs and run.settings}
    sets_of: dict[int, list[ScoredSet | None]] = {
        id(run): [*(run.outputs or of_dataset.get(_dataset(run), {}))] or [None] for run in runs
    }
    # Another system's contrastive scores stand with the first system that was scored here.
    if first := next((run for run in runs if run.hits and run.outputs), None):
        sets_of |= {id(r): sets_of[id(first)] for r in runs if r.is_foreign and not r.outputs}
    tables = []
    for number, group in enumerate(_groups(runs, sets_of)):
        rows = _rows(group)
        by_breadth = sorted(group, key=lambda run: -len(sets_of[id(run)]))
        for test in dict.fromkeys(test for run in by_breadth for test in sets_of[id(run)]):
            table = Table(test, [], [], number)
            for row in rows:
                if own := [run for run in row.runs if test in sets_of[id(run)]]:
                    table.rows.append(Row(row.settings, own, row.place))
            if test:
                target = test.languages[1], test.references[0], test.tokenize, device
                table.metrics = [metric_named(name, *target) for name in metrics]
            _fill(table, named, cache_dir)
            tables.append(table)
    return tables


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The deviation is the sample standard deviation."""
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _groups(runs: list[Run], sets_of: dict[int, list]) -> list[list[Run]]:
    """The runs that are linked by test sets which they share."""
    group_of: dict[ScoredSet | None, int] = {}
    for number, run in enumerate(runs):
        linked = {group_of.setdefault(test, number) for test in sets_of[id(run)]}
        group_of = {test: min(linked) if g in linked else g for test, g in group_of.items()}
    groups = defaultdict(list)
    for run in runs:
        groups[group_of[sets_of[id(run)][0]]].append(run)
    return list(groups.values())


def _rows(runs: list[Run]) -> list[Row]:
    shown = [_shown_settings(run) for run in runs]
    if len({str(run.results["checksums"]) for run in runs if "checksums" in run.results}) > 1:
        # Runs on different data get different rows, even if their settings are equal.
        for run, own in zip(runs, shown, strict=True):
            own |= {"corpus": _corpus(run)} if own else {}
    codes: dict[frozenset, set[str]] = defaultdict(set)
    for run, own in zip(runs, shown, strict=True):
        codes[frozenset(own.items())] |= {run.results["code"]} if "code" in run.results else set()
    if any(len(own) > 1 for own in codes.values()):  # And so do runs with other code of the user's.
        for run, own in zip(runs, shown, strict=True):
            own |= {"code": run.results.get("code", "?")[:6]} if own else {}
    differing = _differing_keys(shown)
    rows: dict[tuple[str, ...], Row] = {}
    for run, own in zip(runs, shown, strict=True):
        settings = {key: own.get(key, "") for key in differing}
        identity = (*settings.values(), run.label or ("" if own else str(run.folder)))
        rows.setdefault(identity, Row(settings, [], len(rows))).runs.append(run)
    if any(run.label or run.is_foreign for run in runs):
        for row in rows.values():
            paths = ", ".join(dict.fromkeys(run.named_as for run in row.runs))
            row.settings = {SYSTEM: row.runs[0].label or paths} | row.settings
    return list(rows.values())


def _fill(table: Table, baselines: list[Run], cache_dir: Path | None) -> None:
    """Score and test its rows, and put the best first."""
    scored = [row for row in table.rows if any(map(_is_scored, row.runs))]
    if not scored:
        return
    named = [row for row in scored if any(run is other for run in row.runs for other in baselines)]
    baseline = (named or scored)[0]
    baseline.is_baseline = True
    for row in scored:
        _score(row, table, cache_dir)
    for row in scored:
        _test_against(row, baseline, table)
    if table.metrics:
        first = table.metrics[0]
        table.rows.sort(
            key=lambda row: -first.sign * fmean(row.scores.get(first.title, [-first.sign * np.inf]))
        )


def _score(row: Row, table: Table, cache_dir: Path | None) -> None:
    scores, statistics = defaultdict(list), defaultdict(list)
    for run in row.finished:
        if (test := table.test_set) and test in run.outputs:
            lines, stored, cxmi = run.outputs[test]
            for metric in table.metrics:
                own = _statistics(metric, (test.sources, lines, test.references), cache_dir)
                statistics[metric.title].append(own)
                scores[metric.title].append(metric.score(own))
            if starts := test.document_starts:
                whole, *wanted = (joined(own, starts) for own in (lines, *test.references))
                own = _statistics(bleu := _bleu(test), ([], whole, wanted), cache_dir)
                statistics[DOCUMENT_BLEU].append(own)
                scores[DOCUMENT_BLEU].append(bleu.score(own))
                ltcr = term_consistency(test.sources, lines, starts, *test.languages)["ltcr"]
                scores[TERMS] += [ltcr] * (ltcr is not None)
            elif "document_bleu" in stored:
                scores[DOCUMENT_BLEU].append(stored["document_bleu"])
            if cxmi is not None:
                scores[CXMI].append(cxmi)
        for name, hits in run.hits.items():
            scores[name].append(100 * fmean(hits))
            row.items[name] = len(hits)
        if own_set := run.results.get(CONTRASTIVE):
            scores[CONTRASTIVE].append(own_set["accuracy"])
            row.items[CONTRASTIVE] = own_set["items"]
    row.scores, row.statistics = dict(scores), dict(statistics)


def _bleu(test: ScoredSet) -> Metric:
    return metric_named("bleu", test.languages[1], test.references[0], test.tokenize)


def _statistics(
    metric: Metric, texts: tuple[Lines, Lines, Streams], cache_dir: Path | None
) -> np.ndarray:
    if not cache_dir or metric.fingerprint is None:
        return metric.statistics(*texts)

    def measure() -> list[str]:  # A string for each line is quicker to write and read than a list.
        return [" ".join(map(repr, row)) for row in metric.statistics(*texts).tolist()]

    kept = Kept(cache_dir / "statistics", metric.fingerprint)
    return np.loadtxt(kept.get(texts, measure), ndmin=2)


def _test_against(row: Row, baseline: Row, table: Table) -> None:
    """Each run against the baseline's run of its seed, and a wrong context against its own."""
    tests = [(metric.title, metric, paired_bootstrap) for metric in table.metrics]
    if table.test_set:
        tests.append((DOCUMENT_BLEU, _bleu(table.test_set), paired_randomization))
    for name, metric, paired_test in tests:
        ours, theirs = (r.statistics.get(name, []) for r in (row, baseline))
        if len(ours) == len(row.finished) and len(theirs) == len(baseline.finished):
            test = row.tests[name] = Significance()
            for a, b in _pairs(row, baseline):
                test.p_values.append(paired_test(metric, ours[a], theirs[b]))
                test.gains.append(metric.sign * (metric.score(ours[a]) - metric.score(theirs[b])))
    for name in row.finished[0].hits:
        own = name.removesuffix(CONTEXT_SUFFIXES["none"]).removesuffix(CONTEXT_SUFFIXES["other"])
        pairs = [(row.finished[a], baseline.finished[b]) for a, b in _pairs(row, baseline)]
        if own != name:
            pairs = [(run, run) for run in row.finished]
        if all(name in run.hits and own in other.hits for run, other in pairs):
            test = row.tests[name] = Significance()
            for run, other in pairs:
                test.p_values.append(mcnemar(run.hits[name], other.hits[own]))
                test.gains.append(sum(run.hits[name]) - sum(other.hits[own]))


def _pairs(row: Row, baseline: Row) -> Iterator[tuple[int, int]]:
    """Indices of the finished runs to test. A system without seeds meets each of the baseline's."""
    ours, theirs = ([run.settings.get("seed") for run in r.finished] for r in (row, baseline))
    for index, seed in enumerate(ours if row is not baseline else []):
        if ours == [None]:
            yield from ((index, other) for other in range(len(theirs)))
        else:
            is_shared = seed is not None and seed in theirs
            yield index, theirs.index(seed) if is_shared else index % len(theirs)


def _is_scored(run: Run) -> bool:
    return bool(run.outputs or run.hits or run.results.get(CONTRASTIVE))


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


def _shown_settings(run: Run) -> dict[str, str]:
    settings = run.settings | run.results.get("hidden", {})
    if settings.get("graph._target_") == "mtgraph.graphs.union":  # As typed: graph=bpt+repeats.
        settings["graph._target_"] = "+".join(settings.pop("graph.of"))
        for key in [key for key in settings if key.startswith("graph.")]:
            settings |= dotted({key: settings.pop(key)})
    graphs = str(settings.get("graph._target_")).removeprefix("mtgraph.graphs.").split("+")
    if {*graphs} <= WITHOUT_SPANS and settings["model.spans"] == "learned":
        del settings["model.spans"]  # It has no effect there.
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
    """The runs that `--baseline` means: by a name, an override as typed, a setting or a path."""
    key, _, value = name.partition("=")
    scored = list(filter(_is_scored, runs))
    typed = [r for r in scored if name in (o.lstrip("+") for o in r.results.get("overrides", []))]
    found = [run for run in scored if run.label == name] or typed
    found = found or [
        run
        for run in scored
        if _shown_settings(run).get(key) == value
        or Path(name).resolve()
        in (run.folder.resolve(), Path(run.named_as or run.folder).resolve())
    ]
    if not found:
        raise UserError(
            f"--baseline {name} is no finished run here. Give a name, path or KEY=VALUE."
        )
    return found
