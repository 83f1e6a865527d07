"""From token ids to words: how each token is spelt, where words begin, and which are common."""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import sentencepiece

from mtgraph.graphs.edges import bounds
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer

_OUR_SPECIALS = ("<pad>", "<unk>", "<s>", "</s>")
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Byte-level BPE writes a visible Latin-1 byte as itself, and the others as letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(_HIDDEN)
}
# The later bytes of a character, as the error handler "surrogateescape" decodes them.
_LATER_BYTES = "".join(map(chr, range(0xDC80, 0xDCC0)))


class _End(IntEnum):
    """What a piece begins or ends with. A sign is any character that is a word by itself."""

    LETTER, SIGN, SPACE, SPECIAL, REST_OF_CHARACTER = range(5)


class Lexicon:
    """A source vocabulary as text: the bytes that each id spells. A special token spells none.

    by_frequency: the spellings of the source language, the most frequent first.
    """

    def __init__(
        self, names: Sequence[str], spellings: Sequence[bytes], by_frequency: Sequence[bytes]
    ) -> None:
        self._names, self._by_frequency = names, by_frequency
        self._spellings = np.array(spellings, dtype=object)
        self._sizes = np.array([len(spelling) for spelling in spellings])
        self._first, self._last = np.array([_ends(spelling) for spelling in spellings]).T
        self.common_words = cache(self._common_words)

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Lexicon":
        names = tokenizer.pieces(range(len(tokenizer)))
        specials = {*_OUR_SPECIALS, *getattr(tokenizer, "specials", ())}
        is_byte_level = getattr(tokenizer, "is_byte_level", False)

        def spell(pieces: Sequence[str]) -> list[bytes]:
            return [b"" if p in specials else _spelling(p, is_byte_level) for p in pieces]

        by_frequency = spellings = spell(names)
        # Marian's ids cover both languages, and may be in the order of the alphabet.
        if model := getattr(tokenizer, "model", None):
            processor = sentencepiece.SentencePieceProcessor(model_proto=model)
            by_frequency = spell(processor.id_to_piece(list(range(len(processor)))))
        return Lexicon(names, spellings, by_frequency)

    def pieces(self, ids: np.ndarray) -> list[str]:
        """SPACE_MARK stands for a space, and <0xC3> for a byte that is part of a character."""
        return self._texts[ids].tolist()

    def begins_word(self, ids: np.ndarray) -> np.ndarray:
        """bool [tokens]. A word is a run of letters and digits, with the space before it."""
        first, last = self._first[ids], self._last[ids]
        # The later bytes of a character are what its first byte is.
        last = last[np.maximum.accumulate(np.arange(len(ids)) * (last != _End.REST_OF_CHARACTER))]
        before = np.roll(last, 1)
        goes_on = (first == _End.LETTER) & (before == _End.LETTER)
        follows_space = (first <= _End.SIGN) & (before == _End.SPACE)
        return ~(goes_on | follows_space | (first == _End.REST_OF_CHARACTER))

    def words(self, ids: np.ndarray, word_bounds: np.ndarray) -> list[str]:
        """Without spaces and case, so that a word is the same however it was cut into pieces."""
        text = b"".join(self._spellings[ids].tolist())
        cuts = bounds(self._sizes[ids])[word_bounds].tolist()
        return [_as_word(text[start:stop]) for start, stop in pairwise(cuts)]

    def _common_words(self, share: float) -> frozenset[str]:
        """The most frequent `share` of the words that have a piece of their own."""
        whole = (s for s in self._by_frequency if _ends(s)[0] in (_End.SPACE, _End.SIGN))
        words = [word for word in dict.fromkeys(map(_as_word, whole)) if can_be_rare(word)]
        return frozenset(words[: round(share * len(words))])

    @cached_property
    def _texts(self) -> np.ndarray:
        texts = [
            re.sub("[\udc80-\udcff]", _byte_name, spelling.decode(errors="surrogateescape"))
            for spelling in self._spellings
        ]
        named = zip(texts, self._names, strict=True)
        return np.array([text.replace(" ", SPACE_MARK) or name for text, name in named], object)


def can_be_rare(word: str) -> bool:
    """Not a number, and not a single character, whose place in a vocabulary may say nothing."""
    return len(word) > 1 and any(map(str.isalpha, word))


def _as_word(spelling: bytes) -> str:
    return spelling.decode(errors="replace").strip().casefold()


def _byte_name(escaped: re.Match) -> str:
    return f"<0x{ord(escaped[0]) & 0xFF:02X}>"


def _spelling(piece: str, is_byte_level: bool) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if is_byte_level and _BYTE_OF.keys() >= set(letters := piece.replace(SPACE_MARK, "Ġ")):
        return bytes(map(_BYTE_OF.__getitem__, letters))
    return piece.replace(SPACE_MARK, " ").encode()


def _ends(spelling: bytes) -> tuple[_End, _End]:
    if not spelling:
        return _End.SPECIAL, _End.SPECIAL
    text = spelling.decode(errors="surrogateescape")
    last = text.rstrip(_LATER_BYTES) or text
    return _end(text[0]), _end(last[-1])


@cache
def _end(character: str) -> _End:
    if character in _LATER_BYTES:
        return _End.REST_OF_CHARACTER
    if "\udcc0" <= character <= "\udcff":
        # A first byte tells the block: these begin punctuation, Chinese, Japanese and emoji.
        byte = ord(character) & 0xFF
        return _End.SIGN if byte == 0xC2 or 0xE2 <= byte <= 0xE9 or byte >= 0xEF else _End.LETTER
    if character.isspace():
        return _End.SPACE
    is_spaced = not unicodedata.name(character, "").startswith(_UNSPACED)
    return _End.LETTER if is_spaced and unicodedata.category(character)[0] in "LMN" else _End.SIGN
