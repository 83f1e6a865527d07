"""Language codes in any of their forms: BCP 47 (pt-BR), ISO 639 (deu) and FLORES (tha_Thai)."""

import re
from functools import lru_cache

import langcodes
from langcodes.data_dicts import ALL_SCRIPTS

# What may follow a language's code: a script, or a region.
SUBTAG = rf"[-_](?:{'|'.join(sorted(ALL_SCRIPTS))}|[A-Z]{{2}}|419)(?![^\W_])"

# langcodes knows names only with a further package of data, so the usual ones stand here.
_NAMES = """
af afrikaans; am amharic; ar arabic; bg bulgarian; bn bengali; bo tibetan; ca catalan; cs czech;
cy welsh; da danish; de german deutsch; el greek; en english englisch; es spanish español;
et estonian; eu basque; fa persian; fi finnish; fr french français; ga irish; gu gujarati;
ha hausa; he hebrew; hi hindi; hr croatian; hu hungarian; id indonesian; is icelandic;
it italian italiano; ja japanese; kk kazakh; km khmer; ko korean; lt lithuanian; lv latvian;
mr marathi; ms malay; my burmese; ne nepali; nl dutch; no norwegian; pl polish; ps pashto;
pt portuguese; ro romanian; ru russian; si sinhala; sk slovak; sl slovenian; sr serbian;
sv swedish; sw swahili; ta tamil; te telugu; th thai; tr turkish; uk ukrainian; ur urdu;
vi vietnamese; yo yoruba; zh chinese 中文; zu zulu
"""
_CODES = {name: row.split()[0] for row in _NAMES.split(";") for name in row.split()[1:]}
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
    first = (_subtags(lang) or [lang])[0]
    tag = _parsed(_CODES.get(first, first))
    return (tag.prefer_macrolanguage().language or first) if tag else first


def script_of(lang: str) -> str | None:
    """The ISO 15924 script that the code names, or else the language's usual one: my is Mymr."""
    rest = _subtags(lang)[1:]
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
    first, *rest = _subtags(word) or [""]
    if rest and rest[0].title() in ALL_SCRIPTS:
        return is_code(first)
    if len(first) == 2:
        return first in _COMMON_CODES.split() or first in _CODES
    return first not in _EVERYDAY_WORDS.split() and len(code_of(first)) == 2 and is_code(first)


@lru_cache(4096)
def similarity(first: str, second: str) -> int:
    """2 for one language (deu_Latn, German), 1 if one code says more (de-AT, de), else 0."""
    if not _subtags(first) or code_of(first) != code_of(second):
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
    return [subtag for subtag in _subtags(lang)[1:] if subtag != implied.lower()]


def _is_tag(lang: str) -> bool:
    return _parsed("-".join([code_of(lang), *_subtags(lang)[1:]])) is not None


def _subtags(lang: str) -> list[str]:
    return re.findall(r"[^\W_]+", lang.lower())


def _parsed(tag: str) -> langcodes.Language | None:
    is_valid = len(tag) < 36 and tag.isascii() and langcodes.tag_is_valid(tag)
    return langcodes.Language.get(tag) if is_valid else None
