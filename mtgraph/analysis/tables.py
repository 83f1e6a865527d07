"""A comparison as text: for the terminal, Markdown, LaTeX and spreadsheets."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from mtgraph.analysis.compare import RESAMPLES, SIGNIFICANCE_LEVEL, Row, Table, test_score

LEGEND = (
    f"Mean ± standard deviation over the runs. p: paired bootstrap of BLEU against the baseline, "
    f"{RESAMPLES} resamples, for each seed. *: below {SIGNIFICANCE_LEVEL} for every seed, in one "
    "direction."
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
    """A figure of results.json, with its heading and its number format."""

    name: str
    read: Callable[[dict], Any]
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
    Column("contrastive", lambda r: r.get("contrastive", {}).get("accuracy"), ".1f", True),
    Column("dev BLEU", lambda r: r["dev"].get("bleu"), ".2f", True),
    Column("steps", lambda r: r["steps"], ",.0f"),
    Column("parameters", lambda r: r["parameters"], ",.0f"),
    Column("tokens/s", lambda r: r["tokens_per_second"], ",.0f"),
    Column("GiB", lambda r: r["peak_memory_bytes"] / 2**30, ".2f"),
]


def columns_of(table: Table) -> list[Column]:
    of_parts = [Column(f"BLEU on {p}", test_score("bleu", p), ".2f", True) for p in table.parts]
    return [COLUMNS[0], *of_parts, *COLUMNS[1:]]


def cells(table: Table) -> list[list[str]]:
    """The header, then the rows. Columns that would be empty are left out."""
    figures = columns_of(table)
    header = [*table.rows[0].settings, "runs", *(column.name for column in figures), "p", "folder"]
    body = [
        [
            *row.settings.values(),
            row.status,
            *(column.cell(row) for column in figures),
            _p_values(row) if len(table.rows) > 1 else "",
            " ".join(str(run.folder) for run in row.runs if run.status != "finished"),
        ]
        for row in table.rows
    ]
    columns = [column for column in zip(header, *body, strict=True) if any(column[1:])]
    return [[" ".join(cell.split()) for cell in line] for line in zip(*columns, strict=True)]


def as_text(tables: list[Table]) -> str:
    parts = [f"{table.title}\n\n{_tabulated(table, 'simple', str)}" for table in tables]
    return "\n\n".join([*parts, LEGEND])


def as_markdown(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    parts = [f"{escape(t.title)}\n\n{_tabulated(t, 'github', escape)}" for t in tables]
    return "\n\n".join([*parts, escape(LEGEND)])


def as_latex(tables: list[Table]) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in text)

    return "\n\n".join(
        f"\\begin{{table}}\n\\centering\n{_tabulated(table, 'latex_raw', escape)}\n"
        f"\\caption{{{escape(table.title)}. {escape(LEGEND)}}}\n\\end{{table}}"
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
            record["p"] = _p_values(row)
            record["folders"] = " ".join(str(run.folder) for run in row.runs)
            records.append(record)
    names = list({name: None for r in records for name, value in r.items() if value is not None})
    sheet = io.StringIO()
    lines: list[list[Any]] = [names, *([r.get(name) for name in names] for r in records)]
    for line in lines:
        csv.writer(sheet, lineterminator="\n").writerow(map(_not_a_formula, line))
    return sheet.getvalue().removesuffix("\n")


def _p_values(row: Row) -> str:
    listed = ", ".join(f"{p:.3f}" for p in row.p_values) + " *" * row.is_significant
    return "baseline" if row.is_baseline else listed


def _tabulated(table: Table, style: str, escape: Callable[[str], str]) -> str:
    header, *body = ([escape(cell) for cell in line] for line in cells(table))
    return tabulate(body, header, style, disable_numparse=True)


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{value}" if is_risky else value


FORMATS = {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}
