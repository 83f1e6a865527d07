"""Corpora to a folder of token ids, in two streaming passes: survey, then clean and encode."""

import random
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.corpus import Corpus, Pair, read_pairs
from mtgraph.data.store import SplitWriter
from mtgraph.data.summary import describe, find_shift
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords, train_subwords

_CHUNK = 10_000  # pairs


@dataclass
class _Survey:
    """What the first pass learns of the training text."""

    opens: bytearray = field(default_factory=bytearray)
    sample: list[tuple[int, str, str]] = field(default_factory=list)


@dataclass
class _Chunk:
    source: list[str]
    target: list[str]
    documents: np.ndarray


def encode_corpora(
    corpora: dict[str, list[Corpus]], config: DatasetConfig, subwords: Subwords | None, folder: Path
) -> dict[str, Any]:
    """Write the subwords and the splits into `folder`. Returns their statistics and warnings."""
    warnings: list[str] = []
    # Dev and test come first, so that a fault in them shows at once.
    held = {
        name: [pair for corpus in corpora[name] for pair in _checked_pairs(corpus, warnings)]
        for name in ("dev", "test")
        if corpora[name]
    }
    survey = _survey(corpora["train"], config.vocab_sample, warnings)
    documents = np.cumsum(np.frombuffer(survey.opens, np.uint8), dtype=np.int64)
    is_dev = np.zeros(len(documents), bool) if "dev" in held else _hold_out(documents, config)
    subwords = subwords or _train_on_sample(survey.sample, is_dev, config)
    subwords.save(folder)
    del survey

    pairs = chain.from_iterable(map(read_pairs, corpora["train"]))
    chunks = _training_chunks(pairs, documents, is_dev, held.setdefault("dev", []))
    test_sources = Counter(source for source, _, _ in held.get("test", []) if source.strip())
    unseen = set(test_sources)
    splits = {"train": _write_train(chunks, subwords, config, unseen, folder / "train")}
    for name in sorted(held):
        splits[name] = _write_whole(held[name], subwords, folder / name)
    if seen := sum(count for source, count in test_sources.items() if source not in unseen):
        example = next(source for source in test_sources if source not in unseen)
        warnings.append(
            f"{seen:,} of {len(held['test']):,} test sentences are also in the training data, "
            f"such as {example[:80]!r}."
        )
    return {"splits": splits, "held_out": bool(is_dev.any()), "warnings": warnings}


def _checked_pairs(corpus: Corpus, warnings: list[str]) -> Iterator[Pair]:
    source_lengths, target_lengths = array("i"), array("i")
    for pair in read_pairs(corpus):
        source_lengths.append(len(pair[0]))
        target_lengths.append(len(pair[1]))
        yield pair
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
    pairs = chain.from_iterable(_checked_pairs(corpus, warnings) for corpus in corpora)
    for index, (source, target, opens) in enumerate(_progress(pairs, "Reading")):
        survey.opens.append(opens)
        if index < sample_size:
            survey.sample.append((index, source, target))
        elif (slot := int(draw() * (index + 1))) < sample_size:
            survey.sample[slot] = (index, source, target)
    return survey


def _hold_out(documents: np.ndarray, config: DatasetConfig) -> np.ndarray:
    """Which training pairs become the dev set: whole documents, or every n-th pair."""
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


def _train_on_sample(
    sample: list[tuple[int, str, str]], is_dev: np.ndarray, config: DatasetConfig
) -> Subwords:
    usable = [row for row in sample if not is_dev[row[0]] and row[1].strip() and row[2].strip()]
    if not usable:
        raise UserError("No training pair has text on both sides. Check the files and languages.")
    source, target = [row[1] for row in usable], [row[2] for row in usable]
    return train_subwords(source, target, config.vocab_size, config.joint_vocab)


def _training_chunks(
    pairs: Iterable[Pair], documents: np.ndarray, is_dev: np.ndarray, dev: list[Pair]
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
            dev.append((source, target, opens or not is_dev[start + index - 1]))
        kept = list(compress(chunk, (~is_held).tolist()))
        yield _Chunk([pair[0] for pair in kept], [pair[1] for pair in kept], numbers[~is_held])


def _write_train(
    chunks: Iterator[_Chunk],
    subwords: Subwords,
    config: DatasetConfig,
    unseen: set[str],
    folder: Path,
) -> dict[str, Any]:
    """Clean and store the pairs, striking their sources from `unseen`."""
    writer, dropped = SplitWriter(folder), Counter[str]()
    for chunk, source, target in _encoded(chunks, subwords):
        keep = np.ones(len(source), bool)
        for reason, is_bad in _faults(chunk, source, target, config).items():
            dropped[reason] += int((keep & is_bad).sum())
            keep &= ~is_bad
        flags = keep.tolist()
        unseen.difference_update(compress(chunk.source, flags))
        source, target = list(compress(source, flags)), list(compress(target, flags))
        writer.add(source, target, chunk.documents[keep])
    if not writer.pairs:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        raise UserError(
            f"Every training pair was dropped ({counts}). Check the files, or raise "
            "dataset.max_length or dataset.max_ratio."
        )
    return describe(writer.finish(), dropped)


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
    lengths = np.array([list(map(len, source)), list(map(len, target))])
    pairs = zip(chunk.source, chunk.target, strict=True)
    return {
        "empty": np.array([not (s.strip() and t.strip()) for s, t in pairs], bool),
        "too long": lengths.max(axis=0) > config.max_length,
        # Counting the EOS spares a short sentence that became a single piece.
        "length ratio": lengths.max(axis=0) + 1 > config.max_ratio * (lengths.min(axis=0) + 1),
    }


def _write_whole(pairs: list[Pair], subwords: Subwords, folder: Path) -> dict[str, Any]:
    source, target, opens = map(list, zip(*pairs, strict=True))
    writer = SplitWriter(folder)
    writer.add(subwords.source.encode(source), subwords.target.encode(target), np.cumsum(opens))
    return describe(writer.finish({"source": source, "target": target}), {})


def _progress(pairs: Iterable[Pair], task: str, total: int | None = None) -> Iterable[Pair]:
    return tqdm(pairs, task, total, leave=False, unit=" pairs", delay=2, disable=None)
