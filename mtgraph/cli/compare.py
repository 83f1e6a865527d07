"""Make a table of runs: what differs, the scores, and whether a gain is significant."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mtgraph
from mtgraph.cli.evaluate import CONTEXTS, add_context_files, cache_dir
from mtgraph.cli.flags import Parser, add_trust
from mtgraph.errors import UserError

if TYPE_CHECKING:
    from mtgraph.analysis.runs import Run

log = logging.getLogger(__name__)

EXAMPLES = [
    "mtgraph compare runs/dense runs/bpt",
    "mtgraph compare runs/graphs --baseline graph=dense --format latex --html graphs.html",
    "mtgraph compare runs/sentences runs/documents --contrastive anaphora.json --context all",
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
    add = parser.add_argument_group("contrastive sets").add_argument
    add(
        "--contrastive",
        type=Path,
        action="append",
        metavar="FILE",
        help="score each finished run on this set; repeat it for several",
    )
    add_context_files(add)
    add("--context", choices=["own", "all"], help="all adds columns for none and for another's")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--parser", metavar="NAME", help="the spaCy pipeline, for graphs that read trees")
    add_trust(parser)
    flags = parser.parse_intermixed_args(arguments)
    if flags.context and not flags.contrastive:
        parser.error("--context goes with --contrastive")
    if flags.context_files and len(flags.contrastive or []) != 1:
        parser.error("--context-files goes with exactly one --contrastive")

    from mtgraph.analysis.compare import compare
    from mtgraph.analysis.runs import find_runs
    from mtgraph.analysis.tables import FORMATS
    from mtgraph.cli.streams import output_lines

    runs = find_runs(flags.folders)
    tables = compare(_with_hits(runs, flags) if flags.contrastive else runs, flags.baseline)
    print(FORMATS[flags.format](tables))
    if flags.html:
        from mtgraph.analysis.page import as_html

        with output_lines(flags.html) as write:
            write([as_html(tables)])


def _with_hits(runs: list["Run"], flags: argparse.Namespace) -> list["Run"]:
    """The runs, of which the finished ones are scored on the contrastive sets."""
    from mtgraph.analysis.compare import CONTEXT_SUFFIXES
    from mtgraph.evaluation.contrastive import answer
    from mtgraph.evaluation.contrastive_sets import read_items

    # A file's whole name cannot be mistaken for another column's.
    names = [path.name for path in flags.contrastive]
    sets = {
        path.name if names.count(path.name) == 1 else str(path): read_items(
            path, flags.context_files
        )
        for path in flags.contrastive
    }
    finished = [run for run in runs if run.status == "finished"]
    keys = "dataset.source_lang", "dataset.target_lang"
    pairs = sorted({"-".join(str(run.settings.get(key)) for key in keys) for run in finished})
    if len(pairs) > 1:
        raise UserError(
            f"A contrastive set is for one language pair, but the runs have {', '.join(pairs)}. "
            "Name only the runs of its pair."
        )
    cache = cache_dir()
    hits: dict[Path, dict[str, list[bool]]] = {run.folder: {} for run in runs}
    for run in finished:
        log.info("Testing %s.", run.folder)
        translator = mtgraph.load(
            run.folder, device=flags.device, trust=flags.trust, parser=flags.parser
        )
        for name, items in sets.items():
            for context in CONTEXTS if flags.context == "all" else ["own"]:
                answers = answer(translator, items, context, cache)
                hits[run.folder][name + CONTEXT_SUFFIXES[context]] = [a.is_correct for a in answers]
    return [replace(run, hits=hits[run.folder]) for run in runs]
