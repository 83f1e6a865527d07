"""The files of translation tools: TMX, TBX, and XLIFF 1.2 and 2."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from lxml import etree

from mtgraph.data.formats.lines import MAX_LINE, read_chunks
from mtgraph.data.formats.names import best_matches
from mtgraph.data.formats.records import record_rows
from mtgraph.data.formats.rows import Layout, Row, counting_left_out
from mtgraph.data.languages import is_unspaced, similarity
from mtgraph.errors import UserError

Element = Any  # lxml's, which has no type annotations

MAX_DEPTH = 200  # of nested elements

# The states of an XLIFF target that is no translation yet. Often it is a copy of the source.
_UNFINISHED = {"new", "needs-translation", "needs-adaptation", "needs-l10n", "initial"}
_DISCOURAGED = re.compile("deprecated|superseded|notRecommended|obsolete|forbidden")
# These stand for the original file's formatting, and hold no text of the sentence.
_PLACEHOLDERS = {"ph", "x"}
_CODES = {*_PLACEHOLDERS, "bpt", "ept", "it", "ut", "bx", "ex", "sc", "ec"}
_BREAK = re.compile(r"</?(br|p|div|li|tr|td|h\d)\b|\\(par|line|tab|n)\b", re.IGNORECASE)
_GAP = "\ud800"  # where a code may have parted two words; no decoded text holds a surrogate


def tmx_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A unit that lacks a language gives an empty sentence, so that the sides stay aligned."""
    matches: dict[tuple[str, ...], list[list[int]]] = {}
    for unit in _units(path, "tu"):
        where = f"{path}, line {unit.sourceline}"
        versions = {_inherited(tuv, "lang"): tuv.find("seg") for tuv in unit.iter("tuv")}
        names = tuple(versions)
        if names not in matches:
            matches[names] = [best_matches(names, lang, None) for lang in layout.langs]
        texts = []
        for lang, role, found in zip(layout.langs, layout.roles, matches[names], strict=True):
            if len(found) > 1:
                choice = f"choose one, as in dataset.{role}_lang={names[found[0]]}"
                raise UserError(
                    f"{where}: both {names[found[0]]} and {names[found[1]]} are {lang}. Export the "
                    f"file with only one{layout.or_else(choice)}."
                )
            texts.append(_sentence(versions[names[found[0]]] if found else None, lang, where))
        yield unit.sourceline, tuple(texts), None
    seen = sorted(set(chain.from_iterable(matches)))
    missing = [lang for lang in layout.langs if not best_matches(seen, lang, None)]
    if missing and matches:
        raise UserError(
            f"{path} has no text in {missing[0]}. Its languages: {', '.join(seen) or '-'}."
        )


def tbx_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A row for each source term, with all the translations that are not advised against."""
    if layout.purpose != "glossary":
        raise UserError(f"{path} is a termbase in TBX, which is read only as a glossary.")
    for entry in _units(path, "termentry", "conceptentry"):
        sources, targets = (
            [term for term in entry.iter("term") if similarity(_inherited(term, "lang"), lang)]
            for lang in layout.langs
        )
        allowed = [
            "".join(term.itertext())
            for term in targets
            if not _DISCOURAGED.search(
                " ".join(n.text or "" for n in term.getparent().iter("termnote", "usage"))
            )
        ]
        for term in sources:
            yield term.sourceline, ("".join(term.itertext()), *allowed), None


def xliff_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A row for each segment. One without a finished translation is no part of a test set."""
    is_scored = layout.purpose in ("corpus", "references") and layout.has_target
    is_scored &= not layout.is_training
    rows = record_rows(_xliff_records(path, layout, is_scored), path, layout)
    if is_scored:
        rows = ((line, texts if any(texts) else (), None) for line, texts, _ in rows)
        return counting_left_out(rows, path, layout)
    return rows


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a segment of over {MAX_LINE:,} characters. Split it.")


def entities_refused(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: custom entities are not read. Write their text out.")


def _xliff_records(path: Path, layout: Layout, is_scored: bool) -> Iterator[tuple[int, object]]:
    for unit in _units(path, "trans-unit", "segment"):
        source, target = unit.find("source"), unit.find("target")
        langs = [
            _attributes(source).get("lang") or _inherited(unit, "source-language", "srclang"),
            _attributes(target).get("lang") or _inherited(unit, "target-language", "trglang"),
        ]
        state = (_attributes(unit) | _attributes(target)).get("state")
        is_finished = state not in _UNFINISHED and _inherited(unit, "translate") != "no"
        # A system's output is a draft, and is often marked so.
        target = target if is_finished or layout.purpose == "output" else None
        for pair in _segments(source, unit.find("seg-source"), target):
            where = f"{path}, line {unit.sourceline}"
            texts = [_sentence(side, lang, where) for side, lang in zip(pair, langs, strict=True)]
            texts = ["", ""] if is_scored and not texts[1].strip() else texts
            names = "source_language", "target_language", "source", "target"
            yield unit.sourceline, dict(zip(names, langs + texts, strict=True))


def _segments(source: Element, segmented: Element, target: Element) -> list[tuple[Element, ...]]:
    """A unit's sentences, if <mrk> divides both its sides, and otherwise the whole unit."""
    ours, theirs = (
        {} if side is None else {m.get("mid"): m for m in side.iterfind(".//mrk[@mtype='seg']")}
        for side in (segmented, target)
    )
    if ours and (theirs or target is None or not "".join(target.itertext()).strip()):
        return [(segment, theirs.get(name)) for name, segment in ours.items()]
    return [(source, target)]


def _sentence(segment: Element | None, lang: str, where: str) -> str:
    """The text without its formatting codes. Words that only a code parted get a space."""
    text = "" if segment is None else "".join(_pieces(segment))
    if len(text) > MAX_LINE:
        raise too_long(where)
    if _GAP in text and not is_unspaced(lang):
        text = re.sub(rf"(?<=[^\s{_GAP}(\[{{/'\"„“«‘¿¡-]){_GAP}+(?=\w)", " ", text)
    elif _GAP in text:
        text = re.sub(rf"(?a)(?<=\w){_GAP}+(?=\w)", " ", text)
    return text.replace(_GAP, "")


def _pieces(element: Element) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if child.tag == "cp":  # XLIFF 2's way to write a control character
            code = child.get("hex", "")
            yield chr(int(code, 16)) if re.fullmatch(r"0*[01]?[0-9a-fA-F]", code) else _GAP
        elif child.get("mtype") == "x-sdl-deleted" or child.get("tctype") == "del":
            pass  # Deleted under tracked changes, in Trados or memoQ.
        elif child.tag not in _CODES:
            yield from _pieces(child)
        elif child.tag in _PLACEHOLDERS or _BREAK.search(child.text or ""):
            yield _GAP
        yield child.tail or ""


def _units(path: Path, *tags: str) -> Iterator[Element]:
    """Each element of these names. Earlier ones are let go, so that a file of any size streams."""
    # huge_tree, since Trados embeds the whole original file as one text.
    parser = etree.XMLPullParser(
        ("start", "end"), encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True
    )
    chunks, depth, is_empty = read_chunks(path), 0, True
    try:
        for chunk in chain([next(chunks, "").lstrip()], chunks):
            parser.feed(chunk.encode())
            for event, element in parser.read_events():
                if event == "start":
                    _check(element, depth := depth + 1, path)
                    continue
                element.tag, depth = _local(element.tag), depth - 1
                if element.tag in tags:
                    yield element
                    is_empty = False
                    for done in (element, *element.iterancestors()):
                        while done.getprevious() is not None:
                            del done.getparent()[0]
        parser.close()
    except etree.XMLSyntaxError as error:
        reason, remedy = error.msg.partition(", line")[0].strip(), "Mend it"
        if found := re.search(r"invalid (xml)?Char value (\d+)", reason):
            reason, remedy = f"it may not hold the character U+{int(found[2]):04X}", "Remove it"
        elif "entityref" in reason.lower():
            remedy = "Write &amp; for a bare &"
        raise UserError(
            f"{path}, line {error.lineno}: not valid XML ({reason}). {remedy}."
        ) from None
    if is_empty and element.tag != "tmx":  # That is the root. A new memory has no units yet.
        raise UserError(f"{path} has no <{'> or <'.join(tags)}> elements. Check its format.")


def _check(element: Element, depth: int, path: Path) -> None:
    dtd = element.getroottree().docinfo.internalDTD if depth == 1 else None
    if dtd is not None and dtd.entities():
        raise entities_refused(path, element.sourceline)
    if depth > MAX_DEPTH:
        raise UserError(
            f"{path}, line {element.sourceline}: elements are nested over {MAX_DEPTH} deep. Check "
            "that each is closed."
        )


def _inherited(element: Element, *names: str) -> str:
    """The attribute of the element, or else of the nearest one around it."""
    around = map(_attributes, chain([element], element.iterancestors()))
    return next((own[name] for own in around for name in names if name in own), "")


def _attributes(element: Element) -> dict[str, str]:
    return {} if element is None else {_local(name): value for name, value in element.items()}


def _local(name: str) -> str:
    return name.rpartition("}")[2].lower()
