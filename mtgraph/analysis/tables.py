"""A comparison as text: for the terminal, Markdown and spreadsheets."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from mtgraph.analysis.columns import Cell, columns_of
from mtgraph.analysis.compare import (
    BETTER,
    CONTEXT_SUFFIXES,
    CXMI,
    DOCUMENT_BLEU,
    TERMS,
    WORSE,
    Table,
)
from mtgraph.evaluation.significance import RESAMPLES, SIGNIFICANCE_LEVEL
from mtgraph.metrics.metric import Metric

Chosen = Sequence[str] | None


def legend(tables: list[Table], chosen: Chosen) -> str:
    """What the columns that are shown need explained, and no more."""
    shown = [(table, column) for table in tables for column in columns_of(table, chosen)]
    has_seeds = any(len(row.finished) > 1 for table in tables for row in table.rows)
    has_spread = any("±" in cell.text for _, column in shown for cell in column.cells)
    sentences = ["Mean ± standard deviation over the runs."] * (has_seeds and has_spread)
    if lower := {m.title: None for t in tables for m in metrics_of(t, chosen) if m.sign < 0}:
        sentences.append(f"Lower is better for {', '.join(lower)}.")
    tested = [
        column
        for table, column in shown
        for row in table.rows
        if (test := row.tests.get(column.of if column.kind == "p" else column.name))
        and test.p_values
    ]
    if tested:
        baselines = [(t.baseline.name, t.title) for t in tables if t.baseline and t.rows[1:]]
        is_one = len({name for name, _ in baselines}) == 1
        names = [baselines[0][0]] if is_one else [f"{name} on {on}" for name, on in baselines]
        named = f" ({'; '.join(names)})" if names else ""
        sentences.append(
            f"{BETTER} is better and {WORSE} is worse than the baseline{named}, with p below "
            f"{SIGNIFICANCE_LEVEL}{' for every seed' * has_seeds}."
        )
    of_text = {column.of or column.name for column in tested if not column.is_contrastive}
    if of_text - {DOCUMENT_BLEU}:
        sentences.append(f"p is by a paired bootstrap with {RESAMPLES} resamples.")
    if DOCUMENT_BLEU in of_text:
        sentences.append(f"For {DOCUMENT_BLEU}, p is by swapping whole documents at random.")
    units = {TERMS: "Term consistency is LTCR, in percent.", CXMI: "CXMI is in nats a token."}
    sentences += [text for name, text in units.items() if any(c.name == name for _, c in shown)]
    if contrastive := [column for _, column in shown if column.is_contrastive]:
        facts = ["Contrastive sets: accuracy in percent"]
        facts += ["its 95% interval over the items"] * any(
            c.kind == "interval" for c in contrastive
        )
        facts += ["p by McNemar's exact test"] * any(column.is_contrastive for column in tested)
        sentences.append(f"{', '.join(facts)}.")
    wrong_contexts = tuple(filter(None, CONTEXT_SUFFIXES.values()))
    if any((column.of or column.name).endswith(wrong_contexts) for column in tested):
        sentences.append("The contexts none and other are tested against the run's own.")
    return " ".join(sentences)


def metrics_of(table: Table, chosen: Chosen) -> list[Metric]:
    """Those that a column shows."""
    names = {column.of or column.name for column in columns_of(table, chosen)}
    names |= {"BLEU"} if DOCUMENT_BLEU in names else set()
    return [metric for metric in table.metrics if metric.title in names]


def signatures(table: Table, chosen: Chosen) -> list[str]:
    count = len(table.test_set.references) if table.test_set else 0
    return [f"{metric.title} {metric.signature(count)}" for metric in metrics_of(table, chosen)]


def marked(cell: Cell) -> str:
    return f"{cell.text} {cell.mark}".rstrip()


def as_text(tables: list[Table], chosen: Chosen = None) -> str:
    parts = []
    for table in tables:
        body = _tabulated(table, chosen, "simple", str, marked)
        parts += [table.title, body, "\n".join(signatures(table, chosen))]
    return "\n\n".join(filter(None, [*parts, legend(tables, chosen)]))


def as_markdown(tables: list[Table], chosen: Chosen = None) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    def show(cell: Cell) -> str:
        bold = "**" * cell.is_best
        return f"{bold}{escape(cell.text)}{bold} {escape(cell.mark)}".rstrip()

    parts = []
    for table in tables:
        body = _tabulated(table, chosen, "github", escape, show)
        parts += [escape(table.title), body, escape(", ".join(signatures(table, chosen)))]
    return "\n\n".join(filter(None, [*parts, escape(legend(tables, chosen))]))


def as_csv(tables: list[Table], chosen: Chosen = None) -> str:
    """One sheet, with unrounded numbers and each deviation in a column of its own."""
    records = []
    for table in tables:
        columns = columns_of(table, chosen)
        for index, row in enumerate(table.rows):
            record: dict[str, Any] = {
                "test set": ", ".join([table.title, *signatures(table, chosen)])
            }
            for column in columns:
                cell = column.cells[index]
                record |= cell.fields
                if column.kind == "score":
                    record[f"{column.name} mark"] = cell.mark or None
            if chosen is None:
                record["folders"] = " ".join(str(run.folder) for run in row.runs)
            records.append(record)
    return as_sheet(records)


def as_sheet(records: Sequence[Mapping[str, Any]]) -> str:
    """CSV with a column for each key that has a value somewhere. A user's text stays text."""
    names = list({name: None for r in records for name, value in r.items() if value is not None})
    sheet = io.StringIO()
    lines: list[list[Any]] = [names, *([r.get(name) for name in names] for r in records)]
    for line in lines:
        csv.writer(sheet, lineterminator="\n").writerow(map(_not_a_formula, line))
    return sheet.getvalue().removesuffix("\n")


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{value}" if is_risky else value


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
