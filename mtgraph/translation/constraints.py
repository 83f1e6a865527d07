"""What a translation must start with and hold, in the tokens of the target language."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from mtgraph.data.annotations import letters_of
from mtgraph.data.languages import is_unspaced
from mtgraph.decoding.terms import WORD_END, Constraints, Term
from mtgraph.errors import UserError
from mtgraph.tokenizers.protocol import SPACE_MARK, Tokenizer
from mtgraph.translation.glossary import Glossary, is_in_word, word_bounds
from mtgraph.translation.pieces import sentences

log = logging.getLogger(__name__)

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


class Speller:
    """What a model can write, and with which tokens."""

    def __init__(self, tokenizer: Tokenizer, lang: str, end: int) -> None:
        self.tokenizer, self.is_spaced, self.end = tokenizer, not is_unspaced(lang), end
        self.forbidden = torch.zeros(len(tokenizer), dtype=torch.bool)
        self.forbidden[tokenizer.forbidden] = True
        self._forms: dict[str, list[int]] = {}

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

    def constraints(
        self, line: str, number: int, prefix: str, glossary: Glossary | None
    ) -> Constraints:
        if prefix.strip() and not line.strip():
            raise UserError(f"Line {number} is blank, but has a prefix. Align the prefixes.")
        terms = self.terms(glossary, line)
        return Constraints(self._prefix(prefix, number), terms, len(sentences(prefix)) > 1)

    def _prefix(self, text: str, number: int) -> list[int]:
        """A space at its end says that its last word is whole."""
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

    def terms(self, glossary: Glossary | None, line: str) -> list[Term]:
        found = glossary.terms(line) if glossary else []
        forms = ({text: ids for text in own if (ids := self._form(text))} for own in found)
        return [Term(own) for own in forms if own]

    def has_terms(self, ids: Sequence[int], terms: Sequence[Term]) -> bool:
        """Whether these ids spell each term as whole words, in whichever tokens."""
        (text,) = self.tokenizer.decode([ids])
        bounds = set(word_bounds(text, self.is_spaced))
        return all(
            any(
                text.startswith(form, at) and at + len(form) in bounds
                for form in term.forms
                for at in bounds
            )
            for term in terms
        )

    def _form(self, text: str) -> list[int]:
        """Its ids in the middle of a sentence. None of them if the model cannot write it."""
        if text not in self._forms:
            before = "a " if self.is_spaced else "。"
            head, whole, alone = self.tokenizer.encode([before.strip(), before + text, text])
            ids = whole[len(head) :] if whole[: len(head)] == head else alone
            if not self._spells(ids, text):
                ids, part = [], self._unwritable(text)
                log.warning(f"The model cannot write {part!r}, so the term {text} is left out.")
            self._forms[text] = ids
        return self._forms[text]

    def _spells(self, ids: list[int], text: str) -> bool:
        (written,), wanted = self.tokenizer.decode([ids]), self.tokenizer.normalize(text)
        is_allowed = bool(ids) and self.end not in ids and not self.forbidden[ids].any()
        return is_allowed and letters_of(written) == letters_of(wanted)

    def _unwritable(self, text: str) -> str:
        encoded = zip(text, self.tokenizer.encode(list(text)), strict=True)
        return next((c for c, ids in encoded if c != " " and not self._spells(ids, c)), text)
