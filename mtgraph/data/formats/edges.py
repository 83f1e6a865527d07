"""Files of edges: labelled links between any two stretches of a document's text, in JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtgraph.data.annotations import EDGES, Arc, annotate
from mtgraph.data.formats.records import json_values
from mtgraph.data.formats.rows import Row
from mtgraph.errors import UserError

_EXAMPLE = {
    "head": {"line": 1, "start": 0, "text": "Anna"},
    "dependent": {"line": 2, "start": 5, "text": "she"},
    "label": "coref",
}


class _Mention(NamedTuple):
    """One end of an edge. `stated_at` is the line of the edge in its own file."""

    line: int
    start: int
    text: str
    stated_at: int

    @property
    def span(self) -> tuple[int, int]:
        """Without outer spaces, which may be part of the next word's token."""
        stop = self.start + len(self.text.rstrip())
        return stop - len(self.text.strip()), stop


def with_edges(rows: Iterator[Row], source: object, path: Path) -> Iterator[Row]:
    """The rows of `source` with the edges in `path`, whose every end is checked against them."""
    mentions, arcs = defaultdict(list), defaultdict(list)
    for line, edge in json_values(path):
        head, dependent, label = _edge(edge, path, line)
        mentions[head.line].append(head)
        mentions[dependent.line].append(dependent)
        shift = head.line - dependent.line
        arcs[dependent.line].append(Arc(shift, *head.span, *dependent.span, label))
    number = 0
    for number, (line, texts, document) in enumerate(rows, 1):
        for mention in mentions.pop(number, ()):
            if texts and not texts[0].startswith(mention.text, mention.start):
                found = texts[0][mention.start : mention.start + len(mention.text)]
                raise UserError(
                    f"{path}, line {mention.stated_at}: {source}, line {line} has {found[:40]!r} "
                    f"at character {mention.start}, not {mention.text[:40]!r}. Count lines from 1 "
                    "and characters from 0, and write the edges again from this very text."
                )
        if texts:
            texts = (annotate(texts[0], EDGES, arcs.pop(number, ()), number), *texts[1:])
        yield line, texts, document
    if mentions:
        mention = mentions[min(mentions)][0]
        raise UserError(
            f"{path}, line {mention.stated_at}: {source} has no line {mention.line}, only 1 to "
            f"{number}. Write the edges again from this very text."
        )


def _edge(edge: Any, path: Path, line: int) -> tuple[_Mention, _Mention, str]:
    with suppress(KeyError, TypeError, AttributeError):
        ends = edge["head"], edge["dependent"]
        are_counts = all(_is_count(end[key]) for end in ends for key in ("line", "start"))
        if are_counts and all(end["text"].strip() for end in ends):
            head, dependent = (
                _Mention(int(end["line"]), int(end["start"]), end["text"], line) for end in ends
            )
            return head, dependent, edge["label"].strip()
    raise UserError(f"{path}, line {line}: write each edge like this: {json.dumps(_EXAMPLE)}")


def _is_count(value: Any) -> bool:
    # pandas writes 3.0 once a column has had a gap.
    return type(value) in (int, float) and 0 <= value < 2**31 and value % 1 == 0
