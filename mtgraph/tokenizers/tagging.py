"""How each family of models is told the languages: by a task in words, or by language tags."""

import re
from collections.abc import Collection
from functools import cache

import langcodes
from langcodes.registry_parser import parse_registry

from mtgraph.errors import UserError

# The shape of each tagging's tags. The group is the language.
TAG_PATTERNS = {
    "mtgraph": r">>([\w-]+)<<",  # Marian's, which its tokenizer in transformers knows.
    "marian": r">>(\w+)<<",
    "m2m100": r"__([a-z]{2,3})__",
    "nllb": r"([a-z]{3}_[A-Z][a-z]{3})",
    "mbart25": r"([a-z]{2})_[A-Z]{2}",
    "mbart50": r"([a-z]{2})_[A-Z]{2}",
}
# In the order of their ids, for the repositories that store no list. mBART-25 has the first 25.
MBART_TAGS = (  # noqa: SIM905
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL "
    "hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN "
    "th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
).split()
M2M100_LANGUAGES = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl "
        "gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml "
        "mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl "
        "tn tr uk ur uz vi wo xh yi yo zh zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}


def t5_task(source_lang: str, target_lang: str) -> str:
    return f"translate {_english_name(source_lang)} to {_english_name(target_lang)}: "


def language_tags(tagging: str, pieces: Collection[str]) -> dict[str, str]:
    """The language of each tag among `pieces`."""
    if tagging not in TAG_PATTERNS:
        return {}
    matches = map(re.compile(TAG_PATTERNS[tagging]).fullmatch, pieces)
    return {match[0]: match[1] for match in matches if match}


def fitting_tags(language: str, tags: dict[str, str]) -> list[str]:
    """The tags for the model's own code of a language, or for a standard one: de for deu_Latn."""
    found = [tag for tag, code in tags.items() if language in (tag, code)]
    if not found:
        wanted = _identity(language)
        # A tag without a script, as M2M100's zh, serves for every script.
        found = [tag for tag, code in tags.items() if _identity(code) == wanted] or [
            tag for tag, code in tags.items() if code.isalpha() and _identity(code)[0] == wanted[0]
        ]
        if len(found) > 1:  # Of Marian's cmn and cmn_Hans, the one that names the script.
            found = [tag for tag in found if "_" in tags[tag]] or found
    return found


def find_tag(language: str, tags: dict[str, str]) -> str:
    found = fitting_tags(language, tags)
    if len(found) == 1:
        return found[0]
    problem = "several tags" if found else "no tag"
    choices = ", ".join(sorted(tags[tag] for tag in found or tags))
    raise UserError(f"The model has {problem} for the language {language}. Choose from: {choices}.")


def is_same_language(first: str, second: str) -> bool:
    return _identity(first)[0] == _identity(second)[0]


def _identity(code: str) -> tuple[str | None, str | None]:
    """The language and its script."""
    try:
        language = langcodes.Language.get(code).prefer_macrolanguage().maximize()
    except ValueError:
        return code, None
    # NLLB's names for Pashto, Norwegian and the Korean script, and the usual ones.
    usual: dict[str | None, str] = {"pbt": "ps", "nb": "no", "Hang": "Kore"}
    name, script = language.language, language.script
    return usual.get(name, name), usual.get(script, script)


@cache
def _english_name(code: str) -> str:
    # `Language.display_name` needs a large package of every name in every language.
    language = _identity(code)[0]
    for entry in parse_registry():
        if entry.get("Type") == "language" and entry["Subtag"] == language:
            return re.sub(r"^Modern | \(.*", "", entry["Description"][0])
    return code
