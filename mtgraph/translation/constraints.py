"""What a search may write, and the prefix that it must write, in the target's tokens."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from mtgraph.data.annotations import letters_of
from mtgraph.data.languages import is_unspaced
from mtgraph.decoding.search import WORD_END
from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer
from mtgraph.translation.characters import is_in_word

# One text for all lines, or one for each, which may be grouped by document.
Prefix = str | Sequence[str | Sequence[str] | None] | None


def each_prefix(prefix: Prefix, lines: Sequence[str]) -> list[str]:
    """One for each line. One text serves all but the blank lines."""
    if prefix is None or isinstance(prefix, str):
        return [prefix if prefix and line.strip() else "" for line in lines]
    nested = ([own] if own is None or isinstance(own, str) else own for own in prefix)
    found = [(text or "").rstrip("\r\n") for own in nested for text in own]
    if len(found) != len(lines):
        raise UserError(
            f"There are {len(lines)} lines, but {len(found)} prefixes. Give one for each line, "
            'and "" for none.'
        )
    return found


class ConstraintEncoder:
    """What a model can write, and with which tokens."""

    def __init__(self, tokenizer: Tokenizer, lang: str, end: int) -> None:
        self.tokenizer, self.is_spaced, self.end = tokenizer, not is_unspaced(lang), end
        self.forbidden = torch.zeros(len(tokenizer), dtype=torch.bool)
        self.forbidden[tokenizer.forbidden] = True

    @cached_property
    def joins(self) -> Tensor:
        """bool [vocabulary]: the tokens that are not sure to end the word before them."""
        tokenizer, joins = self.tokenizer, torch.zeros_like(self.forbidden)
        if self.is_spaced:
            ids, (word,) = range(len(tokenizer)), tokenizer.encode(["a"])
            before, *texts = tokenizer.decode([word, *([*word, token] for token in ids)])
            # A special token writes nothing, and a byte only a part of a character.
            firsts = (text[len(before) :][:1].strip("\ufffd") or "a" for text in texts)
            starts_word = torch.tensor([p.startswith(SPACE_MARK) for p in tokenizer.pieces(ids)])
            joins = torch.tensor(list(map(is_in_word, firsts))) & ~starts_word
            joins[self.end] = False
        return joins

    def prefix(self, text: str, line: str, number: int) -> list[int]:
        """The forced tokens of a prefix. A space at its end says that its last word is whole."""
        if text.strip() and not line.strip():
            raise UserError(f"Line {number} is blank, but has a prefix. Align the prefixes.")
        if not (plain := unicodedata.normalize("NFC", text.strip())):
            return []
        # A tab would shift the output's columns. Surrogates are bytes that were not UTF-8.
        if odd := re.search("[\t\ud800-\udfff]", plain):
            raise UserError(
                f"The prefix of line {number} holds {odd[0]!r}. Give UTF-8 text without tabs."
            )
        (ids,) = self.tokenizer.encode([plain])
        if not self._spells(ids, plain):
            raise UserError(
                f"The model cannot write {self._unwritable(plain)!r} in the prefix of line "
                f"{number}. Leave it out."
            )
        return ids + [WORD_END] * text[-1].isspace()

    def _spells(self, ids: list[int], text: str) -> bool:
        (written,), wanted = self.tokenizer.decode([ids]), self.tokenizer.normalize(text)
        is_allowed = bool(ids) and self.end not in ids and not self.forbidden[ids].any()
        return is_allowed and letters_of(written) == letters_of(wanted)

    def _unwritable(self, text: str) -> str:
        encoded = zip(text, self.tokenizer.encode(list(text)), strict=True)
        return next((c for c, ids in encoded if c != " " and not self._spells(ids, c)), text)
