"""TMX, and the markup of WMT and WIT3. Only TMX can be trusted to be well-formed XML."""

import html
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from xml.parsers import expat

from mtgraph.data.formats.lines import MAX_LINE, read_chunks, read_lines
from mtgraph.data.formats.names import best_matches, language_match
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.errors import UserError

MAX_SEGMENT_FILE = 2**30  # characters; such files are test sets, and are read whole

_PADDING = " \t\r\n"
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_TAG = re.compile(r"<!--|<!ENTITY|<(/?)(?:\w+:)?(seg|doc|src|ref|hyp)(\s[^<>]*|/)?>", re.IGNORECASE)
_SEGMENT_TAG = re.compile(r"<(/?)(?:\w+:)?seg(?:\s[^<>]*)?>", re.IGNORECASE)
_TALK_METADATA = re.compile(
    r"\s*</?(url|keywords|speaker|talkid|title|description|doc|reviewer|translator|transcript)"
    r"(\s[^<>]*)?/?>"
)
_TMX_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original file's formatting


def tags_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """WIT3's train.tags: bare sentences, with lines of metadata between the talks."""
    talk, is_between = 0, True
    for line, text in enumerate(read_lines(path), 1):
        if _TALK_METADATA.match(text):
            is_between = True
        else:
            talk, is_between = talk + is_between, False
            yield line, (_unescape(text.strip(_PADDING)),), str(talk)


def segment_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """WMT's SGML and WIT3's XML, or one language of WMT's newer XML, which holds several."""
    text = _read_whole(path)
    document, count, at, line = None, 0, 0, 1
    is_open, is_wanted, has_side = False, True, None
    while tag := _TAG.search(text, at):
        line += text.count("\n", at, tag.start())
        at, name, attributes = tag.end(), (tag[2] or "").lower(), tag[3] or ""
        if tag[0] == "<!--":
            at = text.find("-->", at) % (len(text) + 1)
        elif not name:
            raise _entities_refused(path, line)
        elif name == "doc":
            if has_side is False:
                raise UserError(f"{path}, line {line}: the document has no {layout.langs[0]} side.")
            is_open, has_side, count = not tag[1], None, count + (not tag[1])
            document = f"{count} ({_attribute('(?:doc)?id', attributes)})"
        elif name != "seg" and not tag[1]:
            is_ours = language_match(_attribute("lang", attributes), layout.langs[0]) > 0
            is_wanted = is_ours and name != "hyp" and not has_side
            has_side = has_side or is_wanted
        elif name == "seg":
            body, at = _segment(text, tag, f"{path}, line {line}")
            if is_wanted:
                yield line, (body,), document
        line += text.count("\n", tag.start(), at)
    if is_open:
        raise UserError(f"{path}, line {line}: <doc> is never closed. The file may be cut short.")
    if not _SEGMENT_TAG.search(text):
        raise UserError(f"{path} has no <seg> elements. Give WMT's or WIT3's markup, or TMX.")


def tmx_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """A unit that lacks a language gives an empty sentence, so that the sides stay aligned."""
    seen: set[str] = set()
    for line, unit in _TmxParser(path).units():
        names, texts = list(unit), list(unit.values())
        seen.update(names)
        matches = [best_matches(names, lang, None) for lang in layout.langs]
        if any(len(found) > 1 for found in matches):
            layout.find_sides(names, f"{path}, line {line}")
        yield line, tuple(texts[found[0]] if found else "" for found in matches), None
    if missing := [lang for lang in layout.langs if not best_matches(list(seen), lang, None)]:
        raise UserError(
            f"{path} has no text in {missing[0]}. Its languages: {', '.join(sorted(seen)) or '-'}."
        )


class _TmxParser:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.CharacterDataHandler = self._text
        self.parser.EntityDeclHandler = self.parser.SkippedEntityHandler = self._refuse_entity
        self.open: list[str] = []
        self.ready: list[tuple[int, dict[str, str]]] = []
        self.line, self.lang = 0, ""
        self.unit: dict[str, str] = {}
        self.segment = ""

    def units(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The line of each translation unit, and its text by language."""
        chunks = read_chunks(self.path)
        try:
            for chunk in chain([next(chunks).lstrip()], chunks):
                self.parser.Parse(chunk)
                yield from self.ready
                self.ready.clear()
            self.parser.Parse("", True)
        except expat.ExpatError as error:
            raise UserError(
                f"{self.path}, line {error.lineno}: not valid XML "
                f"({expat.ErrorString(error.code)}). Mend it; a bare & is written &amp;."
            ) from error
        yield from self.ready

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self.open.append(name.rpartition(":")[2].lower())
        if self.open[-1] == "tu":
            self.line, self.unit = self.parser.CurrentLineNumber, {}
        elif self.open[-1] == "tuv":
            self.lang, self.segment = attributes.get("xml:lang", attributes.get("lang", "")), ""

    def _end(self, _: str) -> None:
        name = self.open.pop()
        if name == "tuv":
            self.unit.setdefault(self.lang, self.segment)
        elif name == "tu":
            self.ready.append((self.line, self.unit))

    def _text(self, text: str) -> None:
        if "seg" in self.open and _TMX_CODES.isdisjoint(self.open):
            self.segment += text
            if len(self.segment) > MAX_LINE:
                raise _too_long(f"{self.path}, line {self.line}")

    def _refuse_entity(self, *_: object) -> None:
        raise _entities_refused(self.path, self.parser.CurrentLineNumber)


def _read_whole(path: Path) -> str:
    chunks, length = [], 0
    for chunk in read_chunks(path):
        chunks.append(chunk)
        length += len(chunk)
        if length > MAX_SEGMENT_FILE:
            raise UserError(f"{path} has over {MAX_SEGMENT_FILE:,} characters. Split it.")
    return "".join(chunks)


def _segment(text: str, tag: re.Match[str], where: str) -> tuple[str, int]:
    """The sentence that `tag` opens, and where it ends."""
    if tag[0].endswith("/>"):
        return "", tag.end()
    closing = _SEGMENT_TAG.search(text, tag.end())
    if tag[1] or not closing or not closing[1]:
        raise UserError(f"{where}: <seg> and </seg> do not match. Mend the line.")
    if closing.start() - tag.end() > MAX_LINE:
        raise _too_long(where)
    parts = _CDATA.split(text[tag.end() : closing.start()])
    parts[::2] = map(_unescape, parts[::2])
    return "".join(parts).strip(_PADDING), closing.end()


def _attribute(name: str, attributes: str) -> str:
    found = re.search(rf"""\s{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes, re.IGNORECASE)
    return _unescape(found[1].strip("\"'")) if found else ""


def _unescape(text: str) -> str:
    """Only XML's own entities, so that a bare & stays, as in R&D or `&copy=1`."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def _too_long(where: str) -> UserError:
    return UserError(f"{where}: a segment of over {MAX_LINE:,} characters. Split it.")


def _entities_refused(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: custom entities are not read. Write their text out.")
