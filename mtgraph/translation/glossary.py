"""A glossary: its file, and which of its terms a source line has."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

from mtgraph.data.formats.readers import read_rows
from mtgraph.data.formats.rows import Layout
from mtgraph.data.languages import is_unspaced
from mtgraph.errors import UserError
from mtgraph.translation.characters import LOOKALIKES

MAX_CHARACTERS, MAX_TRANSLATIONS = 200, 8
Entries = Mapping[str, str | Sequence[str]]
_PLAIN = {ord(character): row[0] for row in LOOKALIKES for character in row}


class Glossary:
    """Source terms, each with the translations of which one must appear."""

    def __init__(self, entries: Entries | str | PathLike[str], source_lang: str, target_lang: str):
        self.is_spaced = not is_unspaced(source_lang)
        # By the source in lower case, and then as it is written.
        self._entries: dict[str, dict[str, list[str]]] = defaultdict(dict)
        if isinstance(entries, Mapping):
            for source, given in entries.items():
                is_list = isinstance(given, Sequence) and not isinstance(given, str)
                self._add(source, given if is_list else [given], f"The glossary's entry {source!r}")
        elif isinstance(entries, str | PathLike):
            path = Path(entries).expanduser()
            layout = Layout((source_lang, target_lang), ("source", "target"))
            for line, texts, _ in read_rows(path, layout):
                if any(map(str.strip, texts)):
                    targets = [text for text in texts[1:] if text.strip()]
                    self._add(texts[0], targets, f"{path}, line {line}")
            if not self._entries:
                raise UserError(f"{path} has no terms. Give a term, a tab and its translation.")
        else:
            raise TypeError(f"A glossary is a dict or a file's name, not {type(entries).__name__}.")
        self._lengths = sorted({len(s) for own in self._entries.values() for s in own})[::-1]

    def terms(self, line: str) -> list[tuple[str, ...]]:
        """The translations of each term in the line. The first of overlapping terms counts, and of
        those that start together the longest.
        """
        text, found, free = _plain(line), [], 0
        bounds = dict.fromkeys(word_bounds(text, self.is_spaced))
        opening = next((at for at, character in enumerate(text) if character.isalnum()), 0)
        for start in bounds:
            for stop in (start + n for n in self._lengths if start >= free and start + n in bounds):
                if targets := self._translations(text[start:stop], start <= opening):
                    found.append(targets)
                    free = stop
        return list(dict.fromkeys(found))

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


def is_in_word(character: str) -> bool:
    """Unlike `isalnum`, this holds for accents and for the vowel signs of Indian scripts."""
    return unicodedata.category(character)[0] in "LMN"


def word_bounds(text: str, is_spaced: bool) -> Iterator[int]:
    """The places where a term may start or stop: all that are not inside a word."""
    for at in range(len(text) + 1):
        if not (is_spaced and 0 < at < len(text) and all(map(is_in_word, text[at - 1 : at + 1]))):
            yield at


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text.translate(_PLAIN)).split())
