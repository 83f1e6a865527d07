"""Draws which tokens and spans each word of a translation attended to."""

from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import PowerNorm

from mtgraph.analysis.figures import picture
from mtgraph.attention import edge_weights
from mtgraph.data.windows import Window
from mtgraph.decoding.translator import Translator
from mtgraph.graphs.edges import Blocks
from mtgraph.graphs.topology import Topology
from mtgraph.model.batch import make_batch
from mtgraph.model.layers import Attention
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Tokenizer

# More tokens than this would leave the labels unreadable.
MAX_TOKENS = 96
CELL_INCHES = 0.16


def draw_attention(translator: Translator, document: list[str], path: Path, **options: Any) -> None:
    """The start of the document's first window, as the mean over layers and heads."""
    model = translator.model
    window = _first_window(translator, document, options)
    topology = model.network.topology
    source = _labels(window.source, model.subwords.source, topology, causal=False)
    target = _labels(window.target, model.subwords.target, topology, causal=True)
    # A decoder row is named after the word that it predicts.
    written = [
        p for ids in window.target for p in [*model.subwords.target.pieces(list(ids)), "</s>"]
    ]
    encoder, decoder, cross = mean_weights(model.network, window)
    source_tokens = source[: len(encoder)]
    panels = [
        ("Encoder: each source token reads", encoder, source_tokens, source),
        ("Each word written reads in the source", cross, written, source_tokens),
        ("Each word written reads in the translation", decoder, written, target),
    ]
    widths = [max(20, len(columns)) for *_, columns in panels]
    height = CELL_INCHES * max(len(written), len(source_tokens)) + 2.8
    with picture(path, CELL_INCHES * sum(widths) + 4.5, height) as figure:
        colours = colormaps["Blues"].with_extremes(bad="#e4e0d8")
        all_axes = figure.subplots(1, 3, width_ratios=widths)
        for axes, (title, weights, rows, columns) in zip(all_axes, panels, strict=True):
            image = axes.imshow(weights, colours, PowerNorm(0.6, 0, 1), aspect="auto")
            axes.set_xticks(range(len(columns)), columns, rotation=90)
            axes.set_yticks(range(len(rows)), rows)
            axes.set_title(title)
            if len(columns) > len(rows) and weights is not cross:
                axes.axvline(len(rows) - 0.5, color="black", linewidth=0.8)
        figure.colorbar(image, label="mean weight (grey: no edge)")


def mean_weights(network: Transformer, window: Window) -> list[np.ndarray]:
    """For the encoder, the decoder and cross-attention: [tokens, nodes read], NaN off the graph."""
    batch = make_batch([window], network.topology).to(network.device)
    source, target = batch.source.graph, batch.target.graph
    calls: dict[str, list[np.ndarray]] = {}

    def record(kind: str, tokens: int) -> Any:
        def hook(module: Attention, inputs: tuple) -> None:
            queries, keys, _, edges, *tables = inputs
            edges = edges.listed if isinstance(edges, Blocks) else edges
            weights = (
                edge_weights(queries, keys, edges, *tables, module.scale).mean(1).cpu().numpy()
            )
            readers = np.repeat(np.arange(len(queries)), edges.offsets.diff().cpu().numpy())
            matrix = np.full((len(queries), len(keys)), np.nan)
            matrix[readers, edges.sources.cpu().numpy()] = weights
            calls.setdefault(kind, []).append(matrix[:tokens])

        return hook

    hooks = []
    for name, module in network.named_modules():
        if isinstance(module, Attention):
            stack, _, sublayer, _ = name.split(".")
            tokens = source.tokens if stack == "encoder_layers" else target.tokens
            hooks.append(module.register_forward_pre_hook(record(stack + sublayer, tokens)))
    try:
        with torch.no_grad():
            network.decode(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return [np.mean(layers, axis=0) for layers in calls.values()]


def _first_window(translator: Translator, document: list[str], options: dict[str, Any]) -> Window:
    subwords, room = translator.model.subwords, min(translator.model.context, MAX_TOKENS)
    lines = [line for line in document if line.strip()]
    ends = accumulate(len(ids) + 1 for ids in subwords.source.encode(lines))
    lines = lines[: max(1, sum(end <= room for end in ends))]
    translations = translator.translate_documents([lines], **options)[0]
    sides = subwords.source.encode(lines), subwords.target.encode(translations)
    return Window(*([np.array(ids[:MAX_TOKENS], dtype=int) for ids in side] for side in sides))


def _labels(
    sentences: list[np.ndarray], vocabulary: Tokenizer, topology: Topology, causal: bool
) -> list[str]:
    """A name for each node: a token's piece, or a span's first and last piece."""
    pieces = [vocabulary.pieces(ids.tolist()) for ids in sentences]
    tokens = [p for own in pieces for p in (["<s>", *own] if causal else [*own, "</s>"])]
    starts = [0, *accumulate(len(own) + 1 for own in pieces[:-1])]
    first, last = topology.graph(len(tokens), causal, starts).extents()
    spans = [tokens[a : b + 1] for a, b in zip(first, last, strict=True)][len(tokens) :]
    return tokens + [f"[{' '.join(s if len(s) < 3 else [s[0], '…', s[-1]])}]" for s in spans]
