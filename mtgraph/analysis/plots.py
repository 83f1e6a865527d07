"""The plots of a comparison, for its page or as files."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from mtgraph.analysis.breakdown import Breakdown, breakdowns
from mtgraph.analysis.compare import Row, Table
from mtgraph.analysis.figures import picture

# A legend's letters to the inch, and the inches of each of its lines.
LETTERS, LINE = 11, 0.19
CURVES = [
    ("train", "loss", "training loss"),
    ("dev", "loss", "dev loss"),
    ("dev", "bleu", "dev BLEU"),
]


class Plot(NamedTuple):
    """size: in inches. draw: fills a figure of that size."""

    name: str
    size: tuple[float, float]
    draw: Callable[[Figure], None]


def save_plots(tables: list[Table], frequencies: Path | None, folder: Path, kind: str) -> int:
    """Returns their number."""
    named = [(f"{'' if n == 1 else n} {p.name}", p) for n, p in enumerate(curve_plots(tables), 1)]
    for number, table in enumerate(tables, 1):
        name = f"{number} {table.test_set and table.test_set.name[-40:]}"
        for found in (own for kinds in breakdowns(table, frequencies).values() for own in kinds):
            plot = breakdown_plot(found, table.scored_rows)
            named.append((f"{name} {plot.name}", plot))
    for name, plot in named:
        stem = "-".join(re.findall(r"[\w+]+", name.lower()))
        with picture(folder / f"{stem}.{kind}", *plot.size) as figure:
            plot.draw(figure)
    return len(named)


def breakdown_plot(found: Breakdown, rows: list[Row]) -> Plot:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.set(xlabel=found.by, ylabel=found.score)
        axes.grid(alpha=0.3)
        lines = [
            axes.plot(list(found.sizes), scores, marker="o", markersize=4, **look(row))[0]
            for row, scores in zip(rows, found.scores, strict=True)
        ]
        figure.legend(lines, _labels(rows, 4.4), loc="outside lower left", frameon=False)

    return Plot(f"{found.score} by {found.by}", _with_legend(rows, 4.4, 2.5), draw)


def curve_plots(tables: list[Table]) -> Iterator[Plot]:
    """One for each group of tables that has trained runs."""
    for group in dict.fromkeys(table.group for table in tables):
        of_place = {row.place: row for t in tables if t.group == group for row in t.rows}
        rows = [
            row
            for _, row in sorted(of_place.items())
            if any(run.curve(split, key) for run in row.runs for split, key, _ in CURVES)
        ]
        if rows:
            yield Plot("learning curves", _with_legend(rows, 11, 3.4), partial(_draw_curves, rows))


def look(row: Row) -> dict[str, Any]:
    """A system looks the same in every picture."""
    return {"color": to_hex(f"C{row.place}"), "linestyle": ["-", "--", ":"][row.place // 10 % 3]}


def _draw_curves(rows: list[Row], figure: Figure) -> None:
    lines = {}
    for axes, (split, key, title) in zip(figure.subplots(1, 3), CURVES, strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        for row in rows:
            for points in filter(None, (run.curve(split, key) for run in row.runs)):
                style = look(row) | {"marker": "." if len(points) < 30 else ""}
                (lines[row.place],) = axes.plot(*zip(*points, strict=True), **style)
    handles = [lines[row.place] for row in rows]
    figure.legend(handles, _labels(rows, 11), loc="outside lower left", frameon=False)


def _labels(rows: Sequence[Row], width: float) -> list[str]:
    return [textwrap.fill(row.name, int(LETTERS * width)) for row in rows]


def _with_legend(rows: Sequence[Row], width: float, height: float) -> tuple[float, float]:
    return width, height + LINE * sum(label.count("\n") + 1 for label in _labels(rows, width))
