"""A comparison as one HTML page, which needs no other file, no script and no network."""

import base64
import io
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from html import escape
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from mtgraph.analysis import breakdown
from mtgraph.analysis.columns import Cell, Column, columns_of
from mtgraph.analysis.compare import Row, Table
from mtgraph.analysis.figures import styled
from mtgraph.analysis.plots import Plot, breakdown_plot, curve_plots, look
from mtgraph.analysis.tables import Chosen, legend, marked, signatures
from mtgraph.evaluation.test_sets import ScoredSet
from mtgraph.metrics import metric_named

SENTENCES_SHOWN = 5  # for each of two systems
CONTEXT_SHOWN = 2  # earlier sentences, for each of those
# In letters: what fits a laptop's screen, and the most in a cell that is kept on one line.
TABLE_WIDTH, WRAPPED = 120, 24
# Finding what two lines share takes quadratic time, so longer ones are shown without marks.
MOST_MARKED = 1000
# A Chinese or Japanese character, a run of other letters, or a sign, with the space after it.
WORD = re.compile(r"(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff.,;:!?]+|\S)\s*")
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { font-size: 1.25rem; margin-top: 3rem; overflow-wrap: anywhere }
h3 { font-size: 1.05rem; margin-top: 2rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #dde1e8 }
body > div { margin-bottom: 1rem }
div th, div td { white-space: nowrap }
.long { white-space: normal; overflow-wrap: anywhere }
summary { cursor: pointer; margin: .5rem 0 }
.sentence { margin-bottom: 1.5rem; table-layout: fixed; overflow-wrap: anywhere }
.sentence th { width: 22%; font-weight: 500; color: #5a6274 }
.sentence td:nth-child(3) { width: 6rem; text-align: right; color: #5a6274 }
.sentence p { margin: 0; font-size: .85rem }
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
    parts += [f"<h2>Learning curves</h2>{_image(plot)}" for plot in curve_plots(tables)]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>mtgraph comparison</title><style>{STYLE}</style><h1>Comparison</h1>\n"
        + "\n".join(parts)
        + "</html>\n"
    )


def _section(table: Table, chosen: Chosen, frequencies: Path | None) -> str:
    html = f"<h2>{escape(table.title)}</h2>"
    for columns in _folded(table, columns_of(table, chosen)):
        body = zip(*(map(_cell, column.cells) for column in columns), strict=True)
        html += _table([column.name for column in columns], body)
    notes = filter(None, [legend([table], chosen), *signatures(table, chosen)])
    html += f"<p>{'<br>'.join(map(escape, notes))}</p>"
    for heading, found in breakdown.breakdowns(table, frequencies).items():
        html += f"<h3>{heading}</h3>" + "".join(_buckets(own, table.scored_rows) for own in found)
    return html + (_disagreements(table.test_set, table.scored_rows) if table.test_set else "")


def _folded(table: Table, columns: list[Column]) -> list[list[Column]]:
    """The columns as tables that each fit a screen and name the rows. A score keeps its tests."""

    def width(columns: Iterable[Column]) -> int:
        texts = ([column.name, *map(marked, column.cells)] for column in columns)
        return sum(min(max(map(len, own)), WRAPPED) + 3 for own in texts)

    names = [column for column in columns if column.kind == "name"]
    if width(names) > TABLE_WIDTH // 2:
        names = [Column("system", "name", [Cell(row.name, {}) for row in table.rows])]
    parts = [list(names)]
    others = (column for column in columns if column.kind != "name")
    for _, (*group,) in groupby(others, lambda column: column.of or column.name):
        if parts[-1][len(names) :] and width(parts[-1] + group) > TABLE_WIDTH:
            parts.append(list(names))
        parts[-1] += group
    return parts


def _cell(cell: Cell) -> str:
    text = f"<strong>{_text(cell.text)}</strong>" if cell.is_best else _text(cell.text)
    return f"{text} {cell.mark}".rstrip()


def _text(text: str) -> str:
    return f'<span class="long">{escape(text)}</span>' if len(text) > WRAPPED else escape(text)


def _table(header: Iterable[str], body: Iterable[Iterable[str]]) -> str:
    """The header is text, and the body is HTML."""
    lines = [_tags("th", map(_text, header)), *(_tags("td", line) for line in body)]
    return f"<div><table><tr>{'</tr><tr>'.join(lines)}</tr></table></div>"


def _tags(tag: str, contents: Iterable[str]) -> str:
    return "".join(f'<{tag} dir="auto">{content}</{tag}>' for content in contents)


def _image(plot: Plot) -> str:
    with styled():
        plot.draw(figure := Figure(plot.size, layout="constrained"))
        figure.savefig(svg := io.BytesIO(), format="svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(plot.name)}" src="data:image/svg+xml;base64,{encoded}">'


def _buckets(found: breakdown.Breakdown, rows: list[Row]) -> str:
    """A picture, and a table of its figures."""
    image = _image(breakdown_plot(found, rows))
    body = [
        [
            f'<span style="color: {look(row)["color"]}">●</span> {_text(row.name)}',
            *(f"{score:{found.style}}" for score in scores),
        ]
        for row, scores in zip(rows, found.scores, strict=True)
    ]
    body.append([found.unit, *(f"{size:,}" for size in found.sizes.values())])
    return f'<section class="buckets">{image}{_table([found.score, *found.sizes], body)}</section>'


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
    note = "<p>In small type are the sentences before it.</p>" * bool(test.document_starts)
    return f"<h3>Where two systems differ most</h3>{note}{''.join(parts)}"


def _sentence(test: ScoredSet, line: int, *systems: _Scored) -> str:
    """Each version of the line, under the sentences before it in that version's document."""
    starts = test.document_starts or [line]
    lines = reversed(range(starts[bisect_right(starts, line) - 1], line))
    before = sorted(islice((n for n in lines if test.sources[n].strip()), CONTEXT_SHOWN))

    def entry(name: str, text: Sequence[str], html: str = "", score: str = "") -> str:
        context = "".join(f'<p dir="auto">{escape(text[n])}</p>' for n in before)
        cells = f'{context}<div dir="auto">{html or escape(text[line])}</div>', score
        return f"<tr>{_tags('th', [escape(name)])}{_tags('td', cells)}</tr>"

    html = entry(f"source, line {line + 1}", test.sources)
    html += "".join(entry("reference", stream) for stream in test.references)
    for own, other in systems, systems[::-1]:
        text = _with_marks(own.lines[line], other.lines[line])
        html += entry(own.row.name, own.lines, text, f"chrF {own.scores[line]:.1f}")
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
