"""Document windows: the runs of sentences that the model reads together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mtgraph.data.annotations import Annotation
from mtgraph.tokenizers.protocol import Framing

NO_LIMIT = 10**9  # A context of this many tokens cuts no document.


@dataclass
class Window:
    """Consecutive sentences of one document, as ids without BOS or EOS.

    context: this many at its start belong to the window before, and are here only to be read.
    framing: its own language and corpus tags, in place of the model's special ids.
    """

    source: list[np.ndarray]
    target: list[np.ndarray]
    context: int = 0
    annotations: list[Annotation] | None = field(default=None, kw_only=True)  # of each source
    framing: Framing | None = field(default=None, kw_only=True)

    @property
    def cost(self) -> int:
        """What it takes of a batch that is scored: about the mean of its two sides' tokens."""
        return sum(map(len, self.source + self.target)) // 2 + 1


def blank_separated(lines: Iterable[str]) -> Iterator[list[str]]:
    """The documents of plain text: its lines up to and including each blank one."""
    document: list[str] = []
    for line in lines:
        document.append(line)
        if not line.strip():
            yield document
            document = []
    if document:
        yield document


def window_ranges(
    source_lengths: np.ndarray,
    document_starts: np.ndarray,
    context: int | np.ndarray,
    overlap: float = 0.0,
) -> np.ndarray:
    """Cut documents greedily into windows: [windows, 3] of (first, start, stop) sentences.

    Each sentence is from `start` to `stop` in one window. Those from `first` repeat the end of the
    window before, in up to `overlap` of its room. A window has `context` source tokens at most,
    counting one EOS a sentence, but at least one new sentence and, with overlap, one before it.

    context: one number, or for each sentence that of a window that starts with it.
    """
    count = len(source_lengths)
    firsts = np.arange(count)
    if not count or not np.any(context):
        return np.stack([firsts, firsts, firsts + 1], axis=1)
    offsets = np.append(0, np.cumsum(np.asarray(source_lengths, np.int64) + 1))
    bounds = np.append(np.asarray(document_starts, np.int64), count)
    sentences = np.arange(count)
    documents = np.searchsorted(bounds, sentences, side="right")
    if overlap:
        room = np.minimum(overlap * context, context - np.diff(offsets))
        firsts = np.minimum(np.searchsorted(offsets, offsets[:-1] - room), sentences - 1)
        firsts = np.maximum(firsts, bounds[documents - 1])
    fitting = np.searchsorted(offsets, offsets[firsts] + context, side="right") - 1
    stops = np.clip(fitting, sentences + 1, bounds[documents]).data
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(stops[cuts[-1]])
    return np.stack([firsts[cuts[:-1]], cuts[:-1], cuts[1:]], axis=1)


def sliding_ranges(
    source_lengths: np.ndarray,
    document_starts: np.ndarray,
    context: int,
    overlap: float,
    earlier: int,
    may_share: bool,
) -> np.ndarray:
    """As `window_ranges`, but each sentence gets the `earlier` ones before it, or those that fit.

    may_share: none sees a later sentence, so those that have the same first one share a window.
    """
    sentences = np.arange(count := len(source_lengths))
    offsets = np.append(0, np.cumsum(np.asarray(source_lengths, np.int64) + 1))
    fitting = np.minimum(np.searchsorted(offsets, offsets[1:] - context), sentences - bool(overlap))
    openings = document_starts[np.searchsorted(document_starts, sentences, side="right") - 1]
    firsts = np.max([sentences - min(earlier, count) * bool(context), fitting, openings], axis=0)
    starts = np.flatnonzero(np.diff(firsts, prepend=-1)) if may_share else sentences
    return np.stack([firsts[starts], starts, np.append(starts, count)[1:]], axis=1)
