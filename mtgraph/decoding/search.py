"""Beam search and sampling, with forced tokens. The beams never leave the device.

Each sentence has a fixed number of lanes, with at most one hypothesis in each. The host looks at
their choices, to collect finished translations and to give their room to sentences that wait: after
every step on a CPU, and after every few on a GPU, which must be waited for.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.options import Options
from mtgraph.errors import UserError
from mtgraph.graphs.upload import upload
from mtgraph.kernels.cpu.top_k import best_log_probs
from mtgraph.kernels.cuda_graphs import GRAPH_ROWS

# Steps between two looks of the host. More would compute more for sentences that are done.
STRETCH = {"cpu": 1, "cuda": 4}
# In place of a forced token: any token, or any that does not carry on the word before it.
FREE, WORD_END = -1, -2
# On a CPU, these cost no more than one, and steps of one shape can be replayed.
FEW_LANES = 6
REFILL = 0.75  # Waiting sentences join when no more than this share of a batch is left.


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


class Beams(NamedTuple):
    """The state on the device. Each tensor has a row for each sentence in the batch.

    tokens, totals: [width], each lane's last token, and its log-probability or -inf if it is over.
    rows: [width], the decoder's hypothesis that each lane continues.
    open_lanes: [1], the width less the finished hypotheses. These keep their lanes, so that poor
        short ones cannot end the search while the best is unfinished.
    best: [n_best], the scores of the best finished hypotheses, falling.
    longest_penalty: [1], the length penalty of the longest translation.
    written: [width, steps], each lane's tokens after as many -1, where repeats are blocked.
    """

    tokens: Tensor
    totals: Tensor
    rows: Tensor
    open_lanes: Tensor
    best: Tensor
    longest_penalty: Tensor
    written: Tensor


class Search:
    """The search for some sentences. Several decoders search by their mean probability."""

    beams: Beams

    def __init__(
        self,
        decoders: Sequence[Decoder],
        vocabulary: Vocabulary,
        tasks: Sequence[Task],
        options: Options,
    ) -> None:
        self.decoders, self.tasks, self.options = decoders, tasks, options
        self.device, framing = decoders[0].network.device, decoders[0].framing
        self.limits = np.array([task.limit for task in tasks])
        self.costs = np.array([options.cost([len(task.source)]) for task in tasks])
        self.stretch = STRETCH.get(self.device.type, 1)
        self.few_lanes = GRAPH_ROWS if self.device.type == "cuda" else FEW_LANES
        steps = self.limits + self.stretch - 1  # A sentence that is done goes on to the next look.
        for decoder in decoders:
            self.first_tokens = decoder.begin([task.window for task in tasks], steps.tolist())

        self.forced = np.full((len(tasks), steps.max()), FREE)
        for row, task in zip(self.forced, tasks, strict=True):
            row[: len(task.forced)] = task.forced
        self.forced[np.arange(len(tasks)), self.limits - 1] = framing.end
        self.endings = {**dict(framing.stops), framing.end: ()}
        self.is_end = np.zeros(len(vocabulary.forbidden), bool)
        self.is_end[list(self.endings)] = True
        joins = vocabulary.joins if WORD_END in self.forced else torch.zeros(0)
        masks = vocabulary.forbidden[None], joins, torch.from_numpy(self.is_end)
        self.forbidden, self.joins, self.ends = upload(masks, self.device)
        self.lanes = torch.arange(options.width, device=self.device)

        # What the host knows of the sentences in the batch: their tasks, how many steps each has
        # taken, the lanes that may be in use, and what those had written at the last look.
        self.sentences, self.lengths, self.admitted = np.zeros(0, int), np.zeros(0, int), 0
        self.in_use = np.zeros((0, options.width), bool)
        self.written = np.zeros((0, options.width, steps.max()), np.int32)
        self.draws: dict[int, np.ndarray] = {}
        self.finished: list[list[tuple[float, Hypothesis]]] = [[] for _ in tasks]

    def run(self) -> list[list[Hypothesis]]:
        """Each sentence's `n_best` hypotheses: the best first, or samples in the order drawn."""
        while self.sentences.size or self.admitted < len(self.tasks):
            self._admit()
            choices = [self._step()]
            while (
                len(choices) < self.stretch and (self.lengths < self.limits[self.sentences]).any()
            ):
                self.in_use[:] = True
                choices.append(self._step())
            self._look(choices)
        if not all(self.finished):  # No score was finite.
            raise NaNError
        return list(map(self._ranked, self.finished))

    def _admit(self) -> None:
        """Fill the batch with the next sentences, if there is enough room."""
        options, first = self.options, self.admitted
        if first == len(self.tasks):
            return
        if (used := self.costs[self.sentences].sum()) > REFILL * options.batch_tokens:
            return
        count = max(
            int(not used), int((self.costs[first:].cumsum() <= options.batch_tokens - used).sum())
        )
        new, self.admitted = np.arange(first, first + count), first + count
        in_use = np.full((count, options.width), options.sample)
        in_use[:, 0] = True
        rows = len(self.decoders[0].owners) + np.arange(count)
        for decoder in self.decoders:
            decoder.admit(new)
        for n in new.tolist() * options.sample:
            # They follow from the seed and the sentence's ids, and not from its batch.
            random = np.random.default_rng([options.seed, *self.tasks[n].source])
            draws = random.random((options.width, self.limits[n]))
            self.draws[n] = np.pad(draws, [(0, 0), (0, self.stretch)])
        steps = options.no_repeat_ngram and self.written.shape[2] + options.no_repeat_ngram
        arrays = [
            self.first_tokens[new, None].repeat(options.width, 1),
            np.where(in_use, 0.0, -np.inf),
            rows[:, None].repeat(options.width, 1),
            np.full((count, 1), options.width),
            np.full((count, options.n_best), -np.inf),
            np.asarray(options.penalty(self.limits[new, None])),
            np.full((count, options.width, steps), -1),
        ]
        beams = self._on_device(*arrays)
        self.beams = Beams(
            *(map(torch.cat, zip(self.beams, beams, strict=True)) if first else beams)
        )
        self.sentences, self.lengths = (
            np.append(self.sentences, new),
            np.append(self.lengths, 0 * new),
        )
        self.in_use = np.vstack([self.in_use, in_use])
        self.written = np.pad(self.written, [(0, count), (0, 0), (0, 0)])

    def _step(self) -> Choice:
        """Let each hypothesis write its next token."""
        beams, options = self.beams, self.options
        # The decoders compute a row for each lane in use. Any row will do for the other lanes.
        self.in_use |= self.in_use.size <= self.few_lanes
        owners, columns = self.in_use.nonzero()
        sentences, lengths = self.sentences[owners], self.lengths[owners]
        self.lengths = self.lengths + 1
        lanes, rows, penalties = self._on_device(
            owners * options.width + columns,
            np.maximum(self.in_use.cumsum() - 1, 0).reshape(self.in_use.shape),
            np.asarray(options.penalty(self.lengths[:, None])),
        )
        for decoder in self.decoders:
            decoder.select(beams.rows.take(lanes), sentences)
        logits = mix([decoder.step(beams.tokens.take(lanes)) for decoder in self.decoders])
        banned = self._banned(lanes, lengths, self.forced[sentences, lengths])

        if options.sample:
            places = zip(sentences.tolist(), columns.tolist(), lengths.tolist(), strict=True)
            (uniform,) = self._on_device(
                np.array([self.draws[n][lane, at] for n, lane, at in places])
            )
            choice = self._drawn(logits, banned, rows, uniform)
            is_over = self.ends[choice.tokens]
        else:
            choice = self._best(logits, banned, rows)
            is_end = self.ends[choice.tokens]
            scores = (choice.totals / penalties).where(is_end, -torch.inf)
            best = torch.cat([beams.best, scores], 1).topk(options.n_best).values
            open_lanes = beams.open_lanes - (scores > -torch.inf).sum(1, keepdim=True)
            beams = beams._replace(best=best, open_lanes=open_lanes)
            # Totals only fall, so this is the most that a hypothesis can still score.
            is_over = is_end | (choice.totals / beams.longest_penalty <= best[:, -1:])
        if options.no_repeat_ngram:
            before = beams.written[..., 1:].take_along_dim(choice.parents[..., None], 1)
            beams = beams._replace(written=torch.cat([before, choice.tokens[..., None]], 2))
        totals, rows = (
            choice.totals.masked_fill(is_over, -torch.inf),
            rows.gather(1, choice.parents),
        )
        self.beams = beams._replace(tokens=choice.tokens, totals=totals, rows=rows)
        return choice

    def _banned(self, lanes: Tensor, lengths: np.ndarray, forced: np.ndarray) -> Tensor:
        """The tokens that these lanes may not write now: bool [lanes, or 1 for all, vocabulary]."""
        banned, size = self.forbidden, self.options.no_repeat_ngram
        # A sentence may not be translated as nothing.
        if (is_short := lengths < max(1, self.options.min_length)).all():
            banned = banned | self.ends
        elif is_short.any():
            banned = banned | (self._on_device(is_short[:, None])[0] & self.ends)
        if size:
            written = self.beams.written.flatten(0, 1)[lanes]
            ngrams = written.unfold(1, size, 1)
            repeats = (ngrams[..., :-1] == written[:, None, written.shape[1] - size + 1 :]).all(2)
            counts = torch.zeros(len(lanes), banned.shape[1], device=self.device)
            counts.scatter_add_(
                1, ngrams[..., -1].clamp(min=0), (repeats & (ngrams[..., 0] >= 0)).float()
            )
            banned = banned | (counts > 0)
        if (forced != FREE).any():
            (tokens,) = self._on_device(forced[:, None])
            if WORD_END in forced:
                banned = banned | ((tokens == WORD_END) & self.joins)
            banned, places = banned | (tokens >= 0), tokens.clamp(min=0)
            banned.scatter_(1, places, banned.gather(1, places) & (tokens < 0))
        return banned

    def _best(self, logits: Tensor, banned: Tensor, rows: Tensor) -> Choice:
        """logits: [rows, vocabulary]. rows: [sentences, width], the one of each lane."""
        width, before = self.options.width, self.beams.totals[..., None]
        log_probs, tokens = (
            x[rows] for x in best_log_probs(logits, min(width, logits.shape[1]), banned)
        )
        totals = (before + log_probs).masked_fill_(before.isneginf(), -torch.inf)
        totals, order = totals.flatten(1).topk(width)
        totals.masked_fill_(self.lanes >= self.beams.open_lanes, -torch.inf)
        return Choice(order // tokens.shape[2], tokens.flatten(1).gather(1, order), totals)

    def _drawn(self, logits: Tensor, banned: Tensor, rows: Tensor, uniform: Tensor) -> Choice:
        log_probs = logits.log_softmax(1, dtype=torch.float32).masked_fill_(banned, -torch.inf)
        tokens, before = draw(log_probs, uniform, self.options), self.beams.totals
        totals = before + log_probs.gather(1, tokens[:, None]).take(rows)
        totals.masked_fill_(before.isneginf(), -torch.inf)
        return Choice(self.lanes.expand_as(before), tokens.take(rows), totals)

    def _look(self, choices: list[Choice]) -> None:
        """Wait for the device, collect what has finished, and drop the sentences that are done."""
        seen = (
            torch.stack([*(x for choice in choices for x in choice), self.beams.totals])
            .cpu()
            .numpy()
        )
        if np.isnan(seen).any():
            raise NaNError
        for n in range(len(choices)):
            parents, tokens = seen[3 * n : 3 * n + 2].astype(int)
            self._collect(parents, tokens, seen[3 * n + 2], self.lengths - len(choices) + n)
        self.in_use = seen[-1] > -np.inf
        if not (goes_on := self.in_use.any(1)).all() and not self._keeps_shape(goes_on):
            kept = np.flatnonzero(goes_on)
            self.sentences, self.lengths = self.sentences[kept], self.lengths[kept]
            self.in_use, self.written = self.in_use[kept], self.written[kept]
            (rows,) = self._on_device(kept)
            self.beams = Beams(*(x[rows] for x in self.beams))
            for decoder in self.decoders if self.admitted < len(self.tasks) else ():
                decoder.release(self.sentences)

    def _keeps_shape(self, goes_on: np.ndarray) -> bool:
        """Whether sentences that are done stay in a GPU's batch, whose steps are then replayed."""
        is_few = self.device.type == "cuda" and self.in_use.size <= self.few_lanes
        has_steps = (self.lengths < self.limits[self.sentences]).all()
        return bool(is_few and has_steps and goes_on.any()) and self.admitted == len(self.tasks)

    def _collect(
        self, parents: np.ndarray, tokens: np.ndarray, totals: np.ndarray, lengths: np.ndarray
    ) -> None:
        """Follow one step, before which the sentences had these lengths."""
        every, written = np.arange(len(parents)), self.written[..., : lengths.max()]
        written[...] = written[every[:, None], parents]
        self.written[every, :, lengths] = tokens
        for row, lane in zip(*(self.is_end[tokens] & (totals > -np.inf)).nonzero(), strict=True):
            sentence, length = self.sentences[row], lengths[row]
            ids = [*self.written[row, lane, :length].tolist(), *self.endings[tokens[row, lane]]]
            score = float(totals[row, lane] / self.options.penalty(length + 1))
            found = Hypothesis(ids, score, bool(length + 1 == self.limits[sentence]))
            self.finished[sentence].append((lane if self.options.sample else -score, found))

    def _ranked(self, finished: list[tuple[float, Hypothesis]]) -> list[Hypothesis]:
        found = [hypothesis for _, hypothesis in sorted(finished, key=lambda pair: pair[0])]
        if not self.options.sample:  # Two beams may differ only in the token that ended them.
            firsts = {tuple(h.ids): h for h in reversed(found)}
            found = [h for h in found if firsts[tuple(h.ids)] is h]
        return found[: self.options.n_best]

    def _on_device(self, *arrays: np.ndarray) -> list[Tensor]:
        return upload(list(map(torch.from_numpy, arrays)), self.device)


def mix(logits: Sequence[Tensor]) -> Tensor:
    """Logits of the mean of several distributions, each [rows, vocabulary]."""
    if len(logits) == 1:
        return logits[0]
    return torch.stack(list(logits)).log_softmax(2, dtype=torch.float32).logsumexp(0)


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
