"""Which columns of a table, or fields of a record, hold which side.

Columns named after languages need no more. Those named source and target run in the direction that
the row's own language fields give, or else the file's name.
"""

import logging
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mtgraph.data.formats.names import (
    ROLES,
    best_matches,
    find_document,
    is_filler,
    language_match,
    language_pair,
    title_role,
    titles_for,
    with_role,
    without_number,
    words,
)
from mtgraph.data.formats.rows import OTHER_LANGUAGE, TURNED, Layout
from mtgraph.data.languages import SUBTAG, is_code, similarity
from mtgraph.errors import UserError

_FORWARD, _BACKWARD, _FOREIGN, _UNSAID = "forward", "backward", "foreign", "unsaid"
_LANGUAGE = "(lang|language|locale)(code|id)?"
_LANGUAGE_FIELDS = (
    rf"(source|src|from){_LANGUAGE}|{_LANGUAGE}(source|src)",
    rf"(target|tgt|trg|ref|reference|to){_LANGUAGE}|{_LANGUAGE}(target|tgt|trg)",
    r"lp|(lang|language)?pair|(translation)?direction",
)


class Directions:
    """The directions in which one file's rows run, as far as it has been read."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.by_name = _BACKWARD if layout.is_backwards(path) else _FORWARD
        self.turned = self.foreign = 0
        self._first_lines: dict[str, int] = {}
        self._known: dict[tuple[str, ...], str] = {}

    def of_row(self, said: tuple[str, ...], line: int) -> str:
        """`said` is the row's source language, target language and language pair, or ""."""
        if (direction := self._known.get(said)) is None:
            direction = self._known[said] = _direction(_languages(*said), self.layout)
            self._first_lines.setdefault(direction, line)
            self._check(direction, said, line)
        return direction

    def report(self) -> None:
        layout, langs = self.layout, " and ".join(self.layout.langs)
        if self.foreign and not self._first_lines.keys() - {_FOREIGN}:
            raise UserError(f"{self.path} has no row in {langs}. Check the languages.")
        if _UNSAID in self._first_lines and not layout.columns:
            layout.warn_of_doubtful_name(self.path)
        layout.count(OTHER_LANGUAGE, self.foreign)
        layout.count(TURNED, self.turned)
        if self.turned:
            by_fields = _BACKWARD in self._first_lines
            layout.notice(
                f"{self.path}: {self.turned:,} row(s) run the other way, going by "
                f"{'their language fields' if by_fields else 'the name of the file'}, and are "
                f"turned, so that {layout.langs[0]} is the {layout.roles[0]}.",
                logging.INFO if by_fields else logging.WARNING,
            )

    def _check(self, direction: str, said: tuple[str, ...], line: int) -> None:
        may_drop = self.layout.is_training or self.layout.purpose == "glossary"
        if direction == _FOREIGN and not may_drop:
            marked = " to ".join(filter(None, said[:2])) or said[2]
            raise UserError(
                f"{self.path}, line {line}: the row is marked {marked[:80]}, so it lacks "
                f"{' or '.join(self.layout.langs)}. Check the languages, or keep only the rows of "
                "one pair."
            )
        lines = self._first_lines
        against_name = _FORWARD if self.by_name == _BACKWARD else _BACKWARD
        if _UNSAID in lines and against_name in lines:
            raise UserError(
                f"{self.path}, line {lines[_UNSAID]}: the row names no languages, though line "
                f"{lines[against_name]} does, so its direction is in doubt. Fill in its fields."
            )


class Fields:
    """The places of the sides, the references and the document in a row with these `names`."""

    def __init__(self, names: Sequence[str], line: int, directions: Directions) -> None:
        self.names, self.directions, self.layout = names, directions, directions.layout
        self.titles = titles_for(names, self.layout.purpose)
        self.where = f"{directions.path}, line {line}"
        joined = ["".join(words(name)) for name in names]
        self._language_fields = [
            next((i for i, name in enumerate(joined) if re.fullmatch(pattern, name)), None)
            for pattern in _LANGUAGE_FIELDS
        ]
        layout, sides = self.layout, len(self.layout.langs)
        if layout.columns:
            given = [self._given(column) for column in layout.columns]
            groups, self.document = given[:sides], next((g[0] for g in given[sides:]), None)
        else:
            groups = [self._found(*side) for side in zip(layout.langs, layout.roles, strict=True)]
            self.document = find_document(names)
            if sides == 2 and set(groups[0]) & set(groups[1]):
                raise self._in_doubt(layout.langs[1])
        self.places = self._flat(groups)
        self._by_direction = self._directed(groups)

    @property
    def width(self) -> int:
        """How many cells a row needs, whichever way it runs."""
        return 1 + max(chain(self.places, *self._by_direction.values(), [self.document or 0]))

    def in_row(self, values: Sequence[Any], line: int) -> list[int]:
        """The places of this row's texts. A row of other languages has none."""
        if not self._by_direction:
            return self.places
        said = tuple(
            str(values[place] or "").strip() if place is not None and place < len(values) else ""
            for place in self._language_fields
        )
        direction = self.directions.of_row(said, line)
        if direction == _FOREIGN:
            self.directions.foreign += 1
            return []
        if direction == _UNSAID and not self.layout.columns:
            direction = self.directions.by_name
        places = self._by_direction.get(direction, self.places)
        if not places:
            raise UserError(
                f"{self.directions.path}, line {line}: the row runs the other way, and has no "
                f"field in {self.layout.langs[0]}. Check the languages."
            )
        self.directions.turned += places != self.places
        return places

    def _given(self, column: str | tuple[str, ...]) -> list[int]:
        if not isinstance(column, str):
            return [self._given(one)[0] for one in column]
        if column in self.names:
            return [self.names.index(column)]
        if column.isdecimal() and 0 < int(column) <= len(self.names):
            return [int(column) - 1]
        raise UserError(
            f"{self.where}: no column {column}. Give dataset.columns by the file's own names, or "
            f"by numbers from 1 to {len(self.names)}."
        )

    def _found(self, lang: str, role: str | None) -> list[int]:
        is_flores = "iso_639_3" in self.names  # Its `id` is no Indonesian.
        matches = [] if is_flores else best_matches(self.titles, lang, role)
        if not matches and role == "target" and not is_flores:
            matches = best_matches([without_number(name) for name in self.titles], lang, None)
        if not matches and len(self.layout.langs) == 1:  # eng_Latn.jsonl, with a field `text`
            parts = re.findall(rf"[^\W_]+(?:{SUBTAG})?", name := self.directions.path.name)
            if not language_pair(name) and any(language_match(part, lang) for part in parts):
                matches = [index for index, name in enumerate(self.titles) if is_filler(name)]
        found = self._with_siblings(matches) if role == "target" else matches
        if not found or (role != "target" and len(found) > 1):
            raise self._in_doubt(lang)
        return found

    def _with_siblings(self, matches: list[int]) -> list[int]:
        """All of ref, ref2 and ref3. None, if the matches differ by more than such a number."""
        stems = [
            words(without_number(name).lower().replace("reference", "ref")) for name in self.titles
        ]
        if not matches or any(stems[index] != stems[matches[0]] for index in matches):
            return []
        siblings = [index for index, stem in enumerate(stems) if stem == stems[matches[0]]]
        return matches + [index for index in siblings if index not in matches]

    def _flat(self, groups: list[list[int]]) -> list[int]:
        """One place a side, and then those of the further references that are wanted."""
        if not all(groups):
            return []
        last = groups[-1] if self.layout.has_target else groups[-1][:1]
        if len(last) > 1:
            last = [self._reference(last, name) for name in self.layout.translators] or last
            titles = [self.names[place] or f"column {place + 1}" for place in last]
            self.layout.findings.references[:] = titles
        return [group[0] for group in groups[:-1]] + last

    def _reference(self, places: list[int], choice: str) -> int:
        for place in places:
            name = self.names[place]
            if choice in (name, name.removeprefix(without_number(name))):
                return place
        names = ", ".join(self.names[place] for place in places)
        raise UserError(f"{self.where}: no reference {choice}. Choose from {names}, or all.")

    def _directed(self, groups: list[list[int]]) -> dict[str, list[int]]:
        """The places in a row of each direction, if the titles leave that open."""
        layout, titles = self.layout, [self.titles[group[0]] for group in groups]
        has_fields = any(place is not None for place in self._language_fields)
        roles = [title_role(title) for title in titles]
        if layout.columns and len(roles) == 2 and roles.count(None) == 1:
            roles = [roles[0] or _opposite(roles[1]), roles[1] or _opposite(roles[0])]
        if None in (*roles, *layout.roles) or len(set(roles)) < len(roles):
            return {}
        holders = dict(zip(roles, groups, strict=True))
        for role in ROLES:
            found = with_role(self.titles, role)
            holders.setdefault(role, self._with_siblings(found))
        if not has_fields and (layout.columns or not all(holders.values())):
            return {}
        return {
            _FORWARD: self._flat([holders[role] for role in layout.roles]),
            _BACKWARD: self._flat([holders[_opposite(role)][:1] for role in layout.roles]),
        }

    def _in_doubt(self, lang: str) -> UserError:
        remedy = "name the columns after them" + self.layout.or_else("set dataset.columns=[A,B]")
        if self.layout.purpose == "output":
            remedy = "name the system's column hyp. A reference is no system's output"
        return UserError(
            f"{self.where}: cannot tell which of {', '.join(self.names)[:200]} holds {lang}. Check "
            f"the languages, or {remedy}."
        )


def _opposite(role: str | None) -> str:
    return ROLES[role == "source"]


def _languages(source: str, target: str, pair: str) -> list[str | None]:
    """The two languages that a row's fields name, as far as they do."""
    if is_code(source) or is_code(target):
        names = (lang.partition("(")[0] for lang in (source, target))  # Thai (Thailand)
        return [lang if is_code(lang) else None for lang in names]
    one = rf"([^\W\d_]+(?:{SUBTAG})*|[a-z]+[-_][a-z]{{2}})"
    found = re.fullmatch(rf"{one}(?:[ _-]to[ _-]|[\W_2]+){one}", pair[:80])
    return list(found.groups()) if found and all(map(is_code, found.groups())) else [None, None]


def _direction(said: list[str | None], layout: Layout) -> str:
    def fit(is_backward: bool) -> int:
        own = [said[(role == "target") != is_backward] for role in layout.roles]
        scores = [similarity(a, b) for a, b in zip(own, layout.langs, strict=True) if a]
        if is_backward and not scores and layout.other_lang:  # The row names only the other side.
            scores = [similarity(lang, layout.other_lang) for lang in said if lang]
        return sum(scores) if all(scores) else -1

    # Sides may be called src and tgt instead of by their languages.
    if not any(said) or not all(is_code(lang) and not title_role(lang) for lang in layout.langs):
        return _UNSAID
    if max(fit(False), fit(True)) < 0:
        return _FOREIGN
    if fit(True) > fit(False):
        return _BACKWARD if layout.turns else _FOREIGN
    return _FORWARD
