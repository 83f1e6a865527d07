"""Text in, text out: one translation for every line, whatever the line."""

import logging
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain, starmap
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph.config.model import DECODING_LIMITS
from mtgraph.data.annotations import Annotation
from mtgraph.data.formats.readers import Text, read_side
from mtgraph.data.recall import Match
from mtgraph.data.translation_memory import Ids, Memory, read_memory
from mtgraph.data.windows import Window
from mtgraph.decoding.engine import Engine, search_precision
from mtgraph.decoding.options import Options
from mtgraph.errors import UserError
from mtgraph.families import family_of
from mtgraph.model.directions import in_direction
from mtgraph.model.stored import TranslationModel
from mtgraph.translation import alignment
from mtgraph.translation.annotator import Annotator
from mtgraph.translation.characters import in_known_characters
from mtgraph.translation.constraints import ConstraintEncoder, each_prefix
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.literals import Alphabet
from mtgraph.translation.pieces import grouped
from mtgraph.translation.request import Candidate, LineWarning, Request, Translation, log_warnings

log = logging.getLogger(__name__)

# A GPU takes this many times the model's `batch_tokens`. With fewer it waits for Python.
GPU_BATCHES = 8


class Translator:
    """The text interface to one model, or to an ensemble of models that share their subwords.

    The keyword options are the fields of `Options`. Left out or None, they are the model's own.
    `prefix` is a text that translations start with, or a list of one for each line. `glossary` is
    a dict or a file of source terms, with the translations that must appear.
    `memory` is a translation memory's file, as in `with_memory`.
    With `repair=False` a line gets what the search found, even a loop or a lost placeholder.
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
        self.alphabet = Alphabet(model.subwords.source, model.subwords.target)
        self.annotator = Annotator.of((model, *others), self.alphabet.knows)
        families = (family_of(member.origin) for member in (model, *others))
        overflows = any(family and family.overflows_fp16 for family in families)
        self.precision = search_precision(precision, model.network.device, overflows)
        self.batch_tokens: int | None = None  # In place of what suits the model and the device.
        self.earlier: int | None = None  # The sentences that each reads, in place of its window.
        self._constraints_for = cache(partial(ConstraintEncoder, model.subwords.target))

    @property
    def constraints(self) -> ConstraintEncoder:
        return self._constraints_for(self.model.target_lang, self.model.subwords.framing.end)

    @property
    def engine(self) -> Engine:
        model = self.model
        reading = model.subwords.framing, model.context, model.overlap, self.earlier, self.memory
        return Engine(
            self.networks, *reading, vocabulary=self.constraints, precision=self.precision
        )

    @property
    def memory(self) -> Memory | None:
        return self.model.memories.get((self.model.source_lang, self.model.target_lang))

    def with_memory(self, memory: str | PathLike[str] | Memory) -> "Translator":
        """The same models, which read the best matches in a translation memory of any format."""
        if (chosen := self.for_languages()) is not self:
            return chosen.with_memory(memory)
        model, subwords = self.model, self.model.subwords
        if obstacle := self.memory_obstacle:
            raise UserError(f"{obstacle} Teach it with experiment=memory init_from=MODEL.")
        direction = model.source_lang, model.target_lang
        if not isinstance(memory, Memory):
            encoders = self.source_ids, subwords.target.encode
            memory = read_memory(
                Path(memory).expanduser(), direction, encoders, subwords.fingerprint
            )
        return self._remembering(memory)

    @property
    def memory_obstacle(self) -> str | None:
        config = self.model.network.config
        if self.annotator:
            return "This model's graph reads annotations, which a translation memory lacks."
        if config.encoder_layers and not (self.model.context and config.target_context):
            return "This model reads no earlier translations, so it cannot use a memory."
        return None

    def without_references(self, references: Iterable[Sequence[str]]) -> "Translator":
        """For a test set with these streams of references. None of them is ever retrieved."""
        if not self.memory:
            return self
        lines = [line.strip() for line in chain(*references)]
        return self._remembering(self.memory.without(self.model.subwords.target.encode(lines)))

    def _remembering(self, memory: Memory) -> "Translator":
        chosen, direction = copy(self), (self.model.source_lang, self.model.target_lang)
        chosen.model = replace(self.model, memories={direction: memory})
        return chosen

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
        found = self.translations(documents, line_numbers, **options)
        log_warnings(chain(*found))
        return [[line.candidates for line in document] for document in found]

    def translations(
        self,
        documents: Sequence[Sequence[str]],
        line_numbers: Sequence[int] | None = None,
        **options: Any,
    ) -> list[list[Translation]]:
        """As `candidates`, but each line comes with its warnings, and none is logged."""
        languages = options.pop("source_lang", None), options.pop("target_lang", None)
        if (chosen := self.for_languages(*languages)) is not self:
            return chosen.translations(documents, line_numbers, **options)
        if (memory := options.pop("memory", None)) is not None:
            return self.with_memory(memory).translations(documents, line_numbers, **options)
        prefix, given = options.pop("prefix", None), options.pop("glossary", None)
        repairs, glossary = options.pop("repair", True) is not False, given
        if not isinstance(given, Glossary | None):
            glossary = Glossary(given, self.model.source_lang, self.model.target_lang)
        lines = self.annotated([line for document in documents for line in _as_lines(document)])
        numbers, sizes = line_numbers or range(1, len(lines) + 1), list(map(len, documents))
        settings = self._settings(options)
        request = Request(
            self.model,
            self.engine,
            self.alphabet,
            self.constraints,
            self.annotator,
            settings,
            glossary,
            repairs,
        )
        found = request.translate(lines, numbers, each_prefix(prefix, lines), sizes)
        # Whoever made a Glossary may use it for other lines too.
        if glossary is not given and lines:
            for message in glossary.warnings(lines):
                found[0].warnings.append(LineWarning(numbers[0], "glossary", message))
        return grouped(found, sizes)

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
        lines = enumerate(zip(chain(*sources), chain(*targets), strict=True), 1)
        pairs = {number: pair for number, pair in lines if pair[0].strip()}
        documents = [self.source_ids([line for line in d if line.strip()]) for d in sources]
        target_ids = self.model.subwords.target.encode([text for _, text in pairs.values()])
        source, target = (
            [np.array(ids, dtype=np.int64) for ids in side]
            for side in (chain(*documents), target_ids)
        )
        for side, room, name in zip(
            (source, target), self.engine.room, ("source", "target"), strict=True
        ):
            for number, ids in zip(pairs, side, strict=True):
                if len(ids) > room:
                    raise UserError(
                        f"Line {number} cannot be scored: its {name} has {len(ids)} tokens, and "
                        f"the model has positions for {room}. Split the line on both sides."
                    )
        arcs = self.source_annotations([line for line, _ in pairs.values()])
        windows = self.windows(documents, source, target, arcs)
        of_ids = self.engine.score(windows, self.model.decoding.batch_tokens)
        of_spelling = starmap(self.alphabet.spelling_score, pairs.values())
        scores = map(sum, zip(of_ids, of_spelling, strict=True))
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
        by_line = alignment.paired_lines(
            lines, list(chain(*targets)), self.model, options, self.engine.room
        )
        arcs = [
            part
            for line, own in zip(lines, by_line, strict=True)
            if self.annotator and own
            for part in alignment.annotations(line, own)
        ]
        documents = [[s.ids for s, _ in chain(*own)] for own in grouped(by_line, sizes)]
        source, target = ([pair[side].ids for pair in chain(*by_line)] for side in (0, 1))
        windows = self.windows(documents, source, target, arcs or None)
        with self.engine.inference():
            tokens, framing = self.model.decoding.batch_tokens, self.model.subwords.framing
            weights = alignment.read(self.networks, windows, tokens, framing)
        of_lines = grouped(weights, list(map(len, by_line)))
        return grouped(list(map(alignment.links, by_line, of_lines)), sizes)

    def source_ids(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line as the model reads it, uncut."""
        plain = [in_known_characters(line, self.alphabet.knows) for line in lines]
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
        if self.model.subwords.is_prompted and self.model.sentence_tokens is None:
            own["sentence_tokens"] = own["max_source_tokens"]  # It has read whole paragraphs.
        usual = own["batch_tokens"] * (GPU_BATCHES if self.networks[0].device.type == "cuda" else 1)
        own["batch_tokens"] = self.batch_tokens or min(usual, DECODING_LIMITS["batch_tokens"])
        return Options(**own | {key: value for key, value in options.items() if value is not None})

    def windows(
        self,
        documents: Sequence[Sequence[Ids]],
        source: Sequence[Ids],
        target: Sequence[Ids],
        arcs: list[Annotation] | None,
    ) -> list[Window]:
        """What the model reads. source, target, arcs: of each sentence, through all documents."""
        engine, windows = self.engine, []
        for read, own, _ in engine.readings(documents, list(map(len, target))):
            every = [*read, *(Match(0, False, n) for n in own)]
            pairs = [
                engine.remembered(m) if m.is_remembered else (source[m.number], target[m.number])
                for m in every
            ]
            ones, others = ([np.asarray(pair[side], np.int64) for pair in pairs] for side in (0, 1))
            annotations = arcs and [arcs[m.number] for m in every]
            windows.append(Window(ones, others, len(read), annotations=annotations))
        return windows


def _task(model: TranslationModel) -> tuple:
    config = model.network.config
    reading = config.running_text, config.target_context, model.network.slides
    windows = model.context, model.overlap, *reading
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
