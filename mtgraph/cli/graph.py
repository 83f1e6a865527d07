"""Count the nodes and edges of a topology, and draw it."""

import argparse
from pathlib import Path

import yaml

from mtgraph.cli.flags import positive
from mtgraph.errors import UserError, suggest

MAX_DRAWN_TOKENS = 512


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("mtgraph graph", description=__doc__)
    add = parser.add_argument
    add("--kind", default="bpt", help="bpt, dense, window, strided, or your own module.function")
    add("--length", type=positive, default=16, metavar="N", help="tokens (default: 16)")
    add("-k", type=positive, help="the density of bpt")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="another graph setting")
    add("--sentence-length", type=positive, metavar="N", help="for graphs that know sentences")
    add("--causal", action="store_true", help="the decoder's graph instead of the encoder's")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png, .svg or .pdf file to draw")
    flags = parser.parse_args(arguments)
    if flags.output and flags.length > MAX_DRAWN_TOKENS:
        raise UserError(f"Up to --length {MAX_DRAWN_TOKENS} can be drawn. To count, leave out -o.")

    from mtgraph.graphs.topology import BUILT_IN, Topology

    if "." not in flags.kind and flags.kind not in BUILT_IN:
        raise UserError(f"There is no --kind {flags.kind}. {suggest(flags.kind, BUILT_IN)}")
    settings = dict(map(_setting, flags.set)) | ({"k": flags.k} if flags.k else {})
    topology = Topology({"_target_": BUILT_IN.get(flags.kind, flags.kind), **settings})
    topology.check()
    sequence = flags.length, flags.causal, range(0, flags.length, flags.sentence_length or 10**9)
    whole, live = topology.build(*sequence), topology.graph(*sequence)
    name = " ".join([flags.kind, *(f"{key}={value}" for key, value in topology.settings.items())])
    summary = (
        f"{name}, {'decoder' if flags.causal else 'encoder'}, {flags.length} tokens: "
        f"{whole.num_nodes()} nodes and {whole.num_edges()} edges, of which "
        f"{live.nodes} nodes and {len(live.types)} edges are live"
    )
    if flags.output:
        from mtgraph.analysis.graph_plot import draw_graph

        draw_graph(live, flags.causal, summary, flags.output)
    print(summary)


def _setting(text: str) -> tuple[str, object]:
    key, _, value = text.partition("=")
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError:
        return key, value
