"""Beam search and sampling over a batch of sentences. Only unfinished hypotheses are computed."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtgraph.decoding.incremental import Ensemble
from mtgraph.decoding.options import Options
from mtgraph.kernels.cpu.top_k import best_log_probs


class Hypothesis(NamedTuple):
    """ids: without special tokens. score: the log-probability over the length penalty."""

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
    prefixes = np.full((len(limits), 1), decoder.first_token)
    k = min(options.width, len(forbidden))
    end = decoder.end_token
    for length in count(1):
        logits = decoder.step(prefixes[:, -1])
        best = best_log_probs(logits, k, _forbidden_at(length, forbidden, end))
        log_probs, tokens = (part.cpu().numpy() for part in best)
        if (must_end := np.flatnonzero(limits[sentences] == length)).size:
            log_probs[must_end], tokens[must_end] = -np.inf, end
            log_probs[must_end, 0] = logits[must_end].float().log_softmax(1)[:, end].cpu().numpy()

        totals = (totals[:, None] + log_probs).ravel()
        chosen = _best_of_each(totals, np.repeat(sentences, k), places)
        parents, tokens, totals = chosen // k, tokens.ravel()[chosen], totals[chosen]
        sentences = sentences[parents]

        for row in np.flatnonzero(tokens == end):
            sentence, score = sentences[row], float(totals[row] / options.penalty(length))
            found = finished[sentence]
            found.append(Hypothesis(prefixes[parents[row], 1:].tolist(), score))
            found.sort(key=lambda hypothesis: -hypothesis.score)
            places[sentence] -= 1
            if len(found) >= options.n_best:
                score_to_beat[sentence] = found[options.n_best - 1].score

        # Totals only fall, so this is the most that a hypothesis can still score.
        can_win = totals / options.penalty(limits[sentences]) > score_to_beat[sentences]
        alive = (tokens != end) & can_win
        if not alive.any():
            break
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
    """`n_best` independent samples of each sentence, in the order drawn.

    A sentence's random numbers come from the seed and its own ids, so its batch has no say.
    """
    draws = np.zeros((len(limits) * options.n_best, limits.max()))
    for own, source, limit in zip(np.split(draws, len(limits)), sources, limits, strict=True):
        own[:, :limit] = np.random.default_rng([options.seed, *source]).random((len(own), limit))

    finished = {}
    samples = np.arange(len(draws))
    decoder.select(samples // options.n_best)
    prefixes, totals = np.full((len(samples), 1), decoder.first_token), np.zeros(len(samples))
    end = decoder.end_token
    for length in count(1):
        log_probs = decoder.step(prefixes[:, -1]).log_softmax(1, dtype=torch.float32)
        allowed = log_probs.masked_fill(_forbidden_at(length, forbidden, end), -torch.inf)
        tokens = _draw(allowed, draws[samples, length - 1], options)
        tokens[limits[samples // options.n_best] == length] = end
        totals = totals + log_probs[np.arange(len(tokens)), tokens].cpu().numpy()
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


def _forbidden_at(length: int, forbidden: Tensor, end: int) -> Tensor:
    """A sentence may not be translated as nothing."""
    if length == 1:
        forbidden = forbidden.clone()
        forbidden[end] = True
    return forbidden


def _best_of_each(totals: np.ndarray, sentences: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Indices of the places[s] highest totals of each sentence s. `sentences` is sorted."""
    order = np.lexsort((-totals, sentences))
    rank = np.arange(len(order)) - np.searchsorted(sentences, sentences)
    return order[(rank < places[sentences]) & np.isfinite(totals[order])]


def _draw(log_probs: Tensor, uniform: np.ndarray, options: Options) -> np.ndarray:
    """One token a row, by inverting the cumulative distribution. log_probs: [rows, vocabulary]."""
    size, ids = log_probs.shape[1], None
    if options.top_k or options.top_p:
        log_probs, ids = log_probs.topk(min(options.top_k or size, size))
    probs = (log_probs.double() / options.temperature).softmax(1)
    if options.top_p:
        probs = probs.masked_fill(probs.cumsum(1) - probs >= options.top_p, 0)
    cumulative = probs.cumsum(1)
    threshold = torch.from_numpy(1 - uniform).to(probs.device)[:, None] * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, threshold)
    return (index if ids is None else ids.gather(1, index))[:, 0].cpu().numpy()
