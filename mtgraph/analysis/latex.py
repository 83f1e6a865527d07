"""A comparison as tables for a paper. The test sets of a group stand side by side."""

import re
from collections import Counter
from itertools import groupby

from mtgraph.analysis.columns import Cell, Column, columns_of
from mtgraph.analysis.compare import BETTER, CONTRASTIVE, DOCUMENT_SCORES, WORSE, Table
from mtgraph.analysis.tables import Chosen, legend, signatures

ESCAPES = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    WORSE: r"$\dagger$",
}
MARKS = {"": "", BETTER: r"$^{*}$", WORSE: r"$^{\dagger}$"}
# A column under the name of its test set, or under "", with its cells by their rows' places.
Placed = tuple[str, Column, dict[int, Cell]]


def as_latex(tables: list[Table], chosen: Chosen = None) -> str:
    groups = groupby(tables, lambda table: table.group)
    labels: Counter[str] = Counter()
    parts = [_table(list(group), chosen, labels) for _, group in groups]
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *parts])


def _table(tables: list[Table], chosen: Chosen, labels: Counter[str]) -> str:
    """labels: counts those that are taken."""
    chosen = _paper_columns(tables) if chosen is None else chosen
    columns = _side_by_side(tables, chosen)
    names = [table.test_set.name for table in tables if table.test_set] + tables[0].contrastive[:1]
    label = "-".join(re.findall("[a-z0-9]+", " ".join(dict.fromkeys(names)).lower())) or "systems"
    labels[label] += 1
    places = sorted({row.place for table in tables for row in table.rows})
    body = [[_cell(column, cells.get(n)) for _, column, cells in columns] for n in places]
    header = [_escape(column.name) for _, column, _ in columns]
    widths = [max(map(len, texts)) for texts in zip(header, *body, strict=True)]
    header_line, *body_lines = (
        " & ".join(map(str.ljust, line, widths)) + r" \\" for line in [header, *body]
    )
    layout = "".join(map(_alignment, columns))
    return "\n".join(
        [
            *(r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{{layout}}}", r"\toprule"),
            *_set_names(columns),
            *(header_line, r"\midrule", *body_lines, r"\bottomrule", r"\end{tabular}"),
            rf"\caption{{{_caption(tables, chosen)}}}",
            rf"\label{{tab:{label}{f':{labels[label]}' * (labels[label] > 1)}}}",
            r"\end{table}",
        ]
    )


def _paper_columns(tables: list[Table]) -> list[str]:
    """The scores, and the number of runs unless it is always one."""
    has_runs = any(row.status != "1" for table in tables for row in table.rows)
    metrics = [metric.title for table in tables for metric in table.metrics]
    return ["runs"] * has_runs + [*metrics, *DOCUMENT_SCORES, CONTRASTIVE]


def _side_by_side(tables: list[Table], chosen: Chosen) -> list[Placed]:
    """Columns that do not depend on the test set come once, before or after those that do."""
    before: dict[str, Placed] = {}
    after: dict[str, Placed] = {}
    of_sets: list[Placed] = []
    has_one_pair = len({table.test_set.languages for table in tables if table.test_set}) == 1
    for table in tables:
        name, test, shared = "", table.test_set, before
        if test and tables[1:]:
            name = test.name if has_one_pair else f"{test.name} {'-'.join(test.languages)}"
        titles = [*DOCUMENT_SCORES, *(metric.title for metric in table.metrics)]
        for column in columns_of(table, chosen):
            cells = {row.place: cell for row, cell in zip(table.rows, column.cells, strict=True)}
            if (column.of or column.name) in titles:
                of_sets.append((name, column, cells))
                shared = after
            else:
                known = before if column.name in before else shared
                merged = known.setdefault(column.name, ("", column, {}))[2]
                merged |= cells | merged
    return [*before.values(), *of_sets, *after.values()]


def _set_names(columns: list[Placed]) -> list[str]:
    """A line of headings that span their columns, and the rules under them."""
    headings, rules, first = [], [], 1
    for name, members in groupby(name for name, _, _ in columns):
        count = len(list(members))
        if name:
            headings.append(rf"\multicolumn{{{count}}}{{c}}{{{_escape(name)}}}")
            rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        else:
            headings += [""] * count
        first += count
    return [" & ".join(headings) + r" \\", " ".join(rules)] if rules else []


def _alignment(placed: Placed) -> str:
    """Figures line up on the right, unless some go on with a deviation."""
    _, column, cells = placed
    is_text = column.kind in ("name", "p") or any("±" in cell.text for cell in cells.values())
    return "l" if is_text else "r"


def _cell(column: Column, cell: Cell | None) -> str:
    if not cell or not cell.text:
        return "--" if column.kind == "score" else ""
    if column.kind != "score":
        return _escape(cell.text) + MARKS[cell.mark]
    mean, plus_minus, deviation = cell.text.replace("-", "$-$").partition(" ± ")
    mean = rf"\textbf{{{mean}}}" if cell.is_best else mean
    mark = rf"\rlap{{{MARKS[cell.mark]}}}" if cell.mark else ""
    return mean + _escape(plus_minus) + deviation + mark


def _caption(tables: list[Table], chosen: Chosen) -> str:
    shown = [(table, column) for table in tables for column in columns_of(table, chosen)]
    # A test set is named only if a score on it is shown.
    scored = [
        t.title for t, column in shown if column.kind == "score" and not column.is_contrastive
    ]
    titles = "; ".join(dict.fromkeys(scored))
    has_best = any(cell.is_best for _, column in shown for cell in column.cells)
    sets_of: dict[str, list[str]] = {}
    for table in tables:
        for signature in signatures(table, chosen):
            sets_of.setdefault(signature, []).append(table.title.partition(",")[0])
    signed = "; ".join(
        signature + f" on {', '.join(names)}" * (len(names) < len(tables))
        for signature, names in sets_of.items()
    )
    sentences = [titles and f"{titles}.", "The best is in bold." * has_best, legend(tables, chosen)]
    sentences.append(signed and f"Signatures: {signed}.")
    text = _escape(" ".join(" ".join(sentences).split()))
    return text.replace(r"\textbar{}", r"\textbar\hspace{0pt}")  # So that a signature can break.


def _escape(text: str) -> str:
    escaped = "".join(ESCAPES.get(character, character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would be set as a dash.
