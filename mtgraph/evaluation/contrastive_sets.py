"""Readers of the public contrastive test sets, each known by the shape of its JSON."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mtgraph.data.formats.lines import read_chunks, read_lines
from mtgraph.errors import UserError

VOITA_SEPARATOR = " _eos "


@dataclass(frozen=True)
class Item:
    """One question of a contrastive set.

    source: the context sentences, then the sentence in question.
    candidates: translations of all of them. The first candidate is the right one.
    right_index: where the file has that candidate.
    """

    source: list[str]
    candidates: list[list[str]]
    phenomenon: str
    distance: int | None
    right_index: int = 0


def read_items(path: Path, context_files: Sequence[Path] | None = None) -> list[Item]:
    try:
        content = json.loads("".join(read_chunks(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fetch it again.") from None
    if not content or not isinstance(content, dict | list):
        raise UserError(f"{path} holds no contrastive items. See docs/context-tests.md.")

    if isinstance(content, dict) and all(map(str.isdecimal, content)):
        # DiscEvalMT's own script reads scores in the order of these numbers.
        content = dict(sorted(content.items(), key=lambda block: (len(block[0]), block[0])))
    items = []
    entries = content.items() if isinstance(content, dict) else enumerate(content, 1)
    for name, entry in entries:
        try:
            items += [_checked(item) for item in _parse(entry, path.stem)]
        except (
            KeyError,
            IndexError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            known = {KeyError: f"it has no {error}", ValueError: str(error)}
            problem = known.get(type(error), "a field is null, or of the wrong type")
            raise UserError(
                f"{path}, item {name}: {problem}. Use the format of DiscEvalMT, of Voita et al. "
                "or of ContraPro."
            ) from None
    return _with_context(items, path, context_files) if context_files else items


def read_hits(path: Path, items: list[Item]) -> list[bool]:
    """Which items another system got right, by its score for each candidate, one a line.

    The scores are losses, or log-probabilities if none is above 0. A tie is a miss.
    """
    scores = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            scores += [float(line)] if line.strip() else []
        except ValueError:
            scores.append(math.nan)
        if scores and math.isnan(scores[-1]):
            raise UserError(f"{path}, line {number}: this is no score. Write one number a line.")
    if len(scores) != (wanted := sum(len(item.candidates) for item in items)):
        raise UserError(
            f"{path} has {len(scores):,} scores, and the set has {wanted:,} candidates. Give one "
            "for each, in the set's order."
        )
    if min(scores) < 0 < max(scores):
        raise UserError(f"{path} has scores above and below 0. Give losses or log-probabilities.")
    losses, hits = map(abs, scores), []
    for item in items:
        rivals = list(islice(losses, len(item.candidates)))
        hits.append(rivals.pop(item.right_index) < min(rivals))
    return hits


def _parse(entry: dict[str, Any], default_phenomenon: str) -> Iterator[Item]:
    if "dst" in entry:
        if not isinstance(entry["dst"], list):
            raise ValueError("dst is not a list of candidates")
        candidates = [text.split(VOITA_SEPARATOR) for text in entry["dst"]]
        # Table tools save a 1 as 1.0 or as "1".
        index = str(entry["true_ind"]).removesuffix(".0")
        if not index.isdecimal() or int(index) >= len(candidates):
            raise ValueError("true_ind is not the number of a candidate, counting from 0")
        candidates.insert(0, candidates.pop(int(index)))
        phenomenon = entry.get("phenomenon", default_phenomenon)
        source = entry["src"].split(VOITA_SEPARATOR)
        yield Item(source, candidates, phenomenon, entry.get("ctx_dist"), int(index))
    elif "errors" in entry:
        texts = [entry["ref segment"], *(error["contrastive"] for error in entry["errors"])]
        pronouns = f"{entry['src pronoun']}:{entry['ref pronoun']}".lower()
        yield Item([entry["src segment"]], [[t] for t in texts], pronouns, entry["ante distance"])
    elif "examples" in entry:
        for example in entry["examples"]:
            pair = [example["trg"]["correct"], example["trg"]["incorrect"]]
            yield Item(example["src"], pair, entry.get("type", default_phenomenon), 1)
    else:
        for pair in entry["trg"]:
            right = pair["correct"] if "correct" in pair else pair["semi-correct"]
            phenomenon = pair.get("type", default_phenomenon)
            yield Item(entry["src"], [right, pair["incorrect"]], phenomenon, 1)


def _checked(item: Item) -> Item:
    for text in [item.source, *item.candidates]:
        if not isinstance(text, list) or not all(isinstance(line, str) for line in text):
            raise ValueError("a sentence is not text")
        if len(text) != len(item.source):
            raise ValueError("the source and a candidate differ in their number of sentences")
    if len(item.candidates) < 2 or not item.source[-1].strip():
        raise ValueError("it needs a source sentence and two or more candidates")
    distance = None if item.distance is None else int(item.distance)
    return replace(item, phenomenon=str(item.phenomenon), distance=distance)


def _with_context(items: list[Item], path: Path, files: Sequence[Path]) -> list[Item]:
    """ContraPro's script writes the same number of context lines for each candidate, in order."""
    sources, targets = (list(read_lines(file)) for file in files)
    candidates = sum(len(item.candidates) for item in items)
    size, rest = divmod(len(sources), candidates)
    if rest or not size or len(sources) != len(targets):
        raise UserError(
            f"{files[0]} and {files[1]} have {len(sources)} and {len(targets)} lines. Both need "
            f"the same multiple of the {candidates} candidates in {path}."
        )
    joined, start = [], 0
    for item in items:
        # Blank lines stand where a document has no earlier sentence.
        lines = [line for line in range(start, start + size) if sources[line].strip()]
        source = [*(sources[line] for line in lines), *item.source]
        before = [targets[line] for line in lines]
        joined.append(
            replace(item, source=source, candidates=[before + c for c in item.candidates])
        )
        start += size * len(item.candidates)
    return joined
