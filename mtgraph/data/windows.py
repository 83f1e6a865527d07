"""Document windows: the runs of sentences that the model reads together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mtgraph.data.annotations import Annotation


@dataclass
class Window:
    """Consecutive sentences of one document, as ids without BOS or EOS."""

    source: list[np.ndarray]
    target: list[np.ndarray]
    annotations: list[Annotation] | None = field(default=None, kw_only=True)  # of each source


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


def window_spans(
    source_lengths: np.ndarray, document_starts: np.ndarray, context: int
) -> np.ndarray:
    """Cut documents greedily into windows: [windows, 2] of (first, stop) sentences.

    A window holds at least one sentence, and else at most `context` source tokens, counting one
    EOS a sentence.
    """
    count = len(source_lengths)
    edges = np.arange(count + 1)
    if context > 0 and count > 0:
        offsets = np.append(0, np.cumsum(np.asarray(source_lengths, np.int64) + 1))
        fitting = np.searchsorted(offsets, offsets[:-1] + context, side="right") - 1
        bounds = np.append(np.asarray(document_starts, np.int64), count)
        document_ends = bounds[np.searchsorted(bounds, edges[:-1], side="right")]
        stops = np.clip(fitting, edges[1:], document_ends).data
        cuts = [0]
        while cuts[-1] < count:
            cuts.append(stops[cuts[-1]])
        edges = np.array(cuts)
    return np.stack([edges[:-1], edges[1:]], axis=1)
