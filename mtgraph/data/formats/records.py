"""JSON Lines, JSON arrays and Parquet, with Hugging Face's `translation` field or without."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mtgraph.data.formats.fields import Directions, Fields
from mtgraph.data.formats.lines import check_expansion, read_chunks
from mtgraph.data.formats.names import best_matches
from mtgraph.data.formats.preferences import split_record, with_preference
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.errors import UserError, require

MAX_RECORD = 2**26  # characters; an object that wraps the whole array is one record

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_rows(path: Path, layout: Layout) -> Iterator[Row]:
    records = ((line, record) for line, value in json_values(path) for record in _unwrapped(value))
    return record_rows(records, path, layout)


def parquet_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """Messages call the number of a row its line."""
    return record_rows(enumerate(_parquet_records(path), 1), path, layout)


def record_rows(records: Iterable[tuple[int, Any]], path: Path, layout: Layout) -> Iterator[Row]:
    directions = Directions(path, layout)
    known: dict[tuple[str, ...], Fields] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise UserError(
                f'{path}, line {line}: expected an object such as {{"en": "...", "de": "..."}}.'
            )
        record, preference = split_record(_flattened(record, layout), layout, path, line)
        names, values = tuple(record), list(record.values())
        if (fields := known.get(names)) is None:
            fields = known[names] = Fields(names, line, directions)
        texts, turned = list[str](), directions.turned
        for side, place in enumerate(fields.in_row(values, line)):
            value = values[place]
            is_several = (
                isinstance(value, list)
                and layout.roles[min(side, len(layout.roles) - 1)] == "target"
            )
            for text in (value or [None]) if is_several else [value]:
                if text is not None and (problem := _problem(text)):
                    raise UserError(f"{path}, line {line}: the field {names[place]} {problem}")
                texts.append(text or "")
        # That of a row which runs the other way is in the source's language.
        if preference and layout.is_training and len(texts) > 1 and directions.turned == turned:
            texts = with_preference(texts, preference, layout)
        yield line, tuple(texts), None if fields.document is None else str(values[fields.document])
    directions.report()


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    pyarrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            # Sound, pictures and dates are of no use here, and slow to convert.
            unwanted = re.compile(r"\b(large_)?binary|\b(timestamp|date\d+|time\d+|duration)\[")
            columns = [f.name for f in file.schema_arrow if not unwanted.search(str(f.type))]
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(path, sum(g.total_byte_size for g in groups), path.stat().st_size)
            for batch in file.iter_batches(4096, columns=columns, use_threads=False):
                table = pyarrow.Table.from_batches([batch]).flatten()
                names = [name.removeprefix("translation.") for name in table.column_names]
                yield from table.rename_columns(names).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot read {path} as Parquet ({reason}). If it is damaged, fetch it again."
        ) from error


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level array, with its line. Streams.

    `json` parses each value. ijson would stream too, but gives no line for a message, and refuses
    the unescaped tabs of scraped corpora.
    """
    chunks, decoder = read_chunks(path), json.JSONDecoder(strict=False)
    text, at, line, in_array, wanted = "", 0, 1, False, 1
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # Reading ever more chunks keeps the retries on a long record linear.
            if len(text) - at < MAX_RECORD and (more := list(islice(chunks, wanted))):
                text, at, wanted = "".join([text[at:], *more]), 0, 2 * wanted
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
        line, at, wanted = line + text.count("\n", at, end), end, 1


def _unwrapped(value: Any) -> list[Any]:
    """The records in `{"data": [...]}`, or else the value as the one record."""
    if isinstance(value, dict) and len(value) == 1:
        (inner,) = value.values()
        if isinstance(inner, list):
            return inner
    return [value]


def _flattened(record: dict[str, Any], layout: Layout) -> dict[str, Any]:
    if isinstance(record.get("translation"), dict):
        record = dict(record)
        record.update(record.pop("translation"))
    langs, texts = record.get("language"), record.get("translation")
    if isinstance(langs, list) and isinstance(texts, list):  # languages that vary by row
        found = dict(zip(map(str, langs), texts, strict=False))
        missing = [lang for lang in layout.langs if not best_matches(list(found), lang, None)]
        return found | dict.fromkeys(missing)
    return record


def _problem(text: Any) -> str | None:
    if not isinstance(text, str):
        return "is not text. Make it a string."
    return "holds half a surrogate pair. Mend the escape." if _SURROGATE.search(text) else None
