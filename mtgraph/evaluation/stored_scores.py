"""Log-probabilities kept in the cache, under a key made of all that decides them."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from mtgraph import storage
from mtgraph.data import cache
from mtgraph.decoding.translator import Translator
from mtgraph.model.stored import describe, outside_targets

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
# A source document and its translation.
Pair = tuple[tuple[str, ...], tuple[str, ...]]


def last_scores(
    translator: Translator, pairs: Sequence[Pair], cache_dir: Path | None
) -> list[float]:
    """The log-probability of each pair's last sentence."""
    # Code from outside mtgraph, or a parser, may have changed without our seeing it.
    if not cache_dir or any(
        outside_targets(n.config, n.topology.config) or n.topology.reads_annotations
        for n in translator.networks
    ):
        return _score(translator, pairs)
    path = cache_dir / "scores" / f"{_key(translator, pairs)}.json"
    with suppress(storage.DamagedError, OSError):
        stored = storage.read_json(path, FORMAT_VERSION)
        if "crc32" in stored and storage.is_intact(stored):
            log.info("The scores of these %d candidates are in the cache.", len(pairs))
            return stored["scores"]
    log.info("Scoring %d candidates.", len(pairs))
    scores = _score(translator, pairs)
    with suppress(OSError):  # A cache that a colleague filled may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(path, {"scores": scores}, FORMAT_VERSION, checked=True)
    return scores


def _score(translator: Translator, pairs: Sequence[Pair]) -> list[float]:
    scored = translator.score_documents([s for s, _ in pairs], [t for _, t in pairs])
    return [scores[-1] for scores in scored]  # type: ignore[misc]


def _key(translator: Translator, pairs: Sequence[Pair]) -> str:
    """Of the model as it is in memory, since a run that is still training replaces its files."""
    weights = hashlib.sha256()
    for network in translator.networks:
        for tensor in network.state_dict().values():
            weights.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    networks = [(asdict(n.config), n.topology.config, n.device.type) for n in translator.networks]
    model = describe(translator.model), translator.model.subwords.fingerprint, networks
    return cache.digest([model, weights.hexdigest(), pairs, _CODE, torch.__version__])


# Read at import, to be the code that runs even if a checkout is updated meanwhile.
_CODE = [cache.hash_file(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
