"""Corpora to a folder of token ids, in two streaming passes: survey, then clean and encode."""

import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.annotations import Annotation
from mtgraph.data.corpus import Corpus, Pair, Sentence, read_pairs, read_sentences
from mtgraph.data.formats.readers import reference_streams
from mtgraph.data.parser import parse
from mtgraph.data.store import Split, SplitWriter
from mtgraph.data.summary import describe, find_shift
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords, train_subwords

MAX_EVALUATED_LENGTH = 4096  # tokens in a dev or test line, unless dataset.max_length is more

_CHUNK = 10_000  # pairs

# From source lines and their ids to their annotations, or to none if the dataset has none.
Annotator = Callable[[list[str], list[list[int]]], list[Annotation]]


@dataclass
class _Survey:
    """What the first pass learns of the training text. `sizes` counts each corpus's pairs."""

    opens: bytearray = field(default_factory=bytearray)
    sizes: list[int] = field(default_factory=list)
    sample: list[tuple[int, str, str]] = field(default_factory=list)


@dataclass
class _Chunk:
    """Training pairs that are encoded together, and the number of each one's document."""

    source: list[str]
    target: list[str]
    documents: np.ndarray


@dataclass
class _HeldOut:
    """The text of a dev or test set. `parts` has each corpus's size and its references' names."""

    sentences: list[Sentence] = field(default_factory=list)
    parts: list[tuple[int, list[str]]] = field(default_factory=list)


def encode_corpora(
    corpora: dict[str, list[Corpus]], config: DatasetConfig, subwords: Subwords | None, folder: Path
) -> dict[str, Any]:
    """Write the subwords and the splits into `folder`. Returns the summary of them."""
    warnings: list[str] = []
    # Dev and test come first, so that a fault in them shows at once.
    held = {
        name: _read_held_out(corpora[name], warnings) for name in ("dev", "test") if corpora[name]
    }
    survey = _survey(corpora["train"], config.vocab_sample, warnings)
    documents = np.cumsum(np.frombuffer(survey.opens, np.uint8), dtype=np.int64)
    is_dev = _split_off(survey, corpora, config)
    last_documents = documents[np.cumsum(survey.sizes) - 1]
    subwords = subwords or train_subwords(
        *_usable(survey, is_dev), config.vocab_size, config.joint_vocab
    )
    subwords.save(folder)
    examples = choose_examples(
        (row[1:] for row in survey.sample if not is_dev[row[0]]),
        {name: (texts for texts, _ in held[name].sentences) for name in held},
    )
    del survey

    splits: dict[str, Any] = {}
    annotator = _annotator(corpora, config, subwords)
    for name in held:
        split = _write_whole(held[name].sentences, subwords, annotator, folder / name)
        check_lengths(split, corpora[name], [size for size, _ in held[name].parts], config)
        splits[name] = describe(split, _counted(corpora[name]))
    split_off: list[Sentence] = []
    pairs = chain.from_iterable(map(read_pairs, corpora["train"]))
    chunks = _training_chunks(pairs, documents, is_dev, split_off)
    test_sentences = held.get("test", _HeldOut()).sentences
    test_sources = Counter(texts[0] for texts, _ in test_sentences if texts[0].strip())
    unseen = set(test_sources)
    counted = _counted(corpora["train"])
    train, dropped, sizes = _write_train(
        chunks, subwords, annotator, config, unseen, last_documents, folder / "train"
    )
    if split_off:
        fitting = _without_overlong(split_off, subwords, config)
        too_long = {"dropped: too long": len(split_off) - len(fitting)}
        splits["dev"] = describe(
            _write_whole(fitting, subwords, annotator, folder / "dev"), +Counter(too_long)
        )
    splits = {"train": describe(train, {**counted, **dropped}), **dict(sorted(splits.items()))}
    if seen := sum(count for source, count in test_sources.items() if source not in unseen):
        example = next(source for source in test_sources if source not in unseen)
        warnings.append(
            f"{seen:,} of {len(test_sentences):,} test sentences are also in the training data, "
            f"such as {example[:80]!r}."
        )
    return {
        "splits": splits,
        "held_out": bool(split_off),
        "warnings": warnings,
        "parts": {name: held[name].parts for name in held},
        "train_sizes": sizes,
        "examples": examples,
    }


def vocabulary_text(
    corpora: dict[str, list[Corpus]], config: DatasetConfig, pairs: int
) -> tuple[list[str], list[str]]:
    """Sources and targets of up to this many training pairs, none of which will be the dev set."""
    survey = _survey(corpora["train"], pairs, [])
    return _usable(survey, _split_off(survey, corpora, config))


def choose_examples(
    train: Iterable[Sequence[str]], others: Mapping[str, Iterable[Sequence[str]]]
) -> list[list[str]]:
    """Three pairs to show, each after its split's name: one of every split, and more of train."""

    def first(name: str, rows: Iterable[Sequence[str]], count: int) -> list[list[str]]:
        filled = (texts for texts in rows if texts[0].strip() and texts[1].strip())
        return [[name, *texts] for texts in islice(filled, count)]

    held = [example for name, rows in others.items() for example in first(name, rows, 1)]
    return first("train", train, 3 - len(held)) + held


def check_lengths(
    split: Split, corpora: list[Corpus], sizes: list[int], config: DatasetConfig
) -> None:
    """Refuse a dev or test line that would stall every evaluation."""
    lengths = np.maximum(split.source.lengths, split.target.lengths)
    for corpus, own in zip(corpora, np.split(lengths, np.cumsum(sizes)), strict=False):
        if own.max() > _longest(config):
            raise UserError(
                f"{corpus}: sentence {own.argmax() + 1:,} has {own.max():,} tokens, and a dev or "
                f"test line may have {_longest(config):,}. Split it into sentences, or raise "
                "dataset.max_length."
            )


def is_annotated(corpora: dict[str, list[Corpus]], config: DatasetConfig) -> bool:
    return bool(config.parser) or any(c.annotation_kinds for c in chain(*corpora.values()))


def _annotator(
    corpora: dict[str, list[Corpus]], config: DatasetConfig, subwords: Subwords
) -> Annotator:
    def annotations(lines: list[str], sources: list[list[int]]) -> list[Annotation]:
        if config.parser:
            lines = parse(lines, config.parser, config.source_lang)
        offsets = map(subwords.source.offsets, lines, sources)
        return list(map(Annotation.of, lines, offsets))

    return annotations if is_annotated(corpora, config) else lambda lines, sources: []


def _longest(config: DatasetConfig) -> int:
    return max(MAX_EVALUATED_LENGTH, config.max_length)


def _without_overlong(
    sentences: list[Sentence], subwords: Subwords, config: DatasetConfig
) -> list[Sentence]:
    """A dev set that we split off is not the user's to mend, so it loses such lines instead."""
    source = subwords.source.encode([texts[0] for texts, _ in sentences])
    target = subwords.target.encode([texts[1] for texts, _ in sentences])
    kept, opens = [], False
    for (texts, own), *ids in zip(sentences, source, target, strict=True):
        opens |= own
        if max(map(len, ids)) <= _longest(config):
            kept.append((texts, opens))
            opens = False
    if not kept:
        raise UserError(
            f"Every pair that was split off as the dev set has over {_longest(config):,} tokens. "
            "Put one sentence on a line, or give dataset.dev."
        )
    return kept


def _counted(corpora: list[Corpus]) -> Counter[str]:
    return sum((corpus.layout.findings.counts for corpus in corpora), Counter())


def _read_held_out(corpora: list[Corpus], warnings: list[str]) -> _HeldOut:
    held, read = _HeldOut(), []
    for corpus in corpora:
        read.append(sentences := list(_checked(corpus, warnings)))
        is_several = len(corpus.files) > 2
        names = (
            [p.name for p in corpus.files[1:]] if is_several else corpus.layout.findings.references
        )
        _, names = reference_streams([texts[1:] for texts, _ in sentences], names)
        held.parts.append((len(sentences), names))
    most = max(len(names) for _, names in held.parts)
    for sentences, (_, names) in zip(read, held.parts, strict=True):
        for texts, opens in sentences:
            missing, repeated = (
                ("",) * (len(names) + 1 - len(texts)),
                texts[1:2] * (most - len(names)),
            )
            held.sentences.append((texts + missing + repeated, opens))
    return held


def _checked(corpus: Corpus, warnings: list[str]) -> Iterator[Sentence]:
    source_lengths, target_lengths = array("i"), array("i")
    for sentence in read_sentences(corpus):
        source_lengths.append(len(sentence[0][0]))
        target_lengths.append(len(sentence[0][1]))
        yield sentence
    if not source_lengths:
        raise UserError(f"{corpus} holds no sentences. Check the files, or name others.")
    shifted = find_shift(np.asarray(source_lengths), np.asarray(target_lengths))
    if shifted is not None:
        warnings.append(
            f"{' and '.join(path.name for path in corpus.files)}: near pair {shifted + 1:,}, "
            "sentence lengths match those of neighbouring lines better than their own. "
            "Check the alignment."
        )


def _survey(corpora: list[Corpus], sample_size: int, warnings: list[str]) -> _Survey:
    """Read everything once, keeping a uniform reservoir sample."""
    survey, draw = _Survey(), random.Random(0).random

    def sentences() -> Iterator[Sentence]:
        for corpus in corpora:
            before = len(survey.opens)
            yield from _checked(corpus, warnings)
            survey.sizes.append(len(survey.opens) - before)

    several = 0
    for index, (texts, opens) in enumerate(_progress(sentences(), "Reading")):
        survey.opens.append(opens)
        several += len(texts) > 2
        # `str` leaves a line's arcs behind, which would take most of the sample's memory.
        if index < sample_size:
            survey.sample.append((index, str(texts[0]), texts[1]))
        elif (slot := int(draw() * (index + 1))) < sample_size:
            survey.sample[slot] = (index, str(texts[0]), texts[1])
    if several:
        warnings.append(f"{several:,} training pairs have several targets. The first is used.")
    return survey


def _split_off(
    survey: _Survey, corpora: dict[str, list[Corpus]], config: DatasetConfig
) -> np.ndarray:
    """Which training pairs become the dev set. A tagged corpus, likely synthetic, gives none."""
    opens = np.frombuffer(survey.opens, np.uint8)
    is_dev = np.zeros(len(opens), bool)
    if not corpora["dev"]:
        is_plain = np.repeat([not corpus.tag for corpus in corpora["train"]], survey.sizes)
        is_plain |= not is_plain.any()
        is_dev[is_plain] = _hold_out(np.cumsum(opens[is_plain], dtype=np.int64), config)
    return is_dev


def _hold_out(documents: np.ndarray, config: DatasetConfig) -> np.ndarray:
    """Whole documents, or every n-th pair."""
    count = len(documents)
    if config.dev_every:
        is_dev = np.arange(1, count + 1) % config.dev_every == 0
    else:
        sizes = np.bincount(documents)
        wanted = max(1, min(config.dev_size, count // 10))
        order = 1 + np.random.RandomState(0).permutation(len(sizes) - 1)  # a frozen generator
        # Short documents first, so that one long document does not take most of the corpus.
        order = order[np.argsort(np.maximum(sizes[order], wanted), kind="stable")]
        taken = max(1, int(np.cumsum(sizes[order]).searchsorted(wanted, side="right")))
        is_dev = np.isin(documents, order[:taken])
    if is_dev.all() or not is_dev.any():
        raise UserError(
            f"Cannot split a dev set off {count:,} pairs in {documents[-1]:,} document(s). "
            "Give dataset.dev, or set dataset.documents=none to split by sentences."
        )
    return is_dev


def _usable(survey: _Survey, is_dev: np.ndarray) -> tuple[list[str], list[str]]:
    usable = [
        row for row in survey.sample if not is_dev[row[0]] and row[1].strip() and row[2].strip()
    ]
    if not usable:
        raise UserError("No training pair has text on both sides. Check the files and languages.")
    return [row[1] for row in usable], [row[2] for row in usable]


def _training_chunks(
    pairs: Iterable[Pair], documents: np.ndarray, is_dev: np.ndarray, dev: list[Sentence]
) -> Iterator[_Chunk]:
    """The training pairs in chunks. Those that are held out go to `dev` on the way."""
    pairs = iter(_progress(pairs, "Encoding", len(documents)))
    for start in range(0, len(documents), _CHUNK):
        numbers, is_held = documents[start : start + _CHUNK], is_dev[start : start + _CHUNK]
        chunk = list(islice(pairs, _CHUNK))
        if len(chunk) != len(numbers):
            raise UserError("The training files changed while they were read. Run again.")
        for index in np.flatnonzero(is_held):
            source, target, opens = chunk[index]
            dev.append(((source, target), opens or not is_dev[start + index - 1]))
        kept = list(compress(chunk, (~is_held).tolist()))
        yield _Chunk([pair[0] for pair in kept], [pair[1] for pair in kept], numbers[~is_held])


def _write_train(
    chunks: Iterator[_Chunk],
    subwords: Subwords,
    annotator: Annotator,
    config: DatasetConfig,
    unseen: set[str],
    last_documents: np.ndarray,
    folder: Path,
) -> tuple[Split, dict[str, int], list[int]]:
    """Clean and store the pairs, striking their sources from `unseen`.

    Counts those dropped, and those kept of each corpus, which ends at its `last_documents`.
    """
    writer, dropped = SplitWriter(folder), Counter[str]()
    sizes = np.zeros(len(last_documents), np.int64)
    for chunk, source, target in _encoded(chunks, subwords):
        keep = np.ones(len(source), bool)
        for reason, is_bad in _faults(chunk, source, target, config).items():
            dropped[reason] += int((keep & is_bad).sum())
            keep &= ~is_bad
        flags = keep.tolist()
        unseen.difference_update(compress(chunk.source, flags))
        source, target = list(compress(source, flags)), list(compress(target, flags))
        writer.add(source, target, chunk.documents[keep])
        np.add.at(sizes, last_documents.searchsorted(chunk.documents[keep]), 1)
        writer.add_annotations(annotator(list(compress(chunk.source, flags)), source))
    if not writer.pairs:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        raise UserError(
            f"Every training pair was dropped ({counts}). Check the files, or raise "
            "dataset.max_length or dataset.max_ratio."
        )
    named = {f"dropped: {reason}": count for reason, count in dropped.items()}
    return writer.finish(), named, sizes.tolist()


def _encoded(
    chunks: Iterator[_Chunk], subwords: Subwords
) -> Iterator[tuple[_Chunk, list[list[int]], list[list[int]]]]:
    """Encode one chunk ahead, so that sentencepiece's threads work while Python reads."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for chunk in chain(chunks, [None]):
            if chunk:
                source = pool.submit(subwords.source.encode, chunk.source)
                pending.append((chunk, source, pool.submit(subwords.target.encode, chunk.target)))
            while len(pending) > (1 if chunk else 0):
                done, source, target = pending.pop(0)
                yield done, source.result(), target.result()


def _faults(
    chunk: _Chunk, source: list[list[int]], target: list[list[int]], config: DatasetConfig
) -> dict[str, np.ndarray]:
    lengths = np.array([list(map(len, source)), list(map(len, target))], np.int64)
    pairs = zip(chunk.source, chunk.target, strict=True)
    return {
        "empty": np.array([not (s.strip() and t.strip()) for s, t in pairs], bool)
        | (lengths.min(axis=0) == 0),  # a pretrained tokenizer may normalise a line away
        "too long": lengths.max(axis=0) > config.max_length,
        # Counting the EOS spares a short sentence that became a single piece.
        "length ratio": lengths.max(axis=0) + 1 > config.max_ratio * (lengths.min(axis=0) + 1),
    }


def _write_whole(
    sentences: list[Sentence], subwords: Subwords, annotator: Annotator, folder: Path
) -> Split:
    source, target, *further = map(list, zip(*(texts for texts, _ in sentences), strict=True))
    documents = np.cumsum([opens for _, opens in sentences])
    writer, source_ids = SplitWriter(folder), subwords.source.encode(source)
    writer.add(source_ids, subwords.target.encode(target), documents)
    writer.add_annotations(annotator(source, source_ids))
    return writer.finish({"source": source, "target": target, "further references": further})


def _progress(pairs: Iterable[Any], task: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(pairs, task, total, leave=False, unit=" pairs", delay=2, disable=None)
