"""Log-probabilities of candidates, kept in the cache."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from mtgraph.evaluation.kept import Entry, can_keep
from mtgraph.model.stored import describe
from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)
# A source document and its translation.
Pair = tuple[tuple[str, ...], tuple[str, ...]]


def last_scores(
    translator: Translator, pairs: Sequence[Pair], cache_dir: Path | None
) -> list[float]:
    """The log-probability of each pair's last sentence."""
    if not cache_dir or not can_keep(translator):
        return _score(translator, pairs)
    entry = Entry(cache_dir, "scores", [_model_key(translator), pairs])
    if (scores := entry.read()) is None:
        log.info("Scoring %d candidates.", len(pairs))
        entry.write(scores := _score(translator, pairs))
    else:
        log.info("The scores of these %d candidates are in the cache.", len(pairs))
    return scores


def _score(translator: Translator, pairs: Sequence[Pair]) -> list[float]:
    scored = translator.score_documents([s for s, _ in pairs], [t for _, t in pairs])
    return [scores[-1] for scores in scored]  # type: ignore[misc]


def _model_key(translator: Translator) -> list:
    """Of the model as it is in memory, since a run that is still training replaces its files."""
    weights = hashlib.sha256()
    for network in translator.networks:
        for tensor in network.state_dict().values():
            weights.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    networks = [(asdict(n.config), n.topology.config, n.device.type) for n in translator.networks]
    model = describe(translator.model), translator.model.subwords.fingerprint, networks
    return [model, weights.hexdigest()]
