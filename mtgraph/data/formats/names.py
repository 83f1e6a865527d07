"""How people name the sides of a corpus in headers, fields and file names."""

import re
from collections.abc import Sequence

_LANGUAGES = """
ar ara arabic; bg bul bulgarian; cs ces cze czech; da dan danish; de deu ger german deutsch;
el ell greek; en eng english englisch; es spa spanish español; et est estonian; fa fas persian;
fi fin finnish; fr fra fre french français; he heb hebrew; hi hin hindi; hu hun hungarian;
it ita italian italiano; ja jpn japanese; ko kor korean; lt lit lithuanian; lv lav latvian;
nl nld dutch; no nor norwegian; pl pol polish; pt por portuguese; ro ron romanian; ru rus russian;
sv swe swedish; th tha thai; tr tur turkish; uk ukr ukrainian; vi vie vietnamese;
zh zho chi cmn chinese 中文
"""
_CODES = {name: row.split()[0] for row in _LANGUAGES.split(";") for name in row.split()}
_ROLES = {
    **dict.fromkeys(["source", "src", "input", "original"], "source"),
    **dict.fromkeys(["target", "tgt", "trg", "output", "reference", "ref"], "target"),
    **dict.fromkeys(["translation", "translated"], "target"),
}
_FILLERS = {"text", "texts", "sentence", "sentences", "sent", "segment", "string"}
_DOCUMENT_NAMES = {"doc", "docid", "document", "documentid", "talkid", "chatid", "conversationid"}


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def is_language(word: str) -> bool:
    return word in _CODES


def role_of(word: str) -> str | None:
    return _ROLES.get(word)


def language_match(name: str, lang: str) -> int:
    """2 if `name` means `lang` (German, de), 1 if only one has a region (de-AT, de), else 0."""
    found, wanted = _language_words(name), _language_words(lang)
    if not found or found[:1] != wanted[:1]:
        return 0
    if found == wanted:
        return 2
    return int(sorted([len(found), len(wanted)]) == [1, 2])


def names_a_side(name: str) -> bool:
    """Whether a cell reads like a column's title, for any language."""
    found = _language_words(name)
    if found:
        return is_language(found[0]) and len(found) <= 2 and all(len(w) <= 4 for w in found[1:])
    return _role(name) is not None


def best_matches(names: Sequence[str], lang: str, role: str | None) -> list[int]:
    """The indices of the names that fit a side best: by its language, or else by its role."""
    scores = [language_match(name, lang) for name in names]
    if any(scores):
        return [index for index, score in enumerate(scores) if score == max(scores)]
    return [index for index, name in enumerate(names) if role and _role(name) == role]


def find_document(names: Sequence[str]) -> int | None:
    return next((i for i, n in enumerate(names) if "".join(words(n)) in _DOCUMENT_NAMES), None)


def language_pair(file_name: str, langs: Sequence[str] = ()) -> re.Match[str] | None:
    """The `en-de` or `en2de` in a file name. `langs` are codes that count as languages too."""
    known = "|".join(map(re.escape, [*(lang.lower() for lang in langs), *_CODES]))
    pairs = re.finditer(rf"(?<![a-z])({known})[-_2]({known})(?![a-z])", file_name, re.IGNORECASE)
    # de-DE and es-AR are one language each.
    return next((p for p in pairs if not (p[1].islower() and p[2].isupper())), None)


def _language_words(name: str) -> list[str]:
    found = [word for word in words(name) if word not in _FILLERS and word not in _ROLES]
    return [_CODES.get(word, word) for word in found[:1]] + found[1:]


def _role(name: str) -> str | None:
    return _ROLES.get(" ".join(word for word in words(name) if word not in _FILLERS))
