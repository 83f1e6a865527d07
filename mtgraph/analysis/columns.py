"""The columns of a table, and the choice among them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mtgraph.analysis.compare import (
    CONTRASTIVE,
    CXMI,
    DOCUMENT_SCORES,
    Row,
    Table,
    mean_and_deviation,
)
from mtgraph.errors import UserError, suggest
from mtgraph.evaluation.significance import accuracy_interval, describe_interval

log = logging.getLogger(__name__)

WHY_EMPTY = {
    CONTRASTIVE: "No run has a contrastive set. Name one with --contrastive FILE.",
    CXMI.casefold(): "It needs a model, and a test set with documents.",
    "interval": "Only a contrastive set's accuracy has one.",
    "p": "It needs two systems that are scored on the same items.",
}
# From a run's results.json: how to read it, its number format, and whether it has a deviation.
FACTS: dict[str, tuple[Callable[[dict[str, Any]], float | None], str, bool]] = {
    "dev BLEU": (lambda results: results["dev"].get("bleu"), ".2f", True),
    "steps": (lambda results: results["steps"], ",.0f", False),
    "parameters": (lambda results: results["parameters"], ",.0f", False),
    "tokens/s": (lambda results: results["tokens_per_second"], ",.0f", False),
    "GiB": (lambda results: results["peak_memory_bytes"] / 2**30, ".2f", False),
}


class Cell(NamedTuple):
    """mark: of a significant difference. fields: what a spreadsheet gets in place of the text."""

    text: str
    fields: dict[str, Any]
    mark: str = ""
    is_best: bool = False


@dataclass
class Column:
    """kind: name, score, p, interval or fact. of: the score that a p or an interval belongs to."""

    name: str
    kind: str
    cells: list[Cell] = field(repr=False)
    of: str = ""
    is_contrastive: bool = False

    @property
    def names(self) -> set[str]:
        """What `--columns` may call it."""
        is_accuracy = self.is_contrastive and self.kind == "score"
        return {self.name.casefold(), *[CONTRASTIVE] * is_accuracy}


def columns_of(table: Table, chosen: Sequence[str] | None = None) -> list[Column]:
    """Those that `chosen` names, in its order, or else all. Empty columns are left out.

    A score's mark stands on its p, or on the score itself where that is not shown.
    """
    columns = _all_columns(table)
    if chosen is not None:
        names = list(dict.fromkeys(name.casefold() for name in chosen))
        picked = list({c.name: c for name in names for c in columns if name in c.names}.values())
        picked = [column for column in picked if column.name != "p" or "p" not in names]
        # A table cannot do without the names of its rows.
        is_named = any(column.kind == "name" for column in picked)
        shown = [column for column in columns if column.kind == "name" and not is_named]
        for column in picked:
            shown.append(column)
            shown += [
                c for c in columns if c.of == column.name and c.kind in names and c not in picked
            ]
        columns = shown
    tested = {column.of for column in columns if column.kind == "p"}
    for column in columns:
        if column.name in tested:
            column.cells = [cell._replace(mark="") for cell in column.cells]
    return [column for column in columns if any(cell.text for cell in column.cells)]


def check_columns(tables: Sequence[Table], chosen: Sequence[str]) -> None:
    columns = [column for table in tables for column in _all_columns(table)]
    known = {column.name for column in columns} | {"p", "interval"}
    names = {name.casefold() for name in chosen}
    has_score = any(column.kind == "score" and column.names & names for column in columns)
    shown = [column for table in tables for column in columns_of(table, chosen)]
    for name in chosen:
        if (folded := name.casefold()) not in map(str.casefold, known):
            raise UserError(
                f"--columns {name} is no column here. {suggest(name, known)} A metric must also be "
                "in --metrics."
            )
        if folded in ("p", "interval") and not has_score:
            raise UserError(f"--columns {name} needs a score beside it, as in bleu,{name}.")
        if not any(folded in column.names or folded == column.kind for column in shown):
            reason = WHY_EMPTY.get(folded, "No system has a value for it.")
            log.warning(f"The column {name} is empty, and is left out. {reason}")


def _all_columns(table: Table) -> list[Column]:
    rows = table.rows

    def plain(name: str, kind: str, texts: list[str]) -> Column:
        return Column(name, kind, [Cell(" ".join(text.split()), {name: text}) for text in texts])

    columns = [plain(key, "name", [row.settings[key] for row in rows]) for key in rows[0].settings]
    columns.append(plain("runs", "fact", [row.status for row in rows]))
    for metric in table.metrics:
        columns += [_score(rows, metric.title, metric.style, metric.sign), _p(rows, metric.title)]
    for name, style in DOCUMENT_SCORES.items():
        columns += [_score(rows, name, style), _p(rows, name)]
    for name in [*table.contrastive, CONTRASTIVE]:
        own = _score(rows, name, ".1f"), _interval(rows, name), _p(rows, name)
        columns += [replace(column, is_contrastive=True) for column in own]
    for name, (read, style, has_deviation) in FACTS.items():
        found = [[read(run.results) for run in row.finished if run.results] for row in rows]
        values = [[value for value in own if value is not None] for own in found]
        columns.append(Column(name, "fact", [_mean(name, v, style, has_deviation) for v in values]))
    unfinished = [[str(run.folder) for run in row.runs if run.status != "finished"] for row in rows]
    return [*columns, Column("folder", "fact", [Cell(" ".join(own), {}) for own in unfinished])]


def _mean(name: str, values: list[float], style: str, has_deviation: bool = True) -> Cell:
    mean, deviation = mean_and_deviation(values)
    spread = f" ± {deviation:{style}}" if has_deviation and deviation is not None else ""
    fields = {name: mean} | ({f"{name} deviation": deviation} if has_deviation else {})
    return Cell("" if mean is None else f"{mean:{style}}{spread}", fields)


def _score(rows: list[Row], name: str, style: str, sign: int = 1) -> Column:
    cells = [_mean(name, row.scores.get(name, []), style) for row in rows]
    # As printed, so that two equal figures are both the best.
    merits = {n: sign * float(cell.text.split()[0]) for n, cell in enumerate(cells) if cell.text}
    for index, merit in merits.items():
        test = rows[index].tests.get(name)
        is_best = len(merits) > 1 and merit == max(merits.values())
        cells[index] = cells[index]._replace(mark=test.mark if test else "", is_best=is_best)
    return Column(name, "score", cells)


def _p(rows: list[Row], of: str) -> Column:
    name, cells = "p" if of == "BLEU" else f"{of} p", []
    is_tested = any(test.p_values for row in rows if (test := row.tests.get(of)))
    for row in rows:
        text = mark = ""
        if is_tested and (test := row.tests.get(of)):
            listed = ", ".join(f"{p:.3f}" if p >= 0.0005 else "<0.001" for p in test.p_values)
            text, mark = listed or "baseline", test.mark
        cells.append(Cell(text, {name: f"{text} {mark}".strip()}, mark))
    return Column(name, "p", cells, of)


def _interval(rows: list[Row], of: str) -> Column:
    """More seeds bring no new items, so they do not make it narrower."""
    cells = []
    for row in rows:
        mean, _ = mean_and_deviation(row.scores.get(of, []))
        if mean is None:
            cells.append(Cell("", {}))
        else:
            low, high = ends = accuracy_interval(mean, row.items[of])
            cells.append(
                Cell(describe_interval(ends, ".1f"), {f"{of} low": low, f"{of} high": high})
            )
    return Column(f"{of} interval", "interval", cells, of)
