"""Where tokens and words stand in a line, as [n, 2] arrays of the first and the stop character."""

from collections.abc import Sequence

import numpy as np


def written(line: str) -> np.ndarray:
    """The place of each character that is no space."""
    return np.flatnonzero([not character.isspace() for character in line])


def spelt_by(lengths: Sequence[int], text: str) -> np.ndarray:
    """The offsets of tokens that spell `text` in these many bytes. Some may share a character."""
    is_first_byte = (np.frombuffer(text.encode(), np.uint8) & 0xC0) != 0x80
    characters, stops = is_first_byte.cumsum() - 1, np.cumsum(lengths, dtype=np.int64)
    return np.stack([characters[stops - np.array(lengths, np.int64)], characters[stops - 1] + 1], 1)


def without_spaces(offsets: Sequence[Sequence[int]] | np.ndarray, line: str) -> np.ndarray:
    """Offsets that start on a written character, and never go backwards.

    A token that is only a space, or is empty, thus belongs to the word after it.
    """
    given, places = np.array(offsets, np.int64).reshape(-1, 2), np.append(written(line), len(line))
    starts = places[places.searchsorted(given[:, 0])]
    return np.maximum.accumulate(np.stack([starts, np.maximum(given[:, 1], starts + 1)], 1))
