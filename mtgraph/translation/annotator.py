"""The annotations of source lines at translation time: given, parsed, or refused as missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtgraph.data.annotations import EDGES, TREES, Annotation, kinds_of
from mtgraph.data.formats.readers import annotation_kind, annotations_beside
from mtgraph.data.parser import parse
from mtgraph.errors import UserError
from mtgraph.model.stored import TranslationModel
from mtgraph.tokenizers.protocol import Tokenizer
from mtgraph.translation.characters import token_offsets

_REMEDIES = {
    TREES: "Give the source as CoNLL-U with heads, or add --annotations FILE.conllu, or parse it "
    "with --parser en_core_web_sm (in Python: translator.read, or load with parser=).",
    EDGES: "Add --annotations FILE.edges (in Python: translator.read).",
}


@dataclass
class Annotator:
    """What gives each source line the `kinds` of annotation that a model was trained with."""

    kinds: frozenset[str]
    parser: str | None
    lang: str
    tokenizer: Tokenizer
    knows: Callable[[str], bool]

    @staticmethod
    def of(models: Sequence[TranslationModel], knows: Callable[[str], bool]) -> "Annotator | None":
        """None if no graph reads annotations."""
        readers = [model for model in models if model.network.topology.reads_annotations]
        needs = {(frozenset(model.annotations or [TREES]), model.parser) for model in readers}
        if len(needs) > 1:
            raise UserError(
                "The models of an ensemble need the same kinds of annotation, and the same "
                "dataset.parser. Train them on the same settings."
            )
        source = models[0].source_lang, models[0].subwords.source
        return Annotator(*needs.pop(), *source, knows) if needs else None

    def files(self, source: Path, given: Sequence[Path]) -> list[Path]:
        """The files that were given, and of the other kinds those that lie beside `source`."""
        lacking = self.kinds - set(map(annotation_kind, given))
        beside = annotations_beside(source, self.lang)
        return [*given, *(path for path in beside if annotation_kind(path) in lacking)]

    def check(self, kinds: frozenset[str] = frozenset(), where: str = "") -> None:
        """Refuse a source that has only these kinds, unless the parser adds the rest."""
        if lacking := self.kinds - kinds - ({TREES} if self.parser else set()):
            kind = TREES if TREES in lacking else EDGES
            raise UserError(
                f"This model's graph reads {kind}, and the source has none{where}. "
                f"{_REMEDIES[kind]} See docs/annotations.md."
            )

    def complete(self, lines: Sequence[str]) -> list[str]:
        for line in filter(str.strip, lines):
            number = getattr(line, "number", 0)
            self.check(kinds_of(line), f" in sentence {number}" if number else "")
        is_parsed = self.parser and TREES in self.kinds
        return parse(lines, str(self.parser), self.lang) if is_parsed else list(lines)

    def place(self, line: str, texts: Sequence[str], sentences: Sequence[list[int]]) -> Annotation:
        """The line's arcs over the ids of `sentences`, which encode its parts `texts`."""
        offsets, start = [], 0
        for text, ids in zip(texts, sentences, strict=True):
            start = line.index(text, start)
            offsets.append(start + token_offsets(text, ids, self.tokenizer, self.knows))
            start += len(text)
        return Annotation.of(line, np.concatenate(offsets))
