"""The files of translation tools: TMX, and XLIFF 1.2 and 2."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers import expat

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from mtgraph.data.formats.lines import MAX_LINE, read_chunks
from mtgraph.data.formats.names import best_matches
from mtgraph.data.formats.records import record_rows
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.data.languages import is_unspaced
from mtgraph.errors import UserError

MAX_DEPTH = 200  # of nested elements

# These stand for the original file's formatting, and hold no text of the sentence.
_PLACEHOLDERS = {"ph", "x"}
_CODES = {*_PLACEHOLDERS, "bpt", "ept", "it", "ut", "bx", "ex", "sc", "ec"}
_BREAK = re.compile(r"</?(br|p|div|li|tr|td|h\d)\b|\\(par|line|tab|n)\b", re.IGNORECASE)
_GAP = "\ud800"  # where a code may have parted two words; no decoded text holds a surrogate
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def tmx_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A unit that lacks a language gives an empty sentence, so that the sides stay aligned."""
    matches: dict[tuple[str, ...], list[list[int]]] = {}
    for line, unit, _ in _units(path, {"tu"}):
        versions: dict[str, Element | None] = {}
        for version in unit.iter("tuv"):
            versions.setdefault(version.get("lang", ""), version.find("seg"))
        names = tuple(versions)
        if names not in matches:
            matches[names] = [best_matches(names, lang, None) for lang in layout.langs]
        texts = []
        for lang, role, found in zip(layout.langs, layout.roles, matches[names], strict=True):
            if len(found) > 1:
                raise UserError(
                    f"{path}, line {line}: both {names[found[0]]} and {names[found[1]]} are "
                    f"{lang}. Choose one, as in dataset.{role or 'source'}_lang={names[found[0]]}, "
                    "or export the file with only one."
                )
            segment = versions[names[found[0]]] if found else None
            texts.append(_sentence(segment, lang, f"{path}, line {line}"))
        yield line, tuple(texts), None
    seen = sorted(set(chain.from_iterable(matches)))
    if missing := [lang for lang in layout.langs if not best_matches(seen, lang, None)]:
        raise UserError(
            f"{path} has no text in {missing[0]}. Its languages: {', '.join(seen) or '-'}."
        )


def xliff_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A row for each unit of XLIFF 1.2 and each segment of XLIFF 2. Its target may be empty."""
    return record_rows(_xliff_records(path), path, layout)


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a segment of over {MAX_LINE:,} characters. Split it.")


def entities_refused(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: custom entities are not read. Write their text out.")


def _xliff_records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    line = 0
    for line, unit, inherited in _units(path, {"trans-unit", "segment"}):
        record: dict[str, str] = {}
        for role, short in (("source", "srclang"), ("target", "trglang")):
            side = unit.find(role)
            lang = inherited.get(f"{role}-language") or inherited.get(short, "")
            lang = lang if side is None else side.get("lang", lang)
            record |= {
                f"{role}_language": lang,
                role: _sentence(side, lang, f"{path}, line {line}"),
            }
        yield line, record
    if not line:
        raise UserError(f"{path} has no XLIFF units. Give XLIFF 1.2 or 2, or rename the file.")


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


class _UnitParser:
    """An XML parser that builds a tree of each unit alone, so that a file of any size streams.

    Names lose their namespace and their case. `ready` holds each finished unit's line, its tree,
    and the attributes of the elements around it.
    """

    def __init__(self, path: Path, tags: set[str]) -> None:
        self.path, self.tags = path, tags
        self.parser: Any = DefusedXMLParser(target=self)
        self.expat = self.parser.parser
        self.ready: list[tuple[int, Element, dict[str, str]]] = []
        self._around: list[dict[str, str]] = [{}]
        self._unit: TreeBuilder | None = None
        self._line = self._depth = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag, attributes = _local(tag), {_local(name): value for name, value in attributes.items()}
        if self._depth + len(self._around) > MAX_DEPTH:
            raise UserError(
                f"{self.path}, line {self.expat.CurrentLineNumber}: elements are nested over "
                f"{MAX_DEPTH} deep. Check that each is closed."
            )
        if self._unit is None and tag in self.tags:
            self._unit, self._line = TreeBuilder(), self.expat.CurrentLineNumber
        if self._unit is None:
            self._around.append(self._around[-1] | attributes)
        else:
            self._depth += 1
            self._unit.start(tag, attributes)

    def data(self, text: str) -> None:
        if self._unit is not None:
            self._unit.data(text)

    def end(self, tag: str) -> None:
        if self._unit is None:
            self._around.pop()
            return
        element = self._unit.end(_local(tag))
        self._depth -= 1
        if not self._depth:
            self.ready.append((self._line, element, self._around[-1]))
            self._unit = None


def _units(path: Path, tags: set[str]) -> Iterator[tuple[int, Element, dict[str, str]]]:
    units, chunks = _UnitParser(path, tags), read_chunks(path)
    chunk, line = "", 1
    try:
        for chunk in chain([next(chunks, "").lstrip()], chunks):
            units.parser.feed(chunk)
            yield from units.ready
            units.ready.clear()
            line += chunk.count("\n")
        units.parser.close()
    except DefusedXmlException as error:
        raise entities_refused(path, units.expat.CurrentLineNumber) from error
    except ParseError as error:
        at = error.position[0]
        text = "".join(chunk.split("\n")[max(at - line, 0) :][:1])
        raise UserError(f"{path}, line {at}: not valid XML{_fault(error, text)}") from error
    yield from units.ready


def _fault(error: ParseError, line: str) -> str:
    reason = expat.ErrorString(error.code)
    if found := _FORBIDDEN.search(line):
        return f", which may not hold the control character U+{ord(found[0]):04X}. Remove it."
    if found := re.search(r"&#(?:x0*(1?[0-9a-f])|0*([12]?\d|3[01]));", line, re.IGNORECASE):
        code = int(found[1], 16) if found[1] else int(found[2])
        if _FORBIDDEN.match(chr(code)):
            return f", which may not hold the control character U+{code:04X}. Remove {found[0]}"
    has_ampersand = re.search(r"&(?!(amp|lt|gt|quot|apos|#\w+);)", line)
    return f" ({reason}). Mend it{'; a bare & is written &amp;' if has_ampersand else ''}."


def _local(name: str) -> str:
    return name.rpartition("}")[2].lower()
