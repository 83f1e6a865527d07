"""Draws a topology: what one token reads, and what all of them read."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mtgraph.analysis.figures import picture
from mtgraph.graphs.sequence import Graph

ACCENT, GREY = "#d1495b", "#c9ced6"


def draw_graph(graph: Graph, causal: bool, title: str, path: Path) -> None:
    first, last = graph.extents()
    levels = np.ceil(np.log2(last - first + 1)).astype(int)
    levels[graph.tokens :] = levels[graph.tokens :].clip(1)
    colours = colormaps["viridis"](np.linspace(0.15, 0.9, levels.max() + 1))
    with picture(path, 12, 5) as figure:
        figure.suptitle(title)
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        reader = graph.tokens - 1 if causal else graph.tokens // 2
        _draw_nodes(left, graph, reader, first, last, levels, colours)

        into_token = graph.destinations < graph.tokens
        sources, readers = graph.sources[into_token], graph.destinations[into_token]
        cells = boxes(first[sources], last[sources], readers, 0.42)
        right.add_collection(PolyCollection(cells, facecolors=colours[levels[sources]]))
        right.set(xlim=(-0.6, graph.tokens - 0.4), ylim=(graph.tokens - 0.4, -0.6))
        right.set(title="What every token reads", xlabel="position read", ylabel="reading token")
        labels = ["token", *(f"span of up to {2**level}" for level in range(1, len(colours)))]
        handles = [Patch(color=c, label=label) for c, label in zip(colours, labels, strict=True)]
        figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
        for axis in (left.xaxis, left.yaxis, right.xaxis, right.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_nodes(
    axes: Axes,
    graph: Graph,
    reader: int,
    first: np.ndarray,
    last: np.ndarray,
    levels: np.ndarray,
    colours: np.ndarray,
) -> None:
    read = graph.sources[graph.destinations == reader]
    cells = boxes(first, last, levels, 0.12)
    axes.add_collection(PolyCollection(cells, facecolors=GREY))
    axes.add_collection(PolyCollection([cells[n] for n in read], facecolors=colours[levels[read]]))
    # The edges meet below the row of tokens, or those within the row would hide each other.
    meeting = (reader, -0.9)
    lines = [[((first[n] + last[n]) / 2, levels[n] - 0.12), meeting] for n in read]
    axes.add_collection(LineCollection(lines, colors=ACCENT, linewidths=0.8))
    axes.plot(*meeting, "o", color=ACCENT)
    axes.set(xlim=(-0.6, graph.tokens - 0.4), ylim=(-0.99, levels.max() + 0.5))
    axes.set(title=f"The {len(read)} nodes that token {reader} reads")
    axes.set(xlabel="position", ylabel="level")


def boxes(first: np.ndarray, last: np.ndarray, rows: np.ndarray, half: float) -> list[np.ndarray]:
    """The four corners of a box from `first` to `last` on each row."""
    x = np.stack([first - 0.42, last + 0.42, last + 0.42, first - 0.42], axis=1)
    y = rows[:, None] + np.array([-half, -half, half, half])
    return list(np.stack([x, y], axis=2))
