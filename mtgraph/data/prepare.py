"""From a dataset's config to encoded splits, through a cache keyed by content and settings."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import Direction
from mtgraph.data import cache, mixture, vocabulary
from mtgraph.data.annotations import EDGES, TREES
from mtgraph.data.corpus import Corpus, read_sentences
from mtgraph.data.encode import check_lengths, choose_examples, encode_corpora, is_annotated
from mtgraph.data.formats.readers import annotation_stem
from mtgraph.data.formats.rows import TURNED
from mtgraph.data.joined import JoinedSplit
from mtgraph.data.parser import load_parser, parser_version
from mtgraph.data.sources.directions import sources_by_direction
from mtgraph.data.sources.resolve import Sources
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

    Annotations are a part of that only if they were asked for. With several directions, the
    splits join those of `by_direction`, and `contrastive` and `summary` are the first one's.
    """

    subwords: Subwords
    train: Split
    dev: Split
    test: Split | None
    fingerprint: str
    checksums: dict[str, str]
    contrastive: Path | None
    summary: dict[str, Any]
    by_direction: dict[Direction, "PreparedData"] = field(default_factory=dict)

    @property
    def turned(self) -> int:
        """How many training pairs ran the other way in their files."""
        return self.summary["splits"]["train"].get(TURNED, 0)

    def table(self) -> str:
        titled = {str(direction): data for direction, data in self.by_direction.items()}
        tables = [
            format_table(data.summary["splits"], title)
            for title, data in (titled or {"": self}).items()
        ]
        if self.train.parts:
            tables.append(mixture.format_shares(self.train.parts))
        return "\n\n".join(tables)

    def examples(self, source_lang: str, target_lang: str) -> str:
        """A few pairs as they were read, under their languages."""
        each = self.by_direction or {Direction(source_lang, target_lang): self}
        return "\n\n".join(
            format_examples(d.summary["examples"], langs) for langs, d in each.items()
        )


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
        return _prepare_all(config, cache_dir.expanduser(), subwords, annotated)
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. Check that the files can be read, and that "
            f"cache_dir={cache_dir} is a writable folder with free space."
        ) from error


def _prepare_all(
    config: DatasetConfig, cache_dir: Path, subwords: Subwords | None, annotated: bool
) -> PreparedData:
    """Each direction is prepared and cached by itself, with the vocabulary of all."""
    subwords = subwords or vocabulary.borrowed(config)
    is_trained, sources = subwords is None, sources_by_direction(config, cache_dir)
    _check_dev_is_unseen(sources)
    corpora = [corpus for own in sources.values() for corpus in own.corpora["train"]]
    is_mixed = len(sources) > 1 or any(c.tag or c.weight is not None for c in corpora)
    if is_trained and len(sources) > 1:
        identities = [_identity(own, cache_dir) for own in sources.values()]
        subwords = vocabulary.learn_jointly(list(sources.values()), cache_dir, identities)
    subwords = subwords and vocabulary.for_dataset(subwords, config)[0]
    each = {
        direction: _prepare(own, cache_dir, subwords, annotated, is_mixed)
        for direction, own in sources.items()
    }
    first = each[config.directions[0]]
    if is_trained:
        _report_vocabulary(first.subwords, config)
    for direction, data in each.items():
        _report(data, config, f"{direction}: " * (len(each) > 1))
    if not is_mixed:
        return first

    first.subwords = subwords or vocabulary.for_dataset(first.subwords, config)[0]
    splits = {direction: data.train for direction, data in each.items()}
    mixture.mix(splits, corpora, first.subwords, config.temperature)
    shares = (
        [(c.layout.langs, c.tag) for c in corpora],
        [p.passes for s in splits.values() for p in s.parts],
    )
    fingerprint = cache.digest([[data.fingerprint for data in each.values()], shares])
    if len(each) == 1:
        return replace(first, fingerprint=fingerprint)
    tests = {direction: data.test for direction, data in each.items() if data.test}
    checksums = [_checksums(own.corpora, cache_dir) for own in sources.values()]
    return replace(
        first,
        train=JoinedSplit(splits),
        dev=JoinedSplit({direction: data.dev for direction, data in each.items()}),
        test=JoinedSplit(tests) if tests else None,
        fingerprint=fingerprint,
        checksums=_by_name({path: value for own in checksums for path, value in own.items()}),
        by_direction=each,
    )


def _check_dev_is_unseen(sources: dict[Direction, Sources]) -> None:
    """A direction and its reverse split off the same dev pairs only from the same corpora."""

    def files(own: Sources) -> list[set[Path]]:
        return [{*corpus.files} for corpus in own.corpora["train"]]

    def givers(own: Sources) -> list[set[Path]]:
        plain = [{*corpus.files} for corpus in own.corpora["train"] if not corpus.tag]
        return [] if own.corpora["dev"] else plain or files(own)

    for direction, own in sources.items():
        reverse = sources.get(Direction(*reversed(direction)))
        if (
            reverse
            and givers(own) != givers(reverse)
            and any(g in files(reverse) for g in givers(own))
        ):
            raise UserError(
                f"The dev set that is split off {direction} would be trained on in the reverse "
                "direction. Give dataset.dev, or tag the corpora that only one of the two has."
            )


def _identity(sources: Sources, cache_dir: Path) -> str:
    return _key(sources.config, sources.corpora, _checksums(sources.corpora, cache_dir), None)


def _prepare(
    sources: Sources, cache_dir: Path, subwords: Subwords | None, annotated: bool, is_mixed: bool
) -> PreparedData:
    """One direction. If `is_mixed`, its training split has a part for each corpus."""
    config = sources.config
    kinds = _common_kinds(sources, config) if annotated else set()
    checksums = _checksums(sources.corpora, cache_dir)
    arcs = _annotation_key(sources, config, cache_dir)
    key = _key(config, sources.corpora, checksums, subwords)
    name = _folder_name(key, sources.corpora)
    if is_mixed:  # What the first release cached does not tell where each corpus ends.
        name = cache.digest([name, "train_sizes"])[:32]
    folder = cache_dir / "prepared" / (cache.digest([name, arcs])[:32] if arcs else name) / "data"

    def load() -> PreparedData:
        cache.verify(folder, cache_dir)
        content = cache.digest([key, arcs]) if annotated else key
        data = _load(folder, content, sources, checksums, subwords, kinds)
        if is_mixed:
            sizes: list[tuple[int, list]] = [(size, []) for size in data.summary["train_sizes"]]
            data.train.parts = _parts(sources.corpora["train"], sizes)
        return data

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
    settings = [config.vocab_size, config.joint_vocab, config.vocab_sample]
    tagged = [number for number, corpus in enumerate(corpora["train"]) if corpus.tag]
    return cache.digest(
        {
            "version": FORMAT_VERSION,
            "corpora": {name: [c.identity(checksums) for c in corpora[name]] for name in corpora},
            "subwords": subwords.fingerprint if subwords else settings,
            "cleaning": [config.max_length, float(config.max_ratio)],
            "dev": None if corpora["dev"] else [config.dev_size, config.dev_every, *tagged],
        }
    )


def _load(
    folder: Path,
    key: str,
    sources: Sources,
    checksums: dict[Path, str],
    subwords: Subwords | None,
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
            sources.config,
        )
        for name in ("dev", "test")
        if name in summary["splits"]
    }
    subwords = subwords or Subwords.load(folder)
    return PreparedData(
        subwords=subwords,
        train=Split(folder / "train", kinds),
        dev=held["dev"],
        test=held.get("test"),
        # Another release of sentencepiece may learn other pieces from the same text.
        fingerprint=cache.digest([key, subwords.fingerprint]),
        checksums=_by_name(checksums),
        contrastive=sources.contrastive,
        summary=summary,
    )


def _by_name(checksums: dict[Path, str]) -> dict[str, str]:
    by_name: dict[str, str] = {}
    for number, (path, value) in enumerate(checksums.items(), 1):
        by_name[f"{path.name} ({number})" if path.name in by_name else path.name] = value
    return by_name


def _held_out(
    split: Split, corpora: list[Corpus], parts: list[Any], config: DatasetConfig
) -> Split:
    check_lengths(split, corpora, [size for size, _ in parts], config)
    split.parts = _parts(corpora, parts) or [Part(split.folder.name, range(len(split)), [""])]
    return split


def _parts(corpora: list[Corpus], parts: list[Any]) -> list[Part]:
    """`parts` has each corpus's size and its references' names."""
    stops = accumulate(size for size, _ in parts)
    return [
        Part(name, range(stop - size, stop), references)
        for name, stop, (size, references) in zip(_names(corpora), stops, parts, strict=True)
    ]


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


def _report_vocabulary(subwords: Subwords, config: DatasetConfig) -> None:
    sizes = sorted({len(subwords.source), len(subwords.target)})
    if sizes[0] < config.vocab_size:
        log.info(
            "The corpus is too small for dataset.vocab_size=%d: the vocabulary shrinks to %s.",
            config.vocab_size,
            " and ".join(map(str, sizes)),
        )


def _report(data: PreparedData, config: DatasetConfig, title: str) -> None:
    if data.summary["held_out"]:
        log.info("%sThe dev set is %d pairs split off the training data.", title, len(data.dev))
    counts = data.summary["splits"]["train"]
    if counts["pairs"] < 0.9 * counts["pairs read"]:
        log.warning(
            "%sCleaning kept only %d of %d training pairs. See dataset.max_length and .max_ratio.",
            title,
            counts["pairs"],
            counts["pairs read"],
        )
    # toy_documents repeats its few sentences by design: it is the documents that are unseen.
    for warning in data.summary["warnings"] if config.name != "toy_documents" else ():
        log.warning("%s%s", title, warning)
    if data.train.annotations and counts[ACROSS] and not config.context:
        log.warning(
            "%s%d edges cross sentences, and have no effect with dataset.context=0.",
            title,
            counts[ACROSS],
        )
    if config.context and not data.train.has_documents:
        log.warning(
            "%sdataset.context=%d has no effect: the training data marks no documents. "
            "If blank lines separate them, set dataset.documents=blank.",
            title,
            config.context,
        )
