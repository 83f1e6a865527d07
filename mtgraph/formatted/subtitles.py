"""SRT and WebVTT as tokens. Only the cues' text is read, and a sentence may run through several."""

import html
import re
from collections.abc import Iterator
from itertools import dropwhile
from operator import not_
from typing import Any, NamedTuple

from mtgraph.errors import UserError, require
from mtgraph.formatted.tokens import Kind, Token, joined, words, writer
from mtgraph.translation.pieces import CLOSERS, SENTENCE_ENDS, WIDE_SENTENCE_ENDS

SILENCE = 3  # No sentence goes on after this many seconds.
MARKUP = re.compile(
    r"(?P<object></?v\b[^<>]*>|\{\\[^{}]*\}|(?:^[ \t]*|(?<=[>}]))[-–—](?!-)|[♪♫])"
    r"|(?P<wrap><\d[\d:.]*>)"
    r"|(?P<open><[A-Za-z][^<>]*>)|(?P<close></[A-Za-z][^<>]*>)"
)
LAST_WORD = re.compile(rf"([{SENTENCE_ENDS}{WIDE_SENTENCE_ENDS}][{re.escape(CLOSERS)}]*|[\])])$")
# SRT has no escapes, so what would be markup gets a character that looks like it.
LOOKALIKES = {"<": "‹", "{": "(", "-->": "→"}
WRITERS = {
    "srt": writer(
        lambda s: re.sub(r"<(?=[A-Za-z/!]|$)|\{(?=\\)|-->", lambda m: LOOKALIKES[m[0]], s)
    ),
    "vtt": writer(lambda s: html.escape(s, False)),
}


class Line(NamedTuple):
    """Of a cue. number: in the file, from 0. head, tail: the markup at its edges, which stays."""

    number: int
    cue: Any
    head: str
    tokens: list[Token]
    tail: str


def read(source: str, name: str) -> Iterator[Token]:
    rows = re.split(r"(\r\n|\r|\n)", source)  # Lines, with their ends between them.
    done, before, voice = 0, None, list[str]()
    for line in _lines(rows[::2], name):
        raw = (before.tail if before else "") + "".join(rows[done : 2 * line.number]) + line.head
        speakers, voice = voice, re.findall("<v[^>]*>", line.head) or voice
        yield Token(_border(before, line, raw) if before and speakers == voice else "kept", raw)
        yield from line.tokens
        done, before = 2 * line.number + 1, line
    yield Token("kept", (before.tail if before else "") + "".join(rows[done:]))


def _border(before: Line, line: Line, raw: str) -> Kind:
    last, first = before.tokens[-1].text, joined(line.tokens).lstrip()[:1]
    if re.search("[-–—♪♫]", re.sub("<[^>]*>", "", before.tail + line.head)) or first in "[(":
        return "kept"
    if before.cue is line.cue:
        return "cue" if raw.strip() else "wrap"
    is_late = line.cue.start_in_seconds - before.cue.end_in_seconds > SILENCE
    return "kept" if is_late or (LAST_WORD.search(last) and not first.islower()) else "cue"


def _lines(rows: list[str], name: str) -> Iterator[Line]:
    """The library reads the cues, but does not say where they are, and skips a damaged one."""
    webvtt = require("webvtt", "formats")
    filled = [(n, row) for n, row in enumerate(rows) if row.strip()]
    bare = dropwhile(not_, (row.strip() for n, row in enumerate(rows) if not _is_padding(rows, n)))
    try:
        cues = webvtt.from_buffer(bare, format=name).captions if filled else []
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        opening = "WEBVTT" if name == "vtt" else "a cue's number and times"
        raise UserError(f"not valid {name.upper()} ({error}). It starts with {opening}.") from None
    waiting, at = [cue for cue in reversed(cues) if cue.lines], 0
    while at < len(filled):
        (number, row), at = filled[at], at + 1
        if "-->" not in row:
            continue
        own = filled[at : at + len(waiting[-1].lines)] if waiting else []
        if own and [text.strip() for _, text in own] == waiting[-1].lines:
            yield from _framed(own, waiting.pop(), name)
            at += len(own)
        elif "".join(rows[number + 1 : number + 2]).strip():
            raise UserError(
                f"the cue on line {number + 1} cannot be read. Check its number and times."
            )


def _is_padding(rows: list[str], n: int) -> bool:
    """A line of spaces before a cue's text, as YouTube writes it."""
    follows_times = n > 0 and rows[n].isspace() and "-->" in rows[n - 1]
    return follows_times and "-->" not in "".join(rows[n + 1 : n + 3])


def _framed(rows: list[tuple[int, str]], cue: Any, name: str) -> Iterator[Line]:
    """Tags around whole lines stay where they are, unless the cue also has one among its words."""
    lines = [(number, list(_tokens(row, name))) for number, row in rows]
    inner = (t for _, tokens in lines for t in tokens[_between(tokens, ("text",))])
    has_spans = any(token.kind in ("open", "close") for token in inner)
    for number, tokens in lines:
        own = _between(tokens, ("text", "open", "close") if has_spans else ("text",))
        if tokens[own]:
            head, tail = joined(tokens[: own.start]), joined(tokens[own.stop :])
            yield Line(number, cue, head, tokens[own], tail)


def _between(tokens: list[Token], kinds: tuple[str, ...]) -> slice:
    """From the first token of these kinds to the last."""
    places = [n for n, token in enumerate(tokens) if token.kind in kinds]
    return slice(places[0], places[-1] + 1) if places else slice(0, 0)


def _tokens(row: str, name: str) -> Iterator[Token]:
    done, unescape = 0, html.unescape if name == "vtt" else str
    for match in MARKUP.finditer(row):
        yield from words(row[done : match.start()], WRITERS[name], unescape)
        yield Token(match.lastgroup, match[0])  # type: ignore[arg-type]
        done = match.end()
    yield from words(row[done:], WRITERS[name], unescape)
