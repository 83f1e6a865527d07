"""Language codes in any of their forms: BCP 47 (pt-BR), ISO 639 (deu) and FLORES (tha_Thai)."""

import re
from functools import cache, lru_cache
from typing import Any

import langcodes
from langcodes.data_dicts import ALL_SCRIPTS
from language_data.names import load_trie
from language_data.util import data_filename

# What may follow a language's code: a script, or a region.
SUBTAG = rf"[-_](?:{'|'.join(sorted(ALL_SCRIPTS))}|[A-Z]{{2}}|419)(?![^\W_])"

# Names count in these languages. In some other one, many an everyday word names a language.
_NAMING_LANGUAGES = ("en", "de", "fr", "es", "it", "zh")
# In a file's name, other pairs of letters are more often an abbreviation: eu, hr, ml, id.
_COMMON_CODES = """
ar bg cs da de el en es et fa fi fr he hi hu it ja ko lt lv nl no pl pt ro ru sv th tr uk vi zh
"""
_EVERYDAY_WORDS = "arg arm cat div geo her ice ind lat lin mac mar may per run sin src sun tel ton"
_UNSPACED_SCRIPTS = {
    *("Hani", "Hans", "Hant", "Jpan", "Hira", "Kana", "Yiii"),
    *("Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Lana", "Tale", "Talu", "Java", "Bali"),
}


@lru_cache(4096)
def code_of(lang: str) -> str:
    """The shortest code of the language alone: zho-CN, cmn_Hant and Chinese are all zh."""
    first = (subtags(lang) or [lang])[0]
    tag = _parsed(first)
    return (tag.prefer_macrolanguage().language or first) if tag else first


def script_of(lang: str) -> str | None:
    """The ISO 15924 script that the code names, or else the language's usual one: my is Mymr."""
    rest = subtags(lang)[1:]
    if named := [subtag.title() for subtag in rest if subtag.title() in ALL_SCRIPTS]:
        return named[0]
    tag = _parsed("-".join([code_of(lang), *rest[:1]])) or _parsed(code_of(lang))
    return tag.maximize().script if tag else None


def is_unspaced(lang: str) -> bool:
    """Whether the script puts no spaces between words."""
    return script_of(lang) in _UNSPACED_SCRIPTS


def is_code(text: str) -> bool:
    """Whether text that is meant to name a language does."""
    return _parsed(code_of(text)) is not None and code_of(text) not in ("und", "mul", "zxx")


def is_language(word: str) -> bool:
    """Whether a word that could mean anything names a language.

    Nearly any three letters are some language's code, dev and txt among them. So a code counts
    only if it is common, if it has a two-letter twin (khm), or if a script follows (ace_Arab).
    """
    first, *rest = subtags(word) or [""]
    if rest and rest[0].title() in ALL_SCRIPTS:
        return is_code(first)
    if len(first) == 2 and first == _words(word)[0]:
        return first in _COMMON_CODES.split()
    return first not in _EVERYDAY_WORDS.split() and len(code_of(first)) == 2 and is_code(first)


@lru_cache(4096)
def similarity(first: str, second: str) -> int:
    """2 for one language (deu_Latn, German), 1 if one code says more (de-AT, de), else 0."""
    if not subtags(first) or code_of(first) != code_of(second):
        return int({code_of(first), code_of(second)} == {"no", "nb"})  # both stand for Bokmål
    ours, theirs = _details(first), _details(second)
    if ours == theirs:
        return 2
    if not ours or not theirs:
        return int(len(ours + theirs) == 1 or (_is_tag(first) and _is_tag(second)))
    regions = [{s for s in side if s.title() not in ALL_SCRIPTS} for side in (ours, theirs)]
    return int(script_of(first) == script_of(second) and len(regions[0] | regions[1]) < 2)


def _details(lang: str) -> list[str]:
    """The subtags after the language, less a script that goes without saying."""
    tag = _parsed(code_of(lang))
    implied = (tag and tag.assume_script().script) or ""
    return [subtag for subtag in subtags(lang)[1:] if subtag != implied.lower()]


def _is_tag(lang: str) -> bool:
    return _parsed("-".join([code_of(lang), *subtags(lang)[1:]])) is not None


@lru_cache(4096)
def subtags(lang: str) -> tuple[str, ...]:
    """The words in lower case, with codes for names: German (Austria) gives de and at."""
    words = _words(lang[:200])
    found: list[str] = []
    while words:
        kinds = ("territory", "script") if found else ("language",)
        named = ((n, _named(" ".join(words[:n]), kind)) for n in (4, 3, 2, 1) for kind in kinds)
        length, code = next((entry for entry in named if entry[1]), (1, words[0]))
        if not found and code != words[0] and code in words[length:]:  # English (en-US)
            return subtags(" ".join(words[words.index(code) :]))
        found, words = found + _words(code), words[length:]
    return tuple(found)


def _named(name: str, kind: str) -> str:
    """`langcodes.find` would also take the name's beginning, and so Germany for German."""
    is_name = len(name) > 3 or not name.isascii()
    codes = (_names(kind, language).get(name) for language in _NAMING_LANGUAGES if is_name)
    return next(filter(None, codes), [b""])[0].decode()


@cache
def _names(kind: str, language: str) -> Any:
    return load_trie(data_filename(f"trie/{language}/name_to_{kind}.marisa"))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _parsed(tag: str) -> langcodes.Language | None:
    is_valid = len(tag) < 36 and tag.isascii() and langcodes.tag_is_valid(tag)
    return langcodes.Language.get(tag) if is_valid else None
