"""From a dataset's config to encoded splits, through a cache keyed by content and settings."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache
from mtgraph.data.annotations import EDGES, TREES
from mtgraph.data.corpus import Corpus, read_sentences
from mtgraph.data.encode import check_lengths, choose_examples, encode_corpora, is_annotated
from mtgraph.data.formats.readers import annotation_stem
from mtgraph.data.formats.rows import TURNED
from mtgraph.data.parser import load_parser, parser_version
from mtgraph.data.sources.resolve import Sources, find_sources
from mtgraph.data.store import ACROSS, Part, Split
from mtgraph.data.summary import format_examples, format_table
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords

FORMAT_VERSION = 1  # part of the fingerprint, so raising it stops every stored run from resuming
# Raise this when a reader gives other text for the same file. It renews the cache, and leaves the
# fingerprint alone. Plain text is read as by version 1, whose cached data therefore still serves.
READER_VERSION = 2
ANNOTATION_VERSION = 1  # the same for arcs and offsets

log = logging.getLogger(__name__)


@dataclass
class PreparedData:
    """A dataset that is ready for training. `fingerprint` stands for its files and settings.

    Annotations are a part of that only if they were asked for.
    """

    subwords: Subwords
    train: Split
    dev: Split
    test: Split | None
    fingerprint: str
    checksums: dict[str, str]
    contrastive: Path | None
    summary: dict[str, Any]

    @property
    def turned(self) -> int:
        """How many training pairs ran the other way in their files."""
        return self.summary["splits"]["train"].get(TURNED, 0)

    def table(self) -> str:
        return format_table(self.summary["splits"])

    def examples(self, source_lang: str, target_lang: str) -> str:
        """A few pairs as they were read, under their languages."""
        return format_examples(self.summary["examples"], (source_lang, target_lang))


def prepare(
    config: DatasetConfig,
    cache_dir: Path,
    subwords: Subwords | None = None,
    annotated: bool = False,
) -> PreparedData:
    """Fetch, read, clean and encode a dataset, unless the cache has it.

    Given `subwords`, encode with them instead of training a vocabulary. With `annotated`, every
    split comes with its annotations, and a dataset that lacks some is refused.
    """
    try:
        data = _prepare(config, cache_dir.expanduser(), subwords, annotated)
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the files can be read, and that "
            f"cache_dir={cache_dir} is a writable folder with free space."
        ) from error
    _report(data, config, is_trained=subwords is None)
    return data


def _prepare(
    config: DatasetConfig, cache_dir: Path, subwords: Subwords | None, annotated: bool
) -> PreparedData:
    sources = find_sources(config, cache_dir)
    kinds = _common_kinds(sources, config) if annotated else set()
    checksums = _checksums(sources.corpora, cache_dir)
    arcs = _annotation_key(sources, config, cache_dir)
    key = _key(config, sources.corpora, checksums, subwords)
    name = _folder_name(key, sources.corpora)
    folder = cache_dir / "prepared" / (cache.digest([name, arcs])[:32] if arcs else name) / "data"

    def load() -> PreparedData:
        cache.verify(folder, cache_dir)
        content = cache.digest([key, arcs]) if annotated else key
        return _load(folder, content, sources, checksums, config, kinds)

    with suppress(storage.DamagedError):
        return load()
    with cache.sole_writer(folder.parent):
        try:
            return load()
        except storage.DamagedError as error:
            if folder.exists():
                reason = str(error).partition(" Restore")[0]
                log.warning("The prepared data is damaged, and is made again: %s", reason)
        log.info("Preparing %s in %s", config.name, folder)
        if config.parser:
            load_parser(config.parser, config.source_lang)  # so that a wrong one fails at once
        with storage.atomic_folder(folder) as partial:
            summary = encode_corpora(sources.corpora, config, subwords, partial)
            now = (
                _checksums(sources.corpora, cache_dir),
                _annotation_key(sources, config, cache_dir),
            )
            if now != (checksums, arcs):
                raise UserError("The corpus changed while it was read. Run again.")
            summary["notices"] = [list(c.layout.findings.notices.items()) for c in _all(sources)]
            storage.write_json(partial / "summary.json", summary, FORMAT_VERSION)
            cache.seal(partial)
    return load()


def _all(sources: Sources) -> list[Corpus]:
    return [corpus for split in sources.corpora.values() for corpus in split]


def _common_kinds(sources: Sources, config: DatasetConfig) -> set[str]:
    """The kinds of annotation that training has. A corpus with others would get another graph."""
    parsed = {TREES} if config.parser else set()
    kinds = parsed.union(*(corpus.annotation_kinds for corpus in sources.corpora["train"]))
    for corpus in _all(sources):
        source, own = corpus.files[0], parsed | corpus.annotation_kinds
        beside = annotation_stem(source, config.source_lang)
        if TREES in (kinds or {TREES}) - own:
            raise UserError(
                f"The graph reads annotations, and {source} has no trees. Name a spaCy pipeline "
                "to parse it, as in dataset.parser=en_core_web_sm, or put its trees beside it, in "
                f"{beside}.conllu. See docs/annotations.md."
            )
        if EDGES in kinds - own:
            raise UserError(
                f"The training data has edges, and {source} has none. Put them beside it, in "
                f"{beside}.edges. An empty file says that there are none."
            )
        if own - kinds:
            raise UserError(
                f"{source} has {' and '.join(sorted(own - kinds))}, and the training data has "
                "none. Annotate all splits alike."
            )
    return kinds


def _annotation_key(sources: Sources, config: DatasetConfig, cache_dir: Path) -> list[Any] | None:
    if not is_annotated(sources.corpora, config):
        return None
    files = [[cache.checksum(path, cache_dir) for path in c.annotations] for c in _all(sources)]
    parser = config.parser and [config.parser, parser_version(config.parser)]
    return [ANNOTATION_VERSION, files, parser]


def _folder_name(key: str, corpora: dict[str, list[Corpus]]) -> str:
    everything = [corpus for split in corpora.values() for corpus in split]
    if all(set(corpus.formats) <= {"text", "tags"} for corpus in everything):
        return key[:32]
    directions = [c.layout.is_backwards(path) for c in everything for path in c.files]
    return cache.digest([key, READER_VERSION, directions])[:32]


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


def _load(
    folder: Path,
    key: str,
    sources: Sources,
    checksums: dict[Path, str],
    config: DatasetConfig,
    kinds: set[str],
) -> PreparedData:
    summary = storage.read_json(folder / "summary.json", FORMAT_VERSION)
    if "parts" not in summary:
        summary |= _missing_from_summary(sources.corpora)
    # What the readers had to say holds for the cached data too.
    for corpus, notices in zip(_all(sources), summary["notices"], strict=False):
        for message, level in notices:
            corpus.layout.notice(message, level)
    held = {
        name: _held_out(
            Split(folder / name, kinds),
            sources.corpora[name],
            summary["parts"].get(name, []),
            config,
        )
        for name in ("dev", "test")
        if name in summary["splits"]
    }
    subwords = Subwords.load(folder)
    by_name: dict[str, str] = {}
    for number, (path, value) in enumerate(checksums.items(), 1):
        by_name[f"{path.name} ({number})" if path.name in by_name else path.name] = value
    return PreparedData(
        subwords=subwords,
        train=Split(folder / "train", kinds),
        dev=held["dev"],
        test=held.get("test"),
        # Another release of sentencepiece may learn other pieces from the same text.
        fingerprint=cache.digest([key, subwords.fingerprint]),
        checksums=by_name,
        contrastive=sources.contrastive,
        summary=summary,
    )


def _held_out(
    split: Split, corpora: list[Corpus], parts: list[Any], config: DatasetConfig
) -> Split:
    sizes = [size for size, _ in parts]
    check_lengths(split, corpora, sizes, config)
    split.parts = [
        Part(name, range(stop - size, stop), references)
        for name, stop, (size, references) in zip(
            _names(corpora), accumulate(sizes), parts, strict=True
        )
    ] or [Part(split.folder.name, range(len(split)), [""])]
    return split


def _names(corpora: list[Corpus]) -> list[str]:
    """The shortest kind of name that tells the corpora apart."""
    for names in (
        [c.name for c in corpora],
        [f"{c.files[0].parent.name}/{c.name}" for c in corpora],
    ):
        if len(set(names)) == len(names):
            return names
    return [f"{corpus.name} ({number})" for number, corpus in enumerate(corpora, 1)]


def _missing_from_summary(corpora: dict[str, list[Corpus]]) -> dict[str, Any]:
    """What data of reader version 1 lacks. Its files are plain text, and quick to look into."""
    held = {
        name: [[texts for texts, _ in read_sentences(corpus)] for corpus in corpora[name]]
        for name in ("dev", "test")
        if corpora[name]
    }
    train = (texts for texts, _ in islice(read_sentences(corpora["train"][0]), 1000))
    return {
        "parts": {name: [(len(part), [""]) for part in parts] for name, parts in held.items()},
        "examples": choose_examples(train, {name: parts[0] for name, parts in held.items()}),
        "notices": [],
    }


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
    if data.train.annotations and counts[ACROSS] and not config.context:
        log.warning(
            "%d edges cross sentences, and have no effect with dataset.context=0.", counts[ACROSS]
        )
    if config.context and not data.train.has_documents:
        log.warning(
            "dataset.context=%d has no effect: the training data marks no documents. "
            "If blank lines separate them, set dataset.documents=blank.",
            config.context,
        )
