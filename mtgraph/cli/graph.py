"""Count the nodes and edges of a graph, and draw it: for a length, or over real sentences."""

import argparse
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from mtgraph.cli.flags import Parser, output_file, positive
from mtgraph.config.model import COMPLETE
from mtgraph.errors import UserError, suggest

if TYPE_CHECKING:
    from mtgraph.graphs.text import SourceText
    from mtgraph.graphs.topology import Topology

log = logging.getLogger(__name__)

MAX_DRAWN_TOKENS, MAX_DRAWN_WORDS = 512, 128
EXAMPLES = [
    "mtgraph graph --kind bpt --length 32 -k 2 -o bpt.png",
    "mtgraph graph --kind window --set size=64 --length 4096 --causal",
    "mtgraph graph --kind my_module.my_graph --sentence-length 4 -o mine.svg",
    "mtgraph graph --kind dependency -i test.en.conllu --sentences 2 -o tree.png",
    "mtgraph graph --kind bpt+repeats --text 'Oslo is cold. I like Oslo.' -o repeats.png",
]


def main(arguments: list[str]) -> None:
    flags = _flags(arguments)
    topology = _topology(flags)
    if topology.target in COMPLETE[1:]:
        log.warning(
            f"{flags.kind} chooses among the edges of dense, which are shown. What a model reads "
            "is measured by `mtgraph evaluate RUN --attention`."
        )
    text = _text(flags, topology) if flags.text or flags.input else None
    if text:
        length, starts = len(text.ids), text.sentences[:, 0].tolist()
        if flags.output and length > MAX_DRAWN_WORDS:
            raise UserError(
                f"Up to {MAX_DRAWN_WORDS} tokens of text can be drawn, and this has {length:,}. "
                "Choose fewer sentences or, to count, leave out -o."
            )
    else:
        length = flags.length or 16
        starts = range(0, length, flags.sentence_length or length)
        if topology.reads_text and not flags.causal:
            log.warning("This graph reads the text, and gets a made-up one. Add --text or -i FILE.")
    whole = topology.build(length, flags.causal, starts, text)
    counts = f"{whole.num_nodes()} nodes and {whole.num_edges()} edges"
    del whole  # It may take a gigabyte.
    live = topology.graph(length, flags.causal, starts, text)
    settings = (f"{key}={value}" for key, value in topology.settings.items() if value != ())
    name = " ".join([flags.kind, *settings])
    summary = (
        f"{name}, {'decoder' if flags.causal else 'encoder'}, {length} tokens: "
        f"{counts}, of which {live.nodes} nodes and {len(live.types)} edges are live"
    )
    if flags.output and text:
        from mtgraph.analysis.text_plot import draw_over_text

        draw_over_text(topology, live, text, summary, flags.output)
    elif flags.output:
        from mtgraph.analysis.graph_plot import draw_graph

        draw_graph(live, flags.causal, summary, flags.output)
    print(summary)


def _flags(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("graph", __doc__, EXAMPLES)
    add = parser.add_argument
    kinds = "bpt, dense, window, strided, dependency, repeats, your module.function, or A+B"
    add("--kind", default="bpt", help=kinds)
    add("--length", type=positive, metavar="N", help="tokens (default: 16)")
    add("-k", type=positive, help="in bpt, the nodes read on each side at each level")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="another graph setting")
    add("--sentence-length", type=positive, metavar="N", help="for a graph of sentence_starts")
    add("--causal", action="store_true", help="the decoder's graph instead of the encoder's")
    add(
        "-o", "--output", type=output_file, metavar="FILE", help="a .png, .svg or .pdf file to draw"
    )

    add = parser.add_argument_group("real text, in place of --length").add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--text", action="append", metavar="LINE", help="a sentence; repeat it for several")
    source("-i", "--input", type=Path, metavar="FILE", help="sentences, as text or CoNLL-U")
    add("--sentences", type=_span, metavar="N[-M]", help="which of the file's (default: 1)")
    add("--annotations", type=Path, action="append", metavar="FILE", help="its trees or edges")
    add("--parser", metavar="NAME", help="a spaCy pipeline, such as en_core_web_sm")
    add("--lang", metavar="CODE", help="the text's language (default: the parser's, or en)")
    add("--subwords", type=Path, metavar="RUN", help="cut it as this model does, not into words")
    flags = parser.parse_args(arguments)

    has_text = flags.text or flags.input
    for names, is_possible, need in [
        (("length", "sentence_length", "causal"), not has_text, "cannot go with a text"),
        (("parser", "lang", "subwords"), has_text, "needs --text or -i FILE"),
        (("sentences", "annotations"), flags.input, "needs -i FILE"),
    ]:
        for name in names:
            if getattr(flags, name) and not is_possible:
                raise UserError(f"--{name.replace('_', '-')} {need}. Leave it out.")
    if flags.output and (flags.length or 0) > MAX_DRAWN_TOKENS:
        raise UserError(f"Up to --length {MAX_DRAWN_TOKENS} can be drawn. To count, leave out -o.")
    return flags


def _span(text: str) -> tuple[int, int]:
    first, last = re.fullmatch(r"(.*?)(?:-(.*))?", text, re.DOTALL).groups()  # type: ignore[union-attr]
    return positive(first), positive(first if last is None else last)


def _topology(flags: argparse.Namespace) -> "Topology":
    from mtgraph.graphs.parts import BUILT_IN, UNION
    from mtgraph.graphs.topology import Topology

    names = flags.kind.split("+")
    for name in names:
        if "." not in name and name not in BUILT_IN:
            raise UserError(f"There is no --kind {name}. {suggest(name, BUILT_IN)}")
        if name in ("routed", "recall"):
            raise UserError(
                f"The edges of {name} depend on the model and the text, so it has no picture. See "
                "what a model reads by `mtgraph evaluate RUN --attention`."
            )
    is_union = len(names) > 1
    k = [f"{'bpt.' * is_union}k={flags.k}"] if flags.k else []
    config = {"_target_": BUILT_IN.get(flags.kind, flags.kind)}
    union = {"_target_": UNION, "of": names}
    topology = Topology((union if is_union else config) | _settings(flags.set + k))
    topology.check()
    return topology


def _text(flags: argparse.Namespace, topology: "Topology") -> "SourceText":
    from mtgraph.analysis.text_plot import read_lines
    from mtgraph.data.annotations import kinds_of
    from mtgraph.data.formats.readers import read_side
    from mtgraph.data.parser import parse
    from mtgraph.graphs.parts import BUILT_IN, targets_of
    from mtgraph.model.folder import find_model
    from mtgraph.tokenizers.subwords import Subwords

    lines, lang = flags.text, flags.lang or (flags.parser or "en").partition("_")[0]
    if flags.input:
        lines = read_side(flags.input, lang, "source", annotations=flags.annotations or ()).lines
        first, last = flags.sentences or (1, 1)
        if not first <= last <= len(lines):
            raise UserError(
                f"{flags.input} has {len(lines):,} sentences. Choose among them with --sentences."
            )
        lines = lines[first - 1 : last]
    if not (lines := [line for line in lines if line.strip()]):
        raise UserError("The text is blank. Choose another sentence.")
    if flags.parser:
        lines = parse(lines, flags.parser, lang)
    if topology.reads_annotations and not all(map(kinds_of, lines)):
        raise UserError(
            f"--kind {flags.kind} reads annotations, and this text has none. Give a CoNLL-U file "
            "with -i, or add --parser en_core_web_sm."
        )
    if BUILT_IN["repeats"] in targets_of(topology.config) and not flags.subwords:
        log.warning("A vocabulary says which words are rare. Without --subwords RUN, all are.")
    tokenizer = Subwords.load(find_model(flags.subwords)).source if flags.subwords else None
    return read_lines(topology, lines, tokenizer)


def _settings(assignments: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write --set {key}=VALUE.")
        try:
            value = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            value = text
        section, _, name = key.rpartition(".")  # In a union, such as bpt.k.
        owner = settings.setdefault(section, {}) if section else settings
        if not isinstance(owner, dict) or owner.setdefault(name, value) != value:
            raise UserError(f"The setting {key} is given twice, with two values. Keep one.")
    return settings
