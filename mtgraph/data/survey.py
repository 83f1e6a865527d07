"""The first pass over a dataset's text: which pair is trained on, and which is held out."""

import random
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import numpy as np
from tqdm import tqdm

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.corpus import Corpus, Sentence, read_sentences, with_blank_borders
from mtgraph.data.formats.readers import reference_streams
from mtgraph.data.sources.resolve import Sources
from mtgraph.data.summary import find_shift
from mtgraph.errors import UserError

_LONG_DOCUMENT = 1000  # sentences


@dataclass
class HeldOut:
    """The text of a dev or test set. `parts` has each corpus's size and its references' names."""

    sentences: list[Sentence] = field(default_factory=list)
    parts: list[tuple[int, list[str]]] = field(default_factory=list)


class Survey:
    """What one pass learns of a direction. It keeps a sample of the training text, and no more.

    found_borders: the splits in which blank lines turned out to separate documents.
    sizes: the pairs of each training corpus.
    documents: [pairs], the number of each one's document.
    is_dev: [pairs], whether it is split off as the dev set.
    is_leak: [pairs], whether it repeats a dev or test pair. `survey_all` sets it.
    """

    def __init__(self, sources: Sources, sample_size: int) -> None:
        self.config, self.corpora = sources.config, sources.corpora
        if self.config.blank_line_documents:
            self.corpora = {
                name: list(map(with_blank_borders, own)) for name, own in self.corpora.items()
            }
        self.found_borders = [
            name for name, own in self.corpora.items() if own != sources.corpora[name]
        ]
        self.warnings: list[str] = []
        # Dev and test come first, so that a fault in them shows at once.
        self.held = {
            name: self._read_held_out(self.corpora[name])
            for name in ("dev", "test")
            if self.corpora[name]
        }
        self.sizes: list[int] = []
        self.keys = array("q")
        self._sample: list[tuple[int, str, str]] = []
        opens = self._read_training(sample_size)
        self.documents = np.cumsum(opens, dtype=np.int64)
        self.is_dev = self._split_off(opens)
        self.is_leak = np.zeros(len(opens), bool)

    def held_out_keys(self) -> Iterator[int]:
        yield from compress(self.keys, self.is_dev)
        for held in self.held.values():
            for (source, *references), _ in held.sentences:
                yield from (_key(source, reference) for reference in references)

    def sample(self) -> Iterator[tuple[str, str]]:
        """A uniform sample of the pairs that are trained on."""
        is_out = self.is_dev | (self.is_leak & self.config.exclude_held_out)
        for index, source, target in self._sample:
            if not is_out[index] and source.strip() and target.strip():
                yield source, target

    def examples(self) -> list[list[str]]:
        """Three pairs to show, each after its split's name."""

        def first(name: str, rows: Iterable[Sequence[str]], count: int) -> list[list[str]]:
            filled = (texts for texts in rows if texts[0].strip() and texts[1].strip())
            return [[name, *texts] for texts in islice(filled, count)]

        held = [
            example
            for name, own in self.held.items()
            for example in first(name, (texts for texts, _ in own.sentences), 1)
        ]
        return first("train", self.sample(), 3 - len(held)) + held

    def _read_held_out(self, corpora: list[Corpus]) -> HeldOut:
        held, read = HeldOut(), []
        for corpus in corpora:
            read.append(sentences := list(self._checked(corpus)))
            files = [path.name for path in corpus.files[1:]]
            names = files if len(files) > 1 else corpus.layout.findings.references
            _, names = reference_streams([texts[1:] for texts, _ in sentences], names)
            held.parts.append((len(sentences), names))
        most = max(len(names) for _, names in held.parts)
        for sentences, (_, names) in zip(read, held.parts, strict=True):
            for texts, opens in sentences:
                missing = ("",) * (len(names) + 1 - len(texts))
                repeated = texts[1:2] * (most - len(names))
                held.sentences.append((texts + missing + repeated, opens))
        return held

    def _read_training(self, sample_size: int) -> np.ndarray:
        """Fill the sizes, keys and reservoir sample. Returns which pairs open a document."""
        opening, draw, several = bytearray(), random.Random(0).random, 0
        for corpus in self.corpora["train"]:
            before = len(opening)
            sentences = progress(self._checked(corpus), "Reading")
            for index, (texts, opens) in enumerate(sentences, before):
                opening.append(opens)
                self.keys.append(_key(texts[0], texts[1]))
                several += len(texts) > 2
                # `str` leaves a line's arcs behind, which would take most of the sample's memory.
                if index < sample_size:
                    self._sample.append((index, str(texts[0]), texts[1]))
                elif (slot := int(draw() * (index + 1))) < sample_size:
                    self._sample[slot] = (index, str(texts[0]), texts[1])
            self.sizes.append(len(opening) - before)
        if several:
            self.warnings.append(
                f"{several:,} training pairs have several targets. The first is used."
            )
        return np.frombuffer(opening, np.uint8)

    def _checked(self, corpus: Corpus) -> Iterator[Sentence]:
        source_lengths, target_lengths = array("i"), array("i")
        for sentence in read_sentences(corpus):
            source_lengths.append(len(sentence[0][0]))
            target_lengths.append(len(sentence[0][1]))
            yield sentence
        if not source_lengths:
            raise UserError(f"{corpus} holds no sentences. Check the files, or name others.")
        shifted = find_shift(np.asarray(source_lengths), np.asarray(target_lengths))
        if shifted is not None:
            self.warnings.append(
                f"{' and '.join(path.name for path in corpus.files)}: near pair {shifted + 1:,}, "
                "sentence lengths match those of neighbouring lines better than their own. "
                "Check the alignment."
            )

    def _split_off(self, opens: np.ndarray) -> np.ndarray:
        """A tagged corpus, likely synthetic, gives no dev pairs."""
        is_dev = np.zeros(len(opens), bool)
        if not self.corpora["dev"]:
            is_plain = np.repeat([not corpus.tag for corpus in self.corpora["train"]], self.sizes)
            is_plain |= not is_plain.any()
            documents = np.cumsum(opens[is_plain], dtype=np.int64)
            is_dev[is_plain] = _choose_dev(documents, self.config, "train" in self.found_borders)
        return is_dev


def survey_all(directions: Iterable[Sources], sample_size: int) -> list[Survey]:
    """What one direction holds out is a leak in every direction."""
    surveys = [Survey(sources, sample_size) for sources in directions]
    held_out = {key for survey in surveys for key in survey.held_out_keys()}
    for survey in surveys:
        survey.is_leak = np.fromiter(map(held_out.__contains__, survey.keys), bool) & ~survey.is_dev
        del survey.keys[:]
    return surveys


def progress(pairs: Iterable[Any], task: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(pairs, task, total, leave=False, unit=" pairs", delay=2, disable=None)


def _key(source: str, target: str) -> int:
    """A pair as 64 bits, whatever its direction, spaces and Unicode form. For this process only."""
    one = "".join(unicodedata.normalize("NFKC", source).split())
    other = "".join(unicodedata.normalize("NFKC", target).split())
    return hash((one, other) if one < other else (other, one))


def _choose_dev(documents: np.ndarray, config: DatasetConfig, may_be_stray: bool) -> np.ndarray:
    """Whole documents, or every n-th pair."""
    count = len(documents)
    wanted = max(1, min(config.dev_size, count // 10))
    if config.dev_every:
        is_dev = np.arange(1, count + 1) % config.dev_every == 0
    else:
        is_dev = _draw_documents(documents, wanted)
        # A few stray blank lines make "documents" of a few pairs, or of half the corpus.
        most = min(count / 3, wanted + _LONG_DOCUMENT)
        if may_be_stray and not wanted / 10 <= is_dev.sum() <= most:
            is_dev = _draw_documents(1 + np.arange(count) // max(1, wanted // 10), wanted)
    if is_dev.all() or not is_dev.any():
        raise UserError(
            f"Cannot split a dev set off {count:,} pairs in {documents[-1]:,} document(s). "
            "Give dataset.dev, or set dataset.documents=none to split by sentences."
        )
    return is_dev


def _draw_documents(documents: np.ndarray, wanted: int) -> np.ndarray:
    """documents: [pairs], numbered from 1. Up to `wanted` pairs, but at least one document."""
    sizes = np.bincount(documents)
    order = 1 + np.random.RandomState(0).permutation(len(sizes) - 1)  # a frozen generator
    # Short documents first, so that one long document does not take most of the corpus.
    order = order[np.argsort(np.maximum(sizes[order], wanted), kind="stable")]
    taken = max(1, int(np.cumsum(sizes[order]).searchsorted(wanted, side="right")))
    return np.isin(documents, order[:taken])
