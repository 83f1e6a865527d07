"""Word alignments from cross-attention, by a forward pass over given translations.

A token is linked to what the upper half of the decoder reads to predict it. The lower layers mostly
read the source of the token before.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph.attention import edge_weights
from mtgraph.data.annotations import Annotation
from mtgraph.data.languages import is_unspaced
from mtgraph.data.windows import Window
from mtgraph.decoding.engine import in_batches
from mtgraph.decoding.options import Options
from mtgraph.errors import UserError
from mtgraph.graphs.edges import Blocks
from mtgraph.model.layers import Attention, CrossAttention
from mtgraph.model.stored import TranslationModel
from mtgraph.model.transformer import Transformer, sublayers
from mtgraph.tokenizers.protocol import Framing
from mtgraph.translation import pieces
from mtgraph.translation.characters import familiarity, in_known_characters, token_offsets

# A source word and a target word, each counted from 0.
Link = tuple[int, int]


class Tokens(NamedTuple):
    """Some of a line's tokens. offsets, words: [n, 2], of these tokens and of all its words."""

    line: str
    ids: np.ndarray
    offsets: np.ndarray
    words: np.ndarray

    @staticmethod
    def of(line: str, ids: Sequence[int], offsets: np.ndarray, lang: str) -> "Tokens":
        words = [m.span() for m in re.finditer(r"\S" if is_unspaced(lang) else r"\S+", line)]
        return Tokens(line, np.array(ids, np.int64), offsets, np.array(words).reshape(-1, 2))

    def cut(self, places: np.ndarray) -> list["Tokens"]:
        """The parts between these tokens."""
        parts = zip(np.split(self.ids, places), np.split(self.offsets, places), strict=True)
        return [self._replace(ids=ids, offsets=offsets) for ids, offsets in parts]

    def by_sentence(self, sentences: Sequence[str]) -> list["Tokens"]:
        starts = [0]
        for before, sentence in pairwise(sentences):
            starts.append(self.line.index(sentence, starts[-1] + len(before)))
        return self.cut(self.offsets[:, 0].searchsorted(starts[1:]))

    def evenly(self, parts: int) -> list["Tokens"]:
        return self.cut(np.arange(1, parts) * len(self.ids) // parts)

    def in_words(self) -> tuple[int, np.ndarray]:
        """The first word that the tokens spell, and bool [words from there, tokens]."""
        starts, stops = self.offsets.T
        first = int(self.words[:, 1].searchsorted(starts[0], "right"))
        words = self.words[first : self.words[:, 0].searchsorted(stops[-1])]
        return first, (words[:, :1] < stops) & (words[:, 1:] > starts)


Pair = tuple[Tokens, Tokens]


def paired_lines(
    sources: Sequence[str],
    targets: Sequence[str],
    model: TranslationModel,
    options: Options,
    room: tuple[int, int],
) -> list[list[Pair]]:
    """The pieces of each pair of lines. A pair with a blank side has none. room: the engine's."""
    reader, writer = model.subwords.source, model.subwords.target
    knows, found = familiarity(reader), []
    read_ids = reader.encode([in_known_characters(line, knows) for line in sources])
    for source, target, ids, written in zip(
        sources, targets, read_ids, writer.encode(targets), strict=True
    ):
        pairs = []
        if ids and written and source.strip() and target.strip():
            offsets = token_offsets(source, ids, reader, knows), writer.offsets(target, written)
            one = Tokens.of(source, ids, offsets[0], model.source_lang)
            other = Tokens.of(target, written, offsets[1], model.target_lang)
            pairs = _paired_pieces(one, other, options, room)
        found.append(pairs)
    return found


def annotations(line: str, pairs: Sequence[Pair]) -> list[Annotation]:
    """The arcs of a source line, for each of its pieces."""
    offsets = [source.offsets for source, _ in pairs]
    return Annotation.of(line, np.concatenate(offsets)).cut(list(map(len, offsets)))


def _paired_pieces(
    source: Tokens, target: Tokens, options: Options, room: tuple[int, int]
) -> list[Pair]:
    """A long line goes by sentences if both sides have as many, and else in equal shares."""
    sentences = pieces.for_model(source.line, len(source.ids), options.sentence_tokens)
    pairs = [(source, target)]
    if len(sentences) > 1 and len(theirs := pieces.sentences(target.line)) == len(sentences):
        cut = list(zip(source.by_sentence(sentences), target.by_sentence(theirs), strict=True))
        pairs = cut if all(len(side.ids) for pair in cut for side in pair) else pairs
    found: list[Pair] = []
    longest = min(options.max_source_tokens, room[0])
    longest_target = min(options.step_limit(longest), room[1])
    for one, other in pairs:
        parts = ceil(max(1, len(one.ids) / longest, len(other.ids) / longest_target))
        parts = min(parts, len(one.ids), len(other.ids))
        found += zip(one.evenly(parts), other.evenly(parts), strict=True)
    return found


def links(pairs: Sequence[Pair], weights: Iterable[np.ndarray]) -> list[Link]:
    """For each target word of a line's pieces, the source word that it reads most."""
    sources: dict[int, int] = {}
    for (source, target), own in zip(pairs, weights, strict=True):
        (first_source, of_source), (first_target, of_target) = source.in_words(), target.in_words()
        scores = of_target @ own @ of_source.T
        for word in np.flatnonzero(scores.any(1)).tolist():
            sources.setdefault(first_target + word, first_source + int(scores[word].argmax()))
    return [(source, target) for target, source in sources.items()]


def read(
    networks: Sequence[Transformer], windows: list[Window], tokens: int, framing: Framing
) -> list[np.ndarray]:
    """[target tokens, source tokens] for each window's own sentences, about `tokens` at a time."""

    def of_batch(batch: list[Window]) -> list[list[np.ndarray]]:
        each = zip(*(_weights(network, batch, framing) for network in networks), strict=True)
        sums = (np.sum(own, axis=0) for own in each)
        return [[next(sums) for _ in window.source[window.context :]] for window in batch]

    costs = [window.cost for window in windows]
    return [own for window in in_batches(of_batch, windows, costs, tokens) for own in window]


def _weights(network: Transformer, windows: list[Window], framing: Framing) -> list[np.ndarray]:
    batch = network.batch(windows, framing)
    if batch.cross is None or batch.source is None:
        raise UserError("A decoder-only model has no cross-attention, so it gives no alignments.")
    cross = batch.cross.listed if isinstance(batch.cross, Blocks) else batch.cross
    edges, of_layers = cross.to(network.device), []

    def record(module: Attention, inputs: tuple[Tensor, ...]) -> None:
        queries, keys, *_, bias = inputs
        of_layers.append(edge_weights(queries, keys, edges, None, bias, module.scale).mean(1))

    layers = sublayers(network.decoder_layers, CrossAttention)
    with ExitStack() as hooks:
        for layer in layers[len(layers) // 2 :]:
            hooks.enter_context(layer.attention.register_forward_pre_hook(record))
        network.label_states(batch.to(network.device))
    if not of_layers:
        raise UserError("The model's layers have no CrossAttention, so it gives no alignments.")
    weights = torch.stack(of_layers).mean(0).cpu().numpy()

    is_own = np.array([n >= w.context for w in windows for n in range(len(w.source))])
    targets = batch.target.words[is_own] if network.config.target_context else batch.target.words
    offsets, keys, found = cross.offsets.numpy(), cross.sources.numpy(), []
    for (first, stop), rows in zip(batch.source.words[is_own], targets, strict=True):
        own = slice(*offsets[rows - 1])
        is_word = (first <= keys[own]) & (keys[own] < stop)
        found.append(weights[own][is_word].reshape(-1, stop - first))
    return found
