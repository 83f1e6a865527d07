"""Chooses the search for the next sentence of each window, by the device and the constraints."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mtgraph.decoding.incremental import Ensemble
from mtgraph.decoding.lane_search import LaneSearch, Task
from mtgraph.decoding.options import Options
from mtgraph.decoding.search import Hypothesis, beam_search, sample
from mtgraph.translation.constraints import Constraints, Speller

# The beam gains a lane for each token of a sentence's terms, in a few sizes that batch well.
MORE_LANES = (4, 8, 16, 32)


def search_sentences(
    decoder: Ensemble, tasks: list[Task], speller: Speller, options: Options
) -> list[list[Hypothesis]]:
    """Terms are forced only on a sentence whose free translations lack one."""
    tasks = [task.longer(len(task.constraints.prefix)) for task in tasks]
    found = _without_terms(decoder, tasks, speller, options)
    lacking = defaultdict(list)
    for row, own in enumerate(task.constraints for task in tasks):
        if own.terms and not all(speller.has_terms(ids, own.terms) for ids, _ in found[row]):
            tasks[row] = tasks[row].longer(own.term_tokens)
            more = next((n for n in MORE_LANES if n >= own.term_tokens), MORE_LANES[-1])
            lacking[options.width + more].append(row)

    for width, rows in lacking.items():
        size = max(1, len(tasks) * options.width // width)  # No more lanes than the batch had.
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            search = LaneSearch(decoder, [tasks[row] for row in part], width, speller, options)
            for row, hypotheses in zip(part, search.run(), strict=True):
                found[row] = hypotheses
    return found


def _without_terms(
    decoder: Ensemble, tasks: Sequence[Task], speller: Speller, options: Options
) -> list[list[Hypothesis]]:
    if decoder.members[0].network.device.type != "cpu" or any(t.constraints.prefix for t in tasks):
        free = [task._replace(constraints=Constraints(task.constraints.prefix)) for task in tasks]
        return LaneSearch(decoder, free, options.width, speller, options).run()
    windows, sources, limits, _ = zip(*tasks, strict=True)
    decoder.begin(windows, limits)
    arguments = decoder, np.array(limits), speller.forbidden, options
    return sample(*arguments, sources) if options.sample else beam_search(*arguments)
