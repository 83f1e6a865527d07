"""What the rest of mtgraph asks of a tokenizer, whether we trained it or imported it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

PAD, UNK, BOS, EOS = 0, 1, 2, 3  # in our own vocabularies
SPACE_MARK = "\u2581"  # sentencepiece's sign for a space


class Tokenizer(Protocol):
    """A two-way mapping between the text of one language and token ids."""

    def __len__(self) -> int:
        """The rows of the model's embedding table."""

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The ids of the text alone, without those of the `Framing`."""

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        """[tokens, 2]: the first and stop character of each of the `ids` that `line` became."""

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]: ...

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The name of each token. SPACE_MARK stands for a space."""

    def knows(self, character: str) -> bool:
        """False if `character` would be spelt in bytes, or become the unknown token."""

    def normalize(self, text: str) -> str:
        """`text` as the model reads it. Some turn an ellipsis into three dots."""

    @property
    def forbidden(self) -> list[int]:
        """Ids that a decoder must never choose."""


@dataclass(frozen=True)
class Framing:
    """The special ids that a model expects around a sentence. The defaults are our own.

    The encoder reads    source_prefix + source + source_suffix,
    the decoder reads    start + target_prefix + target,
    and it predicts      target_prefix + target + end.

    A prefix is T5's task, a language tag or BART's <s>. In a search, `target_prefix` is given.

    A model without an encoder has its prompt in `source_prefix` and `source_suffix`. A window
    begins with `opening`, and `separator` follows each `end` within it: see `model/prompts.py`.
    stops: other tokens that end a translation, each with the ids of any text that it holds first.
    merges: those of them that are a text's last ids and `end` in one, as ".\\n" may be.
    """

    source_prefix: tuple[int, ...] = ()
    source_suffix: tuple[int, ...] = (EOS,)
    start: int = BOS
    target_prefix: tuple[int, ...] = ()
    end: int = EOS
    opening: tuple[int, ...] = ()
    separator: tuple[int, ...] = ()
    stops: tuple[tuple[int, tuple[int, ...]], ...] = ()
    merges: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def between(self, running_text: bool) -> tuple[int, int]:
        """The special tokens that each further sentence of a window brings to either side."""
        own = len(self.source_prefix + self.source_suffix), len(self.target_prefix) + 1
        return (0, 1) if running_text else own

    def closed(self, target: Sequence[int] | np.ndarray) -> tuple[Sequence[int] | np.ndarray, int]:
        """A whole translation as the model would write it: its ids, and the token that ends it."""
        for size in range(min(len(target) - 1, self._longest_merge), 0, -1):
            if (token := self._merged.get(tuple(target[-size:]))) is not None:
                return target[:-size], token
        return target, self.end

    @cached_property
    def _merged(self) -> dict[tuple[int, ...], int]:
        return {ids: token for token, ids in self.merges}

    @cached_property
    def _longest_merge(self) -> int:
        return max(map(len, self._merged), default=0)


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
