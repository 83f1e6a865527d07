"""A decoder-only model's tokenizer, which cuts a sentence as it is cut within its prompt."""

import re
import string
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from functools import cached_property
from itertools import takewhile

import numpy as np

from mtgraph.errors import require
from mtgraph.tokenizers.huggingface import JsonTokenizer
from mtgraph.tokenizers.protocol import Framing, without_spaces
from mtgraph.tokenizers.templates import Template

# It takes the place of a prompt's control tokens, which no text can reach. No line holds it.
CONTROL = "\ufdd0\n\ufdd0"
# How sentences may begin and end. The ids around all of them are the prompt's own.
PROBES = (*string.ascii_letters, *string.punctuation, "1", "a.", "The", "я", "中", "。", "“", "”")
LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class PromptedTokenizer(JsonTokenizer):
    """A token that may join a sentence to its prompt, as " The" and ".\\n" do, is the sentence's.

    So a `Framing` and the sentences' ids together are the ids of the whole text.
    """

    _before = _after = ""
    _head: Sequence[int] = ()
    _tail: Sequence[int] = ()

    def __init__(
        self,
        content: bytes,
        size: int,
        specials: Collection[str],
        banned: Sequence[int],
        controls: str = "",
    ) -> None:
        super().__init__(content, size, specials, banned, controls)
        framed = self._backend.encode("a")
        self.start = framed.ids[: framed.special_tokens_mask.index(0)]
        self._backend.post_processor = None
        library = require("tokenizers", "pretrained")
        self._backend.add_tokens([library.AddedToken(CONTROL, normalized=False)])
        self._control = self._backend.token_to_id(CONTROL)
        longest_first = sorted(self.controls & self.ids.keys(), key=len, reverse=True)
        self._spelt_control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def sides(self, template: Template) -> tuple["PromptedTokenizer", "PromptedTokenizer"]:
        """For the sources and the targets. They serve the same prompt in other languages too."""
        source, target = copy(self), copy(self)
        source._before = self._near(template.first, -1)
        source._after = self._near(template.cue, 0)
        source._head, source._tail = self._around(source._before, source._after)
        cue = self._near("a" + template.cue, -1)
        space = "" if cue.endswith(CONTROL) and not template.is_chat else template.space
        target._before = cue + space
        target._head = _common([self._cut(cue), self._around(target._before, "")[0]])
        return source, target

    def framing(self, template: Template, end: int, ends: Iterable[int]) -> Framing:
        """Of the source's tokenizer. end, ends: the tokens with which the model ends a text."""
        first = self._around(template.first, template.cue)
        later = self._around("a" + template.later, template.cue)[0][len(self._cut("a")) :]
        opening = (*(() if template.is_chat else self.start), *first[0])
        stops = {row: () for row in (end, *ends) if row < len(self)} | self._line_breaks
        if not later or (later[0] not in stops and self.table[later[0]] not in self.controls):
            later = (end, *later)
        shared = _common([opening[::-1], later[:0:-1]])[::-1]
        merges = [
            (row, ids)
            for row, ids in stops.items()
            if ids and self.table[row] == "".join(self.table[n] for n in (*ids, later[0]))
        ]
        return Framing(
            source_prefix=shared,
            source_suffix=first[1],
            start=(*opening, end)[0],
            end=later[0],
            opening=opening[: len(opening) - len(shared)],
            separator=later[1 : len(later) - len(shared)],
            stops=tuple(sorted(stop for stop in stops.items() if stop[0] != later[0])),
            merges=tuple(merges),
        )

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        found = self._backend.encode_batch_fast(list(map(self._within, lines)))
        return [self._own(line, each.ids)[0] for line, each in zip(lines, found, strict=True)]

    def offsets(self, line: str, ids: Sequence[int]) -> np.ndarray:
        whole = self._backend.encode(self._within(line))
        if (first := self._own(line, whole.ids)[1]) is None:
            return super().offsets(line, ids)
        found = np.array(whole.offsets[first : first + len(ids)], np.int64).reshape(-1, 2)
        text = line.strip()
        found = (found - len(self._before)).clip(0, len(text)) + line.index(text)
        return without_spaces(found, line)

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        before, after = self._edges
        texts = (LINE_BREAK.sub(" ", text).strip() for text in super().decode(sentences))
        return [text.removeprefix(before).removesuffix(after) for text in texts]

    def knows(self, character: str) -> bool:
        """A language model has learnt to read and write what it spells in bytes."""
        return not self.loses(character)

    @cached_property
    def forbidden(self) -> list[int]:
        """A line break is allowed, as it ends the translation."""
        return list(self._banned)

    @cached_property
    def _edges(self) -> tuple[str, str]:
        """The signs of the prompt that a sentence's ids hold."""
        before, _, after = self._text(self.encode(["7"])[0]).strip().partition("7")
        return before, after

    @cached_property
    def _line_breaks(self) -> dict[int, tuple[int, ...]]:
        """Each token that holds one, with the ids of its text up to there."""
        pattern = re.compile("[Ċč\n\r]" if self.is_byte_level else "[\n\r]|^<0x0[AD]>$")
        found = ((row, pattern.search(piece)) for row, piece in enumerate(self.table))
        texts = {row: match.string[: match.start()] for row, match in found if match}
        cut = self._backend.model.tokenize
        return {row: tuple(token.id for token in cut(text)) for row, text in texts.items()}

    def _within(self, line: str) -> str:
        return self._before + line.strip().replace("\n", " ") + self._after

    def _own(self, line: str, ids: list[int]) -> tuple[list[int], int | None]:
        """The line's part of the ids of `_within`, and where that starts."""
        first, stop = len(self._head), len(ids) - len(self._tail)
        if not line.strip():
            return [], first
        if first < stop and (*ids[:first], *ids[stop:]) == (*self._head, *self._tail):
            return ids[first:stop], first
        # It has merged with more of the prompt than any probe did.
        return super().encode([line.replace("\n", " ")])[0], None

    def _near(self, text: str, side: int) -> str:
        """What of `text` may change how a sentence after it (-1) or before it (0) is cut."""
        parts = self._spelt_control.split(text)
        control = CONTROL * (len(parts) > 1)
        return control + parts[-1] if side else parts[0] + control

    def _around(self, before: str, after: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids of these two that are the same for any sentence between them."""
        found = [self._cut(before + probe + after) for probe in PROBES]
        return _common(found), _common([ids[::-1] for ids in found])[::-1]

    def _cut(self, prompt: str) -> list[int]:
        """The ids of a prompt's own text, which may spell control tokens."""
        controls = iter([self.ids[piece] for piece in self._spelt_control.findall(prompt)])
        ids = self._backend.encode(self._spelt_control.sub(CONTROL, prompt)).ids
        return [next(controls, row) if row == self._control else row for row in ids]


def _common(sequences: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """What they all begin with."""
    columns = takewhile(lambda column: len({*column}) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)
