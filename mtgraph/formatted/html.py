"""HTML as tokens. Python's parser tells where each tag is, so no byte of one changes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape, unescape
from html.parser import HTMLParser
from itertools import accumulate

from mtgraph.errors import UserError
from mtgraph.formatted.tokens import GAPS, Kind, Token, joined, words, writer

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
ITEMS = re.compile("!?(d[dlt]|li|[ou]l|option|select|t[dhr]|table)")  # And what holds them.
WORD_TOKENS = 16  # A footnote's mark may have this many, with its tags.
# Marks the name of an element that is not to be translated.
AS_IS = "!"
ENCODING = re.compile(r"(<(?:meta|\?xml)[^<>]*(?:charset|encoding)=[\"']?)([\w-]+)", re.I)


def read(source: str) -> Iterator[Token]:
    """A page that does not declare UTF-8 stays ASCII if it is, and else is made to declare it."""
    declared = [name.lower() for _, name in ENCODING.findall(source)]
    encoding, is_page = "utf-8", declared or re.search("<html", source, re.I)
    if is_page and set(declared) != {"utf-8"}:
        if source.isascii():
            encoding = "ascii"
        else:
            source = ENCODING.sub(r"\1utf-8", source)
    return with_code_joined(tags_and_words(source, encoding))


def tags_and_words(source: str, encoding: str = "utf-8") -> Iterator[Token]:
    write = writer(lambda s: escape(s, False).encode(encoding, "xmlcharrefreplace").decode())
    events = _Events(source).found
    stops = [*(start for start, _, _ in events[1:]), len(source)]
    for (start, kind, name), stop in zip(events, stops, strict=True):
        raw = source[start:stop]
        yield from words(raw, write, unescape) if kind == "text" else [Token(kind, raw, name)]


def with_code_joined(given: Iterable[Token]) -> Iterator[Token]:
    """Each element that is not to be translated becomes one token."""
    tokens, n = list(given), 0
    stops = _stops(tokens)
    while n < len(tokens):
        token, stop = tokens[n], stops.get(n, 0)
        if token.kind in ("open", "kept") and token.text.startswith(AS_IS):
            kind: Kind = "code" if stop and token.kind == "open" else "kept"
            stop = stop or _implied_stop(tokens, n)
            token = Token(kind, joined(tokens[n:stop]))
        elif token.text in ("sub", "sup") and _is_one_word(tokens, n, stop):
            token = Token("object", joined(tokens[n:stop]))  # 10<sup>6</sup> must not read as 106.
        else:
            stop = n + 1
        yield token
        n = stop


def _stops(tokens: list[Token]) -> dict[int, int]:
    """For each start tag that has an end tag, the place after that."""
    stops, opened = {}, defaultdict[str, list[int]](list)
    for n, token in enumerate(tokens):
        if token.text and token.kind in ("open", "close", "kept"):
            own = opened[token.text.lstrip(AS_IS)]
            if token.kind != "close" and not token.raw.startswith("</"):
                own.append(n)
            elif own:
                stops[own.pop()] = n + 1
    return stops


def _implied_stop(tokens: list[Token], start: int) -> int:
    """An element without an end tag ends at the next block, or an item at the next item."""
    is_item = ITEMS.fullmatch(tokens[start].text)
    for n in range(start + 1, len(tokens)):
        if tokens[n].kind == "kept" and (not is_item or ITEMS.fullmatch(tokens[n].text)):
            return n
    return len(tokens)


def _is_one_word(tokens: list[Token], start: int, stop: int) -> bool:
    return 0 < stop - start <= WORD_TOKENS and all(t.kind not in GAPS for t in tokens[start:stop])


class _Events(HTMLParser):
    """found: the offset, kind and name of each tag, comment and text."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.found: list[tuple[int, Kind, str]] = [(0, "text", "")]
        self._lines = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
        try:
            self.feed(source)
        except AssertionError:  # How the parser refuses a stray <![.
            raise UserError("a tag that starts with <![ is not HTML. Write &lt;![.") from None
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
