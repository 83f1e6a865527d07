"""How a model without an encoder reads a window: as one text, in which pair follows pair.

opening, source_prefix, source, source_suffix, target,
end, separator, source_prefix, source, source_suffix, target, ...
"""

from collections.abc import Sequence, Sized
from dataclasses import replace

import numpy as np

from mtgraph.config.model import ModelConfig
from mtgraph.data.windows import Window
from mtgraph.tokenizers.protocol import Framing


def prompt_of(
    source: Sequence[int] | np.ndarray,
    is_first: bool,
    framing: Framing,
    earlier: Sequence[int] | np.ndarray = (),
) -> list[int]:
    """The tokens from the start of a window, or from the `earlier` target, up to this target."""
    before = framing.opening if is_first else (framing.closed(earlier)[1], *framing.separator)
    return [*before, *framing.source_prefix, *map(int, source), *framing.source_suffix]


def first_in_reach(
    sources: Sequence[Sized],
    targets: Sequence[Sized],
    first: int,
    framing: Framing,
    config: ModelConfig,
) -> int:
    """The earliest pair that the pair after `targets` reads, if the one before read from `first`.

    Where it might pass the trained length, the window slides on by half of that length.
    """
    around, done = len(prompt_of([], False, framing)), len(targets)
    sizes = [around + len(sources[n]) + len(targets[n]) for n in range(first, done)]
    # The translation to come is taken to be as long as a search allows by default.
    room = config.max_positions - len(framing.opening) - around - 3 * len(sources[done]) - 10
    if sum(sizes) <= room:
        return first
    return done - int((np.cumsum(sizes[::-1]) <= min(room, config.max_positions // 2)).sum())


def within_reach(window: Window, framing: Framing, config: ModelConfig) -> list[Window]:
    """The window as a decoder slides over it. Each own sentence is the own of one part."""
    parts, first, start, count = [], 0, window.context, len(window.source)
    for stop in range(1, count + 1):
        later = count
        if stop < count:
            later = first_in_reach(window.source, window.target[:stop], first, framing, config)
        if later > first and stop > start:
            source, target = window.source[first:stop], window.target[first:stop]
            parts.append(replace(window, source=source, target=target, context=start - first))
            start = stop
        first = later
    return parts
