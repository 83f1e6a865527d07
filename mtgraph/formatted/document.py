"""From a text in some format to its translation in the same format."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from mtgraph.data.languages import is_unspaced
from mtgraph.errors import UserError
from mtgraph.formatted import html, markdown, prose, subtitles
from mtgraph.formatted.projection import project
from mtgraph.formatted.sentences import Sentence, split
from mtgraph.formatted.tokens import Token, joined
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.pieces import grouped
from mtgraph.translation.request import Translation, summarize

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

READERS: dict[str, Callable[[str], Iterable[Token]]] = {
    "markdown": markdown.read,
    "html": html.read,
    "srt": partial(subtitles.read, name="srt"),
    "vtt": partial(subtitles.read, name="vtt"),
    "prose": prose.read,
}


class Document(NamedTuple):
    """lines: what the model reads. numbers: the line of the text on which each starts.

    sentences: the markup of each. between: what is copied before, between and after them. Plain
    lines have neither.
    """

    lines: list[str]
    numbers: Sequence[int]
    sentences: Sequence[Sentence] = ()
    between: Sequence[str] = ()


class Translated(NamedTuple):
    """lines: the translation of each of the document's."""

    text: str
    lines: list[Translation]

    @property
    def warnings(self) -> list[str]:
        return summarize({warning for line in self.lines for warning in line.warnings})


def read(text: str, format: str, lang: str, name: object) -> Document:
    """format: of the READERS, or "lines". name: what a message calls the text."""
    if format == "lines":
        lines = re.split("\r?\n", text)
        return Document(lines, range(1, len(lines) + 1))
    try:
        tokens = READERS[format](text.removeprefix("\ufeff"))
        sentences, between = split(tokens, not is_unspaced(lang))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    numbers, number = [], 1
    for before, sentence in zip(between, sentences, strict=False):
        numbers.append(number := number + before.count("\n"))
        number += joined(sentence.tokens).count("\n")
    return Document([sentence.text for sentence in sentences], numbers, sentences, between)


def translate(
    translator: "Translator",
    documents: Sequence[Document],
    in_context: bool = True,
    glossary: Glossary | None = None,
    **options: Any,
) -> list[Translated]:
    """All share their batches. options: those of `Translator.translate`."""
    lines = [document.lines for document in documents]
    numbers = [number for document in documents for number in document.numbers]
    given = lines if in_context else [[line] for line in chain(*lines)]
    every = list(chain(*translator.translations(given, numbers, glossary=glossary, **options)))
    found = grouped(every, list(map(len, lines)))
    texts = [[line.candidates[0].text for line in own] for own in found]
    pairs = (zip(d.sentences, own, strict=False) for d, own in zip(documents, texts, strict=True))
    written, model = project(translator, list(chain(*pairs)), glossary), translator.model
    # Only one of the languages may put a space between sentences.
    old, new = (" " * (not is_unspaced(lang)) for lang in (model.source_lang, model.target_lang))

    def spaced(gap: str, sentence: Sentence) -> str:
        if old or sentence.joint is None:
            return new if gap == old else gap
        return gap[: sentence.joint] + new + gap[sentence.joint :]

    def text_of(document: Document, plain: list[str]) -> str:
        if not document.sentences:
            return "".join(document.between) or "\n".join(plain)
        first, *inner, last = document.between
        after = [*map(spaced, inner, document.sentences[1:]), last]
        return first + "".join(next(written) + gap for gap in after)

    return list(map(Translated, map(text_of, documents, texts), found))
