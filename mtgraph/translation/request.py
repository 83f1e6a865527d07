"""One call's way from lines to translations: cut, search, check, and mend what went wrong."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from mtgraph.data.annotations import Annotation
from mtgraph.data.languages import is_unspaced
from mtgraph.decoding.engine import Engine, SearchFunction
from mtgraph.decoding.options import Options
from mtgraph.decoding.planner import Sentence
from mtgraph.decoding.search import Hypothesis, Task
from mtgraph.errors import UserError
from mtgraph.metrics import metric_named
from mtgraph.model.stored import TranslationModel
from mtgraph.translation import pieces
from mtgraph.translation.annotator import Annotator
from mtgraph.translation.characters import has_letters, in_known_characters, token_offsets
from mtgraph.translation.constraints import ConstraintEncoder
from mtgraph.translation.editing import Draft, Editor, Piece
from mtgraph.translation.glossary import Glossary
from mtgraph.translation.literals import UNKNOWN, Alphabet
from mtgraph.translation.mbr import rank_by_agreement

# A translation that the limit cut is a loop if it repeats this many tokens in a row.
LOOP_NGRAM = 3
NAMED_LINES = 5

log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """One translation of a line, with its log-probability over the length penalty."""

    text: str
    score: float


class LineWarning(NamedTuple):
    """kind: "sentences", "pieces", "cut", "unknown" or "glossary"."""

    line: int
    kind: str
    message: str


class Retrieved(NamedTuple):
    """A pair that was read before a line, as the model read it.

    origin: "document" or "memory". number: that line's, or the pair's place in the memory, from 1.
    """

    origin: str
    number: int
    similarity: float
    source: str
    target: str


class Translation(NamedTuple):
    """A line's candidates, the chosen one first.

    pieces: each sentence that the model read for this line, with the ids that it wrote.
    retrieved: what `graph=recall` or a memory put before those, in the order of reading.
    earlier: else, how many of the lines just before it were in its window.
    """

    candidates: list[Candidate]
    warnings: list[LineWarning]
    pieces: list[tuple[Sentence, list[int]]]
    retrieved: Sequence[Retrieved] = ()
    earlier: int = 0


class Line(NamedTuple):
    """by_sentence: split it, however short. longest: the most tokens of a piece."""

    text: str
    number: int
    prefix: str
    longest: int
    by_sentence: bool = False


class Written(NamedTuple):
    hypothesis: Hypothesis
    text: str


@dataclass(frozen=True)
class Request:
    """repairs: whether loops, lost sentences and lost literals are mended."""

    model: TranslationModel
    engine: Engine
    alphabet: Alphabet
    constraints: ConstraintEncoder
    annotator: Annotator | None
    options: Options
    glossary: Glossary | None
    repairs: bool

    @property
    def leaves_loops(self) -> bool:
        """A language model's greedy output that the limit cuts is as other toolkits give it."""
        return self.model.subwords.is_prompted and self.options.width == 1

    def translate(
        self,
        texts: Sequence[str],
        numbers: Sequence[int],
        prefixes: Sequence[str],
        sizes: list[int],
    ) -> list[Translation]:
        """sizes: the lines of each document. One with a doubtful line is translated again."""
        longest = min(self.options.max_source_tokens, self.engine.room[0])
        lines = [Line(*line, longest) for line in zip(texts, numbers, prefixes, strict=True)]
        sizes = sizes if self.model.context else [1] * len(lines)
        documents = pieces.grouped(lines, sizes)
        found = self._translate(documents)
        if self.model.subwords.is_prompted:  # By line, or most long documents would cost twice.
            documents, found = [[line] for line in lines], [[own] for own in chain(*found)]
        finer = [list(map(self._finer, *pair)) for pair in zip(documents, found, strict=True)]
        doubtful = [n for n, own in enumerate(finer) if self.repairs and own != documents[n]]
        for n, again in zip(doubtful, self._translate([finer[n] for n in doubtful]), strict=True):
            if any(map(self._has_more, finer[n], again, found[n])):
                found[n] = again
        return list(chain(*found))

    def _finer(self, line: Line, found: Translation) -> Line:
        """The line in smaller pieces, if its translation filled the table or lacks a sentence."""
        room = self.engine.room[1]
        if any(len(ids) >= room for _, ids in found.pieces):
            return line._replace(by_sentence=True, longest=max(1, min(line.longest, room // 3)))
        if self.leaves_loops and any(warning.kind == "cut" for warning in found.warnings):
            return line
        count = len(pieces.sentences(line.text))
        if (
            len(found.pieces) == 1 < count
            and len(pieces.sentences(found.candidates[0].text)) < count
        ):
            return line._replace(by_sentence=True)
        return line

    def _has_more(self, line: Line, split: Translation, whole: Translation) -> bool:
        """Whether splitting won back text. A model may also have joined two sentences."""
        if not line.by_sentence:
            return False
        if any(len(ids) >= self.engine.room[1] for _, ids in whole.pieces):
            return True
        new, old = (len(own.candidates[0].text) for own in (split, whole))
        shortest = min(len(self.alphabet.decode(ids)) for _, ids in split.pieces)
        return new - old > shortest / 2

    def _translate(self, documents: list[list[Line]]) -> list[list[Translation]]:
        lines, sizes = list(chain(*documents)), list(map(len, documents))
        if not lines:
            return [[] for _ in documents]
        encoded = self._encode([line.text for line in lines])
        cut = list(map(self._cut, lines, encoded))
        by_line = [own for own, _ in cut]
        every = list(chain(*by_line))
        written: list[list[Written]] = [[] for _ in every]

        def policy(
            search: SearchFunction, tasks: list[Task], rows: list[int]
        ) -> list[list[Hypothesis]]:
            own = [every[row] for row in rows]
            found = self._edited(search, tasks, own, self._without_loops(search, tasks))
            for row, piece, candidates in zip(rows, own, found, strict=True):
                written[row] = self._ranked(candidates, piece)
            return [[hypothesis for hypothesis, _ in written[row]] for row in rows]

        sentences = [
            [piece.sentence for piece in chain(*d)] for d in pieces.grouped(by_line, sizes)
        ]
        readings = self.engine.plan(sentences, self.options)
        self.engine.generate(sentences, self.options, policy, readings)
        owners = [n for n, own in enumerate(by_line) for _ in own]
        retrieved: list[list[Retrieved]] = [[] for _ in lines]
        earlier: dict[int, int] = {}
        for read, rows, is_chosen in readings:
            for row in () if is_chosen else rows:
                earlier.setdefault(owners[row], owners[row] - owners[rows.start - len(read)])
            for match in read if is_chosen else ():
                similarity, is_remembered, n = match
                if is_remembered:
                    place, (source, target) = (
                        ("memory", n + 1),
                        self.engine.remembered(match),
                    )
                else:
                    place, source = ("document", lines[owners[n]].number), every[n].sentence.ids
                    target = written[n][0].hypothesis.ids
                texts = self.alphabet.source.decode([source]) + self.alphabet.target.decode(
                    [target]
                )
                retrieved[owners[rows.start]].append(Retrieved(*place, similarity, *texts))
        of_lines = pieces.grouped(written, list(map(len, by_line)))
        joined = [
            self._join(lines[n], *own, found)._replace(
                retrieved=retrieved[n], earlier=earlier.get(n, 0)
            )
            for n, (own, found) in enumerate(zip(cut, of_lines, strict=True))
        ]
        return pieces.grouped(joined, sizes)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        plain = [in_known_characters(text, self.alphabet.knows) for text in texts]
        return self.alphabet.source.encode(plain)

    def _cut(self, line: Line, ids: list[int]) -> tuple[list[Piece], list[LineWarning]]:
        """The line's pieces: none for a line to copy, several for an over-long one."""
        text, number, tokenizer = line.text, line.number, self.alphabet.source
        forced = self.constraints.prefix(line.prefix, text, number)
        if len(forced) > self.engine.room[1]:
            raise UserError(f"The prefix of line {number} is too long for this model. Shorten it.")
        required = self.glossary.terms(text) if self.glossary else []
        # Lines such as "3 1 4" are copied, unless they are this model's task.
        is_text = has_letters(text) or self.model.reads_letterless or not self.alphabet.has_letters
        if not ids or not (is_text or forced or required):
            return [], []
        if self.repairs:
            required = self.alphabet.literals(
                text, not is_unspaced(self.model.source_lang), required
            )

        texts = pieces.for_model(
            text, len(ids), 0 if line.by_sentence else self.options.sentence_tokens
        )
        texts = [text] if len(pieces.sentences(line.prefix)) > 1 else texts
        sentences = [ids] if len(texts) == 1 else self._encode(texts)
        parts = [p for s in sentences if s for p in pieces.cut(s, line.longest, tokenizer)]
        warnings = []
        if len(parts) > len(sentences):
            message = (
                f"Line {number} has {len(ids)} tokens, more than {line.longest}, and is translated "
                f"in {len(parts)} pieces. One sentence a line translates better."
            )
            warnings.append(LineWarning(number, "pieces", message))
        elif len(sentences) > 1 and not line.by_sentence:
            message = f"Line {number} has several sentences, which are translated one by one."
            warnings.append(LineWarning(number, "sentences", message))

        lengths, offsets = list(map(len, parts)), np.zeros((0, 2), int)
        if required or self.annotator:
            offsets = self._offsets(text, texts, sentences)
        arcs = Annotation.of(text, offsets).cut(lengths) if self.annotator else [None] * len(parts)
        # What a cut goes through belongs to the piece in which it starts.
        stops, found = np.cumsum(lengths), []
        first_tokens = offsets[:, 1].searchsorted([own.start for own in required], "right")
        owners = stops[:-1].searchsorted(first_tokens, "right")
        for n, own in enumerate(np.split(offsets, stops[:-1])):
            sentence = Sentence(parts[n], () if n else forced, arcs[n])
            wanted = [required[index] for index in np.flatnonzero(owners == n)]
            found.append(Piece(sentence, text, own, wanted, "" if n else line.prefix.strip()))
        return found, warnings

    def _offsets(self, line: str, texts: list[str], sentences: list[list[int]]) -> np.ndarray:
        """[tokens, 2]: the place in the line of each id of `sentences`, which encode `texts`."""
        offsets, start, alphabet = [], 0, self.alphabet
        for text, ids in zip(texts, sentences, strict=True):
            start = line.index(text, start)
            offsets.append(start + token_offsets(text, ids, alphabet.source, alphabet.knows))
            start += len(text)
        return np.concatenate(offsets)

    def _without_loops(self, search: SearchFunction, tasks: list[Task]) -> list[list[Hypothesis]]:
        """A loop is searched again with repeats blocked.

        That search is greedy, since a half-trained model loops on most lines.
        """
        found = search(tasks, self.options)
        rows = [n for n, (best, *_) in enumerate(found) if best.is_cut and _loops(best.ids)]
        if rows and self.repairs and not (self.leaves_loops or self.options.sample):
            blocked = replace(self.options, beam=1, no_repeat_ngram=LOOP_NGRAM)
            for row, again in zip(rows, search([tasks[row] for row in rows], blocked), strict=True):
                found[row] = again
        return found

    def _edited(
        self,
        search: SearchFunction,
        tasks: list[Task],
        own: list[Piece],
        found: list[list[Hypothesis]],
    ) -> list[list[Written]]:
        """Each hypothesis with its text, which has all that the source requires."""
        alphabet = self.alphabet
        decode = alphabet.decode if self.repairs else lambda ids: alphabet.target.decode([ids])[0]
        written = [[Written(h, decode(h.ids)) for h in hypotheses] for hypotheses in found]
        drafts = {
            (row, rank): Draft(
                piece, alphabet.restore(text, piece.line, piece.required, len(piece.prefix))
            )
            for row, piece in enumerate(own)
            for rank, (_, text) in enumerate(written[row])
            if piece.required or UNKNOWN in text
        }
        editor = Editor(self.engine, alphabet, self.constraints.is_spaced, self.options)
        changed: dict[int, list[Task]] = defaultdict(list)
        for (row, rank), draft in zip(drafts, editor.complete(list(drafts.values())), strict=True):
            hypothesis, before = written[row][rank]
            written[row][rank] = Written(hypothesis, draft.text)
            old, new = alphabet.target.encode([before, draft.text])
            if old != new:  # It becomes context, in no more room than its window has kept for it.
                task = tasks[row]
                ids = new[: task.limit - 1] if self.engine.has_table else new
                changed[rank].append(task._replace(limit=len(ids) + 1, forced=ids))

        # Forced through the search, an edited translation gets its score in its context.
        rows = {task.window: row for row, task in enumerate(tasks)}
        forcing = replace(self.options, beam=1, n_best=1, mbr=False, mbr_metric="chrf")
        for rank, forced in changed.items():
            for task, (scored,) in zip(forced, search(forced, forcing), strict=True):
                old_one, text = written[rows[task.window]][rank]
                written[rows[task.window]][rank] = Written(
                    scored._replace(is_cut=old_one.is_cut), text
                )
        for row in {rows[task.window] for task in chain(*changed.values())}:
            if not self.options.sample:  # Edits may change the order, and make two the same.
                rising = sorted(written[row], key=lambda one: one.hypothesis.score)
                best = {one.text: one for one in rising}.values()
                written[row] = sorted(best, key=lambda one: -one.hypothesis.score)
        return written

    def _ranked(self, written: list[Written], piece: Piece) -> list[Written]:
        if not self.options.mbr:
            return written
        texts, device = [text for _, text in written], str(self.engine.networks[0].device)
        metric = metric_named(self.options.mbr_metric, self.model.target_lang, texts, device=device)
        (source,) = self.alphabet.source.decode([piece.sentence.ids])
        return [written[index] for index in rank_by_agreement(texts, metric, source)]

    def _join(
        self, line: Line, own: list[Piece], warnings: list[LineWarning], found: list[list[Written]]
    ) -> Translation:
        """A line's n-th candidate is made of the n-th hypothesis of each of its pieces."""
        if not own:
            copy = line.text.replace("\r", " ").replace("\n", " ") if line.text.strip() else ""
            return Translation([Candidate(copy, 0.0)], [], [])
        space, number = " " * self.constraints.is_spaced, line.number
        candidates = [
            Candidate(
                space.join(part.text for part in parts).replace(UNKNOWN, "\ufffd"),
                sum(part.hypothesis.score for part in parts),
            )
            for parts in zip(*found, strict=False)
        ]
        chosen = [written[0] for written in found]
        if any(part.hypothesis.is_cut for part in chosen):
            message = (
                f"The translation of line {number} was cut off at the length limit. If the model "
                "is not at fault, split the line or raise decoding.max_length_ratio."
            )
            warnings.append(LineWarning(number, "cut", message))
        if any(UNKNOWN in part.text for part in chosen):
            message = (
                f"The translation of line {number} has \ufffd for a character that the model's "
                "vocabulary lacks. Give the word in a glossary, or fine-tune on text that has it."
            )
            warnings.append(LineWarning(number, "unknown", message))
        read = [
            (piece.sentence, part.hypothesis.ids) for piece, part in zip(own, chosen, strict=True)
        ]
        return Translation(candidates, warnings, read)


def log_warnings(lines: Iterable[Translation]) -> None:
    for message in summarize(warning for line in lines for warning in line.warnings):
        log.warning(message)


def summarize(warnings: Iterable[LineWarning]) -> list[str]:
    """One message for each kind, however many lines it concerns."""
    by_kind, messages = defaultdict(list), []
    for warning in sorted(warnings):
        by_kind[warning.kind].append(warning)
    for first, *others in by_kind.values():
        named = ", ".join(str(warning.line) for warning in others[:NAMED_LINES])
        more = f" and {len(others) - NAMED_LINES:,} more" if others[NAMED_LINES:] else ""
        lines = f" The same goes for line{'s' * (len(others) > 1)} {named}{more}."
        messages.append(first.message + lines * bool(others))
    return messages


def _loops(ids: list[int]) -> bool:
    ngrams = [tuple(ids[n : n + LOOP_NGRAM]) for n in range(len(ids) - LOOP_NGRAM + 1)]
    return len(set(ngrams)) < len(ngrams)
