"""A comparison as text: for the terminal, Markdown and spreadsheets."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

from mtgraph.analysis.columns import Cell, columns_of
from mtgraph.analysis.compare import BETTER, WORSE, Table
from mtgraph.evaluation.significance import RESAMPLES, SIGNIFICANCE_LEVEL
from mtgraph.evaluation.spreadsheets import as_sheet

Chosen = Sequence[str] | None
CONTRASTIVE_LEGEND = (
    "Contrastive sets: accuracy in percent, its 95% interval over the items, and p by McNemar's "
    "exact test against the baseline; for the contexts none and other, against the run's own."
)


def legend(tables: list[Table]) -> str:
    """What these tables need explained, and no more."""
    rows = [row for table in tables for row in table.rows]
    has_seeds = any(len(row.finished) > 1 for row in rows)
    sentences = ["Mean ± standard deviation over the runs."] * has_seeds
    if lower := {m.title: None for table in tables for m in table.metrics if m.sign < 0}:
        sentences.append(f"Lower is better for {', '.join(lower)}.")
    if any(test.p_values for row in rows for test in row.tests.values()):
        tested = [(t.baseline.name, t.title) for t in tables if t.baseline and t.rows[1:]]
        is_one = len({name for name, _ in tested}) == 1
        names = [tested[0][0]] if is_one else [f"{name} on {title}" for name, title in tested]
        named = f" ({'; '.join(names)})" if names else ""
        sentences.append(
            f"{BETTER} is better and {WORSE} is worse than the baseline{named}, with p below "
            f"{SIGNIFICANCE_LEVEL}{' for every seed' * has_seeds}."
        )
        if any(table.metrics for table in tables):
            sentences.append(f"p is by a paired bootstrap with {RESAMPLES} resamples.")
    return " ".join(sentences + [CONTRASTIVE_LEGEND] * any(table.contrastive for table in tables))


def marked(cell: Cell) -> str:
    return f"{cell.text} {cell.mark}".rstrip()


def as_text(tables: list[Table], chosen: Chosen = None) -> str:
    parts = []
    for table in tables:
        body = _tabulated(table, chosen, "simple", str, marked)
        parts += [table.title, body, "\n".join(table.signatures)]
    return "\n\n".join(filter(None, [*parts, legend(tables)]))


def as_markdown(tables: list[Table], chosen: Chosen = None) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    def show(cell: Cell) -> str:
        bold = "**" * cell.is_best
        return f"{bold}{escape(cell.text)}{bold} {escape(cell.mark)}".rstrip()

    parts = []
    for table in tables:
        body = _tabulated(table, chosen, "github", escape, show)
        parts += [escape(table.title), body, escape(", ".join(table.signatures))]
    return "\n\n".join(filter(None, [*parts, escape(legend(tables))]))


def as_csv(tables: list[Table], chosen: Chosen = None) -> str:
    """One sheet, with unrounded numbers and each deviation in a column of its own."""
    records = []
    for table in tables:
        columns = columns_of(table, chosen)
        for index, row in enumerate(table.rows):
            record: dict[str, Any] = {"test set": ", ".join([table.title, *table.signatures])}
            for column in columns:
                cell = column.cells[index]
                record |= cell.fields
                if column.kind == "score":
                    record[f"{column.name} mark"] = cell.mark or None
            if chosen is None:
                record["folders"] = " ".join(str(run.folder) for run in row.runs)
            records.append(record)
    return as_sheet(records)


def _tabulated(
    table: Table,
    chosen: Chosen,
    style: str,
    escape: Callable[[str], str],
    show: Callable[[Cell], str],
) -> str:
    columns = columns_of(table, chosen)
    body = zip(*(map(show, column.cells) for column in columns), strict=True)
    return tabulate(body, [escape(column.name) for column in columns], style, disable_numparse=True)
