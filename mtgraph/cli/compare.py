"""Make a table of runs: what differs, the scores, and whether a gain is significant."""

from pathlib import Path

from mtgraph.cli.flags import Parser

EXAMPLES = [
    "mtgraph compare runs/dense runs/bpt",
    "mtgraph compare runs/graphs --baseline graph=dense --format latex --html graphs.html",
]


def main(arguments: list[str]) -> None:
    parser = Parser("compare", __doc__, EXAMPLES)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="RUN_OR_SWEEP", help="a run, or a folder of runs")
    add("--baseline", metavar="RUN|KEY=VALUE", help="what to test against (default: the first run)")
    add(
        "--format",
        choices=["text", "markdown", "csv", "latex"],
        default="text",
        help="default: text",
    )
    add("--html", type=Path, metavar="FILE", help="also write a page with curves and sentences")
    flags = parser.parse_intermixed_args(arguments)

    from mtgraph.analysis.compare import compare
    from mtgraph.analysis.runs import find_runs
    from mtgraph.analysis.tables import FORMATS
    from mtgraph.cli.streams import output_lines

    tables = compare(find_runs(flags.folders), flags.baseline)
    print(FORMATS[flags.format](tables))
    if flags.html:
        from mtgraph.analysis.page import as_html

        with output_lines(flags.html) as write:
            write([as_html(tables)])
