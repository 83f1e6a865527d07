"""Does the model find the right translation likelier than its minimally different rivals?"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mtgraph.data.windows import window_ranges
from mtgraph.errors import UserError
from mtgraph.evaluation.contrastive_sets import Item, read_items
from mtgraph.evaluation.kept import Kept
from mtgraph.evaluation.significance import (
    accuracy_interval,
    describe_interval,
    describe_p,
    mcnemar,
    ratio_interval,
)
from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """A model's answer to an item: each candidate's log-probability, the right one's first.

    item: with the context that the model read.
    """

    item: Item
    scores: list[float]

    @property
    def is_correct(self) -> bool:
        """A tie is a miss."""
        return all(self.scores[0] > rival for rival in self.scores[1:])

    @property
    def losses(self) -> list[float]:
        """In the order of the set's file, as the sets' own scripts take them."""
        losses = [-score for score in self.scores]
        losses.insert(self.item.right_index, losses.pop(0))
        return losses


def evaluate_contrastive(
    translator: Translator,
    path: Path,
    context: str = "own",
    context_files: Sequence[Path] | None = None,
) -> dict[str, Any]:
    return summarize(answer(translator, read_items(path, context_files), context))


def answer(
    translator: Translator, items: list[Item], context: str, kept: Kept | None = None
) -> list[Answer]:
    """`context` is "own", "none", "other" for that of another item, or a number of sentences."""
    is_missed = translator.model.context and context not in ("none", "other")
    if is_missed and all(len(item.source) == 1 for item in items):
        log.warning("This set holds no context. Name ContraPro's with --context-files.")
    if context == "other":
        items = _with_other_context(items)
    items = [_fitted(item, translator, context) for item in items]

    # Each distinct pair is scored once, so that equal candidates tie exactly.
    pairs = list({(tuple(i.source), tuple(c)): None for i in items for c in i.candidates})

    def score() -> list[Any]:
        log.info("Scoring %d candidates.", len(pairs))
        scored = translator.score_documents([s for s, _ in pairs], [t for _, t in pairs])
        return [sentences[-1] for sentences in scored]

    key = translator.model.source_lang, translator.model.target_lang, pairs
    scores = dict(zip(pairs, kept.get(key, score) if kept else score(), strict=True))
    return [Answer(i, [scores[tuple(i.source), tuple(c)] for c in i.candidates]) for i in items]


def summarize(
    answers: list[Answer], others: Mapping[str, list[Answer]] | None = None
) -> dict[str, Any]:
    """Accuracy in percent, overall, by phenomenon and by distance; and tests against `others`."""
    items, hits = [a.item for a in answers], [a.is_correct for a in answers]
    against = {}
    for name, theirs in (others or {}).items():
        their_hits = [a.is_correct for a in theirs]
        gains = 100 * (np.array(hits, int) - their_hits)
        against[name] = summarize(theirs) | {
            "gain": float(gains.mean()),
            "gain_interval": ratio_interval(gains, np.ones(len(gains))),
            "p": mcnemar(hits, their_hits),
        }
    return {
        **_accuracy(hits),
        "chance": 100 * float(np.mean([1 / len(item.candidates) for item in items])),
        "by_phenomenon": _accuracy_by([item.phenomenon for item in items], hits),
        "by_distance": _accuracy_by([item.distance for item in items], hits),
        **({"against": against} if against else {}),
    }


def describe(result: dict[str, Any]) -> str:
    def interval(own: dict[str, Any]) -> str:
        return describe_interval(own["interval"], ".1f")

    lines = [
        f"Contrastive accuracy {result['accuracy']:.1f}% of {result['items']} items "
        f"(chance is {result['chance']:.1f}%), 95% interval {interval(result)}"
    ]
    for prefix, groups in [("", result["by_phenomenon"]), ("distance ", result["by_distance"])]:
        for name, group in groups.items():
            lines.append(
                f"  {prefix + name:<24}{group['accuracy']:6.1f}% of {group['items']} "
                f"({interval(group)})"
            )
    for name, own in result.get("against", {}).items():
        lines.append(
            f"Against {name}, at {own['accuracy']:.1f}% ({interval(own)}): {own['gain']:+.1f} "
            f"points ({describe_interval(own['gain_interval'], '.1f')}), {describe_p(own['p'])}"
        )
    return "\n".join(lines)


def item_records(conditions: Mapping[str, list[Answer]]) -> list[dict[str, Any]]:
    """A record for each item under each condition."""
    records = []
    for condition, answers in conditions.items():
        for number, own in enumerate(answers, 1):
            item, (right, *rivals) = own.item, own.scores
            best = int(np.argmax(rivals))
            records.append(
                {
                    "condition": condition,
                    "item": number,
                    "phenomenon": item.phenomenon,
                    "distance": item.distance,
                    "correct": int(own.is_correct),
                    "margin": right - rivals[best],
                    "right_log_prob": right,
                    "rival_log_prob": rivals[best],
                    "source": item.source[-1],
                    "right": item.candidates[0][-1],
                    "rival": item.candidates[1 + best][-1],
                    "source_context": " ".join(item.source[:-1]),
                    "target_context": " ".join(item.candidates[0][:-1]),
                }
            )
    return records


def _fitted(item: Item, translator: Translator, context: str) -> Item:
    """The last sentence, and as many before it as fit into the model's window."""
    backwards = np.array([len(ids) for ids in translator.source_ids(item.source[::-1])])
    room = translator.model.context if context != "none" else 0
    kept = window_ranges(backwards, np.zeros(1), room)[0, 2]
    if room and translator.model.overlap:  # Such a model always reads the sentence before.
        kept = max(kept, 2)
    if context.isdecimal():
        kept = min(kept, int(context) + 1)
    return replace(
        item, source=item.source[-kept:], candidates=[c[-kept:] for c in item.candidates]
    )


def _with_other_context(items: list[Item]) -> list[Item]:
    donors = [item for item in items if len(item.source) > 1]
    if len({tuple(item.source[:-1]) for item in donors}) < 2:
        raise UserError("--context other needs items with different contexts. Use a larger set.")
    random = np.random.default_rng(0)
    changed = []
    for item in items:
        donor = item
        while donor.source[:-1] == item.source[:-1]:
            donor = donors[random.integers(len(donors))]
        candidates = [[*donor.candidates[0][:-1], c[-1]] for c in item.candidates]
        source = [*donor.source[:-1], item.source[-1]]
        changed.append(replace(item, source=source, candidates=candidates))
    return changed


def _accuracy(hits: list[bool]) -> dict[str, Any]:
    percent, count = 100 * sum(hits) / len(hits), len(hits)
    return {"accuracy": percent, "interval": accuracy_interval(percent, count), "items": count}


def _accuracy_by(labels: list[Any], hits: list[bool]) -> dict[str, Any]:
    groups = defaultdict(list)
    for label, hit in zip(labels, hits, strict=True):
        if label is not None:
            groups[label].append(hit)
    return {str(label): _accuracy(groups[label]) for label in sorted(groups)}
