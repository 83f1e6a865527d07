"""What a request to /translate may say, and what it is answered. Nothing here knows of HTTP."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from mtgraph.errors import UserError, suggest
from mtgraph.formatted import document
from mtgraph.formatted.document import Document, Translated
from mtgraph.model.directions import offered_directions
from mtgraph.tokenizers.tagging import english_name
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.pieces import grouped
from mtgraph.translation.translator import Translator


class Request(NamedTuple):
    """source, target: None leaves it to the model."""

    q: str | list[str]
    format: str
    source: str | None
    target: str | None
    glossary: dict | None
    details: bool

    @staticmethod
    def of(fields: Mapping[str, Any]) -> "Request":
        def field(name: str, kind: Any, what: str) -> Any:
            if not isinstance(value := fields.get(name), kind | None):
                raise UserError(f"{name} must be {what}.")
            return value

        q = field("q", str | list, "a text or a list of texts")
        if q is None or not all(isinstance(text, str) for text in q):
            raise UserError("Give the text, or a list of texts, as q.")
        formats, format = ["text", *document.READERS], field("format", str, "a name") or "text"
        if format not in formats:
            raise UserError(f"There is no format {format[:20]}. {suggest(format[:20], formats)}")
        source, target = (field(name, str, "a language's code") for name in ("source", "target"))
        # As a string it would name a file of ours.
        glossary = field("glossary", dict, 'a JSON object, such as {"term": "translation"}')
        try:
            json.dumps([q, source, target, glossary], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise UserError("The request has half of a surrogate pair. Send Unicode.") from None
        return Request(
            q,
            "lines" if format == "text" else format,
            None if source == "auto" else source or None,
            target or None,
            glossary or None,
            bool(field("details", bool, "true or false")),
        )

    @property
    def texts(self) -> list[str]:
        return [self.q] if isinstance(self.q, str) else self.q


class Task(NamedTuple):
    """A request that has been read, so that only the model's work is left."""

    request: Request
    translator: Translator
    documents: list[Document]
    glossary: Glossary | None

    @staticmethod
    def of(request: Request, translator: Translator) -> "Task":
        translator = translator.for_languages(request.source, request.target)
        source, target = translator.model.source_lang, translator.model.target_lang
        documents = [document.read(text, request.format, source, "q") for text in request.texts]
        glossary = Glossary(request.glossary, source, target) if request.glossary else None
        return Task(request, translator, documents, glossary)

    @property
    def key(self) -> tuple[str, ...]:
        model = self.translator.model
        return model.source_lang, model.target_lang, json.dumps(self.request.glossary)


def languages(translator: Translator) -> list[dict[str, Any]]:
    directions = offered_directions(translator.model)
    targets: dict[str, list[str]] = {code: [] for code in chain(*directions)}
    for source, target in directions:
        targets[source].append(target)
    return [{"code": c, "name": english_name(c), "targets": own} for c, own in targets.items()]


def answers(in_context: bool, tasks: Sequence[Task]) -> list[dict]:
    """For tasks with the same key."""
    documents = [own for task in tasks for own in task.documents]
    found = document.translate(tasks[0].translator, documents, in_context, tasks[0].glossary)
    return list(map(_answer, tasks, grouped(found, [len(task.documents) for task in tasks])))


def _answer(task: Task, translated: list[Translated]) -> dict:
    """Each field is a list if q was one."""
    request, pairs = task.request, list(zip(task.documents, translated, strict=True))
    lang = task.translator.model.source_lang
    fields: dict[str, list] = {"translatedText": [found.text for _, found in pairs]}
    if request.source is None:  # Nothing is detected: it is the language that the model reads.
        fields["detectedLanguage"] = [{"language": lang, "confidence": 0} for _ in pairs]
    warnings, lines = [own.warnings for own in translated], [x for d, _ in pairs for x in d.lines]
    if task.glossary and lines:
        warnings[0] += task.glossary.warnings(lines)
    if any(warnings):
        fields["warnings"] = warnings
    if request.details:
        fields["sentences"] = [_sentences(*pair) for pair in pairs]
    return {name: own[0] if isinstance(request.q, str) else own for name, own in fields.items()}


def _sentences(source: Document, found: Translated) -> list[dict]:
    return [
        {
            "source": text,
            "translation": line.candidates[0].text,
            "earlier": line.earlier,
            "retrieved": [pair._asdict() for pair in line.retrieved],
        }
        for text, line in zip(source.lines, found.lines, strict=True)
    ]
