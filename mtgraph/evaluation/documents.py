"""Where a text's documents start, and its translation with its own context, none or a wrong one."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mtgraph.data.windows import NO_LIMIT
from mtgraph.errors import UserError
from mtgraph.evaluation.run_sets import find_test_source, own_documents, run_of
from mtgraph.evaluation.test_sets import TestSet

if TYPE_CHECKING:
    from mtgraph.translation.translator import Candidate, Translator

log = logging.getLogger(__name__)
# What a text without markup is read as, from the fewest documents to the most eager:
# single lines; documents if blank lines part it; documents even if that makes just one.
# ONE makes one document of any text.
LINES, IF_PARTED, ALWAYS, ONE = "lines", "if parted", "always", "one"
UNMARKED = (
    "Context is not in use: the input marks no documents, so each line is translated alone. If it "
    "is a single document, add --one-document."
)


def document_starts(
    lines: Callable[[], Iterable[str]],
    count: int,
    marked: list[int] | None,
    rule: str,
    source: Path,
    models: Sequence[Path],
    blanks: Iterator[bool] | None = None,
) -> list[int] | None:
    """By the file's own marks, or by the run that it is the test.src of, or by its blank lines.

    lines: reads its `count` lines anew. blanks: which of them are borders.
    """
    if rule == ONE or marked:
        return [0] if rule == ONE else marked
    beside = source.resolve().parent
    for run, results, direction in find_test_source(lines, count, [beside, *map(run_of, models)]):
        starts = own_documents(run, results, direction, may_read_corpus=rule != LINES)
        if starts or run == beside:
            return starts
    starts, is_open = [], False
    for number, is_blank in enumerate(blanks or (not line.strip() for line in lines())):
        starts += [number] * (not is_blank and not is_open)
        is_open = not is_blank
    return [0, *starts[1:]] if rule == ALWAYS or (rule == IF_PARTED and starts[1:]) else None


def mark_documents(test: TestSet, rule: str, source: Path, models: Sequence[Path]) -> None:
    """A blank line ends a document only if the references have it too."""

    def blanks() -> Iterator[bool]:
        for number, row in enumerate(zip(test.sources, *test.references, strict=True), 1):
            is_blank = not "".join(row).strip()
            if rule == ALWAYS and not row[0].strip() and not is_blank:
                raise UserError(
                    f"{source}, line {number}: a document ends here, but not in the reference. "
                    "Put the blank lines at the same places in both."
                )
            yield is_blank

    test.document_starts = document_starts(
        lambda: test.sources,
        len(test.sources),
        test.document_starts,
        rule,
        source,
        models,
        blanks(),
    )


def say_context(tokens: int, context: str | None, documents: object, who: str = "") -> None:
    """tokens: of the model's window. documents: how many there are, or what they are.

    context: as the user asked, or None if they did not ask.
    """
    if not tokens:
        if context not in (None, "none"):
            log.warning("Context is not in use: this model was trained with dataset.context=0.")
    elif context == "none":
        log.info("Context is not in use, as you asked.")
    elif not documents:
        if context or tokens < NO_LIMIT:  # A language model was not trained to expect any.
            log.warning(who + UNMARKED)
    else:
        if isinstance(documents, int):
            documents = f"{documents:,} document{'s' * (documents > 1)}"
        mixed = ", mixed so that it is wrong" * (context == "other")
        reach = (
            f"up to {tokens} source tokens" if tokens < NO_LIMIT else "all that the model can read"
        )
        last = f"the last {context} sentence(s), " * str(context).isdecimal()
        log.info(f"{who}Context is in use: {last}{reach}, from {documents}{mixed}.")


class Document(NamedTuple):
    """Indices of lines that the model reads together. The first `borrowed` are only context."""

    lines: list[int]
    borrowed: int = 0


def documents_in_context(
    lines: Sequence[str], document_starts: list[int] | None, context: str
) -> list[Document]:
    """`context` is "own", "none", "other" or a number. Each line comes once as more than that."""
    if document_starts is None or context == "none":
        return [Document([index]) for index in range(len(lines))]
    documents = [list(range(*span)) for span in pairwise([*document_starts, len(lines)])]
    if context != "other":
        return [Document(document) for document in documents]
    blank = [Document([index]) for index, line in enumerate(lines) if not line.strip()]
    sentences = ([index for index in document if lines[index].strip()] for document in documents)
    return blank + _mixed(list(filter(None, sentences)))


def in_context(translator: "Translator", context: str) -> "Translator":
    """For a number, a translator whose sentences each read that many earlier ones."""
    if context.isdecimal():
        translator = copy(translator)
        translator.earlier = int(context)
    return translator


def translate_in_context(
    translator: "Translator",
    lines: list[str],
    document_starts: list[int] | None,
    context: str,
) -> list[str]:
    documents = documents_in_context(lines, document_starts, context)
    texts = [[lines[index] for index in document.lines] for document in documents]
    numbers = [index + 1 for document in documents for index in document.lines]
    found = in_context(translator, context).candidates(texts, numbers)
    by_line: dict[int, list[Candidate]] = {}
    for (indices, borrowed), candidates in zip(documents, found, strict=True):
        by_line.update(zip(indices[borrowed:], candidates[borrowed:], strict=True))
    return [by_line[index][0].text for index in range(len(lines))]


def _mixed(documents: list[list[int]]) -> list[Document]:
    """New documents: all the first sentences, all the second ones, and so on.

    So each sentence comes after some of other documents, and beside none of its own.
    """
    if len(documents) < 2:
        raise UserError("--context other needs two or more documents. Give a larger test set.")
    by_place = defaultdict(list)
    for number, document in enumerate(documents):
        for place in range(len(document)):
            by_place[place].append(number)
    mixed = []
    for place, numbers in by_place.items():
        lines = [documents[number][place] for number in numbers]
        # Nothing comes before the first of them, so it is read again after a stranger.
        strangers = documents[numbers[0] - 1]
        mixed.append(Document([strangers[place % len(strangers)], lines[0]], borrowed=1))
        if len(lines) > 1:
            mixed.append(Document(lines, borrowed=1))
    return mixed
