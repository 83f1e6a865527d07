"""Choosing among the directions that a model translates."""

import logging
from collections.abc import Iterable
from itertools import product

from mtgraph.config.directions import Direction, parse_directions
from mtgraph.errors import UserError
from mtgraph.model.stored import TranslationModel
from mtgraph.tokenizers.tagging import english_name, fitting_tags

log = logging.getLogger(__name__)


def in_direction(
    model: TranslationModel, source_lang: str | None = None, target_lang: str | None = None
) -> TranslationModel:
    """The model set to these languages. One may be left out where the model leaves no doubt.

    An imported model starts from the pair of its import, and a run of several directions from none.
    """
    current = Direction(model.source_lang, model.target_lang)
    usual = [current] if model.is_directed or not model.pairs else parse_directions(model.pairs)
    if usual == [current] and source_lang is None and target_lang is None:
        return model
    known = _known_directions(model)
    source = None if source_lang is None else _own_code(model, known, "source", source_lang)
    target = None if target_lang is None else _own_code(model, known, "target", target_lang)

    def fitting(directions: list[Direction]) -> list[Direction]:
        return [d for d in directions if source in (None, d.source) and target in (None, d.target)]

    likely = fitting(usual) or fitting(known) or usual
    if target is None:
        targets = _distinct(d.target for d in likely if d.target != source)
        if len(targets) != 1:
            raise _missing("target", targets or _languages(model, known, "target"))
        target = targets[0]
    if source is None:
        sources = _distinct(d.source for d in likely if d.source != target)
        framings = {model.subwords.for_languages(lang, target).framing for lang in sources}
        if len(framings) != 1:
            raise _missing("source", sources or _languages(model, known, "source"))
        source = sources[0]
        if len(sources) > 1:  # Then it only chooses a table's column, or a side of XML.
            log.info(f"Of a file with several languages, {source} is read. See --source-lang.")
    if source == target:
        raise UserError(f"{source} is both the source and the target. Change one of the two.")
    subwords = model.subwords
    is_general = subwords.can_ask_for_any_language or (
        subwords.pretrained and subwords.language_tags
    )
    if (source, target) not in known and not is_general:
        trained = ", ".join(map(str, known))
        log.warning(f"This model was trained on {trained}, and not on {source}-{target}.")
    if target_lang:
        subwords.warn_if_script_is_lost(target_lang)
    return model.directed(source, target)


def offered_directions(model: TranslationModel) -> list[Direction]:
    """Those that it was trained on. A pretrained model joins any two of its tagged languages."""
    known = _known_directions(model)
    if not (model.subwords.pretrained and model.subwords.language_tags):
        return known
    pairs = product(_languages(model, known, "source"), _languages(model, known, "target"))
    return list(dict.fromkeys([*known, *(Direction(a, b) for a, b in pairs if a != b)]))


def _known_directions(model: TranslationModel) -> list[Direction]:
    """The run's, and the tasks that a pretrained model came with."""
    own = parse_directions(model.pairs or []) or [Direction(model.source_lang, model.target_lang)]
    tasks = (model.origin or {}).get("pairs", []) if model.subwords.task else []
    return list(dict.fromkeys([*own, *parse_directions(tasks)]))


def _tags(model: TranslationModel, side: str) -> dict[str, str]:
    """Many models, ours among them, are told only the target."""
    pretrained = model.subwords.pretrained
    is_told = side == "target" or (pretrained and pretrained.spec.tags_source)
    return model.subwords.language_tags if is_told else {}


def _languages(model: TranslationModel, known: list[Direction], side: str) -> list[str]:
    return _distinct(_tags(model, side).values() or (getattr(d, side) for d in known))


def _own_code(model: TranslationModel, known: list[Direction], side: str, lang: str) -> str:
    """The model's code for a language that may be written in another way, such as deu for de."""
    named = {code: code for code in _distinct(getattr(d, side) for d in known)}
    tags = _tags(model, side)
    found = fitting_tags(lang, tags or named)
    subwords = model.subwords
    if not found and (
        subwords.is_prompted if side == "source" else subwords.can_ask_for_any_language
    ):
        if english_name(lang) == lang:
            raise UserError(f"{lang} is the code of no language. Give one such as de or pt-BR.")
        return lang
    if len(found) != 1:
        choices = [(tags or named)[tag] for tag in found] or _languages(model, known, side)
        problem = f"several {side} languages that fit" if found else f"no {side} language"
        hint = " If it knows more, name them at its import." * bool(subwords.task)
        hint = " Its prompt has no {target_lang}." if subwords.is_prompted else hint
        raise UserError(
            f"The model has {problem} {lang}. Choose from: {', '.join(sorted(choices))}.{hint}"
        )
    if not tags:
        return found[0]
    return next((code for code in named if fitting_tags(code, tags) == found), tags.get(lang, lang))


def _missing(side: str, languages: list[str]) -> UserError:
    return UserError(
        f"The model has several {side} languages: {', '.join(sorted(languages))}. Choose one, as "
        f'in --{side}-lang {languages[0]} (in Python, {side}_lang="{languages[0]}").'
    )


def _distinct(languages: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(languages))
