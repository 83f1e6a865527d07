"""What each sentence of a document reads: a window cut from the text, or pairs that it recalls."""

import sys
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from mtgraph.config.model import RECALL
from mtgraph.data.annotations import Annotation
from mtgraph.data.recall import Match, Recall
from mtgraph.data.translation_memory import Ids, Memory
from mtgraph.data.windows import sliding_ranges, window_ranges
from mtgraph.decoding.options import Options
from mtgraph.errors import UserError
from mtgraph.graphs.limits import MAX_TOKENS
from mtgraph.model.prompts import prompt_of
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing


class Sentence(NamedTuple):
    """What is searched as one: a line's ids, or those of a part of a long line.

    forced: as in a `Task`.
    """

    ids: list[int]
    forced: Sequence[int] = ()
    annotation: Annotation | None = None


class Reading(NamedTuple):
    """A window: the pairs that are only read, and then its own sentences.

    Sentences are numbered through all documents. is_chosen: whether a `Recall` made it.
    """

    read: list[Match]
    own: range
    is_chosen: bool = False


@dataclass(frozen=True)
class Planner:
    """Makes the readings for an ensemble of networks. None outgrows the `room`.

    context, overlap: how documents are cut into windows, as by the keys of `dataset`.
    earlier: if given, a sentence reads just this many before it, and none after it.
    """

    networks: Sequence[Transformer]
    framing: Framing
    context: int = 0
    overlap: float = 0.0
    earlier: int | None = None
    memory: Memory | None = None

    @property
    def has_table(self) -> bool:
        return any(network.config.absolute_positions == "learned" for network in self.networks)

    @cached_property
    def room(self) -> tuple[int, int]:
        """The most source and target tokens of a window that a learned table has positions for."""
        configs, framing = [network.config for network in self.networks], self.framing
        tables = [c.max_positions for c in configs if c.absolute_positions == "learned"]
        rows = min(tables, default=sys.maxsize)
        source = rows - len(framing.source_prefix) - len(framing.source_suffix)
        return source, rows - len(framing.target_prefix) - 1

    def step_limit(self, sentence: Sentence, options: Options) -> int:
        """The most steps that its translation may take, the end included."""
        usual = options.step_limit(len(sentence.ids)) + len(sentence.forced)
        return min(usual, self.room[1] + 1)

    def plan(self, documents: Sequence[Sequence[Sentence]], options: Options) -> list[Reading]:
        """The `readings` of documents that are yet to be translated."""
        longest = [self.step_limit(sentence, options) - 1 for sentence in chain(*documents)]
        return self.readings([[s.ids for s in own] for own in documents], longest)

    def readings(
        self, documents: Sequence[Sequence[Ids]], target_lengths: Sequence[int]
    ) -> list[Reading]:
        """The `windows`, but chosen ones on `recall`, and in a document that matches the memory."""
        always = self.networks[0].topology.config["_target_"] == RECALL
        recalled = self._recalled(documents, target_lengths, always)
        chosen = {reading.own.start: reading for reading in recalled}
        cut = (replace(self, context=0) if always else self).windows(documents, target_lengths)
        plain = [
            Reading([Match(0, False, n) for n in range(first, start)], range(start, stop))
            for first, start, stop in cut
            if start not in chosen
        ]
        return sorted([*plain, *chosen.values()], key=lambda reading: reading.own.start)

    def windows(
        self, documents: Sequence[Sequence[Sized]], target_lengths: Sequence[int]
    ) -> list[tuple[int, int, int]]:
        """The first, start and stop sentence of each, as in `window_ranges`."""
        lengths = [len(ids) for document in documents for ids in document]
        starts = np.cumsum([0, *(len(document) for document in documents if document)])[:-1]
        cut = np.array(lengths), starts, self.context, self.overlap
        if self.earlier is None:
            spans = window_ranges(*cut)
        else:
            may_share = not (self.networks[0].config.encoder_layers or self.has_table)
            spans = sliding_ranges(*cut, self.earlier, may_share)

        def fits(first: int, stop: int) -> bool:
            return self._fits(lengths[first:stop], target_lengths[first:stop])

        found = []
        for first, start, last in spans.tolist():
            while start < last:
                first = next((n for n in range(first, start + 1) if fits(n, start + 1)), -1)
                if first < 0:
                    raise UserError(
                        "A sentence is too long for this model, which has positions for "
                        f"{self.room[0]} source and {self.room[1]} target tokens. Split it."
                    )
                stops = range(start + 1, last + 1)
                stop = start + bisect(stops, False, key=lambda n: not fits(first, n))
                found.append((first, start, stop))
                first, start = stop - bool(self.overlap), stop
        return found

    def waves(self, readings: Sequence[Reading]) -> list[list[Reading]]:
        """A window that reads the translations of another comes a wave later."""
        waves, wave_of = defaultdict(list), dict[int, int]()
        for reading in readings:
            awaited = [wave_of[m.number] + 1 for m in reading.read if not m.is_remembered]
            wave = max(awaited, default=0) * self.networks[0].config.target_context
            wave_of |= dict.fromkeys(reading.own, wave)
            waves[wave].append(reading)
        return list(waves.values())

    def sentences(self, reading: Reading, every: list[Sentence]) -> list[Sentence]:
        read = (
            Sentence(self.remembered(m)[0]) if m.is_remembered else every[m.number]
            for m in reading.read
        )
        return [*read, *every[reading.own.start : reading.own.stop]]

    def remembered(self, match: Match) -> tuple[list[int], list[int]]:
        """The source and target of a match in the memory."""
        assert self.memory
        pairs = self.memory.pairs
        return pairs.source[match.number].tolist(), pairs.target[match.number].tolist()

    def _recalled(
        self, documents: Sequence[Sequence[Ids]], target_lengths: Sequence[int], always: bool
    ) -> Iterator[Reading]:
        """Each sentence after its matches, less the weakest if they do not fit."""
        if not (always or self.memory):
            return
        recall = Recall.of(self.networks[0].topology.config, self.memory)
        openings = accumulate(map(len, documents), initial=0)
        for document, opening in zip(documents, openings, strict=False):
            found = list(recall.of_document(document, self.earlier if self.context else 0))
            if not (always or any(match.is_remembered for match in chain(*found))):
                continue
            for n, matches in enumerate(found):
                lengths = [
                    tuple(map(len, self.remembered(m)))
                    if m.is_remembered
                    else (len(document[m.number]), target_lengths[opening + m.number])
                    for m in [*matches, Match(1, False, n)]
                ]
                while matches and not self._fits(*zip(*lengths, strict=True)):
                    del matches[0], lengths[0]
                read = [
                    m if m.is_remembered else m._replace(number=opening + m.number) for m in matches
                ]
                yield Reading(read, range(opening + n, opening + n + 1), True)

    def _fits(self, source: Sequence[int], target: Sequence[int]) -> bool:
        """Whether a window of sentences of these lengths has `room`."""
        config, framing, others = self.networks[0].config, self.framing, len(source) - 1
        if not config.encoder_layers:  # Unless it slides, a window is one sequence.
            prompts = len(framing.opening) + len(source) * len(prompt_of([], False, framing))
            if prompts + sum(source) + sum(target) > MAX_TOKENS and not self.networks[0].slides:
                return False
        more = framing.between(config.running_text)
        written = sum(target) + others * more[1] if config.target_context else max(target)
        return sum(source) + others * more[0] <= self.room[0] and written <= self.room[1]
