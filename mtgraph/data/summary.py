"""Statistics of prepared data, and the table that shows them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtgraph.data.formats.rows import TURNED
from mtgraph.data.store import Split

LEFT_OUT = "dropped: in dev or test"

_BLOCK = 100  # pairs judged together by `find_shift`


def describe(split: Split, found: Mapping[str, int]) -> dict[str, Any]:
    """`found` counts the pairs that were turned, and those dropped for each reason."""
    counts: dict[str, Any] = {
        "pairs read": len(split) + sum(count for what, count in found.items() if what != TURNED),
        **found,
        "pairs": len(split),
        "documents": len(split.document_starts) if split.has_documents else None,
    }
    for side, lengths in (("source", split.source.lengths), ("target", split.target.lengths)):
        counts[f"{side} tokens"] = int(lengths.sum())
        counts[f"{side} length, mean"] = round(float(lengths.mean()), 1)
        counts[f"{side} length, max"] = int(lengths.max())
    return counts | split.arc_counts


def format_table(splits: dict[str, dict[str, Any]], title: str = "") -> str:
    found = dict.fromkeys(key for counts in splits.values() for key in counts)
    # Counts that only dev or test has go among their kind.
    keys = sorted(found, key=lambda key: not key.startswith(("pairs read", TURNED, "dropped")))
    lines = [f"{title:<24}" + "".join(f"{name:>13}" for name in splits)]
    for key in keys:
        values = [counts.get(key) for counts in splits.values()]
        cells = ["-" if value is None else f"{value:,}" for value in values]
        lines.append(f"{key:<24}" + "".join(f"{cell:>13}" for cell in cells))
    return "\n".join(lines)


def format_examples(examples: list[list[str]], langs: tuple[str, str]) -> str:
    """Each example is a split's name, a source and its references."""
    lines, width = [], max(map(len, langs))
    for split, source, *references in examples:
        lines.append(f"{split}:")
        for lang, text in [(langs[0], source), *((langs[1], text) for text in references)]:
            # A control character in the corpus must not steer the terminal.
            shown = re.sub(
                r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda c: repr(c[0])[1:-1], text[:200]
            )
            lines.append(f"  {lang:<{width}}  {shown}{'...' if text[200:] else ''}")
    return "\n".join(lines)


def find_shift(source_lengths: np.ndarray, target_lengths: np.ndarray) -> int | None:
    """The first pair of a stretch where one side seems to be a few lines ahead of the other.

    Equal line counts do not prove alignment: a line lost here and one split there cancel out.
    """
    reach = 3
    blocks = (len(source_lengths) - 2 * reach) // _BLOCK
    if blocks < 1:
        return None

    def standardised(lengths: np.ndarray, shift: int) -> np.ndarray:
        values = np.log1p(lengths[reach + shift :][: blocks * _BLOCK], dtype=np.float32)
        values = values.reshape(blocks, _BLOCK)
        return (values - values.mean(1, keepdims=True)) / (values.std(1, keepdims=True) + 1e-3)

    source = standardised(source_lengths, 0)
    shifts = range(-reach, reach + 1)
    correlations = np.stack([(source * standardised(target_lengths, s)).mean(1) for s in shifts])
    best = correlations.max(axis=0)
    suspects = np.flatnonzero((best > 0.7) & (best > correlations[reach] + 0.4))
    return reach + int(suspects[0]) * _BLOCK if len(suspects) else None
