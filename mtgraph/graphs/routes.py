"""`graph=routed`: a query reads what is near in full, and each head chooses far spans to read.

The host lays out what is near. The choice depends on the states, so each layer makes its own.

RoPE knows only the distances that it was trained on. So the text is cut into chunks, and a chosen
span that is too many chunks back is moved near, by whole chunks, to lie as far back as is allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtgraph.graphs.limits import MAX_TOKENS, check_tokens
from mtgraph.graphs.upload import Movable
from mtgraph.targets import Target

SPAN = 16  # Tokens. Span s of a text has the positions from SPAN * s.
# A model's trained length has CHUNKS, and a chosen span lies at most FARTHEST of them back. Spans
# that lie closer draw too much attention, and farther ones are used less.
CHUNKS, FARTHEST = 8, 2
# The columns of `Routes.reads`, where each STOP is one past the last: a query's position, the place
# of its text's first token, the positions that it may see, the spans that are near, and the chunk
# to which chosen spans of earlier ones are moved.
POSITION, PLACE, SEEN, SEEN_STOP, NEAR, NEAR_STOP, MOVED_TO = range(7)


@dataclass(frozen=True)
class Routing:
    """The settings of `routed`. count: the spans that a head chooses. router: a user's, if any.

    rates: [D / 2], RoPE's, if chosen spans are moved to lie within the `trained` length.
    """

    near: int
    count: int
    max_distance: int
    router: Target | None = None
    rates: np.ndarray | None = None
    trained: int = CHUNKS * MAX_TOKENS

    @property
    def chunk(self) -> int:
        """In tokens, a multiple of SPAN."""
        return max(1, self.trained // CHUNKS // SPAN) * SPAN

    def reads_all(self, tokens: int, sentences: int) -> bool:
        """Whether such a text leaves no query a choice, so that its graph is `dense`."""
        return sentences == 1 or tokens <= self.near + self.count * SPAN

    def moving(self, rates: np.ndarray, trained_length: int) -> "Routing":
        return replace(self, rates=rates, trained=trained_length)


@dataclass(frozen=True)
class Text:
    """Consecutive queries that choose among the same `spans`, which begin at `place`.

    pooled: in decoding, what earlier steps have pooled, by each layer's cache of keys.
    """

    rows: slice
    place: int
    spans: int
    pooled: Any = None


@dataclass(frozen=True, eq=False)
class Routes(Movable):
    """All that attention needs to choose a batch's edges, and to run on them.

    table: int32 [queries, 7], on the host. reads: the same, on the device.
    slots: int32 [places], the key at each position of each text.
    penalties: [types], added to the scores. With `reads_first` and `reads_chosen`, they serve
        to knock edges out.
    """

    routing: Routing
    texts: Sequence[Text]
    table: np.ndarray
    reads: Tensor
    slots: Tensor
    penalties: Tensor | None = None
    reads_first: bool = True
    reads_chosen: bool = True
    pools, has_types = None, True  # As `Edges` has them.

    @staticmethod
    def of(
        routing: Routing,
        texts: Sequence[Text],
        positions: np.ndarray,
        places: np.ndarray,
        sentences: Sequence[np.ndarray],
        stops: np.ndarray,
        slots: Tensor,
    ) -> "Routes":
        """For each query: its position, its text's place, its sentence's start and stop, and the
        stop of what it may see.
        """
        check_tokens(int(stops.max()))
        spans, (first, last) = -(-stops // SPAN), sentences
        # Past the trained length, at least half a chunk is near.
        reach = np.maximum(routing.near, routing.chunk // 2 * (positions >= routing.trained))
        near = np.minimum(first, positions - reach).clip(0) // SPAN
        near_stop = np.minimum(-(-np.maximum(last, positions + 1 + reach) // SPAN), spans)
        has_choice = spans - (near_stop - near) > routing.count
        near, near_stop = near * has_choice, np.where(has_choice, near_stop, spans)
        moved_to = positions // routing.chunk - FARTHEST
        columns = positions, places, 0 * stops, stops, near, near_stop, moved_to
        table = np.stack(columns, 1, dtype=np.int32)
        return Routes(routing, texts, table, torch.from_numpy(table), slots)

    @staticmethod
    def of_windows(routing: Routing, windows: Sequence[Sequence[int]], causal: bool) -> "Routes":
        """windows: the lengths of the sentences of each."""
        sizes, lengths = np.concatenate(windows), np.array(list(map(sum, windows)))
        starts, rows = lengths.cumsum() - lengths, np.arange(lengths.sum())
        places = starts.repeat(lengths)
        ends = sizes.cumsum().repeat(sizes) - places
        pairs = zip(starts.tolist(), lengths.tolist(), strict=True)
        texts = [Text(slice(start, start + n), start, n // SPAN) for start, n in pairs]
        stops = rows - places + 1 if causal else lengths.repeat(lengths)
        sentences, slots = (ends - sizes.repeat(sizes), ends), torch.from_numpy(rows).int()
        return Routes.of(routing, texts, rows - places, places, sentences, stops, slots)

    def within(self, reach: int) -> "Routes":
        """A layer with a window reads all of it, and nothing else."""
        table, positions = self.table.copy(), self.table[:, POSITION]
        table[:, SEEN] = first = np.maximum(positions + 1 - reach, 0)
        table[:, SEEN_STOP] = stop = np.minimum(positions + reach, table[:, SEEN_STOP])
        table[:, NEAR], table[:, NEAR_STOP] = first // SPAN, -(-stop // SPAN)
        return replace(self, texts=(), table=table, reads=torch.from_numpy(table))

    @property
    def shape(self) -> tuple[int, None]:
        return len(self.table), None

    @cached_property
    def near_width(self) -> int:
        """The most spans that are near one query."""
        return int((self.table[:, NEAR_STOP] - self.table[:, NEAR]).max())

    @cached_property
    def turns(self) -> Tensor:
        """[shifts, 2, D]. For a query q, q * turns[n, 0] + q.roll(D / 2) * turns[n, 1] meets keys
        as if they lay n chunks nearer.
        """
        rates = np.zeros(0) if self.routing.rates is None else self.routing.rates
        shifts = np.arange(max(self.table[:, MOVED_TO].max(), 0) + 1)
        angles = shifts[:, None] * self.routing.chunk * rates.astype(float)
        cos, sin = np.cos(angles), np.sin(angles)
        turns = np.stack([np.hstack([cos, cos]), np.hstack([sin, -sin])], 1, dtype=np.float32)
        return torch.from_numpy(turns).to(self.slots.device, non_blocking=True)

    @cached_property
    def key_count(self) -> int:
        return int(self.slots.max()) + 1

    def moved(self, keys: Tensor, shifts: Tensor) -> Tensor:
        """keys: [..., rows, D], as if each lay shifts[row] chunks later."""
        cos, sin = self.turns[shifts].unbind(1)
        return keys * cos - keys.roll(keys.shape[-1] // 2, -1) * sin

    def listed(self, chosen: Tensor, rows: slice | Tensor) -> Tensor:
        """All spans that these queries read, the near ones last: [H, rows, width]. -1 is none."""
        reads, chosen = self.reads[rows], chosen[:, rows].int()
        near = reads[:, NEAR, None] + torch.arange(self.near_width, device=reads.device).int()
        near = near.where(near < reads[:, NEAR_STOP, None], -1)
        return torch.cat([chosen, near.expand(len(chosen), -1, -1)], 2)
