"""Markdown as tokens. pulldown-cmark tells where each part is, so the rest keeps its bytes."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any

from mtgraph.errors import require
from mtgraph.formatted import html
from mtgraph.formatted.tokens import GAPS, Kind, Token, runs, words
from mtgraph.translation.characters import is_in_word
from mtgraph.translation.literals import PLACEHOLDER

EXTENSIONS = "TABLES FOOTNOTES STRIKETHROUGH TASKLISTS GFM MATH HEADING_ATTRIBUTES".split()  # noqa: SIM905
# The library would find it anywhere, and so take the text between two rules for it.
FRONT_MATTER = re.compile(r"(?s)(---|\+\+\+)[ \t\r]*\n(?![ \t\r]*\n).*?\n(\1|\.{3})[ \t\r]*(\n|\Z)")
OPENINGS = {"Emphasis": ".", "Strong": "..", "Strikethrough": "~~?", "Link": "."}
# Each of these is one token, whatever it holds.
WHOLE: dict[str, Kind] = {
    **dict.fromkeys(["Code", "InlineMath", "Autolink", "Email"], "code"),
    **dict.fromkeys(["Image", "FootnoteReference"], "object"),
    **dict.fromkeys(["CodeBlock", "DisplayMath", "Rule", "TaskListMarker"], "kept"),
    "SoftBreak": "wrap",
    "HardBreak": "break",
}
SPECIAL = re.compile(
    r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|(?<!\S)#|\{(?=[{%#.]|[^{}]*\}$)|:(?=//)|(?<=www)\."
)
BLOCK_OPENING = re.compile(r"^\d{1,9}(?=[.)](?: |$))|^(?=>|[-+=:](?:[-+=: ]|$))")
EDGE = Token("kept", "")


def read(source: str) -> Iterator[Token]:
    front = match[0] if (match := FRONT_MATTER.match(source)) else ""
    yield Token("kept", front)
    yield from html.with_code_joined(_tokens(source[len(front) :].encode()))


def _tokens(source: bytes) -> Iterator[Token]:
    done, opened, is_inline = 0, [], False
    for name, details, start, stop in _events(source):
        if name == "Block":
            is_inline = False
            yield EDGE
            continue
        start = done if name == "End" else start
        gap, raw = source[done:start].decode(), source[start:stop].decode()
        is_escaped = name in ("Text", "Plain") and gap.endswith("\\")
        if gap := gap[:-1] if is_escaped else gap:  # A list's bullet, or a quotation's mark.
            yield Token("wrap" if is_inline else "kept", gap)
        done, is_inline = stop, name != "HtmlBlock" and WHOLE.get(name) != "kept"
        if name == "Plain":
            yield from [Token("text", "\\" + raw[0], raw[0], write)] * is_escaped
            yield from _plain(raw[is_escaped:])
        elif name == "Text":
            yield Token("text", "\\" * is_escaped + raw, re.sub("[\r\n]", " ", details), write)
        elif name in OPENINGS:
            opening = re.findall(f"^{OPENINGS[name]}", raw)[0]
            # [text] names its address by its text, which is about to change.
            is_bare = name == "Link" and details["link_type"] in ("Shortcut", "Collapsed")
            opened.append(raw.removesuffix("[]") * is_bare)
            done = start + len(opening)
            yield Token("open", opening, "a" * (name == "Link"))
        elif name == "End":
            if label := opened.pop():
                raw, done = "]" + label, done + 2 * source.startswith(b"[]", done)
            yield Token("close", raw, "a" * (details == "Link"))
        elif name in WHOLE:
            yield Token(WHOLE[name], raw)
        else:
            yield from html.tags_and_words(raw)
    yield Token("kept", source[done:].decode())


def _events(source: bytes) -> list[tuple[str, Any, int, int]]:
    """Name, details and bytes of each. "Plain" is text that reads as it is written."""
    pyromark = require("pyromark", "formats")
    options = reduce(or_, (pyromark.Options[f"ENABLE_{name}"] for name in EXTENSIONS))
    found: list[tuple[str, Any, int, int]] = []
    hidden = 0  # The depth inside what is taken whole.
    for event, place in pyromark.events_with_range(source.decode(), options=options):
        (name, details), start, stop = _named(event), place["start"], place["end"]
        if hidden:
            hidden += (name == "Start") - (name == "End")
            continue
        if name == "Start":
            name, details = _named(details)
            if name == "Link" and details["link_type"] in ("Autolink", "Email"):
                name = "Autolink"
            hidden = int(name in (*WHOLE, "HtmlBlock"))
            name = name if hidden or name in OPENINGS else "Block"
        elif name == "End" and _named(details)[0] not in OPENINGS:
            name = "Block"
        elif name == "InlineMath" and source[stop : stop + 1].isdigit():  # US$5 and US$10
            name = "Plain"
        elif name == "Text" and found and _is_in_address(source, *found[-1][2:], stop):
            name, start = "Plain", found.pop()[2]
        elif name == "Text" and details.encode() == source[start:stop]:
            name = "Plain"
            if found and found[-1][0] == name and found[-1][3] == start:
                start = found.pop()[2]
        found.append((name, details, start, stop))
    return found


def _is_in_address(source: bytes, start: int, border: int, stop: int) -> bool:
    """Whether the text up to `border` ends in a bare address, which goes on with an escape."""
    is_escape = source.startswith((b"&amp;", b"\\_"), border, stop)
    return is_escape and bool(
        re.search(rb"://[^\s`>)]*$", source[max(start, border - 500) : border])
    )


def _named(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


def _plain(raw: str) -> Iterator[Token]:
    """A bare address or a template's field is code, since an escape would break it."""
    done = 0
    for match in PLACEHOLDER.finditer(raw.replace("\\_", "__")):
        yield from words(raw[done : match.start()], write)
        yield Token("code", raw[match.start() : match.end()])
        done = match.end()
    yield from words(raw[done:], write)


def write(tokens: Sequence[Token]) -> str:
    parts = [EDGE, *runs([token for token in tokens if token.raw]), EDGE]
    texts = [part.raw for part in parts]
    for n, part in enumerate(parts):
        if part.kind == "text":
            texts[n] = _escaped(part.raw, parts[n - 1], parts[n + 1])
    for n, part in enumerate(parts[1:-1], 1):
        if part.kind in ("open", "close") and part.raw[0] in "*_~":
            _make_flanking(texts, parts, n)
        if part.kind in ("close", "code") and parts[n + 1].kind in ("open", "code"):
            is_run = part.raw[-1] in "*_~`$" and parts[n + 1].raw[0] == part.raw[-1]
            texts[n] += " " * is_run  # Two delimiters would read as one.
        if (
            part.kind == "code"
            and parts[n + 1].kind == "text"
            and re.match(r"\w+://|www\.", part.raw)
        ):
            texts[n] += " " * bool(re.match(r"\S*\w", texts[n + 1]))  # Or the word would join it.
    return "".join(texts)


def _escaped(text: str, before: Token, after: Token) -> str:
    text = SPECIAL.sub(r"\\\g<0>", re.sub(r"&(?=#?\w+;)", "&amp;", text)).replace("<", "&lt;")
    if before is EDGE or before.kind in GAPS:
        text = BLOCK_OPENING.sub(r"\g<0>\\", text)
    if before.raw.endswith("]"):
        text = re.sub("^[(:]", r"\\\g<0>", text)
    return re.sub("!$", r"\\!", text) if after.raw.startswith("[") else text


def _make_flanking(texts: list[str], parts: list[Token], n: int) -> None:
    """Next to a letter, a delimiter may not count. As a character reference it is no letter."""
    opens = parts[n].kind == "open"
    outer, inner = (n - 1, texts[n + 1][:1]) if opens else (n + 1, texts[n - 1][-1:])
    letter = texts[outer][-1:] if opens else texts[outer][:1]
    is_doubtful = "_" in texts[n] or not is_in_word(inner)
    if parts[outer].kind == "text" and is_in_word(letter) and is_doubtful:
        reference = f"&#{ord(letter)};"
        texts[outer] = texts[outer][:-1] + reference if opens else reference + texts[outer][1:]
