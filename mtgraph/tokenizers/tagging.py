"""Which of a model's language tags a language code means, and a language's name in a task."""

import logging
import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import langcodes
from langcodes.registry_parser import parse_registry

from mtgraph.errors import UserError

log = logging.getLogger(__name__)
# The standard codes for opus-mt's and NLLB's names of languages and scripts.
CODES = {"pob": "pt-BR"}
SUBTAGS: dict[str | None, str] = {"pbt": "ps", "nb": "no", "Hang": "Kore"}


class _Language(NamedTuple):
    """script: the usual one, unless the code names or implies another. region: only if named."""

    name: str | None
    script: str | None = None
    region: str | None = None


def language_tags(pattern: str | None, pieces: Collection[str]) -> dict[str, str]:
    """The language of each tag among `pieces`, which is the group of `pattern`."""
    matches = map(re.compile(pattern).fullmatch, pieces) if pattern else []
    return {match[0]: match[1] for match in matches if match}


def fitting_tags(language: str, tags: dict[str, str]) -> list[str]:
    """The tags for the model's own code of a language, or for a standard one: de for deu_Latn."""
    own = language, language.replace("-", "_")
    if found := [tag for tag, code in tags.items() if tag in own or code in own]:
        return found
    wanted, ranks = _parse(language), {}
    for tag, code in tags.items():
        name, script, region = _parse(code)
        # A tag without a script, as M2M100's zh, serves for every script.
        if name == wanted.name and (script == wanted.script or code.isalpha()):
            # The last prefers Marian's cmn_Hans to its cmn.
            ranks[tag] = script == wanted.script, region == wanted.region, not region, "_" in code
    return [tag for tag, rank in ranks.items() if rank == max(ranks.values())]


def find_tag(language: str, tags: dict[str, str]) -> str:
    found = fitting_tags(language, tags)
    if len(found) == 1:
        return found[0]
    problem = "several tags" if found else "no tag"
    choices = ", ".join(sorted(tags[tag] for tag in found or tags))
    raise UserError(f"The model has {problem} for the language {language}. Choose from: {choices}.")


def warn_if_script_is_lost(language: str, code: str | None = None) -> None:
    """code: what the model is told in place of `language`. By default, the language's bare name."""
    wanted = _parse(language)
    told = _parse(code or str(wanted.name))
    if told.name == wanted.name and told.script != wanted.script:
        log.warning(
            f"The model cannot be asked for the script of {language} ({wanted.script}), only for "
            f"{code or told.name}, which is usually in {told.script}. Convert the translations, or "
            f"fine-tune it on {language}."
        )


def is_same_language(first: str, second: str) -> bool:
    return _parse(first).name == _parse(second).name


@cache
def english_name(code: str) -> str:
    # `Language.display_name` needs a large package of every name in every language.
    language = _parse(code).name
    for entry in parse_registry():
        if entry.get("Type") == "language" and entry["Subtag"] == language:
            return re.sub(r"^Modern | \(.*", "", entry["Description"][0])
    return code


def _parse(code: str) -> _Language:
    try:
        given = langcodes.Language.get(CODES.get(code, code)).prefer_macrolanguage()
    except ValueError:
        return _Language(code)
    name, script = given.maximize().language, given.maximize().script
    return _Language(SUBTAGS.get(name, name), SUBTAGS.get(script, script), given.territory)
