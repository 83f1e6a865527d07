"""From a dataset's config to encoded splits, through a cache keyed by content and settings."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache
from mtgraph.data.corpus import Corpus
from mtgraph.data.encode import encode_corpora
from mtgraph.data.sources.resolve import Sources, find_sources
from mtgraph.data.store import Split
from mtgraph.data.summary import format_table
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords

# Part of the cache key: raise it whenever the same files and settings would give other data.
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass
class PreparedData:
    subwords: Subwords
    train: Split
    dev: Split
    test: Split | None
    fingerprint: str
    checksums: dict[str, str]
    contrastive: Path | None
    summary: dict[str, Any]

    def table(self) -> str:
        return format_table(self.summary["splits"])


def prepare(
    config: DatasetConfig, cache_dir: Path, subwords: Subwords | None = None
) -> PreparedData:
    """Fetch, read, clean and encode a dataset, unless the cache has it.

    Given `subwords`, encode with them instead of training a vocabulary.
    """
    try:
        data = _prepare(config, cache_dir.expanduser(), subwords)
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the files can be read, and that "
            f"cache_dir={cache_dir} is a writable folder with free space."
        ) from error
    _report(data, config, is_trained=subwords is None)
    return data


def _prepare(config: DatasetConfig, cache_dir: Path, subwords: Subwords | None) -> PreparedData:
    sources = find_sources(config, cache_dir)
    checksums = _checksums(sources.corpora, cache_dir)
    key = _key(config, sources.corpora, checksums, subwords)
    folder = cache_dir / "prepared" / key[:32] / "data"
    with suppress(storage.DamagedError):
        return _load(folder, key, sources, checksums)
    with cache.sole_writer(folder.parent):
        try:
            return _load(folder, key, sources, checksums)
        except storage.DamagedError:
            if folder.exists():
                log.warning("The cached data in %s is damaged, and is made again.", folder)
        log.info("Preparing %s in %s", config.name, folder)
        with storage.atomic_folder(folder) as partial:
            summary = encode_corpora(sources.corpora, config, subwords, partial)
            if _checksums(sources.corpora, cache_dir) != checksums:
                raise UserError("The corpus changed while it was read. Run again.")
            storage.write_json(partial / "summary.json", summary, FORMAT_VERSION)
    return _load(folder, key, sources, checksums)


def _checksums(corpora: dict[str, list[Corpus]], cache_dir: Path) -> dict[Path, str]:
    paths = [path for split in corpora.values() for corpus in split for path in corpus.paths]
    return {path: cache.checksum(path, cache_dir) for path in paths}


def _key(
    config: DatasetConfig,
    corpora: dict[str, list[Corpus]],
    checksums: dict[Path, str],
    subwords: Subwords | None,
) -> str:
    vocabulary = [config.vocab_size, config.joint_vocab, config.vocab_sample]
    return cache.digest(
        {
            "version": FORMAT_VERSION,
            "corpora": {name: [c.identity(checksums) for c in corpora[name]] for name in corpora},
            "subwords": subwords.fingerprint if subwords else vocabulary,
            "cleaning": [config.max_length, float(config.max_ratio)],
            "dev": None if corpora["dev"] else [config.dev_size, config.dev_every],
        }
    )


def _load(folder: Path, key: str, sources: Sources, checksums: dict[Path, str]) -> PreparedData:
    summary = storage.read_json(folder / "summary.json", FORMAT_VERSION)
    subwords = Subwords.load(folder)
    by_name: dict[str, str] = {}
    for number, (path, value) in enumerate(checksums.items(), 1):
        by_name[f"{path.name} ({number})" if path.name in by_name else path.name] = value
    return PreparedData(
        subwords=subwords,
        train=Split(folder / "train"),
        dev=Split(folder / "dev"),
        test=Split(folder / "test") if "test" in summary["splits"] else None,
        # Another release of sentencepiece may learn other pieces from the same text.
        fingerprint=cache.digest([key, subwords.fingerprint]),
        checksums=by_name,
        contrastive=sources.contrastive,
        summary=summary,
    )


def _report(data: PreparedData, config: DatasetConfig, is_trained: bool) -> None:
    sizes = sorted({len(data.subwords.source), len(data.subwords.target)})
    if is_trained and sizes[0] < config.vocab_size:
        log.info(
            "The corpus is too small for dataset.vocab_size=%d: the vocabulary shrinks to %s.",
            config.vocab_size,
            " and ".join(map(str, sizes)),
        )
    if data.summary["held_out"]:
        log.info("The dev set is %d pairs split off the training data.", len(data.dev))
    counts = data.summary["splits"]["train"]
    if counts["pairs"] < 0.9 * counts["pairs read"]:
        log.warning(
            "Cleaning kept only %d of %d training pairs. See dataset.max_length and .max_ratio.",
            counts["pairs"],
            counts["pairs read"],
        )
    # toy_documents repeats its few sentences by design: it is the documents that are unseen.
    for warning in data.summary["warnings"] if config.name != "toy_documents" else ():
        log.warning("%s", warning)
    if config.context and not data.train.has_documents:
        log.warning(
            "dataset.context=%d has no effect: the training data marks no documents. "
            "If blank lines separate them, set dataset.documents=blank.",
            config.context,
        )
