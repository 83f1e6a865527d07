"""The second pass over a direction's text: clean it, and write its splits as token ids."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.annotations import Annotation
from mtgraph.data.corpus import Corpus, Sentence, read_pairs
from mtgraph.data.parser import parse
from mtgraph.data.preferences import PreferenceWriter
from mtgraph.data.store import Split, SplitWriter
from mtgraph.data.summary import LEFT_OUT, describe
from mtgraph.data.survey import Survey, progress
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords

MAX_EVALUATED_LENGTH = 4096  # tokens in a dev or test line, unless dataset.max_length is more

_CHUNK = 10_000  # pairs

# From source lines and their ids to their annotations, or to none if the dataset has none.
Annotator = Callable[[list[str], list[list[int]]], list[Annotation]]


@dataclass
class _Chunk:
    """Training pairs that are encoded together, and their indices in the survey."""

    source: list[str]
    target: list[str]
    indices: np.ndarray


def encode_splits(survey: Survey, subwords: Subwords, folder: Path) -> dict[str, Any]:
    """Write train, dev and any test set into `folder`. Returns the summary of them."""
    corpora, config, splits = survey.corpora, survey.config, {}
    annotator = _annotator(corpora, config, subwords)
    for name, held in survey.held.items():
        split = _write_whole(held.sentences, subwords, annotator, folder / name)
        _check_lengths(split, corpora[name], [size for size, _ in held.parts], config)
        splits[name] = describe(split, _counted(corpora[name]))
    counted = _counted(corpora["train"])
    test = survey.held["test"].sentences if "test" in survey.held else []
    test_sources = [texts[0] for texts, _ in test if texts[0].strip()]
    unseen, split_off = set(test_sources), list[Sentence]()
    chunks = _training_chunks(survey, split_off)
    train, dropped, sizes = _write_train(
        chunks, survey, subwords, annotator, unseen, folder / "train"
    )
    if split_off:
        fitting = _without_overlong(split_off, subwords, config)
        dev = _write_whole(fitting, subwords, annotator, folder / "dev")
        splits["dev"] = describe(dev, +Counter({"dropped: too long": len(split_off) - len(dev)}))
    if seen := [source for source in test_sources if source not in unseen]:
        survey.warnings.append(
            f"{len(seen):,} of {len(test):,} test sentences are also in the training data"
            f"{', with other translations' * config.exclude_held_out}, such as {seen[0][:80]!r}."
        )
    parts = {name: held.parts for name, held in survey.held.items()}
    return {
        "splits": {
            "train": describe(train, {**counted, **dropped}),
            **dict(sorted(splits.items())),
        },
        "held_out": bool(split_off),
        "leaks": int(survey.is_leak.sum()),
        "found_borders": survey.found_borders,
        "warnings": survey.warnings,
        "examples": survey.examples(),
        "parts": {"train": [(size, []) for size in sizes], **parts},
    }


def _check_lengths(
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


def _training_chunks(survey: Survey, dev: list[Sentence]) -> Iterator[_Chunk]:
    """The training pairs in chunks. Those that are split off go to `dev` on the way."""
    is_dev = survey.is_dev
    read = chain.from_iterable(map(read_pairs, survey.corpora["train"]))
    pairs = iter(progress(read, "Encoding", len(is_dev)))
    for start in range(0, len(is_dev), _CHUNK):
        is_held, chunk = is_dev[start : start + _CHUNK], list(islice(pairs, _CHUNK))
        if len(chunk) != len(is_held):
            raise UserError("The training files changed while they were read. Run again.")
        for index in np.flatnonzero(is_held):
            source, target, opens = chunk[index]
            dev.append(((source, target), opens or not is_dev[start + index - 1]))
        kept = list(compress(chunk, (~is_held).tolist()))
        indices = start + np.flatnonzero(~is_held)
        yield _Chunk([pair[0] for pair in kept], [pair[1] for pair in kept], indices)


def _write_train(
    chunks: Iterator[_Chunk],
    survey: Survey,
    subwords: Subwords,
    annotator: Annotator,
    unseen: set[str],
    folder: Path,
) -> tuple[Split, Counter[str], list[int]]:
    """Clean and store the pairs, striking their sources from `unseen`.

    Counts those dropped, and those kept of each corpus. A document goes on without a dropped
    pair: to end it there would cost every later sentence its context, for a mere "Thank you."
    """
    writer, dropped = SplitWriter(folder), Counter[str]()
    preferences = PreferenceWriter(folder, subwords.target, survey.config.max_length)
    stops, sizes = np.cumsum(survey.sizes), np.zeros(len(survey.sizes), np.int64)
    for chunk, source, target in _encoded(chunks, subwords):
        keep = np.ones(len(source), bool)
        for reason, is_bad in _faults(chunk, source, target, survey).items():
            dropped[reason] += int((keep & is_bad).sum())
            keep &= ~is_bad
        flags, indices = keep.tolist(), chunk.indices[keep]
        lines, source = list(compress(chunk.source, flags)), list(compress(source, flags))
        unseen.difference_update(lines)
        writer.add(source, list(compress(target, flags)), survey.documents[indices])
        writer.add_annotations(annotator(lines, source))
        preferences.add(list(compress(chunk.target, flags)))
        np.add.at(sizes, stops.searchsorted(indices, side="right"), 1)
    if not writer.pairs:
        counts = ", ".join(f"{n:,} {why.removeprefix('dropped: ')}" for why, n in dropped.items())
        remedy = "raise dataset.max_length or dataset.max_ratio"
        if dropped[LEFT_OUT]:
            remedy = "set dataset.exclude_held_out=false to train on dev and test pairs"
        raise UserError(
            f"Every training pair was dropped ({counts}). Check the files, or {remedy}."
        )
    preferences.finish()
    return writer.finish(), dropped, sizes.tolist()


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
    chunk: _Chunk, source: list[list[int]], target: list[list[int]], survey: Survey
) -> dict[str, np.ndarray]:
    config = survey.config
    lengths = np.array([list(map(len, source)), list(map(len, target))], np.int64)
    shorter, longer = lengths.min(axis=0), lengths.max(axis=0)
    pairs = zip(chunk.source, chunk.target, strict=True)
    is_blank = np.array([not (s.strip() and t.strip()) for s, t in pairs], bool)
    return {
        # A pretrained tokenizer may normalise a line away.
        "dropped: empty": is_blank | (shorter == 0),
        **({LEFT_OUT: survey.is_leak[chunk.indices]} if config.exclude_held_out else {}),
        "dropped: too long": longer > config.max_length,
        # Counting the EOS spares a short sentence that became a single piece.
        "dropped: length ratio": longer + 1 > config.max_ratio * (shorter + 1),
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
