"""Text in, text out: one translation for every line, whatever the line."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from mtgraph.data.languages import is_unspaced
from mtgraph.data.windows import Window, window_spans
from mtgraph.decoding import pieces
from mtgraph.decoding.batches import in_batches
from mtgraph.decoding.characters import familiarity, has_letters, in_known_characters
from mtgraph.decoding.incremental import Ensemble, IncrementalDecoder
from mtgraph.decoding.mbr import rank_by_agreement
from mtgraph.decoding.options import Options
from mtgraph.decoding.scoring import log_probs
from mtgraph.decoding.search import Hypothesis, beam_search, sample
from mtgraph.errors import UserError
from mtgraph.model.stored import TranslationModel

log = logging.getLogger(__name__)

T = TypeVar("T")
SourceWindow = list[list[int]]
# More hypotheses a sentence than this get fewer sentences a batch, to keep the memory level.
USUAL_WIDTH = 5


class Candidate(NamedTuple):
    """One translation of a line, with its log-probability over the length penalty."""

    text: str
    score: float


class Translator:
    """The text interface to one model, or to an ensemble of models that share their subwords.

    The keyword options are the fields of `Options`. Left out or None, they are the model's own.
    """

    def __init__(self, model: TranslationModel, *others: TranslationModel) -> None:
        for other in others:
            if _task(other) != _task(model):
                raise UserError(
                    "The models of an ensemble need the same languages, subwords and "
                    "dataset.context. Train them on the same dataset settings."
                )
        self.model = model
        self.networks = [member.network for member in (model, *others)]
        self._knows = familiarity(model.subwords.source)

    def translate(self, lines: Sequence[str], **options: Any) -> list[str]:
        """Translate each line on its own."""
        documents = [[line] for line in _as_lines(lines)]
        return [document[0] for document in self.translate_documents(documents, **options)]

    def translate_documents(
        self, documents: Sequence[Sequence[str]], **options: Any
    ) -> list[list[str]]:
        """Translate each line given its source window and the earlier translations in it."""
        found = self.candidates(documents, **options)
        return [[candidates[0].text for candidates in document] for document in found]

    def candidates(
        self,
        documents: Sequence[Sequence[str]],
        line_numbers: Sequence[int] | None = None,
        **options: Any,
    ) -> list[list[list[Candidate]]]:
        """For each line of each document, up to `n_best` translations, the chosen one first.

        `line_numbers` are what warnings call the lines, by default 1, 2, 3 and on.
        """
        given = {key: value for key, value in options.items() if value is not None}
        given.setdefault("sentence_tokens", self.model.sentence_tokens)
        settings = Options(**asdict(self.model.decoding) | given)
        lines = [line for document in documents for line in _as_lines(document)]
        line_pieces = self._encode(lines, line_numbers or range(1, len(lines) + 1), settings)
        sizes = [len(document) for document in documents]
        windows = self._windows(
            [[ids for line in document for ids in line] for document in _split(line_pieces, sizes)]
        )

        costs = [_search_cost(window, settings.width) for window in windows]
        with self._inference():
            found = in_batches(
                lambda w: self._search(w, settings), windows, costs, settings.batch_tokens
            )
        in_order = [sentence for window in found for sentence in window]
        by_line = _split(in_order, [len(line) for line in line_pieces])
        joined = [
            self._join(parts) if parts else [_copy(line)]
            for line, parts in zip(lines, by_line, strict=True)
        ]
        return _split(joined, sizes)

    def score(self, sources: Sequence[str], targets: Sequence[str]) -> list[float | None]:
        """The log-probability of each target line given its source line."""
        documents = [[[line] for line in _as_lines(side)] for side in (sources, targets)]
        return [document[0] for document in self.score_documents(*documents)]

    def score_documents(
        self, sources: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]
    ) -> list[list[float | None]]:
        """The log-probability of each target line in its window. None where the source is blank."""
        sources, targets = (list(map(_as_lines, side)) for side in (sources, targets))
        if list(map(len, sources)) != list(map(len, targets)):
            raise UserError("Sources and targets differ in their number of lines. Align them.")
        subwords = self.model.subwords
        source_windows = self._windows(
            [self.source_ids([line for line in d if line.strip()]) for d in sources]
        )
        pairs = zip(chain(*sources), chain(*targets), strict=True)
        target_ids = subwords.target.encode([target for source, target in pairs if source.strip()])
        target_windows = _split(target_ids, [len(window) for window in source_windows])
        windows = [
            Window(*([np.array(ids, dtype=np.int64) for ids in side] for side in sides))
            for sides in zip(source_windows, target_windows, strict=True)
        ]
        with self._inference():
            tokens = self.model.decoding.batch_tokens
            scores = iter(log_probs(self.networks, windows, tokens, subwords.framing))
        return [[next(scores) if line.strip() else None for line in d] for d in sources]

    def source_ids(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line as the model reads it, uncut."""
        plain = [in_known_characters(line, self._knows) for line in lines]
        return self.model.subwords.source.encode(plain)

    def _encode(
        self, lines: list[str], line_numbers: Sequence[int], options: Options
    ) -> list[list[list[int]]]:
        """Each line's pieces: none for a line to copy, several for an over-long one."""
        tokenizer, limit = self.model.subwords.source, options.max_source_tokens
        encoded: list[list[list[int]]] = []
        paragraphs = []
        for number, line, ids in zip(line_numbers, lines, self.source_ids(lines), strict=True):
            if not ids or not (has_letters(line) or self._reads_letterless):
                encoded.append([])
                continue
            texts = pieces.for_model(line, len(ids), options.sentence_tokens)
            sentences = [ids] if len(texts) == 1 else self.source_ids(texts)
            encoded.append([p for s in sentences if s for p in pieces.cut(s, limit, tokenizer)])
            if len(encoded[-1]) > len(sentences):
                log.warning(
                    f"Line {number} has {len(ids)} tokens, more than {limit}, and is translated "
                    f"in {len(encoded[-1])} pieces. One sentence a line translates better."
                )
            elif len(sentences) > 1:
                paragraphs.append(number)
        if paragraphs:
            more = f" The same goes for {len(paragraphs) - 1} more." if paragraphs[1:] else ""
            log.warning(
                f"Line {min(paragraphs)} has several sentences and is too long for this model, so "
                f"it is translated sentence by sentence.{more}"
            )
        return encoded

    @cached_property
    def _reads_letterless(self) -> bool:
        """Whether lines such as "3 1 4" are this model's task, and so must not be copied."""
        letters = filter(str.isalpha, map(chr, range(0x10000)))
        knows = self.model.subwords.source.knows
        return self.model.reads_letterless or not any(map(knows, letters))

    def _windows(self, documents: list[list[list[int]]]) -> list[SourceWindow]:
        sentences = [ids for document in documents for ids in document]
        if not sentences:
            return []
        starts = np.cumsum([0, *(len(document) for document in documents if document)])[:-1]
        lengths = np.array([len(ids) for ids in sentences])
        spans = window_spans(lengths, starts, self.model.context)
        return [sentences[first:stop] for first, stop in spans]

    def _search(
        self, windows: list[SourceWindow], options: Options
    ) -> list[list[list[Hypothesis]]]:
        """The first sentences of all windows together, then the second ones, and so on."""
        framing = self.model.subwords.framing
        decoder = Ensemble(
            [IncrementalDecoder(n, windows, options.width, framing) for n in self.networks]
        )
        vocabulary = self.model.subwords.target
        forbidden = torch.zeros(len(vocabulary), dtype=torch.bool, device=self.networks[0].device)
        forbidden[vocabulary.forbidden] = True
        results: list[list[list[Hypothesis]]] = [[] for _ in windows]
        active = list(range(len(windows)))
        for turn in count():
            sources = [windows[window][turn] for window in active]
            limits = [options.step_limit(len(source)) for source in sources]
            decoder.begin(active, limits)
            if options.sample:
                found = sample(decoder, np.array(limits), forbidden, options, sources)
            else:
                found = beam_search(decoder, np.array(limits), forbidden, options)
            for window, hypotheses in zip(active, found, strict=True):
                results[window].append(self._ranked(hypotheses, options))
            active = [window for window in active if len(windows[window]) > turn + 1]
            if not active:
                break
            decoder.commit(active, [results[window][turn][0].ids for window in active])
        return results

    def _ranked(self, hypotheses: list[Hypothesis], options: Options) -> list[Hypothesis]:
        if not hypotheses:
            raise UserError("The model's scores are not numbers. Use an earlier checkpoint.")
        if not options.mbr:
            return hypotheses
        texts = self.model.subwords.target.decode([hypothesis.ids for hypothesis in hypotheses])
        return [hypotheses[index] for index in rank_by_agreement(texts)]

    def _join(self, line: list[list[Hypothesis]]) -> list[Candidate]:
        """A line's n-th candidate is made of the n-th hypothesis of each of its pieces."""
        space = "" if is_unspaced(self.model.target_lang) else " "
        decode = self.model.subwords.target.decode
        return [
            Candidate(space.join(decode([p.ids for p in parts])), sum(p.score for p in parts))
            for parts in zip(*line, strict=False)
        ]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        in_training = [network for network in self.networks if network.training]
        for network in in_training:
            network.eval()
        try:
            with torch.no_grad():
                yield
        except (RuntimeError, MemoryError) as error:
            # On a CPU, torch raises a plain RuntimeError.
            is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not is_full and "can't allocate memory" not in str(error):
                raise
            raise UserError(
                "Out of memory in decoding. Lower --batch-tokens or --beam (in training, "
                "decoding.batch_tokens or decoding.beam)."
            ) from None
        finally:
            for network in in_training:
                network.train()


def _task(model: TranslationModel) -> tuple:
    return model.source_lang, model.target_lang, model.context, model.subwords.fingerprint


def _as_lines(lines: Sequence[str]) -> Sequence[str]:
    if isinstance(lines, str):
        raise TypeError(f"Expected a list of lines, but got the string {lines[:40]!r}.")
    # As from `file.readlines()`. No model has seen a line end.
    return [line.removesuffix("\r\n").removesuffix("\n") for line in lines]


def _copy(line: str) -> Candidate:
    return Candidate(line.replace("\r", " ").replace("\n", " ") if line.strip() else "", 0.0)


def _search_cost(window: SourceWindow, width: int) -> int:
    """One sentence of a window has a beam at a time, while the rest is stored only once."""
    tokens = max(max(map(len, window)), sum(map(len, window)) // width) + 1
    return tokens * max(width, USUAL_WIDTH) // USUAL_WIDTH


def _split(items: Sequence[T], sizes: Sequence[int]) -> list[list[T]]:
    remaining = iter(items)
    return [list(islice(remaining, size)) for size in sizes]
