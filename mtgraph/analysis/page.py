"""A comparison as one HTML page, which needs no other file, no script and no network."""

import base64
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from mtgraph.analysis import breakdown
from mtgraph.analysis.columns import Cell, columns_of
from mtgraph.analysis.compare import Row, Table
from mtgraph.analysis.figures import styled
from mtgraph.analysis.tables import Chosen, legend, signatures
from mtgraph.evaluation.test_sets import ScoredSet
from mtgraph.metrics import metric_named

SENTENCES_SHOWN = 5  # for each of two systems
LABEL_WIDTH = 110
# Finding what two lines share takes quadratic time, so longer ones are shown without marks.
MOST_MARKED = 1000
# A Chinese or Japanese character, a run of other letters, or a sign, with the space after it.
WORD = re.compile(r"(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff.,;:!?]+|\S)\s*")
CURVES = [
    ("train", "loss", "training loss"),
    ("dev", "loss", "dev loss"),
    ("dev", "bleu", "dev BLEU"),
]
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { font-size: 1.25rem; margin-top: 3rem; overflow-wrap: anywhere }
h3 { font-size: 1.05rem; margin-top: 2rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #dde1e8 }
div th, div td { white-space: nowrap }
summary { cursor: pointer; margin: .5rem 0 }
.sentence { margin-bottom: 1.5rem; table-layout: fixed; overflow-wrap: anywhere }
.sentence th { width: 22%; font-weight: 500; color: #5a6274 }
.sentence td:nth-child(3) { width: 6rem; text-align: right; color: #5a6274 }
.buckets { display: flex; flex-wrap: wrap; gap: 0 1.5rem; align-items: center; margin: .5rem 0 }
.buckets img { width: 26rem; max-width: 100% }
.buckets div { flex: 1 1 28rem }
p { color: #5a6274; overflow-wrap: anywhere }
mark { background: #ffe9a8; color: inherit }
img { width: 100% }
"""


class _Scored(NamedTuple):
    row: Row
    lines: Sequence[str]
    scores: np.ndarray


def as_html(tables: list[Table], chosen: Chosen = None, frequencies: Path | None = None) -> str:
    """frequencies: the text in which words are counted, in place of each test set's references."""
    parts = [_section(table, chosen, frequencies) for table in tables]
    for group in dict.fromkeys(table.group for table in tables):
        rows = {row.place: row for table in tables if table.group == group for row in table.rows}
        parts.append(_curves([rows[place] for place in sorted(rows)]))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>mtgraph comparison</title><style>{STYLE}</style><h1>Comparison</h1>\n"
        + "\n".join(parts)
        + "</html>\n"
    )


def _section(table: Table, chosen: Chosen, frequencies: Path | None) -> str:
    columns = columns_of(table, chosen)
    body = zip(*(map(_cell, column.cells) for column in columns), strict=True)
    notes = "<br>".join(
        map(escape, filter(None, [legend([table], chosen), *signatures(table, chosen)]))
    )
    html = f"<h2>{escape(table.title)}</h2>{_table([c.name for c in columns], body)}<p>{notes}</p>"
    if not (test := table.test_set):
        return html
    rows = [row for row in table.rows if row.statistics]
    html += "<h3>By length</h3>"
    html += "".join(_buckets(breakdown.by_length(test, rows, m), rows) for m in table.metrics)
    text: Sequence[str] = test.read_target(frequencies).lines if frequencies else test.references[0]
    counts = breakdown.count_words(test, text)
    where = frequencies.name if frequencies else "the reference"
    html += "<h3>By word frequency</h3>"
    html += _buckets(breakdown.by_frequency(test, rows, counts, where), rows)
    if test.document_starts:
        html += "<h3>By position in the document</h3>"
        html += "".join(_buckets(breakdown.by_position(test, rows, m), rows) for m in table.metrics)
    return html + _disagreements(test, rows)


def _cell(cell: Cell) -> str:
    text = f"<strong>{escape(cell.text)}</strong>" if cell.is_best else escape(cell.text)
    return f"{text} {cell.mark}".rstrip()


def _table(header: Iterable[str], body: Iterable[Iterable[str]]) -> str:
    """The header is text, and the body is HTML."""
    lines = [_tags("th", map(escape, header)), *(_tags("td", line) for line in body)]
    return f"<div><table><tr>{'</tr><tr>'.join(lines)}</tr></table></div>"


def _tags(tag: str, contents: Iterable[str]) -> str:
    return "".join(f'<{tag} dir="auto">{content}</{tag}>' for content in contents)


def _look(row: Row) -> dict[str, Any]:
    """A system looks the same in every picture."""
    return {"color": to_hex(f"C{row.place}"), "linestyle": ["-", "--", ":"][row.place // 10 % 3]}


def _image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{encoded}">'


def _buckets(found: breakdown.Breakdown, rows: list[Row]) -> str:
    """A picture, and a table of its figures that is also its key."""
    with styled():
        figure = Figure((4.4, 2.4), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=found.by, ylabel=found.score)
        axes.grid(alpha=0.3)
        for row, scores in zip(rows, found.scores, strict=True):
            axes.plot(list(found.sizes), scores, marker="o", markersize=4, **_look(row))
        image = _image(figure, f"{found.score} by {found.by}")
    body = [
        [
            f'<span style="color: {_look(row)["color"]}">●</span> {escape(row.name)}',
            *(f"{score:{found.style}}" for score in scores),
        ]
        for row, scores in zip(rows, found.scores, strict=True)
    ]
    body.append([found.unit, *(f"{size:,}" for size in found.sizes.values())])
    return f'<section class="buckets">{image}{_table([found.score, *found.sizes], body)}</section>'


def _curves(rows: list[Row]) -> str:
    with styled():
        labels = {row.name: textwrap.fill(row.name, LABEL_WIDTH) for row in rows}
        legend_lines = sum(label.count("\n") + 1 for label in labels.values())
        figure = Figure((11, 3.4 + 0.19 * legend_lines), layout="constrained")
        lines = {}
        for axes, (split, key, title) in zip(figure.subplots(1, 3), CURVES, strict=True):
            axes.set(title=title, xlabel="step")
            axes.grid(alpha=0.3)
            for row in rows:
                for points in filter(None, (run.curve(split, key) for run in row.runs)):
                    look = _look(row) | {"marker": "." if len(points) < 30 else ""}
                    (lines[row.name],) = axes.plot(*zip(*points, strict=True), **look)
        if not lines:
            return ""
        names = [labels[name] for name in lines]
        figure.legend(lines.values(), names, loc="outside lower left", frameon=False)
        return "<h2>Learning curves</h2>" + _image(figure, "Loss and BLEU against steps")


def _disagreements(test: ScoredSet, rows: list[Row]) -> str:
    """For each row's first run, the sentences with the widest gaps in chrF to the baseline's."""
    chrf = metric_named("chrf", test.languages[1])

    def scored(row: Row) -> _Scored:
        lines = breakdown.outputs_of(row, test)[0]
        known = row.statistics.get(chrf.title) or [chrf.statistics([], lines, test.references)]
        return _Scored(row, lines, chrf.sentence_scores(known[0]))

    if len(rows) < 2:
        return ""
    baseline, *others = map(scored, sorted(rows, key=lambda row: not row.is_baseline))
    parts: list[str] = []
    for other in others:
        html = ""
        for winner, loser in (other, baseline), (baseline, other):
            gaps = winner.scores - loser.scores
            widest = np.argsort(-gaps, kind="stable")[:SENTENCES_SHOWN]
            if lines := [line for line in widest.tolist() if gaps[line] > 0]:
                html += f"<h4>Better in {escape(winner.row.name)}</h4>"
                html += "".join(_sentence(test, line, winner, loser) for line in lines)
        summary = f"<summary>{escape(other.row.name)} against {escape(baseline.row.name)}</summary>"
        html = html or "<p>Every sentence has the same chrF in both.</p>"
        parts.append(f"<details{'' if parts else ' open'}>{summary}{html}</details>")
    return "<h3>Where two systems differ most</h3>" + "".join(parts)


def _sentence(test: ScoredSet, line: int, *systems: _Scored) -> str:
    entries = [(f"source, line {line + 1}", escape(test.sources[line]), "")]
    entries += [("reference", escape(stream[line]), "") for stream in test.references]
    for own, other in systems, systems[::-1]:
        text = _with_marks(own.lines[line], other.lines[line])
        entries.append((escape(own.row.name), text, f"chrF {own.scores[line]:.1f}"))
    html = "".join(f"<tr>{_tags('th', e[:1])}{_tags('td', e[1:])}</tr>" for e in entries)
    return f'<table class="sentence">{html}</table>'


def _with_marks(text: str, other: str) -> str:
    """As HTML, with the words marked that `other` does not share."""
    ours, theirs = (WORD.findall(line) for line in (text, other))
    if len(ours) + len(theirs) > MOST_MARKED:
        return escape(text)
    bare, their_bare = ([word.strip() for word in side] for side in (ours, theirs))
    matcher = SequenceMatcher(None, bare, their_bare, autojunk=False)
    html = ""
    for change, start, stop, _, _ in matcher.get_opcodes():
        words = escape("".join(ours[start:stop]))
        html += f"<mark>{words}</mark>" if words and change != "equal" else words
    return html
