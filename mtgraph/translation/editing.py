"""Puts a term or a literal that a translation lacks in the place of the model's own word.

That word is the one whose probability falls most when its source is left out. A few edits around it
are then scored, given a source that already has the required form. All this takes only the
probabilities of tokens, so it needs no cross-attention.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from mtgraph.data.windows import Window
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.decoding.search import FREE
from mtgraph.tokenizers.prompted import PromptedTokenizer
from mtgraph.translation.characters import in_known_characters, is_in_word
from mtgraph.translation.literals import UNKNOWN, Alphabet, Required, Span, overlaps

# A word translates a stretch of the source if it loses this many nats without it. Below
# twice as many, the model may also have dropped the stretch.
EVIDENCE = 1.0
# Of words with this share of the most evidence, the last is taken. An article before a noun depends
# on it too, while whatever agrees with it later is told by the noun itself.
CLEAR_SHARE = 0.6
# A word that is spelt this much like a form, as its plural is, gains this much evidence.
LIKENESS, LIKENESS_EVIDENCE = 0.8, 4.0
# The words just before a term that is already there keep only this share of their evidence.
MODIFIER_SHARE = 0.3
# A model can read a term if, given it in the source, it starts it for fewer nats.
READABLE = 0.7
# How many places are tried for an insertion, and how many words before a term may be inflected.
PLACES, AGREEING_WORDS, AGREEING_BEAM = 3, 2, 6
# The nats by which a guessed capital must lead.
CERTAINTY = 2.0
OPENING, CLOSING = "\"'„“‚‘«»([", "\"'“”‘’«»)].,;:!?"

# What an edit replaces, and what it writes before and after the form.
Place = tuple[Span, str, str]


class Evidence(NamedTuple):
    """Each token's offsets in a text, and the nats that it loses without a part of the source."""

    offsets: np.ndarray
    losses: np.ndarray


class Piece(NamedTuple):
    """A sentence to translate, and where it stands in its line.

    offsets: [tokens, 2], of its tokens in the line. Empty if nothing is required.
    prefix: the text that its translation starts with.
    """

    sentence: Sentence
    line: str
    offsets: np.ndarray
    required: Sequence[Required]
    prefix: str


@dataclass
class Draft:
    """A translation that is being edited.

    placed: where edits have put what was required. Nothing there is changed again.
    """

    piece: Piece
    text: str
    placed: dict[Required, Span] = field(default_factory=dict)

    def edited(self, span: Span, new: str) -> "Draft":
        shift = len(new) - (span[1] - span[0])
        placed = {
            own: (start + shift, stop + shift) if start >= span[1] else (start, stop)
            for own, (start, stop) in self.placed.items()
        }
        return Draft(self.piece, self.text[: span[0]] + new + self.text[span[1] :], placed)

    def with_form(self, own: Required, span: Span, form: str, left: str, right: str) -> "Draft":
        draft, start = self.edited(span, left + form + right), span[0] + len(left)
        draft.placed[own] = start, start + len(form)
        return draft


@dataclass(frozen=True)
class Editor:
    """is_spaced: whether the target language has spaces between its words."""

    engine: Engine
    alphabet: Alphabet
    is_spaced: bool
    options: Options

    def complete(self, drafts: Sequence[Draft]) -> list[Draft]:
        """The drafts with all that their sources require. Each round makes one edit in each."""
        drafts = [self._if_bare(draft) for draft in self._with_capitals(drafts)]
        while lacking := {n: own for n, d in enumerate(drafts) if (own := self._claims(d)[1])}:
            words = [(drafts[n], own) for n, own in lacking.items() if not own.is_sign]
            evidence = self._evidence(words)
            edits = [
                self._edits(drafts[n], own, None if own.is_sign else next(evidence))
                for n, own in lacking.items()
            ]
            choices = [edit for own in edits if len(own) > 1 for edit in own]
            scores = iter(self._scores([(self._source_with(edit), edit.text) for edit in choices]))
            for n, ways in zip(lacking, edits, strict=True):
                drafts[n] = max(ways, key=lambda _: next(scores).sum()) if ways[1:] else ways[0]
        return self._agreeing(drafts)

    def _with_capitals(self, drafts: Sequence[Draft]) -> list[Draft]:
        """With ö but no Ö in its vocabulary, a model still tells österreich from ästerreich."""
        drafts, guesses, pairs = list(drafts), [], []
        for n, draft in enumerate(drafts):
            for word in re.finditer(f"(?<![\\w{UNKNOWN}])(\\w*){UNKNOWN}(\\w*)", draft.text):
                is_capital = word[0].isupper() if word[1] else word[2].isalpha()
                if is_capital and len(capitals := self.alphabet.capitals_before(word[2])) > 1:
                    guesses.append((n, word.end(1), capitals))
                    before = draft.text[: word.start()]
                    words = ((word[1] + capital + word[2]).lower() for capital in capitals)
                    pairs += [(draft.piece.sentence, before + small) for small in words]
        scores = (own[:-1].sum() for own in self._scores(pairs))
        for n, at, capitals in guesses:
            *_, second, best = sorted((next(scores), capital) for capital in capitals)
            if best[0] - second[0] >= CERTAINTY:
                drafts[n] = drafts[n].edited((at, at + 1), best[1])
        return drafts

    def _if_bare(self, draft: Draft) -> Draft:
        """A source with no other word, such as a heading that is one term, needs no model."""
        _, line, offsets, required, prefix = draft.piece
        if (
            prefix
            or not required
            or (len(required) > 1 and any(r.kind == "term" for r in required))
        ):
            return draft
        bare = Draft(draft.piece, line[: max(offsets[-1, 1], required[-1].stop)])
        for own in reversed(required):
            form = next((form for form in own.forms if form in draft.text), own.forms[0])
            is_capital = own.kind == "term" and line[own.start].isupper()
            bare = bare.with_form(own, own.span, _capital(form) if is_capital else form, "", "")
        bare = bare.edited((0, min(offsets[0, 0], required[0].start)), "")
        words = (m.span() for m in re.finditer(r"\w", bare.text))
        return bare if all(overlaps(w, list(bare.placed.values())) for w in words) else draft

    def _claims(self, draft: Draft) -> tuple[list[Span], Required | None]:
        """What no edit may touch, and the next thing that the text lacks."""
        text, taken, lacking = draft.text, list(draft.placed.values()), []
        unplaced = [own for own in draft.piece.required if own not in draft.placed]
        for own in sorted(unplaced, key=lambda own: -len(own.forms[0])):
            spans = (
                match.span()
                for form in own.forms
                for match in re.finditer(re.escape(form), text)
                if own.kind == "unreadable"
                or not any(self._is_inside(text, at) for at in match.span())
            )
            if span := next((span for span in spans if not overlaps(span, taken)), None):
                taken.append(span)
            else:
                lacking.append(own)
        taken.append((0, len(draft.piece.prefix)))
        if not lacking:
            return taken, None
        # The last goes first, so that no edit blurs the evidence for the words after it. Of several
        # that are alike, it is one that the text does not have with its neighbours in the source.
        alike, line = (
            [own for own in unplaced if own.forms[0] == max(lacking).forms[0]],
            draft.piece.line,
        )
        return taken, max(
            alike, key=lambda own: (line[max(0, own.start - 1) : own.stop + 2] not in text, own)
        )

    def _is_inside(self, text: str, at: int) -> bool:
        return self.is_spaced and is_in_word(text[:at][-1:]) and is_in_word(text[at : at + 1])

    def _evidence(self, cases: Sequence[tuple[Draft, Required]]) -> Iterator[Evidence]:
        """Every occurrence is left out, or another would stand in for it."""
        pairs = []
        for draft, own in cases:
            alike = {other: "" for other in draft.piece.required if other.forms[0] == own.forms[0]}
            sources = draft.piece.sentence, self._substituted(draft.piece, alike)
            pairs += [(source, draft.text) for source in sources]
        scores, target = iter(self._scores(pairs)), self.alphabet.target
        for draft, own in cases:
            losses, taken = (next(scores) - next(scores))[:-1], self._claims(draft)[0]
            offsets = target.offsets(draft.text, target.encode([draft.text])[0])[: len(losses)]
            forms = "|".join(map(re.escape, own.forms))
            for before in re.finditer(rf"(?<!\w)(?:\w+ ){{1,2}}(?=(?:{forms})(?!\w))", draft.text):
                losses[slice(*offsets[:, 0].searchsorted(before.span()))] *= MODIFIER_SHARE
            for word in re.finditer(r"\w+", draft.text):
                if get_close_matches(word[0], own.forms, 1, LIKENESS):
                    first = offsets[:, 1].searchsorted(word.start(), "right")
                    losses[first : first + 1] += LIKENESS_EVIDENCE
            yield Evidence(
                offsets, losses * [not overlaps(span, taken) for span in offsets.tolist()]
            )

    def _edits(self, draft: Draft, own: Required, evidence: Evidence | None) -> list[Draft]:
        """The likely ways to put it in. A sign replaces no word, and needs no evidence."""
        text, taken = draft.text, self._claims(draft)[0]
        if evidence is None:
            marks = (mark.span() for mark in re.finditer(f"{UNKNOWN}(?![^\\W\\d])", text))
            places, is_sure = [(span, "", "") for span in marks][:PLACES], False
        else:
            places = self._replacements(draft, own, *evidence)
            is_sure = evidence.losses.max(initial=0) >= 2 * EVIDENCE
        places = [place for place in places if not overlaps(place[0], taken)]
        if not (places and is_sure):
            places += self._insertions(draft, own, taken)
        edits = []
        for span, left, right in dict.fromkeys(places):
            opens = not any(map(str.isalnum, text[: span[0]])) and text[span[0] :][:1].isupper()
            is_capital = own.kind == "term" and opens
            forms = dict.fromkeys(map(_capital, own.forms)) if is_capital else _as_listed(own.forms)
            edits += [draft.with_form(own, span, form, left, right) for form in forms]
        return edits

    def _replacements(
        self, draft: Draft, own: Required, offsets: np.ndarray, losses: np.ndarray
    ) -> list[Place]:
        """The model's own word, alone and with neighbours that may belong to it."""
        text, words = draft.text, self._words(draft.text, own, offsets)
        inside = [(offsets[:, 0] < stop) & (offsets[:, 1] > start) for start, stop in words]
        evidence = np.array([losses[tokens].clip(0).sum() for tokens in inside])
        is_clear = evidence >= max(EVIDENCE, CLEAR_SHARE * evidence.max(initial=0))
        if not is_clear.any():
            return []
        peak = int(np.flatnonzero(is_clear)[-1])
        count = len(draft.piece.line[slice(*own.span)].split()) if self.is_spaced else 4
        places: list[Place] = []
        # A mangled placeholder may have gained a space. Before a term, that word is its adjective.
        for first in range(max(0, peak - count + (own.kind == "term")), peak + 1):
            for last in range(peak, min(first + count + 1, len(words))):
                span = words[first][0], words[last][1]
                is_clause = re.search("[,;:!?] ", text[slice(*span)])
                if min(evidence[[first, last]]) >= EVIDENCE and not is_clause:
                    places.append((span, "", ""))
        if own.kind == "term" and self.is_spaced:  # It may be one part of a compound.
            (start, stop), tokens = words[peak], np.flatnonzero(inside[peak])
            clearest = offsets[tokens[losses[tokens].argmax()], 0]
            for cut in offsets[tokens, 0].tolist():
                if start + 3 <= cut <= stop - 4:
                    tail = text[cut].upper() if text[start].isupper() else text[cut]
                    head: Place = (start, cut + 1), "", "-" + tail
                    places.append(head if clearest < cut else ((cut, stop), "-", ""))
        return places

    def _words(self, text: str, own: Required, offsets: np.ndarray) -> list[Span]:
        """What an edit replaces whole. A mangled placeholder reaches from space to space."""
        if not self.is_spaced:
            spans = dict.fromkeys((start, stop) for start, stop in offsets.tolist())
            return [span for span in spans if any(map(is_in_word, text[slice(*span)]))]
        if own.kind == "placeholder":
            opening, closing = re.escape(OPENING), re.escape(CLOSING)
            chunks = re.finditer(f"[^\\s{opening}{closing}](?:\\S*[^\\s{closing}])?", text)
            return [chunk.span() for chunk in chunks]
        runs = groupby(range(len(text)), lambda at: is_in_word(text[at]) or text[at] == UNKNOWN)
        return [(run[0], run[-1] + 1) for run in (list(run) for is_word, run in runs if is_word)]

    def _insertions(self, draft: Draft, own: Required, taken: list[Span]) -> list[Place]:
        """Places whose neighbours are most like the source's, or that lie about as far in."""
        text, (_, line, offsets, _, prefix) = draft.text, draft.piece
        first, stop = offsets[0, 0], offsets[-1, 1]
        before, after = line[first : own.start], line[own.stop : stop]
        expected = len(text) * len(before) / max(1, len(before + after))

        def rank(at: int) -> tuple[int, float]:
            left = _shared(text[:at].rstrip()[:-4:-1], before.rstrip()[::-1])
            return -left - _shared(text[at:].lstrip()[:3], after.lstrip()), abs(at - expected)

        def space(neighbour: str, in_source: str, end: str) -> str:
            is_apart = own.kind == "term" or not in_source.strip()
            would_merge = is_in_word(neighbour) and is_in_word(end) and not is_in_word(in_source)
            return " " * (self.is_spaced and bool(neighbour.strip()) and (is_apart or would_merge))

        bounds = (at for at in range(len(prefix), len(text)) if not self._is_inside(text, at))
        free = [at for at in [*bounds, len(text)] if not overlaps((at, at), taken)]
        nearest = min(free, key=lambda at: abs(at - expected))
        places = []
        for at in [*sorted(free, key=rank)[:PLACES], nearest]:
            left = space(text[:at][-1:].strip("(["), before[-1:], own.forms[0][0])
            right = space(text[at:][:1].strip(")].,;:!?"), after[:1], own.forms[0][-1])
            places.append(((at, at), left, right))
        return places

    def _agreeing(self, drafts: list[Draft]) -> list[Draft]:
        """Let the model inflect the words before each new term, such as its article."""
        target, cases, sentences = self.alphabet.target, [], []
        given = self._term_scores(drafts, self._source_with)
        for n, (draft, scores) in enumerate(zip(drafts, given, strict=True)):
            terms = sorted(span for span, own in scores.items() if own[0] > -READABLE)
            taken, words = self._claims(draft)[0] if terms else [], []
            for start, _ in terms if self.is_spaced else []:
                run = re.search(f"(?:\\b[^\\W\\d]+ ){{0,{AGREEING_WORDS}}}$", draft.text[:start])
                found = re.compile(r"\w+").finditer(
                    draft.text, run.start() if run else start, start
                )
                words += [word.span() for word in found if not overlaps(word.span(), taken)]
            if not words:
                continue
            (ids,) = target.encode([draft.text])
            starts = target.offsets(draft.text, ids)[:, 0]
            tokens = [starts.searchsorted(word).tolist() for word in words]
            forced = [*ids[: starts.searchsorted(terms[-1][1]) + 2], self.engine.framing.end]
            if len(forced) <= self.engine.room[1]:
                for _, stop in tokens:
                    forced[stop - 1] = FREE
                cases.append((n, words, tokens, len(forced) - 1))
                sentences.append([self._source_with(draft)._replace(forced=forced)])
        options = Options(
            beam=AGREEING_BEAM,
            n_best=AGREEING_BEAM,
            length_penalty=0,
            batch_tokens=self.options.batch_tokens,
        )
        found_all = self.engine.generate(sentences, options) if sentences else []
        variants: list[tuple[int, Draft, float]] = []
        for (n, words, tokens, length), hypotheses in zip(cases, found_all, strict=True):
            old = [drafts[n].text[slice(*word)] for word in words]
            for ids, score, _ in (h for h in hypotheses if len(h.ids) == length):
                new = [self.alphabet.decode(ids[first:stop]).strip() for first, stop in tokens]
                if all(map(_is_inflection, old, new)) and self._are_words(ids, tokens):
                    draft = drafts[n]
                    for word, text in reversed(list(zip(words, new, strict=True))):
                        draft = draft.edited(word, text)
                    variants.append((n, draft, score))
        # Given the true source, the model does not copy the term, so its choice tells what fits.
        counts = Counter(n for n, _, _ in variants)
        variants = [variant for variant in variants if counts[variant[0]] > 1]
        fits = self._term_scores([draft for _, draft, _ in variants], lambda d: d.piece.sentence)
        best: dict[int, float] = {}
        for (n, draft, score), fit in zip(variants, fits, strict=True):
            if (total := score + sum(map(np.sum, fit.values())) / 2) > best.get(n, -np.inf):
                drafts[n], best[n] = draft, total
        return drafts

    def _term_scores(
        self, drafts: list[Draft], source: Callable[[Draft], Sentence]
    ) -> list[dict[Span, np.ndarray]]:
        """For each placed term, the log-probabilities of its tokens and of the one after them."""
        target = self.alphabet.target
        terms = [[span for own, span in d.placed.items() if own.kind == "term"] for d in drafts]
        rows = [n for n, spans in enumerate(terms) if spans]
        pairs = [(source(drafts[n]), drafts[n].text) for n in rows]
        found: list[dict[Span, np.ndarray]] = [{} for _ in drafts]
        for n, (_, text), scores in zip(rows, pairs, self._scores(pairs), strict=True):
            starts = target.offsets(text, target.encode([text])[0])[:, 0]
            for span, (first, stop) in zip(terms[n], starts.searchsorted(terms[n]), strict=True):
                if first < stop < len(scores):
                    found[n][span] = scores[first : stop + 1]
        return found

    def _are_words(self, ids: list[int], tokens: list[list[int]]) -> bool:
        """Whether no run of these tokens has become the end of the word before it."""
        decode = self.alphabet.decode
        heads = ((decode(ids[:first]), decode(ids[:stop])) for first, stop in tokens)
        return not any(self._is_inside(longer, len(head)) for head, longer in heads)

    def _source_with(self, draft: Draft) -> Sentence:
        terms = {own: span for own, span in draft.placed.items() if own.kind == "term"}
        return self._substituted(
            draft.piece, {own: draft.text[slice(*terms[own])] for own in terms}
        )

    def _substituted(self, piece: Piece, texts: dict[Required, str]) -> Sentence:
        """The source with other texts in these places."""
        ids, arcs = list(piece.sentence.ids), piece.sentence.annotation
        if isinstance(self.alphabet.source, PromptedTokenizer):  # It encodes only whole sentences.
            line = piece.line[: piece.offsets[-1, 1]]
            for own in sorted(texts, reverse=True):
                rest = line[own.stop :]
                line = line[: own.start] + (texts[own] + rest if texts[own] else rest.lstrip())
            return Sentence(self.alphabet.source.encode([line[piece.offsets[0, 0] :]])[0])
        origins = list(range(len(ids)))
        for own in sorted(texts, reverse=True):
            first = piece.offsets[:-1, 1].searchsorted(own.start, "right")
            stop = piece.offsets[:, 0].searchsorted(own.stop)
            (new,) = self.alphabet.source.encode(
                [in_known_characters(texts[own], self.alphabet.knows)]
            )
            tokens = slice(int(first), int(stop))
            ids[tokens], origins[tokens] = new, [tokens.start] * len(new)
        room = self.engine.room[0]
        return Sentence(
            ids[:room], (), arcs and replace(arcs, offsets=arcs.offsets[origins[:room]])
        )

    def _scores(self, pairs: Sequence[tuple[Sentence, str]]) -> list[np.ndarray]:
        """[tokens + 1] for each text. What lies past a learned table is not scored."""
        if not pairs:
            return []
        targets, room = (
            self.alphabet.target.encode([text for _, text in pairs]),
            self.engine.room[1],
        )
        windows = [
            Window(
                [np.array(source.ids, int)],
                [np.array(ids[:room], int)],
                annotations=[source.annotation] if source.annotation else None,
            )
            for (source, _), ids in zip(pairs, targets, strict=True)
        ]
        return self.engine.token_scores(windows, self.options.batch_tokens)


def _capital(text: str) -> str:
    """iPhone stays as it is."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text


def _as_listed(forms: Sequence[str]) -> list[str]:
    """Without the capitals that forms get for the start of a sentence."""
    return [form for form in forms if form[0].lower() + form[1:] not in set(forms) - {form}]


def _is_inflection(old: str, new: str) -> bool:
    """Whether only the last two letters differ, as in der and das, or ein and einer."""
    least = max(1, len(old) - 2, len(new) - 2)
    return old == new or (new.isalpha() and _shared(old, new) >= least)


def _shared(one: str, other: str) -> int:
    """The length of the start that they have in common."""
    return len(list(takewhile(bool, map(str.__eq__, one, other))))
