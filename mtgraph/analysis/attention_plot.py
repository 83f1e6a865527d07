"""Draws which tokens and spans each word of a translation attended to."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import PowerNorm

from mtgraph.analysis.attention_mass import extents, weights_of
from mtgraph.analysis.figures import picture
from mtgraph.data.windows import Window, window_ranges
from mtgraph.errors import UserError
from mtgraph.evaluation.edge_types import sites
from mtgraph.model.batch import Batch, Side
from mtgraph.model.layers import Attention
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Tokenizer
from mtgraph.translation.translator import Translator

# More tokens than this would leave the labels unreadable.
MAX_TOKENS = 96
CELL_INCHES = 0.16


def draw_attention(translator: Translator, document: list[str], path: Path, **options: Any) -> None:
    """The start of the document's first window, as the mean over layers and heads."""
    model = translator.model
    window = _first_window(translator, document, options)
    subwords = model.subwords
    batch = model.network.batch([window], subwords.framing)
    if batch.source is None:
        raise UserError("A decoder-only model has no cross-attention. Leave out --attention.")
    source = _labels(batch.source, subwords.source)
    target = _labels(batch.target, subwords.target)
    # A decoder row is named after the word that it predicts.
    predicted = batch.target.ids.roll(-1)
    predicted[batch.target.sentence_bounds[1:] - 1] = subwords.framing.end
    written = subwords.target.pieces(predicted.tolist())
    encoder, decoder, cross = mean_weights(model.network, batch.to(model.network.device))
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


def mean_weights(network: Transformer, batch: Batch) -> list[np.ndarray]:
    """For the encoder, the decoder and cross-attention: [tokens, nodes read], NaN off the graph."""
    calls: dict[str, list[np.ndarray]] = {"encoder": [], "decoder": [], "cross": []}

    def record(stack: str, module: Attention, inputs: tuple) -> None:
        assert batch.source
        side = batch.source if stack == "encoder" else batch.target
        tokens = len(side.ids)
        nodes = len(batch.source.ids if stack == "cross" else extents(side)[0])
        queries, sources, _, weights = weights_of(module, inputs, np.arange(tokens))
        matrix = np.full((tokens, nodes), np.nan)
        matrix[queries, sources] = 0
        np.add.at(matrix, (queries, sources), weights)  # A union may join two nodes twice.
        calls[stack].append(matrix)

    with ExitStack() as hooks, torch.no_grad():
        for module, stack, *_ in sites(network):
            hooks.enter_context(module.register_forward_pre_hook(partial(record, stack)))
        network.label_states(batch)
    if not all(calls.values()):
        raise UserError("The model's layers do not use mtgraph's attention. Leave out --attention.")
    return [np.mean(layers, axis=0) for layers in calls.values()]


def _first_window(translator: Translator, document: list[str], options: dict[str, Any]) -> Window:
    """The ids that the search read and wrote. A line may have several pieces, or be copied."""
    lines = [line for line in document if line.strip()]
    translated = (
        translator.translations([lines], **options)[0]
        if translator.model.context
        else (translator.translations([[line]], **options)[0][0] for line in lines)
    )
    pieces = (piece for line in translated for piece in line.pieces)
    first = list(islice(pieces, MAX_TOKENS if translator.model.context else 1))
    if not first:
        raise UserError("The first lines have no words, so they were copied. Draw a sentence.")
    sources, targets = [sentence.ids for sentence, _ in first], [ids for _, ids in first]
    window = translator.windows([sources], sources, targets, None)[0]
    stop = window_ranges(np.array(list(map(len, window.source))), np.zeros(1), MAX_TOKENS)[0, 2]
    source, target = (
        [ids[:MAX_TOKENS] for ids in s[:stop]] for s in (window.source, window.target)
    )
    arcs = [sentence.annotation for sentence, _ in first[:stop]]
    shown = [replace(one, offsets=one.offsets[:MAX_TOKENS]) for one in arcs if one]
    return Window(source, target, annotations=shown or None)


def _labels(side: Side, tokenizer: Tokenizer) -> list[str]:
    """A name for each node: a token's piece, or a span's first and last piece."""
    tokens, (first, last) = tokenizer.pieces(side.ids.tolist()), extents(side)
    spans = [tokens[a : b + 1] for a, b in zip(first, last, strict=True)][len(tokens) :]
    return tokens + [f"[{' '.join(s if len(s) < 3 else [s[0], '…', s[-1]])}]" for s in spans]
