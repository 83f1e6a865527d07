"""A glossary: its file, and which of its terms a source line has."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

from mtgraph.data.formats.glossaries import read_glossary
from mtgraph.data.languages import is_unspaced
from mtgraph.errors import UserError
from mtgraph.translation.characters import LOOKALIKES, MARKS, is_in_word
from mtgraph.translation.literals import Required

MAX_CHARACTERS, MAX_TRANSLATIONS = 200, 8
Entries = Mapping[str, str | Sequence[str]]
_PLAIN = {ord(character): row[0] for row in LOOKALIKES for character in row}


class Glossary:
    """Source terms, each with the translations of which one must appear."""

    def __init__(self, entries: Entries | str | PathLike[str], source_lang: str, target_lang: str):
        self.languages, self.is_spaced = (source_lang, target_lang), not is_unspaced(source_lang)
        # By the source in lower case, and then as it is written.
        self._entries: dict[str, dict[str, list[str]]] = defaultdict(dict)
        if isinstance(entries, Mapping):
            for source, given in entries.items():
                is_list = isinstance(given, Sequence) and not isinstance(given, str)
                self._add(source, given if is_list else [given], f"The glossary's entry {source!r}")
        elif isinstance(entries, str | PathLike):
            path = Path(entries).expanduser()
            for line, term, translations in read_glossary(path, source_lang, target_lang):
                self._add(term, translations, f"{path}, line {line}")
        else:
            raise TypeError(f"A glossary is a dict or a file's name, not {type(entries).__name__}.")
        self._lengths = sorted({len(s) for own in self._entries.values() for s in own})[::-1]

    def terms(self, line: str) -> list[Required]:
        """Each occurrence of a term. The first of overlapping terms counts, and of those that start
        together the longest.
        """
        # For each character of the plain text, the place in the line of what it stands for.
        text, origins = "", []
        for unit in re.finditer(f"\\s+|.[{MARKS}]*", line):
            text += (plain := _plain(unit[0]) or " ")
            origins += [unit.span()] * len(plain)
        found, free = [], 0
        bounds = dict.fromkeys(word_bounds(text, self.is_spaced))
        opening = next((at for at, character in enumerate(text) if character.isalnum()), 0)
        for start in bounds:
            for stop in (start + n for n in self._lengths if start >= free and start + n in bounds):
                if targets := self._translations(text[start:stop], start <= opening):
                    found.append(Required(origins[start][0], origins[stop - 1][1], targets, "term"))
                    free = stop
        return found

    def warnings(self, lines: Sequence[str]) -> list[str]:
        """The `mismatch`, if none of these lines has a term."""
        return [] if any(map(self.terms, lines)) else [self.mismatch(lines)]

    def mismatch(self, lines: Iterable[str]) -> str:
        """What to tell a user if no term matched any line. lines: some or all of them."""
        entries = (targets for own in self._entries.values() for targets in own.values())
        swapped = Glossary({t: "-" for targets in entries for t in targets}, *self.languages)
        remedy = (
            "Its translations do, so swap its columns, or name their languages in a header."
            if any(map(swapped.terms, lines))
            else f"A term must be in {self.languages[0]}, and matches only as whole words."
        )
        return f"No term of the glossary occurs in the source. {remedy}"

    def _translations(self, written: str, opens_line: bool) -> tuple[str, ...]:
        """An entry's small letters match capitals too, and then its translation may have one."""
        entries = self._entries.get(written.lower(), {})
        fitting = (
            source
            for source in entries
            if all(a == b or not a.isupper() for a, b in zip(source, written, strict=False))
        )
        source = written if written in entries else next(fitting, None)
        if source is None:
            return ()
        targets = entries[source]
        if opens_line or source[0] != written[0]:
            targets = targets + [target[0].upper() + target[1:] for target in targets]
        return tuple(dict.fromkeys(targets))

    def _add(self, source: str, targets: Sequence[object], place: str) -> None:
        texts = [" ".join(t.split()) if isinstance(t, str) else "" for t in (source, *targets)]
        if not targets or not all(texts):
            raise UserError(f"{place}: a term or its translation is missing. Give both, as text.")
        if max(map(len, texts)) > MAX_CHARACTERS:
            raise UserError(f"{place}: a term has over {MAX_CHARACTERS} characters. Shorten it.")
        source = _plain(source)
        known = self._entries[source.lower()].setdefault(source, [])
        known[:] = dict.fromkeys([*known, *(unicodedata.normalize("NFC", t) for t in texts[1:])])
        if len(known) > MAX_TRANSLATIONS:
            raise UserError(
                f"{place}: {source} has over {MAX_TRANSLATIONS} translations. Keep the best."
            )


def word_bounds(text: str, is_spaced: bool) -> Iterator[int]:
    """The places where a term may start or stop: all that are not inside a word."""
    for at in range(len(text) + 1):
        if not (is_spaced and 0 < at < len(text) and all(map(is_in_word, text[at - 1 : at + 1]))):
            yield at


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text.translate(_PLAIN)).split())
