"""Results kept in the cache, under a key made of all that decides them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache as remembered
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mtgraph import storage
from mtgraph.data import cache
from mtgraph.metrics.metric import Metric, Streams

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

FORMAT_VERSION = 1
LIBRARIES = ("torch", "sentencepiece", "tokenizers", "transformers")


class Entry:
    """One result's place in the cache. Our code and its libraries are part of every key."""

    def __init__(self, cache_dir: Path, kind: str, key: Any) -> None:
        self.path = cache_dir / kind / f"{cache.digest([key, _CODE, _versions()])}.json"

    def read(self) -> Any:
        """None if it is missing or damaged."""
        with suppress(storage.DamagedError, OSError):
            stored = storage.read_json(self.path, FORMAT_VERSION)
            if "crc32" in stored and storage.is_intact(stored):
                return stored["result"]
        return None

    def write(self, result: Any) -> None:
        with suppress(OSError):  # A cache that a colleague filled may be read-only.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_json(self.path, {"result": result}, FORMAT_VERSION, checked=True)


def can_keep(translator: "Translator") -> bool:
    """Code from outside mtgraph, or a parser, may change without our seeing it."""
    from mtgraph.model.stored import outside_targets  # Here, as a kept result needs no torch.

    return not any(
        outside_targets(n.config, n.topology.config) or n.topology.reads_annotations
        for n in translator.networks
    )


def kept_statistics(
    metric: Metric,
    sources: Sequence[str],
    hypotheses: Sequence[str],
    references: Streams,
    cache_dir: Path | None,
) -> np.ndarray:
    if not cache_dir or metric.fingerprint is None:
        return metric.statistics(sources, hypotheses, references)
    entry = Entry(cache_dir, "statistics", [metric.fingerprint, sources, hypotheses, references])
    if (rows := entry.read()) is None:
        # A string for each line is quicker to write and read than a list.
        statistics = metric.statistics(sources, hypotheses, references)
        entry.write(rows := [" ".join(map(repr, row)) for row in statistics.tolist()])
    return np.loadtxt(rows, ndmin=2)


@remembered
def _versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


# Read at import, to be the code that runs even if a checkout is updated meanwhile.
_CODE = [cache.hash_file(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
