"""Puts a sentence's markup on its translation.

A word of the translation belongs to a span if it is likelier given the span alone than given the
rest of the sentence. That takes only the probabilities of tokens, so it needs no cross-attention.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mtgraph.data.languages import is_unspaced
from mtgraph.data.windows import Window
from mtgraph.formatted.sentences import Sentence, Span
from mtgraph.formatted.tokens import Token, joined
from mtgraph.translation.characters import is_in_word
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.literals import Required, overlaps

if TYPE_CHECKING:
    from mtgraph.translation.translator import Translator

# In nats: what a word must gain to join a span, and the gain of one that certainly belongs.
THRESHOLD, CERTAIN = 0.5, 1000.0
# A line may end this share of its sentence away from its due place, if it then ends in a comma.
COMMA_REACH = 0.2
QUOTES = "\"'“”„‘’‚«»"
STAND_IN = r"\{\d+\}"


@dataclass
class Word:
    """Or a sign. start: in the translation. space: before it.

    gains: for each span. spans: those that it is in, the outermost first.
    """

    text: str
    start: int
    space: str
    gains: np.ndarray
    spans: list[int] = field(default_factory=list)


def project(
    translator: "Translator",
    translations: Sequence[tuple[Sentence, str]],
    glossary: Glossary | None = None,
) -> Iterator[str]:
    """Each translation in its sentence's format. Each tag and each piece of code is there once."""
    pairs = [(s, _with_literals(s, text)) for s, text in translations]
    cases = [(s, span, text) for s, text in pairs if text != s.text for span in s.spans]
    gains, is_spaced = _gains(translator, cases), not is_unspaced(translator.model.target_lang)
    for sentence, text in pairs:
        if text == sentence.text:
            yield joined(sentence.tokens)
            continue
        words = _words(text, is_spaced, len(sentence.spans))
        for n, span in enumerate(sentence.spans):
            _weigh(words, sentence, n, span, *next(gains))
        for term in glossary.terms(sentence.text) if glossary and sentence.spans else ():
            _pin(words, sentence, term, text)
        for n in range(len(sentence.spans)):
            _place(words, sentence, n)
        write = next(token.write for token in sentence.tokens if token.write)
        tokens = _tokens(words, sentence, _breaks(words, sentence, is_spaced))
        yield write(list(tokens)).join(sentence.edges)


def _with_literals(sentence: Sentence, text: str) -> str:
    """The translator sees to it that none is lost, but a model may repeat one."""
    for name in sentence.literals:
        before, _, after = text.partition(name)
        text = before + " " * (name not in text) + name + after.replace(name, "")
    return re.sub("[ \t\r\n]+", " ", text).strip() or sentence.text


def _gains(
    translator: "Translator", cases: list[tuple[Sentence, Span, str]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each case: [tokens], where each token of the translation ends, and its gain."""
    sources = []
    for sentence, span, _ in cases:
        text = sentence.text
        parts = text[span.start : span.stop], f"{text[: span.start]} {text[span.stop :]}"
        sources += [" ".join(part.split()) or "." for part in parts]
    tokenizer, engine = translator.model.subwords.target, translator.engine
    targets = tokenizer.encode([text for _, _, text in cases])
    arcs = translator.source_annotations(sources)
    windows = [
        Window(
            [np.array(ids[: engine.room[0]], int)],
            [np.array(targets[n // 2][: engine.room[1]], int)],
            annotations=arcs and [arcs[n]],
        )
        for n, ids in enumerate(translator.source_ids(sources))
    ]
    scores = iter(engine.token_scores(windows, translator.model.decoding.batch_tokens))
    for (_, _, text), ids in zip(cases, targets, strict=True):
        gains = (next(scores) - next(scores))[:-1]
        yield tokenizer.offsets(text, ids)[: len(gains), 1], gains


def _words(text: str, is_spaced: bool, spans: int) -> list[Word]:
    # Python's \w lacks accents, and the vowel signs of Indian scripts.
    marks = "".join({c for c in text if is_in_word(c) and not c.isalnum()})
    word = rf"[\w{marks}]+(?:[-'’.][\w{marks}]+)*" if is_spaced else rf"[A-Za-z\d]+|\S[\0{marks}]*"
    return [
        Word(match[2], match.start(2), match[1], np.zeros(spans))
        for match in re.finditer(rf"(\s*)({STAND_IN}|{word}|\S)", text)
    ]


def _weigh(
    words: list[Word], sentence: Sentence, n: int, span: Span, ends: np.ndarray, gains: np.ndarray
) -> None:
    own = sentence.text[span.start : span.stop]
    owners = np.searchsorted([word.start for word in words], ends, "left") - 1
    for word, gain in zip(words, np.bincount(owners.clip(0), gains, len(words)), strict=True):
        if word.text in sentence.literals:
            word.gains[n] = CERTAIN if word.text in own else -CERTAIN
        elif is_in_word(word.text[0]):
            word.gains[n] = gain - THRESHOLD
        else:
            alike = QUOTES if word.text in QUOTES else word.text
            word.gains[n] = 0.1 if any(sign in own for sign in alike) else -THRESHOLD
    # A span that goes on in another sentence reaches this one's edge.
    words[0].gains[n] += 10 * CERTAIN * (not span.opening.raw)
    words[-1].gains[n] += 10 * CERTAIN * (not span.closing.raw)


def _pin(words: list[Word], sentence: Sentence, term: Required, text: str) -> None:
    """A glossary's word is not the model's, so its probabilities say nothing."""
    forms = "|".join(map(re.escape, sorted(term.forms, key=len, reverse=True)))
    found = [match.span() for match in re.finditer(forms, text)]
    inside = np.array([overlaps(term.span, [(span.start, span.stop)]) for span in sentence.spans])
    for word in words if len(found) == 1 else ():
        if overlaps((word.start, word.start + len(word.text)), found):
            word.gains += np.where(inside, CERTAIN, -CERTAIN) / 10


def _place(words: list[Word], sentence: Sentence, n: int) -> None:
    """Give span n the run of its parent's words that gains most. A later span may want one more."""
    span = sentence.spans[n]
    rivals = [m for m, own in enumerate(sentence.spans) if own.parent == span.parent and m > n]
    text = sentence.text[span.start : span.stop]
    if not any((word.spans or [-1])[-1] == span.parent for word in words):
        # No word is left for it, and a link must not vanish. So it keeps its source text.
        at = max(at for at, word in enumerate(words) if span.parent in (-1, *word.spans))
        path = [m for m in words[at].spans if m <= span.parent]
        text = re.sub(STAND_IN, "", text).strip() or "…"
        words.insert(at + 1, Word(text, words[at].start, " ", 0 * words[at].gains, path))
    gains = np.array(
        [
            word.gains[n] - word.gains[rivals].max(initial=0)
            if (word.spans or [-1])[-1] == span.parent
            else -np.inf
            for word in words
        ]
    )
    # A span of words does not land on a comma alone.
    is_unlike = np.array([_has_word(word.text) != _has_word(text) for word in words])
    peak = int(np.argmax(gains - CERTAIN / 2 * is_unlike))
    left, right = (int(side.cumsum().argmax()) for side in (gains[peak::-1], gains[peak:]))
    for word in words[peak - left : peak + right + 1]:
        word.spans.append(n)


def _has_word(text: str) -> bool:
    return any(map(is_in_word, text))


def _breaks(words: list[Word], sentence: Sentence, is_spaced: bool) -> dict[int, Token]:
    """By the word that each stands before. Each line keeps about its share of the sentence."""
    gaps = [
        at
        for at, word in enumerate(words[1:], 1)
        if word.space == " " or (not is_spaced and is_in_word(word.text[0]))
    ]
    breaks = list(sentence.breaks.items())
    optional = [own for own in breaks if own[1].kind == "wrap"]
    while len(breaks) > len(gaps):
        if optional:
            breaks.remove(optional.pop())
        else:  # No cue is left empty.
            gaps.append(len(words))
            words.append(Word("…", words[-1].start, " ", words[-1].gains, words[-1].spans))
    found, length = {}, words[-1].start + len(words[-1].text)
    for n, (place, token) in enumerate(breaks, 1):
        reach = COMMA_REACH * (not is_in_word(sentence.text[place - 1]))
        costs = [
            abs(words[at].start / length - place / len(sentence.text))
            - reach * (words[at - 1].text in ",;:，、")
            for at in gaps[: len(gaps) - (len(breaks) - n)]
        ]
        chosen = int(np.argmin(costs))
        found[gaps[chosen]], gaps = token, gaps[chosen + 1 :]
    return found


def _tokens(words: list[Word], sentence: Sentence, breaks: dict[int, Token]) -> Iterator[Token]:
    spans = sentence.spans
    before: list[int] = []
    for at, word in enumerate(words):
        gap = breaks.get(at, Token("space", word.space))
        shared = 0 if gap.kind == "cue" else len(set(before) & set(word.spans))
        yield from (spans[n].closing for n in reversed(before[shared:]))
        yield gap
        yield from (spans[n].opening for n in word.spans[shared:])
        yield sentence.literals.get(word.text) or Token("text", word.text)
        before = word.spans
    yield from (spans[n].closing for n in reversed(before))
