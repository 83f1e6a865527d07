"""Text in, text out: one translation for every line, whatever the line."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mtgraph.config.model import DECODING_LIMITS
from mtgraph.data.annotations import Annotation
from mtgraph.data.formats.readers import Text, read_side
from mtgraph.data.languages import is_unspaced
from mtgraph.data.windows import Window
from mtgraph.decoding.engine import Engine, SearchFunction, Sentence, search_precision
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import Hypothesis, Task
from mtgraph.decoding.terms import Constraints
from mtgraph.errors import UserError
from mtgraph.metrics import metric_named
from mtgraph.model.directions import in_direction
from mtgraph.model.stored import TranslationModel
from mtgraph.translation import alignment, pieces
from mtgraph.translation.annotator import Annotator
from mtgraph.translation.characters import familiarity, has_letters, in_known_characters
from mtgraph.translation.constraints import Speller, each_prefix
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.mbr import rank_by_agreement

log = logging.getLogger(__name__)

T = TypeVar("T")
# A GPU takes this many times the model's `batch_tokens`. With fewer it waits for Python.
GPU_BATCHES = 8
# The beam gains a lane for each token of a sentence's terms, in a few sizes that batch well.
MORE_LANES = (4, 8, 16, 32)


class Candidate(NamedTuple):
    """One translation of a line, with its log-probability over the length penalty."""

    text: str
    score: float


class Translator:
    """The text interface to one model, or to an ensemble of models that share their subwords.

    The keyword options are the fields of `Options`. Left out or None, they are the model's own.
    `prefix` is a text that translations start with, or a list of one for each line. `glossary` is
    a dict or a file of source terms, with the translations that must appear.
    A multilingual model also takes `source_lang` and `target_lang`, as `for_languages` does.
    """

    def __init__(
        self, model: TranslationModel, *others: TranslationModel, precision: str = "auto"
    ) -> None:
        for other in others:
            if _task(other) != _task(model):
                raise UserError(
                    "The models of an ensemble need the same languages, subwords and windows, "
                    "such as dataset.context. Train them on the same settings."
                )
        self.model = model
        self.networks = [member.network for member in (model, *others)]
        self._knows = familiarity(model.subwords.source)
        self.annotator = Annotator.of((model, *others), self._knows)
        overflows = not all(network.config.scale_attention for network in self.networks)
        self.precision = search_precision(precision, model.network.device, overflows)
        self.batch_tokens: int | None = None  # In place of what suits the model and the device.
        self._spellers: dict[str, Speller] = {}

    @property
    def speller(self) -> Speller:
        subwords, lang = self.model.subwords, self.model.target_lang
        if lang not in self._spellers:
            self._spellers[lang] = Speller(subwords.target, lang, subwords.framing.end)
        return self._spellers[lang]

    @property
    def engine(self) -> Engine:
        model = self.model
        windows = model.context, model.overlap
        return Engine(self.networks, model.subwords.framing, self.speller, *windows, self.precision)

    def for_languages(
        self, source_lang: str | None = None, target_lang: str | None = None
    ) -> "Translator":
        """The same models in one of their directions. Leave out a language that is in no doubt."""
        model = in_direction(self.model, source_lang, target_lang)
        if model is self.model:
            return self
        chosen = copy(self)
        chosen.model = model
        chosen.annotator = self.annotator and replace(self.annotator, lang=model.source_lang)
        return chosen

    def read(
        self, path: str | PathLike[str], *annotations: str | PathLike[str], **languages: str
    ) -> Text:
        """A source file in any format. Its lines carry the trees and edges of `annotations`."""
        if (chosen := self.for_languages(**languages)) is not self:
            return chosen.read(path, *annotations)
        files = self.annotation_files(Path(path), list(map(Path, annotations)))
        return read_side(
            Path(path), self.model.source_lang, "source", self.model.target_lang, files
        )

    def annotation_files(self, source: Path, given: Sequence[Path]) -> list[Path]:
        """Those that were given, and those beside `source` that the graph needs too."""
        if given and not self.annotator:
            log.warning(f"{given[0]} has no effect: this model's graph reads no annotations.")
        return self.annotator.files(source, given) if self.annotator else list(given)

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
        languages = options.pop("source_lang", None), options.pop("target_lang", None)
        if (chosen := self.for_languages(*languages)) is not self:
            return chosen.candidates(documents, line_numbers, **options)
        prefix, glossary = options.pop("prefix", None), options.pop("glossary", None)
        settings = self._settings(options)
        if glossary is not None and settings.sample:
            raise UserError("A glossary needs beam search. Leave out the sampling.")
        if not isinstance(glossary, Glossary | None):
            glossary = Glossary(glossary, self.model.source_lang, self.model.target_lang)
        lines = [line for document in documents for line in _as_lines(document)]
        numbers = line_numbers or range(1, len(lines) + 1)
        prefixes = each_prefix(prefix, lines)
        line_pieces = self._encode(self.annotated(lines), numbers, prefixes, glossary, settings)
        sizes = [len(document) for document in documents]
        sentences = [list(chain(*document)) for document in _split(line_pieces, sizes)]
        in_order = self.engine.generate(sentences, settings, partial(self._choose, settings))
        by_line = _split(in_order, [len(line) for line in line_pieces])
        joined = [
            self._join(parts) if parts else [_copy(line)]
            for line, parts in zip(lines, by_line, strict=True)
        ]
        return _split(joined, sizes)

    def score(
        self, sources: Sequence[str], targets: Sequence[str], **languages: str
    ) -> list[float | None]:
        """The log-probability of each target line given its source line."""
        documents = [[[line] for line in _as_lines(side)] for side in (sources, targets)]
        return [document[0] for document in self.score_documents(*documents, **languages)]

    def score_documents(
        self, sources: Sequence[Sequence[str]], targets: Sequence[Sequence[str]], **languages: str
    ) -> list[list[float | None]]:
        """The log-probability of each target line in its window. None where the source is blank."""
        if (chosen := self.for_languages(**languages)) is not self:
            return chosen.score_documents(sources, targets)
        sources, targets = _in_step(sources, targets)
        subwords = self.model.subwords
        documents = [self.source_ids([line for line in d if line.strip()]) for d in sources]
        pairs = zip(chain(*sources), chain(*targets), strict=True)
        target_ids = subwords.target.encode([target for source, target in pairs if source.strip()])
        source, target = (
            [np.array(ids, dtype=np.int64) for ids in side]
            for side in (chain(*documents), target_ids)
        )
        arcs = self.source_annotations([line for line in chain(*sources) if line.strip()])
        windows = [
            Window(source[a:b], target[a:b], context=start - a, annotations=arcs and arcs[a:b])
            for a, start, b in self.engine.windows(documents)
        ]
        scores = iter(self.engine.score(windows, self.model.decoding.batch_tokens))
        return [[next(scores) if line.strip() else None for line in d] for d in sources]

    def align(
        self, sources: Sequence[str], targets: Sequence[str], **languages: str
    ) -> list[list[alignment.Link]]:
        """For each pair of lines, a (source word, target word) for each target word, from 0."""
        documents = [[[line] for line in _as_lines(side)] for side in (sources, targets)]
        return [document[0] for document in self.align_documents(*documents, **languages)]

    def align_documents(
        self, sources: Sequence[Sequence[str]], targets: Sequence[Sequence[str]], **languages: str
    ) -> list[list[list[alignment.Link]]]:
        """`align`, with each line read in its window."""
        if (chosen := self.for_languages(**languages)) is not self:
            return chosen.align_documents(sources, targets)
        sources, targets = _in_step(sources, targets)
        lines, sizes = self.annotated(list(chain(*sources))), list(map(len, sources))
        options = self._settings({})
        by_line = alignment.paired_lines(lines, list(chain(*targets)), self.model, options)
        arcs = [
            part
            for line, own in zip(lines, by_line, strict=True)
            if self.annotator and own
            for part in alignment.annotations(line, own)
        ]
        documents = [[s.ids for s, _ in chain(*own)] for own in _split(by_line, sizes)]
        source, target = ([pair[side].ids for pair in chain(*by_line)] for side in (0, 1))
        windows = [
            Window(source[a:b], target[a:b], context=start - a, annotations=arcs[a:b] or None)
            for a, start, b in self.engine.windows(documents)
        ]
        with self.engine.inference():
            tokens, framing = self.model.decoding.batch_tokens, self.model.subwords.framing
            weights = alignment.read(self.networks, windows, tokens, framing)
        of_lines = _split(weights, list(map(len, by_line)))
        return _split(list(map(alignment.links, by_line, of_lines)), sizes)

    def source_ids(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line as the model reads it, uncut."""
        plain = [in_known_characters(line, self._knows) for line in lines]
        return self.model.subwords.source.encode(plain)

    def annotated(self, lines: Sequence[str]) -> list[str]:
        """The lines with all the annotations that the graph reads."""
        return self.annotator.complete(lines) if self.annotator else list(lines)

    def source_annotations(self, lines: Sequence[str]) -> list[Annotation] | None:
        """Each line's arcs over its `source_ids`. None if the graph reads none."""
        if not self.annotator:
            return None
        encoded = zip(self.annotated(lines), self.source_ids(lines), strict=True)
        return [self.annotator.place(line, [line], [ids]) for line, ids in encoded]

    def _settings(self, options: dict[str, Any]) -> Options:
        own = asdict(self.model.decoding)
        own["sentence_tokens"] = self.model.sentence_tokens
        usual = own["batch_tokens"] * (GPU_BATCHES if self.networks[0].device.type == "cuda" else 1)
        own["batch_tokens"] = self.batch_tokens or min(usual, DECODING_LIMITS["batch_tokens"])
        return Options(**own | {key: value for key, value in options.items() if value is not None})

    def _encode(
        self,
        lines: list[str],
        line_numbers: Sequence[int],
        prefixes: list[str],
        glossary: Glossary | None,
        options: Options,
    ) -> list[list[Sentence]]:
        """Each line's pieces: none for a line to copy, several for an over-long one."""
        tokenizer, limit = self.model.subwords.source, options.max_source_tokens
        encoded: list[list[Sentence]] = []
        paragraphs, speller = [], self.speller
        for number, line, ids, prefix in zip(
            line_numbers, lines, self.source_ids(lines), prefixes, strict=True
        ):
            wanted = speller.constraints(line, number, prefix, glossary)
            if not ids or not (wanted or has_letters(line) or self._reads_letterless):
                encoded.append([])
                continue
            texts = pieces.for_model(line, len(ids), options.sentence_tokens)
            texts = [line] if wanted.keeps_whole else texts
            sentences = [ids] if len(texts) == 1 else self.source_ids(texts)
            parts = [p for s in sentences if s for p in pieces.cut(s, limit, tokenizer)]
            arcs: Sequence[Annotation | None] = [None] * len(parts)
            if self.annotator and parts:
                arcs = self.annotator.place(line, texts, sentences).cut(list(map(len, parts)))
            of_parts = [wanted]
            if len(parts) > 1:
                terms = [speller.terms(glossary, text) for text in tokenizer.decode(parts)]
                of_parts = wanted.of_pieces(terms)
            encoded.append(list(map(Sentence, parts, of_parts, arcs)))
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

    def _choose(
        self, options: Options, search: SearchFunction, tasks: list[Task], _numbers: list[int]
    ) -> list[list[Hypothesis]]:
        """Terms are forced only on a sentence whose free translations lack one."""
        free = [task._replace(constraints=Constraints(task.constraints.prefix)) for task in tasks]
        found, lacking = search(free, options), defaultdict(list)
        for row, own in enumerate(task.constraints for task in tasks):
            if own.terms and not all(self.speller.has_terms(h.ids, own.terms) for h in found[row]):
                tasks[row] = tasks[row]._replace(limit=tasks[row].limit + own.term_tokens)
                more = next((n for n in MORE_LANES if n >= own.term_tokens), MORE_LANES[-1])
                lacking[min(options.width + more, DECODING_LIMITS["beam"])].append(row)
        for width, rows in lacking.items():
            size = max(1, len(tasks) * options.width // width)  # No more lanes than the batch had.
            for part in (rows[start : start + size] for start in range(0, len(rows), size)):
                again = search([tasks[row] for row in part], replace(options, beam=width))
                for row, hypotheses in zip(part, again, strict=True):
                    found[row] = hypotheses
        return [self._ranked(h, list(t.source), options) for h, t in zip(found, tasks, strict=True)]

    def _ranked(
        self, hypotheses: list[Hypothesis], source: list[int], options: Options
    ) -> list[Hypothesis]:
        if not options.mbr:
            return hypotheses
        subwords, device = self.model.subwords, str(self.networks[0].device)
        texts = subwords.target.decode([hypothesis.ids for hypothesis in hypotheses])
        metric = metric_named(options.mbr_metric, self.model.target_lang, texts, device=device)
        order = rank_by_agreement(texts, metric, subwords.source.decode([source])[0])
        return [hypotheses[index] for index in order]

    def _join(self, line: list[list[Hypothesis]]) -> list[Candidate]:
        """A line's n-th candidate is made of the n-th hypothesis of each of its pieces."""
        space = "" if is_unspaced(self.model.target_lang) else " "
        decode = self.model.subwords.target.decode
        return [
            Candidate(space.join(decode([p.ids for p in parts])), sum(p.score for p in parts))
            for parts in zip(*line, strict=False)
        ]


def _task(model: TranslationModel) -> tuple:
    config = model.network.config
    windows = model.context, model.overlap, config.running_text, config.target_context
    languages = model.source_lang, model.target_lang, model.pairs
    return *languages, model.subwords.fingerprint, windows if model.context else None


def _as_lines(lines: Sequence[str]) -> Sequence[str]:
    if isinstance(lines, str):
        raise TypeError(f"Expected a list of lines, but got the string {lines[:40]!r}.")
    # As from `file.readlines()`. No model has seen a line end.
    # Other lines stay the objects that they are, since they may carry annotations.
    return [line[:-1].removesuffix("\r") if line.endswith("\n") else line for line in lines]


def _in_step(
    sources: Sequence[Sequence[str]], targets: Sequence[Sequence[str]]
) -> tuple[list[Sequence[str]], list[Sequence[str]]]:
    ones, others = (list(map(_as_lines, side)) for side in (sources, targets))
    if list(map(len, ones)) != list(map(len, others)):
        raise UserError("Sources and targets differ in their number of lines. Align them.")
    return ones, others


def _copy(line: str) -> Candidate:
    return Candidate(line.replace("\r", " ").replace("\n", " ") if line.strip() else "", 0.0)


def _split(items: Sequence[T], sizes: Sequence[int]) -> list[list[T]]:
    remaining = iter(items)
    return [list(islice(remaining, size)) for size in sizes]
