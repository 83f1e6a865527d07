"""Beam search and sampling, with forced tokens. The beams never leave the device.

Each sentence has a fixed number of lanes, with at most one hypothesis in each. The host looks at
their choices, to collect finished translations and to stop computing what is over: after every step
on a CPU, and after every few on a GPU, which must be waited for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.options import Options
from mtgraph.errors import UserError
from mtgraph.graphs.upload import Parcel
from mtgraph.kernels.cpu.top_k import best_log_probs

# Steps between two looks of the host. More would compute more for sentences that are done.
STRETCH = {"cpu": 1, "cuda": 4}
# In place of a forced token: any token, or any that does not carry on the word before it.
FREE, WORD_END = -1, -2


class NaNError(UserError):
    """The search met a score of NaN."""

    def __init__(self) -> None:
        super().__init__("The model produced NaN. Use an earlier checkpoint.")


class Vocabulary(Protocol):
    """What the search must know of the target's tokens. Both are bool [vocabulary]."""

    @property
    def forbidden(self) -> Tensor:
        """Those that it may never write."""

    @property
    def joins(self) -> Tensor:
        """Those that may carry on the word before them."""


class Task(NamedTuple):
    """A window's next sentence, and the most steps that its translation may take.

    forced: what its first steps must write: a token, FREE or WORD_END for each.
    """

    window: int
    source: Sequence[int]
    limit: int
    forced: Sequence[int] = ()


class Hypothesis(NamedTuple):
    """A finished translation: ids of the text alone, and log-probability over length penalty.

    is_cut: it was the limit that ended it.
    """

    ids: list[int]
    score: float
    is_cut: bool = False


class Choice(NamedTuple):
    """What one step put in each lane: [sentences, width]. An empty lane's total is -inf."""

    parents: Tensor
    tokens: Tensor
    totals: Tensor


@dataclass
class Beams:
    """The state of the search. Each tensor has a row for each sentence that is not done.

    tokens, totals: [width], each lane's last token, and its log-probability or -inf if it is over.
    rows: [width], the decoder's hypothesis that each lane continues.
    forced: [steps], the token that each step must write, or FREE, or WORD_END.
    open_lanes: [1]. A finished hypothesis keeps its lane, so that poor short ones cannot end the
        search while the best is unfinished.
    best: [n_best], their scores, falling. longest_penalty: [1], that of the longest translation.
    written: [width, steps so far], to block repeats. draws: [width, steps], for sampling.
    """

    tokens: Tensor
    totals: Tensor
    rows: Tensor
    forced: Tensor
    open_lanes: Tensor
    best: Tensor
    longest_penalty: Tensor
    written: Tensor | None
    draws: Tensor | None

    def __getitem__(self, rows: Tensor) -> "Beams":
        return replace(self, **{key: x[rows] for key, x in vars(self).items() if x is not None})


class Search:
    """The search for a batch of sentences. Several decoders search by their mean probability."""

    def __init__(
        self,
        decoders: Sequence[Decoder],
        vocabulary: Vocabulary,
        tasks: Sequence[Task],
        options: Options,
    ) -> None:
        windows, sources, steps, forced = zip(*tasks, strict=True)
        self.decoders, self.options, self.limits = decoders, options, np.array(steps)
        self.device, self.end = decoders[0].network.device, decoders[0].framing.end
        self.stretch, shape = STRETCH.get(self.device.type, 1), (len(tasks), options.width)
        for decoder in decoders:  # A sentence that is done goes on until the host next looks.
            first_tokens = decoder.begin(windows, (self.limits + self.stretch - 1).tolist())

        self.forced = np.full((len(tasks), self.limits.max()), FREE)
        for row, own in zip(self.forced, forced, strict=True):
            row[: len(own)] = own
        self.forced[np.arange(len(tasks)), self.limits - 1] = self.end
        # What the host knows: the sentences that are not done, and the lanes that may be in use.
        self.sentences, self.in_use = np.arange(len(tasks)), np.full(shape, options.sample)
        self.in_use[:, 0] = True
        beams = Beams(
            torch.from_numpy(first_tokens[:, None].repeat(options.width, 1)),
            torch.from_numpy(np.where(self.in_use, 0.0, -np.inf)),
            torch.from_numpy(self.sentences[:, None].repeat(options.width, 1)),
            torch.from_numpy(self.forced),
            torch.full((len(tasks), 1), options.width),
            torch.full((len(tasks), options.n_best), -torch.inf, dtype=torch.float64),
            torch.as_tensor(options.penalty(self.limits[:, None])),
            torch.zeros(*shape, 1, dtype=torch.int64) - 1 if options.no_repeat_ngram else None,
            uniform_draws(sources, self.limits, options) if options.sample else None,
        )
        joins = vocabulary.joins if WORD_END in self.forced else torch.zeros(0)
        given = beams, vocabulary.forbidden, joins, torch.arange(options.width)
        self.beams, self.forbidden, self.joins, self.lanes = Parcel(given, self.device).upload()
        self.written = np.zeros((*shape, 0), int)
        self.finished: list[list[tuple[float, Hypothesis]]] = [[] for _ in tasks]

    def run(self) -> list[list[Hypothesis]]:
        """Each sentence's `n_best` hypotheses: the best first, or samples in the order drawn."""
        unseen: list[Tensor] = []
        for length in count(1):
            unseen += self._step(length)
            if length % self.stretch and length < self.limits[self.sentences].max():
                self.in_use[:] = True
            else:
                self._look(unseen)
                unseen = []
            if not self.sentences.size:
                break
        if not all(self.finished):  # No score was finite.
            raise NaNError
        ranked = (sorted(own, key=itemgetter(0))[: self.options.n_best] for own in self.finished)
        return [[hypothesis for _, hypothesis in own] for own in ranked]

    def _step(self, length: int) -> Choice:
        """Let each hypothesis write its `length`-th token."""
        beams, width = self.beams, self.options.width
        # The decoders compute a row for each lane in use. Any row will do for the other lanes.
        used = np.flatnonzero(self.in_use)
        rows = (self.in_use.cumsum() - 1).clip(0).reshape(-1, width)
        lanes, rows = Parcel(list(map(torch.from_numpy, (used, rows))), self.device).upload()
        for decoder in self.decoders:
            decoder.select(beams.rows.take(lanes), self.sentences[used // width])
        logits = mix([decoder.step(beams.tokens.take(lanes)) for decoder in self.decoders])
        banned = self._banned(length, lanes)

        if beams.draws is None:
            choice = self._best(logits, banned, rows)
            goes_on = self._can_win(choice, length)
        else:
            choice = self._drawn(logits, banned, rows, beams.draws[..., length - 1].take(lanes))
            goes_on = choice.tokens != self.end
        beams.tokens, beams.rows = choice.tokens, rows.gather(1, choice.parents)
        beams.totals = choice.totals.masked_fill(~goes_on, -torch.inf)
        if beams.written is not None:
            before = beams.written.take_along_dim(choice.parents[..., None], 1)
            beams.written = torch.cat([before, choice.tokens[..., None]], 2)
        return choice

    def _banned(self, length: int, lanes: Tensor) -> Tensor:
        """The tokens that these lanes may not write now: bool [lanes, or 1 for all, vocabulary]."""
        beams, options, banned = self.beams, self.options, self.forbidden[None]
        if length <= max(1, options.min_length):  # A sentence may not be translated as nothing.
            banned = banned.clone()
            banned[:, self.end].fill_(True)
        if beams.written is not None and length >= (size := options.no_repeat_ngram):
            written = beams.written.flatten(0, 1)[lanes]
            ngrams = written.unfold(1, size, 1)
            repeats = (ngrams[..., :-1] == written[:, None, length - size + 1 :]).all(2)
            counts = torch.zeros(len(lanes), len(self.forbidden), device=self.device)
            is_token = ngrams[..., -1] >= 0
            counts.scatter_add_(1, ngrams[..., -1].clamp(min=0), (repeats & is_token).float())
            banned = banned | (counts > 0)
        if (now := self.forced[self.sentences, length - 1]).max() > FREE or WORD_END in now:
            forced = beams.forced[lanes // options.width, length - 1, None]
            if WORD_END in now:
                banned = banned | ((forced == WORD_END) & self.joins)
            banned = (banned | (forced >= 0)).expand(len(lanes), -1).contiguous()
            places = forced.clamp(min=0)
            banned.scatter_(1, places, banned.gather(1, places) & (forced < 0))
        return banned

    def _best(self, logits: Tensor, banned: Tensor, rows: Tensor) -> Choice:
        """logits: [rows, vocabulary]. rows: [sentences, width], the one of each lane."""
        beams, width = self.beams, self.options.width
        best = best_log_probs(logits, min(width, logits.shape[1]), banned)
        log_probs, tokens = (part[rows] for part in best)
        before = beams.totals[..., None]
        totals = (before + log_probs).masked_fill_(before.isneginf(), -torch.inf).flatten(1)
        totals, order = totals.topk(width)
        totals.masked_fill_(self.lanes >= beams.open_lanes, -torch.inf)
        return Choice(order // tokens.shape[2], tokens.flatten(1).gather(1, order), totals)

    def _can_win(self, choice: Choice, length: int) -> Tensor:
        """Count in the hypotheses that have finished, and tell which others could beat them."""
        beams, options = self.beams, self.options
        is_end = choice.tokens == self.end
        scores = (choice.totals / options.penalty(length)).masked_fill_(~is_end, -torch.inf)
        beams.best = torch.cat([beams.best, scores], 1).topk(options.n_best).values
        beams.open_lanes = beams.open_lanes - (scores > -torch.inf).sum(1, keepdim=True)
        # Totals only fall, so this is the most that a hypothesis can still score.
        return (choice.totals / beams.longest_penalty > beams.best[:, -1:]) & ~is_end

    def _drawn(self, logits: Tensor, banned: Tensor, rows: Tensor, uniform: Tensor) -> Choice:
        log_probs = logits.log_softmax(1, dtype=torch.float32).masked_fill_(banned, -torch.inf)
        tokens, before = draw(log_probs, uniform, self.options), self.beams.totals
        totals = before + log_probs.gather(1, tokens[:, None]).take(rows)
        totals.masked_fill_(before.isneginf(), -torch.inf)
        return Choice(self.lanes.expand_as(before), tokens.take(rows), totals)

    def _look(self, choices: list[Tensor]) -> None:
        """Wait for the device, collect what has finished, and drop the sentences that are done."""
        *seen, totals = torch.stack([*choices, self.beams.totals]).cpu().numpy()
        for choice in zip(seen[::3], seen[1::3], seen[2::3], strict=True):
            self._collect(*choice)
        self.in_use = totals > -np.inf
        if not (goes_on := self.in_use.any(1)).all():
            kept = np.flatnonzero(goes_on)
            self.sentences, self.written = self.sentences[kept], self.written[kept]
            self.in_use = self.in_use[kept]
            self.beams = self.beams[Parcel(torch.from_numpy(kept), self.device).upload()]

    def _collect(self, parents: np.ndarray, tokens: np.ndarray, totals: np.ndarray) -> None:
        if np.isnan(totals).any():
            raise NaNError
        before = self.written[np.arange(len(parents))[:, None], parents.astype(int)]
        self.written, length = np.dstack([before, tokens.astype(int)]), before.shape[2] + 1
        for row, lane in np.argwhere((tokens == self.end) & (totals > -np.inf)).tolist():
            sentence, score = self.sentences[row], totals[row, lane] / self.options.penalty(length)
            is_cut = bool(length == self.limits[sentence])
            found = Hypothesis(before[row, lane].tolist(), float(score), is_cut)
            self.finished[sentence].append((lane if self.options.sample else -score, found))


def mix(logits: Sequence[Tensor]) -> Tensor:
    """Logits of the mean of several distributions, each [rows, vocabulary]."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(list(logits)).log_softmax(2, dtype=torch.float32).logsumexp(0)


def uniform_draws(sources: Sequence[Sequence[int]], limits: np.ndarray, options: Options) -> Tensor:
    """[sentences, n_best, steps]. They follow from the seed and a sentence's ids, not its batch."""
    draws = np.zeros((len(limits), options.n_best, limits.max()))
    for own, source, limit in zip(draws, sources, limits, strict=True):
        own[:, :limit] = np.random.default_rng([options.seed, *source]).random((len(own), limit))
    return torch.from_numpy(draws)


def draw(log_probs: Tensor, uniform: Tensor, options: Options) -> Tensor:
    """One token a row, by inverting the cumulative distribution. log_probs: [rows, vocabulary]."""
    size, ids = log_probs.shape[1], None
    if options.top_k or options.top_p:
        log_probs, ids = log_probs.topk(min(options.top_k or size, size))
    # Measured from the likeliest token, so that a tiny temperature cannot overflow.
    probs = ((log_probs.double() - log_probs.amax(1, True)) / options.temperature).softmax(1)
    if options.top_p:
        probs = probs.masked_fill(probs.cumsum(1) - probs >= options.top_p, 0)
    cumulative = probs.cumsum(1)
    index = torch.searchsorted(cumulative, (1 - uniform)[:, None] * cumulative[:, -1:])
    index = index.clamp(max=probs.shape[1] - 1)  # A row of NaN would point past its end.
    return (index if ids is None else ids.gather(1, index))[:, 0]
