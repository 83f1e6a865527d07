"""What a translation must start with and hold, and how far each hypothesis is with that.

Terms get their place by the dynamic beam allocation of Post and Vilar (2018), in the form of
Hu et al. (2019). Hypotheses with equally many tokens of terms form a bank, and compete only with
each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

# In place of a forced token: any token, or any that does not carry on the word before it.
FREE, WORD_END = -1, -2
FALLING: dict[str, Any] = {"dim": 1, "descending": True, "stable": True}


@dataclass(frozen=True)
class Term:
    """The forms of which one must appear, each with its ids."""

    forms: dict[str, list[int]]

    @property
    def name(self) -> str:
        """The first form, which is the same whether or not the term opens a sentence."""
        return next(iter(self.forms))

    @property
    def tokens(self) -> int:
        return max(map(len, self.forms.values()))


@dataclass(frozen=True)
class Constraints:
    """The ids that one sentence's translation starts with, and the terms that it holds.

    keeps_whole: the prefix has several sentences, so its line cannot go sentence by sentence.
    """

    prefix: Sequence[int] = ()
    terms: Sequence[Term] = ()
    keeps_whole: bool = False

    def __bool__(self) -> bool:
        return bool(self.prefix or self.terms)

    @property
    def term_tokens(self) -> int:
        return sum(term.tokens for term in self.terms)

    def of_pieces(self, terms: Sequence[Sequence[Term]]) -> list["Constraints"]:
        """For a line in several pieces, in each of which these terms were found.

        The first piece gets the prefix, and any term that a cut goes through.
        """
        wanted, seen = ({term.name for term in own} for own in (self.terms, chain(*terms)))
        cut = [term for term in self.terms if term.name not in seen]
        first, *others = ([term for term in own if term.name in wanted] for own in terms)
        return [replace(self, terms=first + cut), *(Constraints(terms=own) for own in others)]


@dataclass(frozen=True)
class TermProgress:
    """A term is met once one of its forms has been written, and the word has ended there.

    ids: [sentences, 1, terms, forms, tokens + 1], with -1 after each form.
    lengths: [sentences, 1, terms, forms], or -1 where a term has no such form.
    matched: [sentences, lanes, terms, forms], how many of its first tokens were just written.
    are_met: bool [sentences, lanes, terms].
    """

    ids: Tensor
    lengths: Tensor
    matched: Tensor
    are_met: Tensor

    @staticmethod
    def of(sentences: Sequence[Sequence[Term]], width: int) -> "TermProgress":
        every = [term for terms in sentences for term in terms]
        shape = len(sentences), 1, max(map(len, sentences)), max(len(t.forms) for t in every)
        ids, lengths = np.full((*shape, max(t.tokens for t in every) + 1), -1), np.full(shape, -1)
        for row, terms in enumerate(sentences):
            for column, term in enumerate(terms):
                for form, own in enumerate(term.forms.values()):
                    ids[row, 0, column, form, : len(own)] = own
                    lengths[row, 0, column, form] = len(own)
        lanes = lengths.repeat(width, 1)
        return TermProgress(
            *map(torch.from_numpy, (ids, lengths, np.zeros_like(lanes), (lanes < 0).all(3)))
        )

    def __getitem__(self, rows: Tensor) -> "TermProgress":
        return TermProgress(*(tensor[rows] for tensor in vars(self).values()))

    def next_tokens(self) -> Tensor:
        """[sentences, lanes, terms * forms]: what would carry each form on, or else any token."""
        return self._expected().flatten(2).clamp(min=0)

    def after(self, tokens: Tensor, end_a_word: Tensor) -> "TermProgress":
        """With a lane for each of each lane's possible `tokens`: [sentences, lanes, offers]."""
        is_whole = (self.matched == self.lengths).any(3)
        are_met = self.are_met[:, :, None] | (is_whole[:, :, None] & end_a_word[..., None])
        tokens = tokens[..., None, None]
        goes_on, begins = (tokens == x[:, :, None] for x in (self._expected(), self.ids[..., 0]))
        matched = torch.where(goes_on, self.matched[:, :, None] + 1, begins.long())
        return replace(self, matched=matched.flatten(1, 2), are_met=are_met.flatten(1, 2))

    def banks(self) -> Tensor:
        """[sentences, lanes]. Only one unmet term counts, so some token always leads a bank up."""
        of_met = (self.lengths.amax(3).clamp(min=0) * self.are_met).sum(2)
        return of_met + (self.matched.amax(3) * ~self.are_met).amax(2)

    def of_lanes(self, lanes: Tensor) -> "TermProgress":
        rows = torch.arange(len(lanes), device=lanes.device)[:, None]
        return replace(self, matched=self.matched[rows, lanes], are_met=self.are_met[rows, lanes])

    def _expected(self) -> Tensor:
        ids = self.ids.expand(*self.matched.shape, -1)
        return ids.gather(4, self.matched[..., None])[..., 0]


def in_turns(totals: Tensor, banks: Tensor) -> Tensor:
    """The order in which candidates get a place. All three: [sentences, candidates].

    The best of all is first. Then each bank, from the highest, sends its best, then its second.
    """
    totals, by_total = totals.sort(**FALLING)
    banks, by_bank = banks.gather(1, by_total).sort(**FALLING)
    count = banks.shape[1]
    turns = torch.arange(count, device=banks.device) - torch.searchsorted(-banks, -banks)
    turns.masked_fill_(by_bank == 0, -1)
    turns.masked_fill_(totals.gather(1, by_bank).isneginf(), count)
    return by_total.gather(1, by_bank.gather(1, turns.argsort(dim=1, stable=True)))
