"""Beam search and sampling in tensors of a fixed width, which never leave the device.

Without constraints they find what `search.py` does. The host looks at their choices once in a few
steps, to collect the finished translations and to drop the sentences that are done.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtgraph.decoding.incremental import Ensemble, mix
from mtgraph.decoding.lanes import LaneDecoder
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import Hypothesis, draw, uniform_draws
from mtgraph.decoding.terms import FALLING, TermProgress, in_turns
from mtgraph.graphs.upload import Parcel
from mtgraph.translation.constraints import FREE, WORD_END, Constraints, Speller

# Steps between two waits for a GPU. More would compute more for sentences that are done.
STRETCH, CPU_STRETCH = 4, 1


class Task(NamedTuple):
    """A window's next sentence, and the most steps that its translation may take."""

    window: int
    source: Sequence[int]
    limit: int
    constraints: Constraints

    def longer(self, steps: int) -> "Task":
        return self._replace(limit=self.limit + steps)


class Choice(NamedTuple):
    """What one step put in each lane: [sentences, width]. An empty lane's total is -inf."""

    parents: Tensor
    tokens: Tensor
    totals: Tensor


@dataclass
class Beams:
    """The state of the search. Each tensor has a row for each sentence that is not done.

    tokens, totals: [width], each lane's last token, and its log-probability or -inf if it is over.
    forced: [steps], the token that each step must write, or FREE, or WORD_END.
    places: [1], the lanes that finished hypotheses have left. With terms, they take none.
    best: [n_best], their scores, falling. longest_penalty: [1], that of the longest translation.
    draws: [width, steps], for sampling. terms: for a glossary.
    """

    tokens: Tensor
    totals: Tensor
    forced: Tensor
    places: Tensor
    best: Tensor
    longest_penalty: Tensor
    draws: Tensor | None
    terms: TermProgress | None

    def __getitem__(self, rows: Tensor) -> "Beams":
        return replace(self, **{key: x[rows] for key, x in vars(self).items() if x is not None})


class LaneSearch:
    """The search for a batch of sentences, with `width` lanes for each."""

    def __init__(
        self,
        decoder: Ensemble,
        tasks: Sequence[Task],
        width: int,
        speller: Speller,
        options: Options,
    ) -> None:
        windows, sources, steps, constraints = zip(*tasks, strict=True)
        count, limits = len(tasks), np.array(steps)
        self.options, self.end, self.limits, self.width = options, decoder.end_token, limits, width
        self.device = decoder.members[0].network.device
        self.lanes = torch.arange(width, device=self.device)
        self.stretch = CPU_STRETCH if self.device.type == "cpu" else STRETCH
        # A sentence that is done keeps its lanes until the host next looks.
        decoder.begin(windows, (limits + self.stretch - 1).tolist())
        self.decoders = [LaneDecoder(member, width) for member in decoder.members]

        forced = np.full((count, limits.max()), FREE)
        for row, own in zip(forced, constraints, strict=True):
            row[: len(own.prefix)] = own.prefix
        forced[np.arange(count), limits - 1] = self.end
        self.ends_a_word = (forced == WORD_END).any(0)
        totals = np.zeros((count, width))
        totals[:, 1:] = 0 if options.sample else -np.inf
        has_terms = any(own.terms for own in constraints)
        beams = Beams(
            torch.from_numpy(decoder.first_tokens[:, None].repeat(width, 1)),
            torch.from_numpy(totals),
            torch.from_numpy(forced),
            torch.full((count, 1), width),
            torch.full((count, options.n_best), -torch.inf, dtype=torch.float64),
            torch.as_tensor(options.penalty(limits[:, None])),
            torch.from_numpy(uniform_draws(sources, limits, options)) if options.sample else None,
            TermProgress.of([own.terms for own in constraints], width) if has_terms else None,
        )
        joins = speller.joins if has_terms or self.ends_a_word.any() else torch.zeros(0)
        parcel = Parcel((beams, speller.forbidden, joins), self.device)
        self.beams, self.forbidden, self.joins = parcel.upload()

    def run(self) -> list[list[Hypothesis]]:
        """Each sentence's `n_best` hypotheses, as `beam_search` or `sample` gives them.

        A sentence that met a score of NaN has none.
        """
        record = _Record(len(self.limits), self.width, self.end, self.options)
        kept, length = np.arange(len(self.limits)), 0
        while kept.size:
            steps = min(self.stretch, self.limits[record.sentences].max() - length)
            for decoder in self.decoders:
                decoder.plan(kept, steps)
            if len(kept) < len(self.beams.totals):
                self.beams = self.beams[Parcel(torch.from_numpy(kept), self.device).upload()]
            parts = [part for n in range(steps) for part in self._step(length + n + 1)]
            *choices, totals = torch.stack([*parts, self.beams.totals]).cpu().numpy()  # The wait.
            for choice in np.reshape(choices, (steps, 3, *totals.shape)):
                record.add(*choice)
            kept, length = np.flatnonzero(np.isfinite(totals).any(1)), length + steps
            record.select(kept)
        return record.hypotheses()

    def _step(self, length: int) -> Choice:
        beams = self.beams
        logits = mix([decoder.step(beams.tokens) for decoder in self.decoders])
        log_probs = logits.log_softmax(1, dtype=torch.float32).unflatten(0, beams.tokens.shape)
        forced = beams.forced[:, length - 1, None, None]
        log_probs.masked_fill_(self.forbidden, -torch.inf)
        if length == 1:  # A sentence may not be translated as nothing.
            log_probs[..., self.end].fill_(-torch.inf)
        if self.ends_a_word[length - 1]:
            log_probs.masked_fill_((forced == WORD_END) & self.joins, -torch.inf)

        if beams.draws is None:
            choice = self._best(log_probs, forced)
            goes_on = self._can_win(choice, length)
            if self.width > 1:
                for decoder in self.decoders:
                    decoder.reorder(choice.parents)
        else:
            choice = self._drawn(log_probs, forced, beams.draws[..., length - 1])
            goes_on = choice.totals > -torch.inf
        beams.tokens = choice.tokens
        beams.totals = choice.totals.masked_fill(~goes_on | (choice.tokens == self.end), -torch.inf)
        return choice

    def _best(self, log_probs: Tensor, forced: Tensor) -> Choice:
        """log_probs: [sentences, width, vocabulary]. Of equal totals, the lower lane's is first."""
        beams, terms, width = self.beams, self.beams.terms, self.width
        tokens = log_probs.topk(min(width, log_probs.shape[2])).indices
        if terms:
            word_end = log_probs.masked_fill(self.joins, -torch.inf).argmax(2, keepdim=True)
            tokens = torch.cat([tokens, word_end, terms.next_tokens()], 2).sort(2).values
        tokens = torch.where(forced >= 0, forced, tokens)
        is_repeat = functional.pad(tokens[..., 1:] == tokens[..., :-1], (1, 0))
        totals = beams.totals[..., None] + log_probs.gather(2, tokens)
        totals.masked_fill_(is_repeat | beams.totals.isneginf()[..., None], -torch.inf)

        if terms:
            terms = terms.after(tokens, ~self.joins[tokens])
            is_early = (tokens.flatten(1) == self.end) & ~terms.are_met.all(2)
            totals = totals.flatten(1).masked_fill(is_early, -torch.inf)
            order = in_turns(totals, terms.banks())[:, :width]
            beams.terms, totals = terms.of_lanes(order), totals.gather(1, order)
        else:
            totals, order = (x[:, :width] for x in totals.flatten(1).sort(**FALLING))
            totals = totals.masked_fill(self.lanes >= beams.places, -torch.inf)
        return Choice(order // tokens.shape[2], tokens.flatten(1).gather(1, order), totals)

    def _can_win(self, choice: Choice, length: int) -> Tensor:
        """Count in the hypotheses that have finished, and tell which could still beat them."""
        beams, options = self.beams, self.options
        ends = (choice.tokens == self.end) & (choice.totals > -torch.inf)
        scores = torch.where(ends, choice.totals / options.penalty(length), -torch.inf)
        beams.best = torch.cat([beams.best, scores], 1).topk(options.n_best).values
        beams.places = beams.places - ends.sum(1, keepdim=True)
        return choice.totals / beams.longest_penalty > beams.best[:, -1:]

    def _drawn(self, log_probs: Tensor, forced: Tensor, uniform: Tensor) -> Choice:
        before = self.beams.totals
        tokens = draw(log_probs.flatten(0, 1), uniform.flatten(), self.options)
        tokens = torch.where(forced >= 0, forced, tokens.view(*before.shape, 1))
        totals = before + log_probs.gather(2, tokens)[..., 0]
        totals.masked_fill_(before.isneginf(), -torch.inf)
        return Choice(self.lanes.expand_as(before), tokens[..., 0], totals)


class _Record:
    """The host's account of the choices. written: [sentences not done, width, steps]."""

    def __init__(self, count: int, width: int, end: int, options: Options) -> None:
        self.end, self.options = end, options
        self.sentences, self.written = np.arange(count), np.zeros((count, width, 0), int)
        self.finished: list[list[tuple[float, Hypothesis]]] = [[] for _ in range(count)]
        self.has_failed = np.zeros(count, bool)

    def add(self, parents: np.ndarray, tokens: np.ndarray, totals: np.ndarray) -> None:
        before = self.written[np.arange(len(parents))[:, None], parents.astype(int)]
        self.written = np.dstack([before, tokens.astype(int)])
        self.has_failed[self.sentences] |= np.isnan(totals).any(1)
        scores = totals / self.options.penalty(self.written.shape[2])
        for row, lane in np.argwhere((tokens == self.end) & np.isfinite(totals)):
            found = Hypothesis(before[row, lane].tolist(), float(scores[row, lane]))
            place = lane if self.options.sample else -found.score
            self.finished[self.sentences[row]].append((place, found))

    def select(self, rows: np.ndarray) -> None:
        self.sentences, self.written = self.sentences[rows], self.written[rows]

    def hypotheses(self) -> list[list[Hypothesis]]:
        ranked = (sorted(own, key=itemgetter(0))[: self.options.n_best] for own in self.finished)
        return [
            [] if has_failed else [found for _, found in own]
            for own, has_failed in zip(ranked, self.has_failed, strict=True)
        ]
