"""A comparison as text: for the terminal, Markdown, LaTeX and spreadsheets."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from mtgraph.analysis.compare import Row, Significance, Table, contrastive_accuracy, test_score
from mtgraph.analysis.runs import Run
from mtgraph.evaluation.significance import (
    RESAMPLES,
    SIGNIFICANCE_LEVEL,
    accuracy_interval,
    describe_interval,
)
from mtgraph.evaluation.spreadsheets import as_sheet

LEGEND = (
    f"Mean ± standard deviation over the runs. p: paired bootstrap of BLEU against the baseline, "
    f"{RESAMPLES} resamples, for each seed. *: below {SIGNIFICANCE_LEVEL} for every seed, in one "
    "direction."
)
CONTRASTIVE_LEGEND = (
    "Contrastive sets: accuracy in percent, its 95% interval over the items, and p by McNemar's "
    "exact test against the baseline; for the contexts none and other, against the run's own."
)
LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Column:
    """A figure of each run, with its heading and its number format."""

    name: str
    read: Callable[[Run], Any]
    style: str
    shows_deviation: bool = False

    def cell(self, row: Row) -> str:
        mean, deviation = row.statistic(self.read)
        has_deviation = self.shows_deviation and deviation is not None
        spread = f" ± {deviation:{self.style}}" if has_deviation else ""
        return "" if mean is None else f"{mean:{self.style}}{spread}"


COLUMNS = [
    Column("BLEU", test_score("bleu"), ".2f", True),
    Column("chrF", test_score("chrf"), ".2f", True),
    Column("doc BLEU", test_score("document_bleu"), ".2f", True),
    Column("contrastive", lambda r: r.results.get("contrastive", {}).get("accuracy"), ".1f", True),
    Column("dev BLEU", lambda r: r.results["dev"].get("bleu"), ".2f", True),
    Column("steps", lambda r: r.results["steps"], ",.0f"),
    Column("parameters", lambda r: r.results["parameters"], ",.0f"),
    Column("tokens/s", lambda r: r.results["tokens_per_second"], ",.0f"),
    Column("GiB", lambda r: r.results["peak_memory_bytes"] / 2**30, ".2f"),
]


def columns_of(table: Table) -> list[Column]:
    of_parts = [Column(f"BLEU on {p}", test_score("bleu", p), ".2f", True) for p in table.parts]
    return [COLUMNS[0], *of_parts, *COLUMNS[1:]]


def cells(table: Table) -> list[list[str]]:
    """The header, then the rows. Columns that would be empty are left out."""
    figures = columns_of(table)
    header = [*table.rows[0].settings, "runs", *(column.name for column in figures), "p"]
    header += [n + end for n in table.contrastive for end in ("", " interval", " p")] + ["folder"]
    body = [
        [
            *row.settings.values(),
            row.status,
            *(column.cell(row) for column in figures),
            _p_values(row.tests.get("BLEU")) if len(table.rows) > 1 else "",
            *(cell for name in table.contrastive for cell in _contrastive_cells(row, name)),
            " ".join(str(run.folder) for run in row.runs if run.status != "finished"),
        ]
        for row in table.rows
    ]
    columns = [column for column in zip(header, *body, strict=True) if any(column[1:])]
    return [[" ".join(cell.split()) for cell in line] for line in zip(*columns, strict=True)]


def legend(tables: list[Table]) -> str:
    return LEGEND + f" {CONTRASTIVE_LEGEND}" * any(table.contrastive for table in tables)


def as_text(tables: list[Table]) -> str:
    parts = [f"{table.title}\n\n{_tabulated(table, 'simple', str)}" for table in tables]
    return "\n\n".join([*parts, legend(tables)])


def as_markdown(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    parts = [f"{escape(t.title)}\n\n{_tabulated(t, 'github', escape)}" for t in tables]
    return "\n\n".join([*parts, escape(legend(tables))])


def as_latex(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in text)

    return "\n\n".join(
        f"\\begin{{table}}\n\\centering\n{_tabulated(table, 'latex_raw', escape)}\n"
        f"\\caption{{{escape(table.title)}. {escape(legend([table]))}}}\n\\end{{table}}"
        for table in tables
    )


def as_csv(tables: list[Table]) -> str:
    """One sheet, with unrounded numbers and each deviation in a column of its own."""
    records = []
    for table in tables:
        for row in table.rows:
            record: dict[str, Any] = {"test set": table.title, **row.settings, "runs": row.status}
            for column in columns_of(table):
                record[column.name], deviation = row.statistic(column.read)
                if column.shows_deviation:
                    record[f"{column.name} deviation"] = deviation
            record["p"] = _p_values(row.tests.get("BLEU"))
            for name in table.contrastive:
                record[name], record[f"{name} deviation"] = row.statistic(
                    contrastive_accuracy(name)
                )
                record[f"{name} low"], record[f"{name} high"] = _interval(row, name) or (None, None)
                record[f"{name} p"] = _p_values(row.tests.get(name))
            record["folders"] = " ".join(str(run.folder) for run in row.runs)
            records.append(record)
    return as_sheet(records)


def _contrastive_cells(row: Row, name: str) -> list[str]:
    interval = _interval(row, name)
    return [
        Column(name, contrastive_accuracy(name), ".1f", True).cell(row),
        describe_interval(interval, ".1f") if interval else "",
        _p_values(row.tests.get(name)),
    ]


def _interval(row: Row, name: str) -> list[float] | None:
    """More seeds bring no new items, so they do not make it narrower."""
    mean, _ = row.statistic(contrastive_accuracy(name))
    return None if mean is None else accuracy_interval(mean, len(row.finished[0].hits[name]))


def _p_values(test: Significance | None) -> str:
    if test is None:
        return ""
    listed = ", ".join(f"{p:.3f}" if p >= 0.0005 else "<0.001" for p in test.p_values)
    return listed + " *" * test.is_significant or "baseline"


def _tabulated(table: Table, style: str, escape: Callable[[str], str]) -> str:
    header, *body = ([escape(cell) for cell in line] for line in cells(table))
    return tabulate(body, header, style, disable_numparse=True)


FORMATS = {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}
