"""Beam search and sampling as a CPU does them fastest: only unfinished hypotheses are computed."""

from bisect import insort
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph.decoding.incremental import Ensemble
from mtgraph.decoding.options import Options
from mtgraph.kernels.cpu.top_k import best_log_probs

# How many continuations of each hypothesis are looked at first. Few hypotheses need more.
FIRST_CONTINUATIONS = 16


class Hypothesis(NamedTuple):
    """A finished translation: ids of the text alone, and log-probability over length penalty."""

    ids: list[int]
    score: float


def beam_search(
    decoder: Ensemble, limits: np.ndarray, forbidden: Tensor, options: Options
) -> list[list[Hypothesis]]:
    """Each sentence's `n_best` hypotheses, best first. forbidden: bool [vocabulary].

    A finished hypothesis keeps its place in the beam, so poor short ones can never end the
    search while the best is still unfinished.
    """
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    places = np.full(len(limits), options.width)
    score_to_beat = np.full(len(limits), -np.inf)
    sentences, totals = np.arange(len(limits)), np.zeros(len(limits))
    prefixes = decoder.first_tokens[:, None]
    end = decoder.end_token
    for length in count(1):
        logits = decoder.step(prefixes[:, -1])
        must_end = limits[sentences] == length
        parents, tokens, totals = _best_continuations(
            logits, _forbidden_at(length, forbidden, end), end, must_end, totals, sentences, places
        )
        sentences = sentences[parents]

        for row in np.flatnonzero(tokens == end):
            sentence, score = sentences[row], float(totals[row] / options.penalty(length))
            found = finished[sentence]
            hypothesis = Hypothesis(prefixes[parents[row], 1:].tolist(), score)
            insort(found, hypothesis, key=lambda other: -other.score)
            places[sentence] -= 1
            if len(found) >= options.n_best:
                score_to_beat[sentence] = found[options.n_best - 1].score

        # Totals only fall, so this is the most that a hypothesis can still score.
        can_win = totals / options.penalty(limits[sentences]) > score_to_beat[sentences]
        alive = (tokens != end) & can_win
        if not alive.any():
            break
        # Reorder the beam: each survivor takes over its parent's cached keys and values.
        decoder.select(parents[alive])
        prefixes = np.column_stack([prefixes[parents[alive]], tokens[alive]])
        sentences, totals = sentences[alive], totals[alive]
    return [found[: options.n_best] for found in finished]


def sample(
    decoder: Ensemble,
    limits: np.ndarray,
    forbidden: Tensor,
    options: Options,
    sources: Sequence[Sequence[int]],
) -> list[list[Hypothesis]]:
    """`n_best` independent samples of each sentence, in the order drawn."""
    draws = uniform_draws(sources, limits, options).reshape(-1, limits.max())
    finished = {}
    samples = np.arange(len(draws))
    decoder.select(samples // options.n_best)
    prefixes, totals = decoder.first_tokens[samples // options.n_best, None], np.zeros(len(samples))
    end = decoder.end_token
    for length in count(1):
        log_probs = decoder.step(prefixes[:, -1]).log_softmax(1, dtype=torch.float32)
        allowed = log_probs.masked_fill(_forbidden_at(length, forbidden, end), -torch.inf)
        tokens = draw(allowed, torch.from_numpy(draws[samples, length - 1]), options).numpy()
        tokens[limits[samples // options.n_best] == length] = end
        totals = totals + log_probs[np.arange(len(tokens)), tokens].numpy()
        for row in np.flatnonzero(tokens == end):
            score = float(totals[row] / options.penalty(length))
            finished[samples[row]] = Hypothesis(prefixes[row, 1:].tolist(), score)
        alive = np.flatnonzero(tokens != end)
        if not alive.size:
            break
        decoder.select(alive)
        prefixes = np.column_stack([prefixes, tokens])[alive]
        samples, totals = samples[alive], totals[alive]
    by_sentence = np.arange(len(draws)).reshape(len(limits), -1)
    return [[finished[index] for index in indices] for indices in by_sentence]


def uniform_draws(
    sources: Sequence[Sequence[int]], limits: np.ndarray, options: Options
) -> np.ndarray:
    """[sentences, n_best, steps]. They follow from the seed and a sentence's ids, not its batch."""
    draws = np.zeros((len(limits), options.n_best, limits.max()))
    for own, source, limit in zip(draws, sources, limits, strict=True):
        own[:, :limit] = np.random.default_rng([options.seed, *source]).random((len(own), limit))
    return draws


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


def _forbidden_at(length: int, forbidden: Tensor, end: int) -> Tensor:
    """A sentence may not be translated as nothing."""
    if length == 1:
        forbidden = forbidden.clone()
        forbidden[end] = True
    return forbidden


def _best_continuations(
    logits: Tensor,
    forbidden: Tensor,
    end: int,
    must_end: np.ndarray,
    totals: np.ndarray,
    sentences: np.ndarray,
    places: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parent rows, tokens and totals of the places[s] best continuations of each sentence s.

    logits: [hypotheses, vocabulary]. must_end, totals, sentences: [hypotheses].
    Taking a whole beam's worth from each hypothesis would cost the square of the beam. So each
    offers a few, and only one whose offers were all taken is asked for more.
    """
    most = min(int(places.max()), len(forbidden))
    rows, k = np.arange(len(logits)), min(FIRST_CONTINUATIONS, most)
    parents, tokens, sums = np.zeros(0, int), np.zeros(0, int), np.zeros(0)
    while True:
        own = logits if len(rows) == len(logits) else logits[rows]
        log_probs, ids = (part.numpy() for part in best_log_probs(own, k, forbidden))
        if (ending := np.flatnonzero(must_end[rows])).size:
            log_probs[ending], ids[ending] = -np.inf, end
            log_probs[ending, 0] = own[ending].float().log_softmax(1)[:, end].numpy()
        parents = np.append(parents, np.repeat(rows, k))
        tokens, sums = np.append(tokens, ids), np.append(sums, totals[rows, None] + log_probs)

        order = np.lexsort((parents, -sums, sentences[parents]))
        owners = sentences[parents[order]]
        rank = np.arange(len(order)) - np.searchsorted(owners, owners)
        chosen = order[(rank < places[owners]) & np.isfinite(sums[order])]
        parents, tokens, sums = parents[chosen], tokens[chosen], sums[chosen]
        if k == most or not (rows := np.flatnonzero(np.bincount(parents) == k)).size:
            return parents, tokens, sums
        settled = ~np.isin(parents, rows)
        parents, tokens, sums = parents[settled], tokens[settled], sums[settled]
        k = min(4 * k, most)
