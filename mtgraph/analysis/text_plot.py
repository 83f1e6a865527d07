"""Draws an encoder's graph over the words of real sentences."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import FancyArrowPatch, Patch
from matplotlib.path import Path as Curve

from mtgraph.analysis.figures import picture
from mtgraph.analysis.graph_plot import ACCENT, GREY, boxes
from mtgraph.data.annotations import TREES, AnnotatedLine, Annotation, kinds_of
from mtgraph.graphs import linked
from mtgraph.graphs.edges import bounds
from mtgraph.graphs.parts import BUILT_IN, Part
from mtgraph.graphs.sequence import Graph
from mtgraph.graphs.text import SourceText
from mtgraph.graphs.topology import Topology
from mtgraph.graphs.words import Lexicon
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer

SPAN = "#86b3d1"
CELL_INCHES, LETTER_INCHES, LEVEL_INCHES = 0.15, 0.075, 0.24
# An arrow's source, its reader and its label.
Arrow = tuple[int, int, str]


def read_lines(topology: Topology, lines: Sequence[str], tokenizer: Tokenizer | None) -> SourceText:
    """One sequence with no special tokens. Without a `tokenizer`, each word is a token."""
    if tokenizer:
        lexicon, sentences = Lexicon.of(tokenizer), tokenizer.encode(lines)
        offsets = list(map(tokenizer.offsets, lines, sentences))
        ids = np.array([*chain(*sentences)], dtype=np.int64)
    else:
        offsets = list(map(_word_offsets, lines))
        words = [
            " " * (not start or line[start - 1].isspace()) + line[start:stop]
            for line, own in zip(lines, offsets, strict=True)
            for start, stop in own
        ]
        names, ids = np.unique(words, return_inverse=True)
        lexicon = Lexicon(names.tolist(), [name.encode() for name in names], [])
    rows = bounds([len(own) for own in offsets])
    annotations = None
    if all(isinstance(line, AnnotatedLine) for line in lines):
        annotations = list(map(Annotation.of, lines, offsets))  # type: ignore[arg-type]
    topology.lexicon = lexicon
    return topology.read(ids, rows[[0, -1]], np.array([*pairwise(rows)]), [annotations])


def draw_over_text(
    topology: Topology, graph: Graph, text: SourceText, title: str, path: Path
) -> None:
    """Above, the links that the text decides. Below, all that each token reads."""
    pieces = text.argument("pieces", 0)
    names = [piece.removeprefix(SPACE_MARK) or SPACE_MARK for piece in pieces]
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name in names]
    arrows = [arrow for part in topology.parts for arrow in _arrows(part, text)]
    levels = _levels(arrows, len(names))
    widths = np.array([LETTER_INCHES * max(len(name), 4) + 0.1 for name in names])
    top, side = LEVEL_INCHES * max(levels, default=0) + 0.8, CELL_INCHES * len(names) + 1.4
    with picture(path, max(widths.sum(), side + 2, 10), top + side + 0.6) as figure:
        figure.suptitle(title.replace(": ", ":\n"))
        above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=[top, side])[:, 0]
        _draw_arrows(above.subplots(), arrows, levels, names, widths, text)
        _draw_matrix(below.subplots(), graph, topology, text, arrows, names)


def _word_offsets(line: str) -> np.ndarray:
    """[words, 2]. They are the tree's words, or else punctuation is cut off."""
    if TREES in kinds_of(line):
        cuts = [n for arc in line.arcs for n in (arc.start, arc.stop)]  # type: ignore[attr-defined]
    else:
        signs = (n for n, letter in enumerate(line) if unicodedata.category(letter)[0] in "PS")
        cuts = [cut for n in signs for cut in (n, n + 1)]
    cuts += [cut for word in re.finditer(r"\S+", line) for cut in word.span()]
    return np.array([(a, b) for a, b in pairwise(sorted({*cuts})) if line[a:b].strip()])


def _arrows(part: Part, text: SourceText) -> list[Arrow]:
    if part.function.name == BUILT_IN["dependency"]:
        assert text.arcs
        heads, dependents, labels = text.arcs
        own = tuple(part.function.settings["labels"])
        names = [(*linked.LABELS, *own)[linked.label_number(label, own)] for label in labels]
        return list(zip(heads[:, 0].tolist(), dependents[:, 0].tolist(), names, strict=True))
    if (links := part.links(text)) is not None:
        shown = (links[0] < links[1]) & np.isin(links[1], text.word_bounds)
        return [(source, reader, "") for source, reader, _ in links[:, shown].T.tolist()]
    if not part.reads:
        return []
    # In a user's graph, an edge is a link unless most tokens have one of its type and distance.
    length = len(text.ids)
    edges = part.build(length, False, text.sentences[:, 0].tolist(), text).as_array().T.tolist()
    counts = Counter((reader - source, kind) for source, reader, kind in edges)
    return [
        (source, reader, str(kind))
        for source, reader, kind in edges
        if max(source, reader) < length
        and 2 * counts[reader - source, kind] <= length - abs(reader - source)
    ]


def _levels(arrows: list[Arrow], length: int) -> list[int]:
    """Each arrow passes over the shorter ones that share a gap between two tokens with it."""
    heights, levels = np.zeros(length, dtype=int), [1] * len(arrows)
    for index in sorted(range(len(arrows)), key=lambda n: abs(arrows[n][0] - arrows[n][1])):
        gaps = heights[slice(*sorted(arrows[index][:2]))]
        gaps[:] = levels[index] = gaps.max(initial=0) + 1
    return levels


def _draw_arrows(
    axes: Axes,
    arrows: list[Arrow],
    levels: list[int],
    names: list[str],
    widths: np.ndarray,
    text: SourceText,
) -> None:
    middles = widths.cumsum() - widths / 2
    for middle, name in zip(middles, names, strict=True):
        axes.text(middle, -0.2, name, ha="center", va="top")
    for start in text.sentences[1:, 0]:
        axes.plot([widths[:start].sum()] * 2, [-0.9, 0], color=GREY)
    for (source, reader, label), level in zip(arrows, levels, strict=True):
        stop = middles[reader]
        start = middles[source] + 0.07 * np.sign(reader - source)
        inwards = 0.08 * np.sign(reader - source)
        corners = [(start, 0), (start + inwards, level), (stop - inwards, level), (stop, 0)]
        if source == reader:
            level = max(levels) + 1
            corners = [(stop, level), (stop, 0)]
        arrow = FancyArrowPatch(path=Curve(corners), arrowstyle="-|>", mutation_scale=7)
        arrow.set(color=ACCENT, linewidth=0.8)
        axes.add_patch(arrow)
        box = {"facecolor": "white", "edgecolor": "none", "pad": 0.4}
        axes.text((start + stop) / 2, level, label, size=7, ha="center", va="center", bbox=box)
    axes.set(xlim=(0, widths.sum()), ylim=(-1, max(levels, default=0) + 1.4))
    axes.set_axis_off()


def _draw_matrix(
    axes: Axes,
    graph: Graph,
    topology: Topology,
    text: SourceText,
    arrows: list[Arrow],
    names: list[str],
) -> None:
    first, last = graph.extents()
    into_token = graph.destinations < graph.tokens
    sources, readers = graph.sources[into_token], graph.destinations[into_token]
    links = topology.links(text)
    ends = [arrow[:2] for arrow in arrows] + ([] if links is None else links[:2].T.tolist())
    linked_sources, linked_readers = np.array(ends, dtype=int).reshape(-1, 2).T
    layers = {
        "a span": (SPAN, sources[sources >= graph.tokens], readers[sources >= graph.tokens]),
        "a token": (GREY, sources[sources < graph.tokens], readers[sources < graph.tokens]),
        "a link": (ACCENT, linked_sources, linked_readers),
    }
    handles = []
    for label, (colour, read, rows) in layers.items():
        if len(read):
            cells = boxes(first[read], last[read], rows, 0.42)
            axes.add_collection(PolyCollection(cells, facecolors=colour))
            handles.append(Patch(color=colour, label=label))
    axes.set(xlim=(-0.6, len(names) - 0.4), ylim=(len(names) - 0.4, -0.6), aspect="equal")
    axes.set_xticks(range(len(names)), names, rotation=90, size=8)
    axes.set_yticks(range(len(names)), names, size=8)
    axes.legend(
        handles=handles, title="A row reads", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
