"""A source with a better and a worse translation, as Hugging Face's sets and ALMA-R have them."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from mtgraph.data.formats.names import best_matches, language_match
from mtgraph.data.formats.rows import Layout
from mtgraph.errors import UserError

Preference = tuple[str, str]  # chosen, rejected
_REJECTED = ("rejected", "reject")
_ALMA_SYSTEMS, _ALMA_SCORES = ("ref", "gpt4", "alma"), ("kiwi", "xcomet", "kiwi_xcomet")


class Reference(str):
    """A training pair's target, which brings a preference with it."""

    preference: Preference


def preference_of(target: str) -> Preference:
    return target.preference if isinstance(target, Reference) else ("", "")


def has_preference(names: Iterable[str]) -> bool:
    known = {name.strip().lower() for name in names}
    return "chosen" in known and not known.isdisjoint(_REJECTED)


def table_records(
    rows: Iterator[tuple[int, list[str]]], path: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    """The first of `rows` is the header."""
    own = ("prompt", "chosen", *_REJECTED)
    names = [n.lower() if n.lower() in own else n for n in map(str.strip, next(rows)[1])]
    for line, cells in rows:
        if "".join(cells).strip():
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} column(s), where the header has "
                    f"{len(names)}. Mend the line."
                )
            yield line, dict(zip(names, cells, strict=False))


def split_record(
    record: dict[str, Any], layout: Layout, path: Path, line: int
) -> tuple[dict[str, Any], Preference | None]:
    """The record as a plain pair, and any preference.

    `prompt` and `chosen` stand in where it has no other source or reference.
    """
    if "chosen" not in record or not has_preference(record) or layout.purpose == "output":
        is_alma = layout.is_training and "language_pair" in record
        return record, _alma_preference(record, layout.langs[-1]) if is_alma else None
    where, worse = f"{path}, line {line}", next(filter(record.__contains__, _REJECTED), "rejected")
    chosen, rejected = (_said(record, key, "assistant", where) for key in ("chosen", worse))
    more = {"direction": record["directions"]} if "directions" in record else {}  # X-ALMA's
    for role in _lacking(tuple(record), layout.langs, layout.roles):
        if role == "target":
            more[role] = chosen
        elif "prompt" in record or isinstance(record["chosen"], list):
            more[role] = _said(record, "prompt" if "prompt" in record else "chosen", "user", where)
    return record | more, (chosen, rejected)


def with_preference(texts: list[str], preference: Preference, layout: Layout) -> list[str]:
    """A row's texts, each on one line, with the preference on its first reference."""
    whole = [*texts, *preference]
    if any("\n" in text.strip() for text in whole):
        layout.notice(
            "Line breaks in the preferences became spaces. If `prompt` holds an instruction, put "
            "the sentence alone into a field `source`.",
            logging.WARNING,
        )
    source, target, *further, chosen, rejected = (" ".join(t.strip().splitlines()) for t in whole)
    reference = Reference(target)
    reference.preference = chosen, rejected
    return [source, reference, *further]


@lru_cache(64)
def _lacking(names: tuple[str, ...], langs: tuple[str, ...], roles: tuple[str, ...]) -> list[str]:
    return [r for lang, r in zip(langs, roles, strict=True) if not best_matches(names, lang, r)]


def _said(record: dict[str, Any], key: str, role: str, where: str) -> str:
    """The field's text. Of a conversation, that is the last message of `role`."""
    value = record.get(key)
    if isinstance(value, list):
        own = [turn for turn in value if isinstance(turn, dict) and turn.get("role") == role]
        value = own[-1].get("content") if own else value
    if not isinstance(value, str | None):
        raise UserError(f"{where}: {key} must be text, or a list of messages with the role {role}.")
    if value and value.encode(errors="ignore").decode() != value:
        raise UserError(f"{where}: {key} holds half a surrogate pair. Mend the escape.")
    return value or ""


def _alma_preference(record: dict[str, Any], target_lang: str) -> Preference | None:
    """The best and the worst of three translations by their scores, unless people ranked two."""
    pair = str(record.get("required_directions") or "").split("-")[1:]
    pair = pair or str(record["language_pair"]).split("-")
    lang = next((code for code in pair if language_match(code, target_lang)), None)
    texts, scores = {}, {}
    for system in _ALMA_SYSTEMS if lang else ():
        text = record.get(str(lang) if system == "ref" else f"{system}_{lang}")
        values = (record.get(f"{system}_{lang}_{name}") for name in _ALMA_SCORES)
        given = [value for value in values if isinstance(value, int | float)]
        if text and isinstance(text, str):
            texts[system] = text
            if given and math.isfinite(score := fmean(given)):
                scores[text] = score
    delta = record.get("Delta")
    if isinstance(delta, int | float) and abs(delta) > 0 and {"gpt4", "alma"} <= texts.keys():
        return (texts["gpt4"], texts["alma"]) if delta > 0 else (texts["alma"], texts["gpt4"])
    return (
        (max(scores, key=scores.__getitem__), min(scores, key=scores.__getitem__))
        if scores
        else None
    )
