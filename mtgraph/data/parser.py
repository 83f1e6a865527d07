"""Dependency trees for plain text, from a spaCy pipeline."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from mtgraph.data.annotations import (
    TREES,
    AnnotatedLine,
    Word,
    annotate,
    kinds_of,
    letters_of,
    tree_arcs,
)
from mtgraph.errors import UserError, require
from mtgraph.tokenizers.tagging import is_same_language

MAX_CHARACTERS = 50_000  # in a line. spaCy takes about 1 GB for each 100,000


def parser_version(name: str) -> str:
    """Refuses all but a package that is installed and declares itself a spaCy pipeline.

    A stored model names its parser, and `spacy.load` would import any package, or load any folder.
    """
    installed = {entry.name: entry for entry in entry_points(group="spacy_models")}
    if not isinstance(name, str) or name not in installed:
        raise UserError(
            f"The spaCy pipeline {name!r} is not installed (installed: "
            f"{', '.join(sorted(installed)) or 'none'}). Run pip install 'mtgraph[spacy]', and "
            "then python -m spacy download with its name, such as en_core_web_sm."
        )
    return getattr(installed[name].dist, "version", "")


@cache
def load_parser(name: str, lang: str) -> Any:
    parser_version(name)
    pipeline = require("spacy", "spacy").load(name, exclude=["ner", "lemmatizer"])
    if not any("token.dep" in pipeline.get_pipe_meta(n).assigns for n in pipeline.pipe_names):
        raise UserError(f"The spaCy pipeline {name} has no parser. Choose a core or dep pipeline.")
    if pipeline.lang != "xx" and not is_same_language(pipeline.lang, lang):
        raise UserError(
            f"{name} parses {pipeline.lang}, and the source is {lang}. Choose a parser for {lang}."
        )
    return pipeline


def parse(lines: Sequence[str], name: str, lang: str) -> list[str]:
    """The lines, with one tree added to each that has none."""
    lacking = [n for n, line in enumerate(lines) if line.strip() and TREES not in kinds_of(line)]
    parsed = list(lines)
    if lacking:
        pipeline = load_parser(name, lang)
        documents = (_as_one_sentence(lines[index], pipeline) for index in lacking)
        for index, document in zip(lacking, pipeline.pipe(documents, batch_size=64), strict=True):
            parsed[index] = _with_tree(lines[index], document)
    return parsed


def _as_one_sentence(line: str, pipeline: Any) -> Any:
    if len(line) > MAX_CHARACTERS:
        raise UserError(
            f"The line that begins {line[:40]!r} has {len(line):,} characters, and the parser "
            f"takes {MAX_CHARACTERS:,}. Put one sentence on a line."
        )
    document = pipeline.make_doc(" ".join(line.split()))  # It would parse a second space as a word.
    starts = document.to_array(["SENT_START"]).reshape(-1, 1).astype("int64")
    starts[0], starts[1:] = 1, -1
    return document.from_array(["SENT_START"], starts.astype("uint64"))


def _with_tree(line: str, document: Any) -> AnnotatedLine:
    words, start = [], 0
    for token in document:
        stop = start + len(letters_of(token.text))
        words.append(Word(start, stop, token.head.i, token.dep_))
        start = stop
    return annotate(line, TREES, tree_arcs(words, line))
