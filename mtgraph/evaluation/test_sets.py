"""A test set from the user's files, translated with its own context, none, or a wrong one."""

from collections import defaultdict
from itertools import chain, pairwise
from pathlib import Path

from mtgraph.data.formats.readers import is_plain_text, read_side
from mtgraph.decoding.translator import Translator
from mtgraph.errors import UserError


def read_test_set(
    source: Path, reference: Path, source_lang: str, target_lang: str, blank_separated: bool
) -> tuple[list[str], list[str], list[int] | None]:
    """The source lines, the references, and where documents start if the files say so."""
    if source.resolve() == reference.resolve() and is_plain_text(source):
        raise UserError(
            f"{source} is both source and reference, and is read as plain text. Name two files, "
            "or end a table's name with .tsv or .csv."
        )
    sources = read_side(source, source_lang, "source")
    references = read_side(reference, target_lang, "target")
    if len(sources.lines) != len(references.lines):
        raise UserError(
            f"{source} has {len(sources.lines)} lines, but {reference} has "
            f"{len(references.lines)}. Give one reference for each source line."
        )
    if not sources.lines:
        raise UserError(f"{source} is empty. Name a file with one sentence a line.")
    starts = sources.document_starts or references.document_starts
    if references.document_starts not in (None, starts):
        raise UserError(f"{source} and {reference} hold different documents. Name a matching pair.")
    if starts is None and blank_separated:
        starts = [0]
        for index, (line, following) in enumerate(pairwise(sources.lines)):
            if not line.strip() and references.lines[index].strip():
                raise UserError(
                    f"{source}, line {index + 1}: a document ends here, but not in {reference}. "
                    "Put the blank lines at the same places in both."
                )
            if not line.strip() and following.strip():
                starts.append(index + 1)
    return sources.lines, references.lines, starts


def translate_in_context(
    translator: Translator,
    lines: list[str],
    document_starts: list[int] | None,
    context: str,
) -> list[str]:
    """`context` is "own", "none" or "other"."""
    if document_starts is None or context == "none":
        return translator.translate(lines)
    documents = [list(range(*span)) for span in pairwise([*document_starts, len(lines)])]
    if context == "other":
        documents = _dealt(documents)
    texts = translator.translate_documents([[lines[i] for i in d] for d in documents])
    by_line = dict(zip(chain(*documents), chain(*texts), strict=True))
    return [by_line[index] for index in range(len(lines))]


def _dealt(documents: list[list[int]]) -> list[list[int]]:
    """New documents, none of which has two sentences of one old document."""
    if len(documents) < 2:
        raise UserError("--context other needs two or more documents. Give a larger test set.")
    dealt = defaultdict(list)
    for document in documents:
        for place, line in enumerate(document):
            dealt[place].append(line)
    return list(dealt.values())
