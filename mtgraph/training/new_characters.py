"""The characters of a corpus that a pretrained vocabulary loses, and where their rows start."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.config.run import RunConfig
from mtgraph.data.corpus import Pair, read_pairs
from mtgraph.data.sources.directions import sources_by_direction
from mtgraph.data.sources.resolve import Sources
from mtgraph.data.windows import Window
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.coverage import measure_coverage
from mtgraph.tokenizers.pretrained import PretrainedVocabulary
from mtgraph.tokenizers.subwords import Subwords

log = logging.getLogger(__name__)
SAMPLE = 100_000  # pairs that are read for a report, or in search of examples
EXAMPLES, EXAMPLES_EACH, EXAMPLE_TOKENS = 256, 64, 128
PENALTY = 0.003  # on the square of a row's change, for states of length 1
# The longest change, as a share of the rows' spread. It bounds the harm where examples are few.
MAX_CHANGE = 0.25


def lost_characters(vocabulary: PretrainedVocabulary, config: RunConfig) -> tuple[list[str], float]:
    """Those to add, commonest first, and their larger share of a side's text."""
    is_asked, tokenizers = config.finetune.add_characters, vocabulary.tokenizers
    directions = sources_by_direction(config.dataset, Path(config.cache_dir)).values()
    limit = None if is_asked else SAMPLE // len(directions)
    lost: Counter[str] = Counter()
    shares = [0.0]
    for side, name in enumerate(["source", "target"]):
        lines = (str(pair[side]) for sources in directions for pair in _pairs(sources, limit))
        coverage = measure_coverage(tokenizers[side], lines)
        # A model that spells a character in bytes has learnt that spelling, and keeps it.
        if own := {c: n for c, n in coverage.missing.items() if tokenizers[side].loses(c)}:
            lost.update(own)
            shares.append(coverage.share)
            if is_asked:
                log.info("In the training %s, %s.", name, coverage)
            else:
                log.warning("In the training %s, %s. They are trained as <unk>.", name, coverage)
    usable = [c for c in lost if c.isprintable() and all(t.normalize(c) == c for t in tokenizers)]
    return sorted(usable, key=lambda c: (-lost[c], c)) if is_asked else [], max(shares)


def examples_of(characters: Sequence[str], subwords: Subwords, config: RunConfig) -> list[Window]:
    """Some training pairs whose targets have these characters, as many for each as may be."""
    directions = sources_by_direction(config.dataset, Path(config.cache_dir))
    each = min(EXAMPLES_EACH, max(4, EXAMPLES // len(characters)))
    windows: list[Window] = []
    for count, (direction, sources) in enumerate(directions.items(), 1):
        wanted = Counter(dict.fromkeys(characters, each))
        framing = subwords.for_languages(*direction).framing
        for source, target, _ in _pairs(sources, SAMPLE // len(directions)):
            if len(windows) >= EXAMPLES * count // len(directions):
                break
            if found := [c for c in set(target) if wanted[c] > 0]:
                sides = subwords.source.encode([source])[0], subwords.target.encode([target])[0]
                if all(0 < len(ids) <= EXAMPLE_TOKENS for ids in sides):
                    read, written = map(np.array, sides)
                    windows.append(Window([read], [written], framing=framing))
                    wanted.subtract(found)
    return windows


def aim_rows(network: Transformer, examples: list[Window], first: int, unknown: int) -> None:
    """Move the output rows from `first` on, so that each beats <unk> just where it is the label.

    The model writes <unk> for these characters, and training would take thousands of steps to undo
    that. Everywhere else a new row stays below <unk>, so other text is translated as before.
    """
    with torch.no_grad():
        batches = [network.batch(examples[n : n + 16]) for n in range(0, len(examples), 16)]
        states = torch.cat([network.label_states(batch) for batch in batches])
        labels = torch.cat([batch.labels for batch in batches])
        rows = torch.cat([torch.tensor([unknown]), labels[labels >= first].unique()])
        logits = torch.cat([network.logits(part)[:, rows] for part in states.split(256)])
    classes = (labels[:, None] == rows).int().argmax(1)  # Any other label counts as <unk>.
    length = states.norm(dim=1).mean()
    changes = _regression(states / length, logits, classes) / length
    table = network.output_matrix.data
    table[rows[1:]] += changes.renorm(2, 0, MAX_CHANGE * table.std(0).norm().item())


def _regression(states: Tensor, logits: Tensor, classes: Tensor) -> Tensor:
    """[classes - 1, dim]: the weights that best correct the logits of all but the first class."""
    weights = states.new_zeros(logits.shape[1] - 1, states.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        corrected = logits + functional.pad(states @ weights.T, (1, 0))
        total = functional.cross_entropy(corrected, classes, reduction="sum")
        total = total + PENALTY * weights.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return weights.detach()


def _pairs(sources: Sources, limit: int | None) -> Iterator[Pair]:
    return islice(chain.from_iterable(map(read_pairs, sources.corpora["train"])), limit)
