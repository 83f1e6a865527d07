"""CoNLL-U: sentences with their dependency trees, as a corpus or beside its text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby, islice, pairwise, takewhile
from pathlib import Path
from typing import Any

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_comment_line, parse_line

from mtgraph.data.annotations import (
    TREES,
    AnnotatedLine,
    Word,
    annotate,
    letter_places,
    letters_of,
    tree_arcs,
)
from mtgraph.data.formats.lines import read_lines
from mtgraph.data.formats.rows import DEFAULT_MARKER, Layout, Row
from mtgraph.errors import UserError

_REMEDY = "Mend the line, or parse the text again."


@dataclass
class _Sentence:
    """A block of CoNLL-U. `spelt` is its words, joined. `text` is its # text, or else the same."""

    line: int
    comments: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    spelt: str = ""
    words: list[Word] = field(default_factory=list)
    has_tree: bool = True  # A tagger gives no heads.


def conllu_rows(path: Path, layout: Layout) -> Iterator[Row]:
    if len(layout.langs) > 1:
        raise UserError(f"{path} holds one side only. Give a file for each language.")
    needs_trees, document, number = layout.roles[0] == "source", 0, 0
    for sentence in _sentences(path, needs_trees):
        comments = sentence.comments
        document += "newdoc" in comments or "newdoc id" in comments
        if not (sentence.words or "text" in comments or "sent_id" in comments):
            continue
        number += 1
        line = AnnotatedLine(sentence.text, number=number)
        if needs_trees and sentence.has_tree:
            if letters_of(sentence.spelt) != letters_of(sentence.text):
                raise UserError(
                    f"{path}, line {sentence.line}: the words do not spell the sentence's # text. "
                    f"{_difference(sentence.spelt, sentence.text)} Mend one of the two."
                )
            line = annotate(line, TREES, tree_arcs(sentence.words, sentence.text))
        line.sent_id = comments.get("sent_id")
        yield sentence.line, (line,), document or None


def has_trees(path: Path) -> bool:
    """Whether every word has a head. This look is much quicker than parsing."""
    rows = (re.split(r"\t| {2,}", line) for line in read_lines(path) if line[:1].isdecimal())
    return not any(row[0].isdecimal() and row[6:7] == ["_"] for row in rows)


def with_trees(rows: Iterator[Row], source: object, path: Path, layout: Layout) -> Iterator[Row]:
    """The rows of `source` with the trees in `path`. A line may have several, as parsers cut it."""
    sentences = (sentence for sentence in _sentences(path, True) if sentence.words)
    coming, marker = next(sentences, None), layout.marker or DEFAULT_MARKER
    remedy = "Parse this very text again, line by line, or remove the trees."
    for number, (line, texts, document) in enumerate(rows, 1):
        letters, done = letters_of(texts[0]) if texts else "", 0
        if letters == letters_of(marker) and not (coming and coming.spelt == marker):
            letters = ""
        words: list[Word] = []
        has_tree = True
        while done < len(letters):
            if coming is None:
                raise UserError(f"{path} ends, and {source}, line {line} has no tree. {remedy}")
            if not letters.startswith(own := letters_of(coming.spelt), done):
                rest = texts[0][letter_places(texts[0])[done] :]
                raise UserError(
                    f"{path}, line {coming.line} does not match {source}, line {line}. "
                    f"{_difference(coming.spelt, rest)} {remedy}"
                )
            before, has_tree = len(words), has_tree and coming.has_tree
            words += [
                Word(done + start, done + stop, before + head, label)
                for start, stop, head, label in coming.words
            ]
            done, coming = done + len(own), next(sentences, None)
        if texts and has_tree:
            texts = (annotate(texts[0], TREES, tree_arcs(words, texts[0]), number), *texts[1:])
        yield line, texts, document
    if coming:
        raise UserError(f"{path}, line {coming.line}: a tree after the end of {source}. {remedy}")


def _sentences(path: Path, needs_trees: bool) -> Iterator[_Sentence]:
    # The library reads the fields. The blocks are cut here, as it does not tell a fault's line.
    numbered = ((n, text.strip().lstrip("\ufeff")) for n, text in enumerate(read_lines(path), 1))
    for is_filled, block in groupby(numbered, lambda entry: bool(entry[1])):
        if is_filled:
            yield _sentence(list(block), path, needs_trees)


def _sentence(block: list[tuple[int, str]], path: Path, needs_trees: bool) -> _Sentence:
    sentence, entries = _Sentence(block[0][0]), []
    for line, text in block:
        if text.startswith("#"):
            sentence.comments.update(parse_comment_line(text))
        elif "." not in (entry := _entry(text, path, line))["id"]:  # An empty node has no text.
            entries.append(entry)
    _check_numbers(entries, path, needs_trees)
    sentence.has_tree = all(entry["head"] is not None or "-" in entry["id"] for entry in entries)

    spelt, start, remaining = [], 0, iter(entries)
    for token in remaining:
        first, last, form = token["id"][0], token["id"][-1], letters_of(token["form"])
        words = list(islice(remaining, last - first + 1)) if "-" in token["id"] else [token]
        forms = [letters_of(word["form"]) for word in words]
        if "".join(forms) == form:  # "do" and "n't" each have their part of "don't"
            spans = list(pairwise(accumulate(map(len, forms), initial=start)))
        else:  # "zu" and "dem" share "zum"
            spans = [(start, start + len(form))] * len(words)
        for span, word in zip(spans, words, strict=True):
            sentence.words.append(Word(*span, (word["head"] or word["id"][0]) - 1, word["deprel"]))
        spelt.append(token["form"] + " " * ((token["misc"] or {}).get("SpaceAfter") != "No"))
        start += len(form)
    sentence.spelt = "".join(spelt).rstrip()
    sentence.text = sentence.comments.get("text") or sentence.spelt
    return sentence


def _check_numbers(entries: list[dict[str, Any]], path: Path, needs_trees: bool) -> None:
    count, expected, covered = sum("-" not in entry["id"] for entry in entries), 1, 0
    for entry in entries:
        first, last, is_token = entry["id"][0], entry["id"][-1], "-" in entry["id"]
        if first != expected or last > count or (is_token and first <= covered):
            raise UserError(
                f"{path}, line {entry['line']}: expected word {expected}. Number the words from "
                "1, and put a blank line after each sentence."
            )
        expected, covered = expected + (not is_token), max(covered, last)
        if needs_trees and not is_token and (entry["head"] or 0) not in range(count + 1):
            raise UserError(
                f"{path}, line {entry['line']}: the head must be 0 or a word's number, up to "
                f"{count}. {_REMEDY}"
            )


def _entry(text: str, path: Path, line: int) -> dict[str, Any]:
    """A word's fields. Its id is (3,), or (3, "-", 4) for a multiword token, or (3, ".", 1)."""
    try:
        entry = parse_line(text, DEFAULT_FIELDS)
    except (ParseException, ValueError) as error:
        problem = str(error)[:200].rstrip(".")
        raise UserError(f"{path}, line {line}: not CoNLL-U ({problem}). {_REMEDY}") from None
    if len(entry) < len(DEFAULT_FIELDS) or entry["id"] is None:
        raise UserError(
            f"{path}, line {line}: expected a word's number and nine more fields, with tabs "
            f"between them. {_REMEDY}"
        )
    numbers = entry["id"] if isinstance(entry["id"], tuple) else (entry["id"],)
    return entry | {"id": numbers, "line": line}


def _difference(words: str, text: str) -> str:
    same = len(list(takewhile(bool, map(str.__eq__, letters_of(words), letters_of(text)))))

    def rest(side: str) -> str:
        place = [*letter_places(side), len(side)][same]
        return repr(side[max(side.rfind(" ", 0, place) + 1, place - 20) :][:40])

    return f"The words have {rest(words)} where the text has {rest(text)}."
