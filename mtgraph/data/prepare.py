"""From a dataset's config to encoded splits, through a cache keyed by content and settings."""

import logging
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import Direction
from mtgraph.data import cache, mixture, vocabulary
from mtgraph.data.annotations import EDGES, TREES
from mtgraph.data.corpus import Corpus
from mtgraph.data.encode import encode_splits, is_annotated
from mtgraph.data.formats.readers import annotation_stem
from mtgraph.data.formats.rows import TURNED
from mtgraph.data.joined import JoinedSplit
from mtgraph.data.parser import load_parser, parser_version
from mtgraph.data.sources.directions import sources_by_direction
from mtgraph.data.sources.resolve import Sources
from mtgraph.data.store import ACROSS, Part, Split
from mtgraph.data.summary import LEFT_OUT, format_examples, format_table
from mtgraph.data.survey import survey_all
from mtgraph.errors import UserError
from mtgraph.redaction import redact, redacted
from mtgraph.tokenizers.subwords import Subwords

FORMAT_VERSION = 1  # part of the fingerprint, so raising it stops every stored run from resuming
# Raise this when the same files and settings give other data, as after a change to a reader. It
# renews the cache, and leaves the fingerprint alone.
CACHE_VERSION = 4
_EXAMPLE_SAMPLE = 1000  # pairs, where no vocabulary is learnt from them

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
    config: DatasetConfig, cache_dir: Path, given: Subwords | None, annotated: bool
) -> PreparedData:
    given = given or vocabulary.borrowed(config)
    given = given and vocabulary.for_dataset(given, config)[0]
    sources = sources_by_direction(config, cache_dir)
    kinds = [_common_kinds(own) if annotated else set() for own in sources.values()]
    folder = _cached(config, list(sources.values()), cache_dir, given)
    subwords = given or Subwords.load(folder)
    if len(sources) > 1 and not given:
        subwords = vocabulary.for_dataset(subwords, config)[0]
    if not given:
        _report_vocabulary(subwords, config)
    each = {}
    for number, (direction, own) in enumerate(sources.items()):
        # The vocabulary of a single direction follows from its files and settings.
        key = _key(own, cache_dir, subwords if given or len(sources) > 1 else None)
        key = cache.digest([key, _annotation_key(own, cache_dir)]) if annotated else key
        each[direction] = _load(folder / str(number), key, own, cache_dir, subwords, kinds[number])
        _report(each[direction], config, f"{direction}: " * (len(sources) > 1))
    _check_documents(each, config)

    first = each[config.directions[0]]
    corpora = [corpus for own in sources.values() for corpus in own.corpora["train"]]
    if len(each) == 1 and not any(corpus.tag or corpus.weight is not None for corpus in corpora):
        first.train.parts = []
        return first
    first.subwords = given or vocabulary.for_dataset(subwords, config)[0]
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
    return replace(
        first,
        train=JoinedSplit(splits),
        dev=JoinedSplit({direction: data.dev for direction, data in each.items()}),
        test=JoinedSplit(tests) if tests else None,
        fingerprint=fingerprint,
        checksums=_by_name(_checksums(list(sources.values()), cache_dir)),
        by_direction=each,
    )


def _cached(
    config: DatasetConfig, directions: list[Sources], cache_dir: Path, subwords: Subwords | None
) -> Path:
    """The folder with the subwords and a numbered folder for each direction, made if need be."""

    def name() -> str:
        keys = [[_key(d, cache_dir, subwords), _annotation_key(d, cache_dir)] for d in directions]
        turned = [c.layout.is_backwards(p) for d in directions for c in _all(d) for p in c.files]
        rules = [config.exclude_held_out, config.blank_line_documents]
        return cache.digest([CACHE_VERSION, keys, turned, rules])[:32]

    def write(partial: Path) -> None:
        log.info("Preparing %s in %s", config.name, folder)
        _write(config, directions, subwords, partial)
        if name() != folder.parent.name:
            raise UserError("The corpus changed while it was read. Run again.")

    folder = cache_dir / "prepared" / name() / "data"
    cache.fill(folder, cache_dir, write)
    return folder


def _write(
    config: DatasetConfig, directions: list[Sources], subwords: Subwords | None, folder: Path
) -> None:
    if config.parser:
        load_parser(config.parser, config.source_lang)  # so that a wrong one fails at once
    sample_size = _EXAMPLE_SAMPLE if subwords else max(1, config.vocab_sample // len(directions))
    surveys = survey_all(directions, sample_size)
    if subwords is None:
        subwords = vocabulary.learn(surveys, config)
        subwords.save(folder)
    for number, (sources, survey) in enumerate(zip(directions, surveys, strict=True)):
        (own := folder / str(number)).mkdir()
        summary = encode_splits(survey, subwords, own)
        summary["notices"] = redacted([[*c.layout.findings.notices.items()] for c in _all(sources)])
        storage.write_json(own / "summary.json", summary, FORMAT_VERSION)


def _all(sources: Sources) -> list[Corpus]:
    return [corpus for split in sources.corpora.values() for corpus in split]


def _common_kinds(sources: Sources) -> set[str]:
    """The kinds of annotation that training has. A corpus with others would get another graph."""
    config = sources.config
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


def _annotation_key(sources: Sources, cache_dir: Path) -> list[Any] | None:
    config = sources.config
    if not is_annotated(sources.corpora, config):
        return None
    files = [[cache.checksum(path, cache_dir) for path in c.annotations] for c in _all(sources)]
    return [FORMAT_VERSION, files, config.parser and [config.parser, parser_version(config.parser)]]


def _checksums(directions: list[Sources], cache_dir: Path) -> dict[Path, str]:
    paths = [path for own in directions for corpus in _all(own) for path in corpus.paths]
    return {path: cache.checksum(path, cache_dir) for path in dict.fromkeys(paths)}


def _key(sources: Sources, cache_dir: Path, subwords: Subwords | None) -> str:
    """A direction's files and settings. Checkpoints hold a hash of it, so its form is fixed."""
    config, corpora, checksums = sources.config, sources.corpora, _checksums([sources], cache_dir)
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
    folder: Path, key: str, sources: Sources, cache_dir: Path, subwords: Subwords, kinds: set[str]
) -> PreparedData:
    summary = storage.read_json(folder / "summary.json", FORMAT_VERSION)
    # What the readers had to say holds for the cached data too.
    for corpus, notices in zip(_all(sources), summary["notices"], strict=True):
        for message, level in notices:
            if message not in map(redact, corpus.layout.findings.notices):
                corpus.layout.notice(message, level)
    splits = {name: Split(folder / name, kinds) for name in summary["splits"]}
    for name, split in splits.items():
        parts = _parts(sources.corpora[name], summary["parts"].get(name, []))
        split.parts = parts or [Part(name, range(len(split)), [""])]
    # These two rules count only where they changed the data.
    changes = [summary["splits"]["train"].get(LEFT_OUT, 0), summary["found_borders"]]
    return PreparedData(
        subwords=subwords,
        train=splits["train"],
        dev=splits["dev"],
        test=splits.get("test"),
        # Another release of sentencepiece may learn other pieces from the same text.
        fingerprint=cache.digest([key, subwords.fingerprint, *filter(None, changes)]),
        checksums=_by_name(_checksums([sources], cache_dir)),
        contrastive=sources.contrastive,
        summary=summary,
    )


def _by_name(checksums: dict[Path, str]) -> dict[str, str]:
    by_name: dict[str, str] = {}
    for number, (path, value) in enumerate(checksums.items(), 1):
        name = redact(path.name)
        by_name[f"{name} ({number})" if name in by_name else name] = value
    return by_name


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
    if left_out := counts.get(LEFT_OUT, 0):
        log.info("%s%d training pairs are also in dev or test, and are left out.", title, left_out)
    if counts["pairs"] < 0.9 * (counts["pairs read"] - left_out):
        log.warning(
            "%sCleaning kept only %d of %d training pairs. See dataset.max_length and .max_ratio.",
            title,
            counts["pairs"],
            counts["pairs read"] - left_out,
        )
    warnings = list(data.summary["warnings"])
    if (leaks := data.summary["leaks"]) and not config.exclude_held_out:
        warnings.append(
            f"{leaks:,} training pairs are also in dev or test. dataset.exclude_held_out=false "
            "keeps them."
        )
    # toy_documents repeats its few sentences by design: it is the documents that are unseen.
    for warning in warnings if config.name != "toy_documents" else ():
        log.warning("%s%s", title, warning)
    for name, split in ("dev", data.dev), ("test", data.test):
        if config.context and data.train.has_documents and split and not split.has_documents:
            log.warning("%sThe %s set marks no documents, so it has no context.", title, name)
    if data.train.annotations and counts[ACROSS] and not config.context:
        log.warning(
            "%s%d edges cross sentences, and have no effect with dataset.context=0.",
            title,
            counts[ACROSS],
        )


def _check_documents(each: dict[Direction, PreparedData], config: DatasetConfig) -> None:
    lacking = [str(direction) for direction, data in each.items() if not data.train.has_documents]
    if not config.context or not lacking:
        return
    problem = f"the training data of {' and '.join(lacking)} marks no documents."
    if config.blank_line_documents and len(lacking) == len(each):
        raise UserError(
            f"dataset.context={config.context} is not possible: {problem} Put a blank line "
            "between documents, on both sides, or set dataset.context=0."
        )
    log.warning("dataset.context=%d has no effect: %s", config.context, problem)
