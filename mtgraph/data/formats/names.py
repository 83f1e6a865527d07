"""How people name the sides of a corpus in headers, fields and file names."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mtgraph.data.languages import SUBTAG, code_of, is_language, similarity, subtags

ROLES = ("source", "target")

_ROLE_WORDS = {
    **dict.fromkeys(["source", "src", "input", "original"], "source"),
    **dict.fromkeys(["target", "tgt", "trg", "output", "reference", "ref"], "target"),
    **dict.fromkeys(["translation", "translated"], "target"),
}
_FILLERS = {"text", "texts", "sentence", "sentences", "sent", "segment", "string"}
_DOCUMENT_NAMES = {"doc", "docid", "document", "documentid", "talkid", "chatid", "conversationid"}
# The mark of one reference among several: ref2, reference_b, refB, ref:A.
_NUMBER = re.compile(r"(?<!\d)\d{1,2}$|(?<=[\W_])[A-Za-d]$|(?<=[a-z])[A-Z]$")
# Beside a source and a target, these are not Indonesian, Norwegian and Icelandic.
_NO_LANGUAGE = re.compile(r"(?i)([a-z]+[\W_])?(id|no\.?)|is[\W_].+")
_TERM_WORDS = {"term", "terms", "word", "phrase", "preferred", "approved"}
_NOTES = re.compile(r"(notes?|comments?|definition|description|context|pos)")
_OUTPUT = re.compile(
    r"(\w+ )?(hyps?|hypothes[ei]s|pred|predicted|predictions?|mt|output|generated|candidate"
    r"|(machine|system|model) translation)( translation)?"
)
_REFERENCE = re.compile(r"\b(refs?|references?|gold|human)\b")
_LISTS = {"references": "reference", "refs": "ref", "targets": "target", "translations": "target"}


class LanguagePair(NamedTuple):
    """Two languages in a name, and where they stand in it."""

    first: str
    second: str
    start: int
    stop: int


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def role_of(word: str) -> str | None:
    return _ROLE_WORDS.get(word)


def title_role(title: str) -> str | None:
    """The side that a column's title names without a language: source_text, refB, targets."""
    return role_of(_plain(without_number(title)))


def without_number(title: str) -> str:
    return _LISTS.get(title.lower()) or _NUMBER.sub("", title[:100])


def is_filler(title: str) -> bool:
    """Whether a title says no more than that its column holds text."""
    return title.lower() in _FILLERS


def language_match(name: str, lang: str) -> int:
    """2 if `name` means `lang` (German text, de), 1 if one says more (de-AT, de), else 0."""
    return similarity(_language_part(name), _language_part(lang))


def titles_for(names: Sequence[str], purpose: str) -> list[str]:
    """The titles of a glossary or of a system's output as a corpus would have them."""
    if purpose == "glossary":
        kept = [" ".join(word for word in words(n) if word not in _TERM_WORDS) for n in names]
        terms = [at for at, name in enumerate(names) if words(name) and not kept[at]]
        if terms and not {"source", "target"} <= set(kept):
            # Beside a term and its translation, these say where the two were found.
            kept = ["" if title in ("source", "reference") else title for title in kept]
            kept[terms[0]] = "source"
        return kept
    if purpose == "output":
        plain = [_plain(without_number(name)) for name in names]
        outputs = ["target" if _OUTPUT.fullmatch(title) else "" for title in plain]
        others = ["" if _REFERENCE.search(p) else n for n, p in zip(names, plain, strict=True)]
        return outputs if any(outputs) else others
    return list(names)


def is_header(cells: Sequence[str]) -> bool:
    """Whether two cells read like titles, in any languages. `English` beside `Englisch` is one."""
    meanings = [_meaning(cell) for cell in cells]
    has_notes = any(meanings[:2]) and any(_NOTES.fullmatch(_plain(cell)) for cell in cells[:2])
    return len(set(filter(None, meanings))) > 1 or has_notes


def named_sides(titles: Sequence[str], sides: Sequence[tuple[str, str | None]]) -> int:
    """How many of these languages, or else their roles, have a column of their own."""
    titles = ["" if re.search(r"[.!?]", title) else title for title in titles]
    return len({tuple(best_matches(titles, *side)) for side in sides} - {()})


def best_matches(names: Sequence[str], lang: str, role: str | None) -> list[int]:
    """The indices of the names that fit a side best: by its language, or else by its role."""
    scores = [language_match(name, lang) for name in names]
    if all(with_role(names, either) for either in ROLES):
        scores = [0 if _NO_LANGUAGE.fullmatch(n) else s for n, s in zip(names, scores, strict=True)]
    if best := max(scores, default=0):
        return [index for index, score in enumerate(scores) if score == best]
    return with_role(names, role)


def with_role(names: Sequence[str], role: str | None) -> list[int]:
    """The indices of the names for a role. A plain `ref` is preferred to `ref1`."""
    plain = [at for at, name in enumerate(names) if role and role_of(_plain(name)) == role]
    return plain or [index for index, name in enumerate(names) if role and title_role(name) == role]


def find_document(names: Sequence[str]) -> int | None:
    return next((i for i, n in enumerate(names) if "".join(words(n)) in _DOCUMENT_NAMES), None)


@lru_cache(4096)
def language_pair(name: str, langs: tuple[str, ...] = ()) -> LanguagePair | None:
    """The en-de, en2de or eng_Latn-deu_Latn in a name. `langs` count as languages too."""
    own = sorted((re.sub(r"\\-|_", "[-_]", re.escape(lang)) for lang in langs), key=len)
    longest = f"(?i:{'|'.join([*reversed(own), '(?!)'])})"
    # With subtags first, for de_DE-en_US; then without, for EN-DE.
    for tail in (f"(?:{SUBTAG})*", ""):
        one = f"((?:{longest}|[A-Za-z]+){tail})"
        for found in re.finditer(
            rf"(?<![A-Za-z])(?={one}(?:[-_]to[-_]|[-_2]){one}(?![A-Za-z]))", name
        ):
            first, second = found.groups()
            known = [
                is_language(s) or any(similarity(s, x) for x in langs) for s in (first, second)
            ]
            is_own = all(re.fullmatch(longest, side) for side in (first, second))
            # de-DE, es-AR and tha_Thai are one language each.
            is_one = (first.islower() and second.isupper()) or (
                code_of(first) == code_of(second) and len(words(f"{first} {second}")) < 4
            )
            if all(known) and ((is_own and second in langs) or not is_one):
                return LanguagePair(first, second, found.start(), found.end(2))
    return None


def named_direction(name: str, langs: tuple[str, ...]) -> tuple[str, str] | None:
    """The languages from and to which a name says that text was translated, also as in `deen`."""
    if pair := language_pair(name, langs):
        return pair.first, pair.second
    for word in words(name):
        halves = word[:2], word[2:]
        if len(word) == 4 and word != "then" and "en" in halves and all(map(is_language, halves)):
            return halves
    return None


def _language_part(name: str) -> str:
    return " ".join(word for word in words(name) if word not in _FILLERS and not role_of(word))


def _plain(title: str) -> str:
    """The words that tell a title from others: targetText gives target."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title)
    return " ".join(word for word in words(spaced) if word not in _FILLERS)


def _meaning(cell: str) -> object:
    """The language that a cell names as a title, or else its words if it names a side."""
    if len(cell) > 100 or re.search(r"[.!?]", cell):
        return None
    title, plain = titles_for([cell], "glossary")[0], _plain(without_number(cell))
    tags = subtags(language := _language_part(title))
    if len(tags) < 4 and all(len(tag) < 5 for tag in tags) and is_language(language):
        return tags
    return (
        _plain(cell) if title_role(title) or title_role(cell) or _OUTPUT.fullmatch(plain) else None
    )
