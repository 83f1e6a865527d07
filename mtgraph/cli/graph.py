"""Count the nodes and edges of a graph, and draw it."""

from pathlib import Path

import yaml

from mtgraph.cli.flags import Parser, positive
from mtgraph.errors import UserError, suggest

MAX_DRAWN_TOKENS = 512
EXAMPLES = [
    "mtgraph graph --kind bpt --length 32 -k 2 -o bpt.png",
    "mtgraph graph --kind window --set size=64 --length 4096 --causal",
    "mtgraph graph --kind my_module.my_graph --sentence-length 4 -o mine.svg",
]


def main(arguments: list[str]) -> None:
    parser = Parser("graph", __doc__, EXAMPLES)
    add = parser.add_argument
    add("--kind", default="bpt", help="bpt, dense, window, strided, or your own module.function")
    add("--length", type=positive, default=16, metavar="N", help="tokens (default: 16)")
    add("-k", type=positive, help="in bpt, the nodes read on each side at each level")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="another graph setting")
    add(
        "--sentence-length",
        type=positive,
        metavar="N",
        help="for a graph that takes sentence_starts",
    )
    add("--causal", action="store_true", help="the decoder's graph instead of the encoder's")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png, .svg or .pdf file to draw")
    flags = parser.parse_args(arguments)
    if flags.output and flags.length > MAX_DRAWN_TOKENS:
        raise UserError(f"Up to --length {MAX_DRAWN_TOKENS} can be drawn. To count, leave out -o.")

    from mtgraph.graphs.topology import BUILT_IN, Topology

    if "." not in flags.kind and flags.kind not in BUILT_IN:
        raise UserError(f"There is no --kind {flags.kind}. {suggest(flags.kind, BUILT_IN)}")
    settings = _settings(flags.set + ([f"k={flags.k}"] if flags.k else []))
    topology = Topology({"_target_": BUILT_IN.get(flags.kind, flags.kind), **settings})
    topology.check()
    starts = range(0, flags.length, flags.sentence_length or flags.length)
    whole = topology.build(flags.length, flags.causal, starts)
    counts = f"{whole.num_nodes()} nodes and {whole.num_edges()} edges"
    del whole  # It may take a gigabyte.
    live = topology.graph(flags.length, flags.causal, starts)
    name = " ".join([flags.kind, *(f"{key}={value}" for key, value in topology.settings.items())])
    summary = (
        f"{name}, {'decoder' if flags.causal else 'encoder'}, {flags.length} tokens: "
        f"{counts}, of which {live.nodes} nodes and {len(live.types)} edges are live"
    )
    if flags.output:
        from mtgraph.analysis.graph_plot import draw_graph

        draw_graph(live, flags.causal, summary, flags.output)
    print(summary)


def _settings(assignments: list[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write --set {key}=VALUE.")
        try:
            value = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            value = text
        if settings.setdefault(key, value) != value:
            raise UserError(f"The setting {key} is given twice, with two values. Keep one.")
    return settings
