"""A document's sentences as plain text, each with the places of its markup."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, pairwise, takewhile

from mtgraph.formatted.tokens import GAPS, Token, joined
from mtgraph.translation import pieces
from mtgraph.translation.characters import has_letters

# Characters. Where no full stop comes, a sentence ends at the next cue, or else at the next word.
LONG, LONGEST = 300, 1000
MENU_SIGNS = "|", "·", "•"


@dataclass
class Span:
    """Emphasis or a link. A tag that is in another sentence is empty here.

    parent: the number of the span that it is in, or -1.
    """

    opening: Token
    parent: int
    start: int
    stop: int = 0
    closing: Token = Token("close", "")  # noqa: RUF009


@dataclass
class Sentence:
    """text: what the model reads, with {0}, {1} and so on for the tokens in `literals`.

    breaks: the lines' ends, by their place in the text.
    edges: the gaps inside its first and last tags, which go before and after its translation.
    joint: if only tags part it from the sentence before, where among them a space would go.
    """

    tokens: list[Token]
    text: str = ""
    spans: list[Span] = field(default_factory=list)
    literals: dict[str, Token] = field(default_factory=dict)
    breaks: dict[int, Token] = field(default_factory=dict)
    edges: tuple[str, str] = "", ""
    joint: int | None = None


def split(given: Iterable[Token], is_spaced: bool) -> tuple[list[Sentence], list[str]]:
    """The sentences, and the text that is copied before, between and after them."""
    tokens = _without_empty_spans(given)
    partners, opened = {}, []
    for n, token in enumerate(tokens):
        if token.kind == "open":
            opened.append(n)
        elif token.kind == "close" and opened:
            partners[n], partners[opened[-1]] = opened[-1], n
            opened.pop()
        elif token.kind == "kept":
            opened = []
    found, between, done = [], [], 0
    for first, last in _bounds(tokens):
        # A tag just outside belongs to the sentence if its partner is among the words.
        own = [partners[n] for n in range(first, last) if n in partners]
        start = min([first, *(n for n in own if n >= done and _has_no_word(tokens, n, first))])
        stop = max([last, *(n for n in own if _has_no_word(tokens, last + 1, n))]) + 1
        if any(token.kind == "text" and has_letters(token.text) for token in tokens[start:stop]):
            between.append(joined(parting := tokens[done:start]))
            found.append(_sentence(tokens[start:stop], is_spaced))
            if all(token.kind in ("open", "close", "object") for token in parting):
                found[-1].joint = len(joined([*takewhile(lambda t: t.kind != "open", parting)]))
            done = stop
    return found, [*between, joined(tokens[done:])]


def _has_no_word(tokens: list[Token], start: int, stop: int) -> bool:
    return all(tokens[n].kind not in ("text", "code") for n in range(start, stop))


def _without_empty_spans(tokens: Iterable[Token]) -> list[Token]:
    """Tags around no word, as of an icon or a linked image, become one token."""
    found: list[Token] = []
    opened = []  # Since the last word.
    for token in tokens:
        found.append(token)
        if token.kind == "open":
            opened.append(len(found) - 1)
        elif token.kind == "close" and opened:
            start = opened.pop()
            inside = {own.kind for own in found[start + 1 : -1]}
            kind = next((k for k in ("object", "break", "cue") if k in inside), None)
            found[start:] = [Token(kind or ("wrap" if inside else "object"), joined(found[start:]))]
        elif token.kind in ("text", "code", "kept"):
            opened = []
    return found


def _bounds(tokens: list[Token]) -> Iterator[tuple[int, int]]:
    """The first and the last word of each sentence."""
    places = [n for n, token in enumerate(tokens) if token.kind in ("text", "code")]
    if not places:
        return
    spelt = [
        {"text": t.text, "code": "Code"}.get(t.kind, " " * (t.kind in (*GAPS, "kept")))
        for t in tokens
    ]
    text, starts, at = "".join(spelt), set(), 0
    for sentence in pieces.sentences(text):
        starts.add(at := text.index(sentence, at))
        at += len(sentence)
    first, length, at = places[0], 0, len("".join(spelt[: places[0]]))
    for before, n in pairwise(places):
        step = sum(map(len, spelt[before:n]))
        between, length, at = tokens[before + 1 : n], length + step + (n - before) // 3, at + step
        kinds = {token.kind for token in between}
        goes_on = spelt[n][:1].islower() or spelt[before].endswith(",")
        if (
            at in starts
            or "kept" in kinds
            or ("break" in kinds and not goes_on)
            or length > (LONG if "cue" in kinds else LONGEST)
            or {t.kind for t in between if t.text == "a"} == {"close", "open"}  # A row of links.
            or (kinds == {"close", "open"} and spelt[n][:1].isupper())  # Or of other elements.
            or spelt[before] in MENU_SIGNS
            or spelt[n] in MENU_SIGNS
        ):
            yield first, before
            first, length = n, 0
    yield first, places[-1]


def _sentence(tokens: list[Token], is_spaced: bool) -> Sentence:
    found, own_text = Sentence(tokens), "".join(token.text for token in tokens)
    names = (name for n in count() if (name := f"{{{n}}}") not in own_text)
    depth = lowest = 0
    for token in tokens:
        depth += (token.kind == "open") - (token.kind == "close")
        lowest = min(lowest, depth)
    balanced = [*[Token("open", "")] * -lowest, *tokens, *[Token("close", "")] * (depth - lowest)]
    current, gap, leading = -1, [], ""
    for token in balanced:
        if token.kind == "open":
            found.spans.append(Span(token, current, len(found.text)))
            current = len(found.spans) - 1
        elif token.kind == "close":
            span = found.spans[current]
            span.stop, span.closing, current = len(found.text), token, span.parent
        elif token.kind in GAPS:
            gap.append(token)
        else:
            if not found.text:
                leading, gap = _as_edge(gap), []
            kind = max((own.kind for own in gap), key=GAPS.index, default=None)
            if kind and kind != "space":
                found.breaks[len(found.text)] = Token(kind, joined(gap))
            found.text += " " * (kind == "space" or bool(kind and is_spaced))
            if token.kind != "text":
                found.literals[name := next(names)] = token
            found.text += token.text if token.kind == "text" else name
            gap = []
    found.edges = leading, _as_edge(gap)
    return found


def _as_edge(gap: list[Token]) -> str:
    """A wrapped line's end, next to another, would end the paragraph."""
    return joined(gap) if any(token.kind in ("break", "cue") for token in gap) else " " * bool(gap)
