"""Does the model find the right translation likelier than its minimally different rivals?"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph.data.windows import window_spans
from mtgraph.decoding.translator import Translator
from mtgraph.errors import UserError
from mtgraph.evaluation.contrastive_sets import Item, read_items

log = logging.getLogger(__name__)


def evaluate_contrastive(
    translator: Translator,
    path: Path,
    context: str = "own",
    context_files: Sequence[Path] | None = None,
) -> dict[str, Any]:
    """Accuracy in percent, overall, by phenomenon and by distance. A tie is a miss.

    `context` is "own", "none", or "other" for that of another item.
    """
    items = read_items(path, context_files)
    if translator.model.context and all(len(item.source) == 1 for item in items):
        log.warning(f"{path} holds no context. Name ContraPro's with --context-files.")
    if context == "other":
        items = _with_other_context(items)
    items = [_fitted(item, translator, context != "none") for item in items]

    # Each distinct pair is scored once, so that equal candidates tie exactly.
    pairs = list({(tuple(i.source), tuple(c)): None for i in items for c in i.candidates})
    scored = translator.score_documents([s for s, _ in pairs], [t for _, t in pairs])
    last_scores = {pair: scores[-1] for pair, scores in zip(pairs, scored, strict=True)}
    hits = []
    for item in items:
        right, *rivals = (last_scores[tuple(item.source), tuple(c)] for c in item.candidates)
        hits.append(all(right > rival for rival in rivals))  # type: ignore[operator]
    return {
        **_accuracy(hits),
        "chance": 100 * float(np.mean([1 / len(item.candidates) for item in items])),
        "by_phenomenon": _accuracy_by([item.phenomenon for item in items], hits),
        "by_distance": _accuracy_by([item.distance for item in items], hits),
    }


def describe(result: dict[str, Any]) -> str:
    lines = [
        f"Contrastive accuracy {result['accuracy']:.1f}% of {result['items']} items "
        f"(chance is {result['chance']:.1f}%)"
    ]
    for prefix, groups in [("", result["by_phenomenon"]), ("distance ", result["by_distance"])]:
        for name, group in groups.items():
            lines.append(f"  {prefix + name:<24}{group['accuracy']:6.1f}% of {group['items']}")
    return "\n".join(lines)


def _fitted(item: Item, translator: Translator, use_context: bool) -> Item:
    """The last sentence, and as many before it as fit into the model's window."""
    backwards = np.array([len(ids) for ids in translator.source_ids(item.source[::-1])])
    room = translator.model.context if use_context else 0
    _, kept = window_spans(backwards, np.zeros(1), room)[0]
    return replace(
        item, source=item.source[-kept:], candidates=[c[-kept:] for c in item.candidates]
    )


def _with_other_context(items: list[Item]) -> list[Item]:
    if len({tuple(item.source[:-1]) for item in items}) < 2:
        raise UserError("--context other needs items with different contexts. Use a larger set.")
    random = np.random.default_rng(0)
    changed = []
    for item in items:
        donor = item
        while donor.source[:-1] == item.source[:-1]:
            donor = items[random.integers(len(items))]
        candidates = [[*donor.candidates[0][:-1], c[-1]] for c in item.candidates]
        source = [*donor.source[:-1], item.source[-1]]
        changed.append(replace(item, source=source, candidates=candidates))
    return changed


def _accuracy(hits: list[bool]) -> dict[str, Any]:
    return {"accuracy": 100 * sum(hits) / len(hits), "items": len(hits)}


def _accuracy_by(labels: list[Any], hits: list[bool]) -> dict[str, Any]:
    groups = defaultdict(list)
    for label, hit in zip(labels, hits, strict=True):
        if label is not None:
            groups[label].append(hit)
    return {str(label): _accuracy(groups[label]) for label in sorted(groups)}
