"""HTML as tokens. Python's parser tells where each tag is, so no byte of one changes."""

import re
from collections.abc import Iterable, Iterator
from html import escape, unescape
from html.parser import HTMLParser
from itertools import accumulate

from mtgraph.formatted.tokens import Kind, Token, joined, words, writer

# Any other element is part of its sentence.
BLOCKS = re.compile(
    "address|area|article|aside|base|blockquote|body|button|caption|center|col|colgroup|d[dlt]"
    "|details|dialog|div|fieldset|figcaption|figure|footer|form|frame|frameset|h[1-6r]|head|header"
    "|hgroup|html|iframe|label|legend|li|link|main|menu|meta|nav|noscript|[ou]l|optgroup|option|p"
    "|picture|pre|script|section|select|source|style|summary|svg|t[dhr]|table|tbody|template"
    "|textarea|tfoot|thead|title|track|video|audio"
)
EMPTY = re.compile("area|base|br|col|embed|hr|img|input|link|meta|source|track|wbr")
VERBATIM = re.compile("code|kbd|math|pre|samp|script|style|svg|textarea|tt|var")
# Their end tags may be left out.
SELF_ENDING = re.compile("d[dt]|li|option|p|t[dhr]")
# Marks the name of an element that is not to be translated.
AS_IS = "!"
OTHER_ENCODING = re.compile(r"<(meta|\?xml)[^<>]*(charset|encoding)=[\"']?(?!utf-?8)\w", re.I)


def read(source: str) -> Iterator[Token]:
    return with_code_joined(tags_and_words(source))


def tags_and_words(source: str) -> Iterator[Token]:
    """In a page that names another encoding than UTF-8, new text is written in ASCII."""
    encoding = "ascii" if OTHER_ENCODING.search(source) else "utf-8"
    write = writer(lambda s: escape(s, False).encode(encoding, "xmlcharrefreplace").decode())
    events = _Events(source).found
    stops = [*(start for start, _, _ in events[1:]), len(source)]
    for (start, kind, name), stop in zip(events, stops, strict=True):
        raw = source[start:stop]
        yield from words(raw, write, unescape) if kind == "text" else [Token(kind, raw, name)]


def with_code_joined(tokens: Iterable[Token]) -> Iterator[Token]:
    """Each element that is not to be translated becomes one token."""
    held: list[Token] = []
    name, depth = "", 0
    for token in tokens:
        tag = token.text if token.kind in ("open", "close", "kept") else ""
        step = 0 if tag.lstrip(AS_IS) != name else -1 if token.raw.startswith("</") else 1
        if held and (
            (token.kind == "kept" and held[0].kind == "open")
            or (step > 0 and SELF_ENDING.fullmatch(name))
        ):  # It was never closed.
            yield Token("kept", joined(held))
            held = []
        if held:
            held.append(token)
            if not (depth := depth + step):
                yield Token("code" if held[0].kind == "open" else "kept", joined(held))
                held = []
        elif tag.startswith(AS_IS):
            held, name, depth = [token], tag.lstrip(AS_IS), 1
        else:
            yield token
    yield Token("kept", joined(held))


class _Events(HTMLParser):
    """found: the offset, kind and name of each tag, comment and text."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.found: list[tuple[int, Kind, str]] = [(0, "text", "")]
        self._lines = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        self.feed(source)
        # What is left is text, or a tag that never ends, on which `close` may take quadratic time.
        self._add("kept" if source.startswith("<", self._offset()) else "text")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if EMPTY.fullmatch(tag):
            return self.handle_startendtag(tag, attrs)
        values = {name: (value or "").lower().split() for name, value in attrs}
        is_marked = values.get("translate") == ["no"] or "notranslate" in values.get("class", [])
        # On the whole page, that is meant for browsers.
        as_is = VERBATIM.fullmatch(tag) or (is_marked and tag not in ("html", "body"))
        return self._add("open", tag, AS_IS * bool(as_is) + tag)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._add("break" if tag == "br" else "object", tag)

    def handle_endtag(self, tag: str) -> None:
        self._add("object" if EMPTY.fullmatch(tag) else "close", tag, tag)

    def handle_data(self, data: str) -> None:
        if self.found[-1][1] != "text":
            self._add("text")

    def handle_comment(self, data: str) -> None:
        self._add("object")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def _add(self, kind: Kind, tag: str = "", name: str = "") -> None:
        self.found.append((self._offset(), "kept" if BLOCKS.fullmatch(tag) else kind, name))

    def _offset(self) -> int:
        line, column = self.getpos()
        return self._lines[line - 1] + column
