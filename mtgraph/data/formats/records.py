"""JSON Lines and JSON arrays, with Hugging Face's `translation` field or without."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from mtgraph.data.formats.lines import read_chunks
from mtgraph.data.formats.names import find_document
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.errors import UserError

MAX_RECORD = 2**26  # characters; an object that wraps the whole array is one record

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_rows(path: Path, layout: Layout) -> Iterator[Row]:
    @cache
    def chosen(names: tuple[str, ...]) -> tuple[list[str], str | None]:
        sides = len(layout.langs)
        if missing := [column for column in layout.columns if column not in names]:
            raise UserError(f"{path}, line {line}: no field {missing[0]}. See dataset.columns.")
        if layout.columns:
            return list(layout.columns[:sides]), next(iter(layout.columns[sides:]), None)
        found, document = layout.find_sides(names, f"{path}, line {line}"), find_document(names)
        return [names[index] for index in found], None if document is None else names[document]

    for line, value in _values(path):
        for record in _unwrapped(value):
            fields = _fields(record, f"{path}, line {line}")
            sides, document = chosen(tuple(fields))
            texts = tuple(_text(fields, name, f"{path}, line {line}") for name in sides)
            yield line, texts, None if document is None else str(fields[document])


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level array, with its line. Streams."""
    chunks, decoder = read_chunks(path), json.JSONDecoder(strict=False)
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if len(text) - at < MAX_RECORD and (more := _more(chunks, len(text) - at)):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, getattr(error, "pos", at))
            reason = getattr(error, "msg", error) if at < len(text) else "the array is not closed"
            limit = f", or a record of over {MAX_RECORD:,} characters"
            raise UserError(
                f"{path}, line {line}: not valid JSON ({reason})"
                f"{limit if len(text) - at >= MAX_RECORD else ''}. Mend the file."
            ) from None
        yield line, value
        line, at = line + text.count("\n", at, end), end


def _more(chunks: Iterator[str], length: int) -> str:
    """Over `length` more characters. Doubling keeps the retries on a long record linear."""
    parts = []
    while length >= 0 and (chunk := next(chunks, None)) is not None:
        parts.append(chunk)
        length -= len(chunk)
    return "".join(parts)


def _unwrapped(value: Any) -> list[Any]:
    """The records in `{"data": [...]}`, or else the value as the one record."""
    if isinstance(value, dict) and len(value) == 1:
        (inner,) = value.values()
        if isinstance(inner, list):
            return inner
    return [value]


def _fields(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'{where}: expected an object such as {{"en": "...", "de": "..."}}.')
    fields = dict(record)
    if isinstance(fields.get("translation"), dict):
        fields.update(fields.pop("translation"))
    return fields


def _text(fields: dict[str, Any], name: str, where: str) -> str:
    value = "" if fields[name] is None else fields[name]
    if not isinstance(value, str):
        raise UserError(f"{where}: the field {name} is not text. Make it a string.")
    if _SURROGATE.search(value):
        raise UserError(f"{where}: the field {name} holds half a surrogate pair. Mend the escape.")
    return value
