"""A comparison as one HTML page, which needs no other file, no script and no network."""

import base64
import io
import textwrap
from collections.abc import Iterable
from html import escape

from matplotlib.figure import Figure
from sacrebleu.metrics import CHRF

from mtgraph.analysis.compare import Row, Table
from mtgraph.analysis.figures import styled
from mtgraph.analysis.tables import cells, legend

SENTENCES_SHOWN = 10
LABEL_WIDTH = 110
CURVES = [
    ("train", "loss", "training loss"),
    ("dev", "loss", "dev loss"),
    ("dev", "bleu", "dev BLEU"),
]
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2330; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { font-size: 1.1rem; margin-top: 2.5rem; overflow-wrap: anywhere }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #dde1e8 }
.sentence { margin-bottom: 1.5rem }
.sentence th { width: 22%; font-weight: 500; color: #5a6274 }
.sentence td:nth-child(3) { width: 6rem; text-align: right; color: #5a6274 }
p { color: #5a6274 }
img { width: 100% }
"""


def as_html(tables: list[Table]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>mtgraph comparison</title><style>{STYLE}</style><h1>Comparison</h1>\n"
        + "\n".join(map(_section, tables))
        + "</html>\n"
    )


def _section(table: Table) -> str:
    header, *body = cells(table)
    lines = [_tags("th", header), *(_tags("td", line) for line in body)]
    return (
        f"<h2>{escape(table.title)}</h2><div><table><tr>{'</tr><tr>'.join(lines)}</tr></table>"
        f"</div><p>{escape(legend([table]))}</p><h3>Learning curves</h3>{_curves(table.rows)}"
        + _disagreements([row for row in table.rows if any(run.test_set for run in row.runs)])
    )


def _tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} dir="auto">{escape(text)}</{tag}>' for text in texts)


def _curves(rows: list[Row]) -> str:
    svg = io.BytesIO()
    with styled():
        labels = {row.name: textwrap.fill(row.name, LABEL_WIDTH) for row in rows}
        legend_lines = sum(label.count("\n") + 1 for label in labels.values())
        figure = Figure((11, 3.4 + 0.19 * legend_lines), layout="constrained")
        lines = {}
        for axes, (split, key, title) in zip(figure.subplots(1, 3), CURVES, strict=True):
            axes.set(title=title, xlabel="step")
            axes.grid(alpha=0.3)
            for index, row in enumerate(rows):
                look = {"color": f"C{index}", "linestyle": ["-", "--", ":"][index // 10 % 3]}
                for points in filter(None, (run.curve(split, key) for run in row.runs)):
                    look["marker"] = "." if len(points) < 30 else ""
                    (lines[row.name],) = axes.plot(*zip(*points, strict=True), **look)
        if lines:
            names = [labels[name] for name in lines]
            figure.legend(lines.values(), names, loc="outside lower left", frameon=False)
        figure.savefig(svg, format="svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="Loss and BLEU against steps" src="data:image/svg+xml;base64,{encoded}">'


def _disagreements(rows: list[Row]) -> str:
    """The sentences with the widest gap in chrF between the rows' first runs."""
    if len(rows) < 2:
        return ""
    runs, chrf = [row.finished[0] for row in rows], CHRF()
    assert runs[0].test_set
    sources, references, _ = runs[0].test_set
    scores = [
        [chrf.sentence_score(run.hypotheses[line], own).score for run in runs]
        for line, own in enumerate(zip(*references, strict=True))
    ]
    gaps = {line: max(own) - min(own) for line, own in enumerate(scores) if max(own) > min(own)}
    parts = ["<h3>Where the systems differ most</h3>" if gaps else ""]
    for line in sorted(gaps, key=lambda line: -gaps[line])[:SENTENCES_SHOWN]:
        entries = [
            (f"source, line {line + 1}", sources[line], ""),
            *(("reference", stream[line], "") for stream in references),
        ]
        for row, run, score in zip(rows, runs, scores[line], strict=True):
            entries.append((row.name, run.hypotheses[line], f"chrF {score:.1f}"))
        html = "".join(f"<tr>{_tags('th', e[:1])}{_tags('td', e[1:])}</tr>" for e in entries)
        parts.append(f'<table class="sentence">{html}</table>')
    return "".join(parts)
