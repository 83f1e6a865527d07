"""The markup of WMT and WIT3, which is too often not well-formed for an XML parser."""

import html
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mtgraph.data.formats.lines import MAX_LINE, read_chunks, read_lines
from mtgraph.data.formats.memories import entities_refused, too_long
from mtgraph.data.formats.names import language_match
from mtgraph.data.formats.rows import Layout, Row, counting_left_out
from mtgraph.errors import UserError

MAX_SEGMENT_FILE = 2**30  # characters; such files are test sets, and are read whole

_PADDING = " \t\r\n"
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_TAG = re.compile(
    r"<!--|<!ENTITY|<(/?)(?:\w+:)?(seg|doc|src|ref|hyp|refset|tstset)(\s[^<>]*|/)?>", re.IGNORECASE
)
_SEGMENT_TAG = re.compile(r"<(/?)(?:\w+:)?seg(?:\s[^<>]*)?>", re.IGNORECASE)
_TALK_METADATA = re.compile(
    r"\s*</?(url|keywords|speaker|talkid|title|description|doc|reviewer|translator|transcript)"
    r"(\s[^<>]*)?/?>"
)


@dataclass(eq=False)
class _Version:
    """A document's source, or one translation of it. Each segment is its line, id and text."""

    kind: str  # src, ref or hyp; "" in a file of one language
    lang: str = ""
    translator: str = ""  # or the system
    segments: list[tuple[int, str, str]] = field(default_factory=list)


@dataclass
class _Document:
    """A <doc> element, or the text outside any."""

    label: str | None
    id: str = ""
    is_test_suite: bool = False
    versions: list[_Version] = field(default_factory=list)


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
    is_output = layout.purpose == "output"
    documents = _documents(path, marks_references=is_output)
    has_sets = _join_sets(documents, layout.langs[0], "hyp" if is_output else "ref")
    if _of_kind(documents, "") and not _of_kind(documents, "src", "hyp" if is_output else "ref"):
        parts = ((d.label, v) for d in documents for v in d.versions if not v.kind)
        return ((line, (text,), label) for label, v in parts for line, _, text in v.segments)
    if is_output:
        return _output_rows(documents, path, layout)
    return counting_left_out(_test_set_rows(documents, has_sets, path, layout), path, layout)


def _output_rows(documents: list[_Document], path: Path, layout: Layout) -> Iterator[Row]:
    lang, found = layout.langs[0], _of_kind(documents, "hyp")
    if not (found := [v for v in found if lang == "und" or language_match(v.lang or lang, lang)]):
        raise UserError(
            f"{path} holds no system's output in {lang}, and a reference is none. Give a file with "
            "<hyp> elements or a <tstset>, or plain text."
        )
    layout.findings.references[:] = names = list(dict.fromkeys(v.translator for v in found))
    wanted = set(found)
    for document, line, _, texts in _side_by_side(documents, found, names, path):
        lacking = set(names) - {v.translator for v in document.versions if v in wanted}
        if lacking and not document.is_test_suite:
            message = f"{path}: {min(lacking) or 'the system'} has not translated every document."
            layout.notice(f"{message} The missing sentences count as empty.", logging.WARNING)
        yield line, texts, document.label


def _test_set_rows(
    documents: list[_Document], has_sets: bool, path: Path, layout: Layout
) -> Iterator[Row]:
    lang, sources, found = layout.langs[0], _of_kind(documents, "src"), _of_kind(documents, "ref")
    as_source, as_reference = (
        max((language_match(version.lang, lang) for version in own), default=0)
        for own in (sources, found)
    )
    if not as_source and not as_reference:
        langs = ", ".join(sorted({version.lang for version in sources + found}))
        raise UserError(f"{path} has no source or reference in {lang}. Its languages: {langs}.")
    if reads_references := as_reference > as_source - layout.has_target:
        found = [v for v in found if language_match(v.lang, lang) == as_reference]
    elif other := next((v for v in sources if not language_match(v.lang, lang)), None):
        raise UserError(f"{path} also has sources in {other.lang}. Keep those in {lang} only.")
    # What is translated needs no reference, and a file of sources alone has none.
    needs_reference = reads_references or (layout.has_target and bool(found))
    names = _translators(found, path, layout, has_sets) if needs_reference else []
    for document, line, source, texts in _side_by_side(documents, found, names, path):
        is_left_out = needs_reference and (document.is_test_suite or not any(texts))
        yield line, () if is_left_out else texts if reads_references else (source,), document.label


def _of_kind(documents: list[_Document], *kinds: str) -> list[_Version]:
    return [v for document in documents for v in document.versions if v.kind in kinds]


def _side_by_side(
    documents: list[_Document], translations: list[_Version], names: list[str], path: Path
) -> Iterator[tuple[_Document, int, str, tuple[str, ...]]]:
    """Each segment's document, line and source, and its translations by these `names`."""
    wanted = set(translations)
    for document in documents:
        found = {v.translator: v for v in reversed(document.versions) if v in wanted}
        for base in (_of_kind([document], "src") or list(found.values()))[:1]:
            streams = [_aligned(found.get(name), base, path) for name in names]
            for (line, _, source), *texts in zip(base.segments, *streams, strict=True):
                yield document, line, source, tuple(texts)


def _translators(
    references: list[_Version], path: Path, layout: Layout, all_by_default: bool
) -> list[str]:
    """Whose references are read. Like sacreBLEU, we take A's unless told otherwise."""
    known = sorted({version.translator for version in references})
    by_letter = {name.removeprefix("ref"): name for name in known} | {name: name for name in known}
    if unknown := [name for name in layout.translators if name not in by_letter]:
        raise UserError(
            f"{path} has no reference by translator {unknown[0]}. Choose from "
            f"{', '.join(known)}, or all."
        )
    names = [by_letter[name] for name in layout.translators] or known
    if layout.translator is None and not all_by_default:
        names = [by_letter.get("A", known[0])]
    names = names if layout.has_target else names[:1]
    if any(names):
        others = [name for name in known if name not in names]
        layout.notice(
            f"{path}: reading the translation by translator {' and '.join(names)}."
            + (f" It also has {', '.join(others)}." if others else "")
        )
    if layout.has_target:
        layout.findings.references[:] = names
    return names


def _aligned(version: _Version | None, base: _Version, path: Path) -> list[str]:
    """The text of `version` for each segment of `base`: by their ids, or else by their order."""
    if version is None:
        return [""] * len(base.segments)
    texts = {name: text for _, name, text in version.segments}
    names = [name for _, name, _ in base.segments]
    is_unique = len(texts) == len(version.segments) and len(set(names)) == len(names)
    if is_unique and texts.keys() <= set(names):
        return [texts.get(name, "") for name in names]
    if len(version.segments) != len(names):
        raise UserError(
            f"{path}, line {version.segments[0][0]}: a translation of {len(version.segments)} "
            f"segments, where the document has {len(names)}. Mend the document."
        )
    return [text for _, _, text in version.segments]


def _join_sets(documents: list[_Document], lang: str, kind: str) -> bool:
    """NIST's files repeat each document for each translator or system. Make those its versions."""
    plain = [d for d in documents if d.id and [v.kind for v in d.versions] == [""]]
    keys = {(document.id, document.versions[0].translator) for document in plain}
    if len(keys) < len(plain) or len({name for name, _ in keys}) == len(plain):
        return False
    first: dict[str, _Document] = {}
    for document in plain:
        version = document.versions.pop()
        version.kind, version.lang = kind, lang
        first.setdefault(document.id, document).versions.append(version)
    for number, document in enumerate(first.values(), 1):
        document.label = f"{number} ({document.id})"
    return True


def _documents(path: Path, marks_references: bool) -> list[_Document]:
    """With `marks_references`, the text in a <refset> is of the kind ref."""
    text = ""
    for chunk in read_chunks(path):
        text += chunk
        if len(text) > MAX_SEGMENT_FILE:
            raise UserError(f"{path} has over {MAX_SEGMENT_FILE:,} characters. Split it.")
    documents, count, at, line = [_Document(None)], 0, 0, 1
    is_open, in_references, translator, set_name = False, False, "", ""
    while tag := _TAG.search(text, at):
        line += text.count("\n", at, tag.start())
        at, name, attributes = tag.end(), (tag[2] or "").lower(), tag[3] or ""
        versions = documents[-1].versions
        if tag[0] == "<!--":
            at = text.find("-->", at) % (len(text) + 1)
        elif not name:
            raise entities_refused(path, line)
        elif name in ("refset", "tstset"):
            in_references = name == "refset" and not tag[1]
            set_name = _attribute("(?:ref|sys)id", attributes)
        elif name == "doc":
            is_open, count = not tag[1], count + (not tag[1])
            own_id, suite = (_attribute(key, attributes) for key in ("(?:doc)?id", "testsuite"))
            documents.append(_Document(f"{count} ({own_id})", own_id, bool(suite)))
            translator = set_name or _attribute("sysid", attributes)
        elif name == "seg":
            body, at = _segment(text, tag, f"{path}, line {line}")
            kind = "ref" if in_references and marks_references else ""
            versions += [] if versions else [_Version(kind, translator=translator)]
            versions[-1].segments.append((line, _attribute("id", attributes), body))
        elif not tag[1]:
            lang, by = (
                _attribute(k, attributes) for k in ("lang(?:uage)?", "(?:translator|system)")
            )
            versions.append(_Version(name, lang, by))
        line += text.count("\n", tag.start(), at)
    if is_open and _SEGMENT_TAG.search(text):
        raise UserError(f"{path}, line {line}: <doc> is never closed. The file may be cut short.")
    if not _SEGMENT_TAG.search(text):
        root = re.search(r"<([^\W\d][\w:.-]{0,40})", text)
        raise UserError(
            f"{path} is XML of another kind{f' (<{root[1]}>)' if root else ''}, with no <seg> "
            "elements. Give TMX, XLIFF, WMT's or WIT3's markup, or plain text."
        )
    return documents


def _segment(text: str, tag: re.Match[str], where: str) -> tuple[str, int]:
    """The sentence that `tag` opens, and where it ends."""
    if tag[0].endswith("/>"):
        return "", tag.end()
    closing = _SEGMENT_TAG.search(text, tag.end())
    if tag[1] or not closing or not closing[1]:
        raise UserError(f"{where}: <seg> and </seg> do not match. Mend the line.")
    if closing.start() - tag.end() > MAX_LINE:
        raise too_long(where)
    parts = _CDATA.split(text[tag.end() : closing.start()])
    parts[::2] = map(_unescape, parts[::2])
    return "".join(parts).strip(_PADDING), closing.end()


def _attribute(name: str, attributes: str) -> str:
    found = re.search(rf"""\s{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes, re.IGNORECASE)
    return _unescape(found[1].strip("\"'")) if found else ""


def _unescape(text: str) -> str:
    """Only XML's own entities, so that a bare & stays, as in R&D or `&copy=1`."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
