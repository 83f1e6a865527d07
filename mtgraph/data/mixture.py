"""Each training corpus's tags, and its share of an epoch: by its weight, or by the temperature."""

import logging
from collections import Counter
from dataclasses import replace

from mtgraph.config.directions import Direction
from mtgraph.data.corpus import Corpus
from mtgraph.data.store import Part, Split
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords

log = logging.getLogger(__name__)


def mix(
    splits: dict[Direction, Split], corpora: list[Corpus], subwords: Subwords, temperature: float
) -> None:
    """Give the parts their passes and framing. `corpora` are those of all the parts, in order."""
    sizes = [len(part.lines) for split in splits.values() for part in split.parts]
    remaining = zip(corpora, _passes(corpora, sizes, temperature), strict=True)
    for direction, split in splits.items():
        framed = subwords.for_languages(*direction)
        split.parts = [
            replace(part, passes=passes, framing=framed.tagged_framing(corpus.tag))
            for part, (corpus, passes) in zip(split.parts, remaining, strict=False)
        ]
        if not any(part.passes and part.framing == framed.framing for part in split.parts):
            log.warning(
                f"Nothing of {direction} is trained without a corpus tag, but all translation is "
                "without one. Leave one of its corpora untagged, with a weight above 0."
            )


def format_shares(parts: list[Part]) -> str:
    total, width = parts[-1].lines.stop, max(24, *(len(part.name) for part in parts))
    rows = [("training corpus", "pairs", "share", "passes")] + [
        (p.name, f"{len(p.lines):,}", f"{p.passes * len(p.lines) / total:.1%}", f"{p.passes:,.2f}")
        for p in parts
    ]
    return "\n".join(
        f"{name:<{width}}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows
    )


def _passes(corpora: list[Corpus], sizes: list[int], temperature: float) -> list[float]:
    """How often an epoch goes through each. In all, it has as many pairs as they have."""
    is_weighted = any(corpus.weight is not None for corpus in corpora)
    # What is drawn as one: an entry of the config, or without weights a whole direction.
    groups = [(corpus.layout.langs, corpus.entry * is_weighted) for corpus in corpora]
    pairs: Counter[tuple] = Counter()
    for group, size in zip(groups, sizes, strict=True):
        pairs[group] += size
    weights = {}
    for group, corpus in zip(groups, corpora, strict=True):
        given = 1 if corpus.weight is None else corpus.weight
        weights[group] = given if is_weighted else pairs[group] ** (1 / temperature)
        if weights[group] and not pairs[group]:
            raise UserError(
                f"No training pair of {corpus} is left, so it cannot get its share. Check the "
                "files, dataset.max_length and .max_ratio, and that it is no dev or test set."
            )
    if not (total := sum(weights.values())):
        raise UserError("Every corpus of dataset.train has the weight 0. Raise one.")
    exact = [weights[group] / total * sum(sizes) / (pairs[group] or 1) for group in groups]
    # Rounded, since a power's last bit may depend on the machine.
    return [float(f"{passes:.10g}") for passes in exact]
