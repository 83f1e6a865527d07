"""TSV and CSV, with or without a header."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from mtgraph.data.formats.lines import read_lines
from mtgraph.data.formats.names import best_matches, find_document, names_a_side
from mtgraph.data.formats.rows import Layout, Row
from mtgraph.errors import UserError

Record = tuple[int, list[str]]  # the line it starts on, and its cells

_SAMPLE = 50  # rows that decide the delimiter and the columns
_HIDDEN_CR = "\ud800"  # csv ends a row at a lone CR; no decoded text holds a surrogate


def csv_rows(path: Path, layout: Layout) -> Iterator[Row]:
    sample = list(islice(read_lines(path), _SAMPLE))
    delimiter = max("\t,;|", key=lambda candidate: _regularity(sample, candidate))
    if delimiter == "\t":
        return tsv_rows(path, layout)
    is_padded = all(delimiter + " " in line for line in sample if line.strip())
    return _rows(_quoted_records(read_lines(path), delimiter, is_padded, path), path, layout)


def tsv_rows(path: Path, layout: Layout) -> Iterator[Row]:
    if _is_quoted_tsv(path):
        return _rows(_quoted_records(read_lines(path), "\t", False, path), path, layout)
    return _rows(enumerate((line.split("\t") for line in read_lines(path)), 1), path, layout)


def _regularity(sample: list[str], delimiter: str) -> tuple[bool, int]:
    """Whether the delimiter reveals a header, and how many rows it cuts to the same width."""
    rows = []
    with suppress(UserError):
        for _, cells in _quoted_records(sample, delimiter, True, Path()):
            rows.append(cells)
    rows = [row for row in rows if sum(map(bool, row)) > 1]
    widths = Counter(map(len, rows))
    return bool(rows) and _looks_like_header(rows[0]), max(widths.values(), default=0)


def _is_quoted_tsv(path: Path) -> bool:
    """Whether quotation marks are a spreadsheet's escapes. In a corpus they are usually text."""
    cell = r'(?:"(?:[^"]|"")*"|[^"\t\n]*)'
    well_formed = re.compile(rf"{cell}(?:\t{cell})*")
    has_escapes, all_quoted = False, True
    lines = read_lines(path)
    for row in lines:
        if '"' not in row:
            all_quoted &= "\t" not in row.strip()
            continue
        for _ in range(_SAMPLE):
            if row.count('"') % 2:
                row += "\n" + next(lines, "")
        if not well_formed.fullmatch(row):
            return False
        inner = [text[1:-1] for text in re.findall(r'"(?:[^"]|"")*"', row)]
        tabs = sum(text.count("\t") for text in inner)
        if tabs and ("\n" in row or tabs == row.count("\t")):
            return False  # a quotation that opens in one sentence and closes in another
        has_escapes |= any(re.search(r'["\t\n]', text) for text in inner)
        all_quoted &= len(inner) > 1
    return has_escapes or all_quoted


def _quoted_records(
    lines: Iterable[str], delimiter: str, is_padded: bool, path: Path
) -> Iterator[Record]:
    hidden = (line.replace("\r", _HIDDEN_CR) + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, [cell.replace(_HIDDEN_CR, "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: not valid CSV ({error}). Enclose the field in quotation marks, "
            "and double those inside it."
        ) from error


def _rows(records: Iterator[Record], path: Path, layout: Layout) -> Iterator[Row]:
    sample = list(islice(records, _SAMPLE))
    if sample and sample[0][1][:1] == ["sep="]:  # Excel's note of the delimiter
        del sample[0]
    sample += islice(((n, cells) for n, cells in records if _filled(cells)), 1)
    if not any(_filled(cells) for _, cells in sample):
        return
    header, body = _split_header(sample, path, layout)
    first = header or next(record for record in body if _filled(record[1]) > 1)
    sides, document = _columns(header, body, f"{path}, line {first[0]}", path, layout)
    width = len(first[1])
    needed = 1 + max(*sides, document or 0, *(i for i, cell in enumerate(first[1]) if cell))
    label = None
    for line, cells in chain(body, records):
        if not _filled(cells):
            if layout.documents == "blank":
                yield line, ("",) * len(sides), label
        elif header and cells == header[1]:
            layout.notice(f"{path}: skipping repeats of the header.")
        elif len(cells) < needed or any(cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} column(s), where line {first[0]} has {width}. "
                "Mend the line. A field with a delimiter in it needs quotation marks."
            )
        else:
            if document is not None:  # merged cells give the id on a document's first row only
                label = cells[document].strip() or label or ""
            yield line, tuple(cells[side] for side in sides), label


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _looks_like_header(cells: list[str]) -> bool:
    titles = {cell.strip() for cell in cells if not re.search(r"[.!?]", cell)}
    return sum(map(names_a_side, titles)) > 1


def _is_header(cells: list[str], layout: Layout) -> bool:
    titles = [cell if not re.search(r"[.!?]", cell) else "" for cell in cells]
    sides = zip(layout.langs, layout.roles, strict=True)
    named = sum(bool(best_matches(titles, lang, role)) for lang, role in sides)
    if layout.columns:
        return named > 1 or not all(column.isdecimal() for column in layout.columns)
    # One title that we know, among single words, is a header that lacks the other side.
    is_terse = all(len(cell.split()) < 2 for cell in cells)
    return named > 1 or (named == 1 and is_terse) or _looks_like_header(cells)


def _split_header(
    sample: list[Record], path: Path, layout: Layout
) -> tuple[Record | None, list[Record]]:
    """The header, which may stand below a title, and the records after it."""
    start = next((i for i, (_, cells) in enumerate(sample) if _filled(cells) > 1), None)
    if start is None:
        raise UserError(
            f"{path}, line {sample[0][0]}: one column only. Separate source and target by a tab "
            "(or a comma, in a .csv file), or give a plain text file for each language."
        )
    if not _is_header(sample[start][1], layout):
        if any(_filled(cells) for _, cells in sample[:start]):
            layout.notice(
                f"{path}: text above line {sample[start][0]} has one column, and is read as "
                "sentences. If it is a title, remove it.",
                logging.WARNING,
            )
        return None, sample
    if any(_filled(cells) for _, cells in sample[:start]):
        layout.notice(f"{path}: skipping the title above the header in line {sample[start][0]}.")
    return sample[start], sample[start + 1 :]


def _columns(
    header: Record | None, body: list[Record], where: str, path: Path, layout: Layout
) -> tuple[list[int], int | None]:
    """The index of each side's column, and of the document's."""
    names = [cell.strip() for cell in header[1]] if header else []
    if layout.columns:
        given = [_index(column, names, where) for column in layout.columns]
        return given[: len(layout.langs)], next(iter(given[len(layout.langs) :]), None)
    if header:
        return layout.find_sides(names, where), find_document(names)
    rows = [cells for _, cells in body if _filled(cells) > 1]
    used = sorted({i for cells in rows for i, cell in enumerate(cells) if cell.strip()})
    used = [column for column in used if column < len(rows[0])]
    has_ids = any(_holds_labels(rows, column, len(used) > 2) for column in used[:2])
    if has_ids or None in layout.roles:
        raise UserError(
            f"{where}: cannot tell which columns hold the text. Add a header that names the "
            "languages, or set dataset.columns=[SOURCE,TARGET], counting from 1."
        )
    roles = ["target", "source"] if layout.is_backwards(path) else ["source", "target"]
    sides = [used[roles.index(str(role))] for role in layout.roles]
    chosen = (f"column {i + 1} as {lang}" for i, lang in zip(sides, layout.langs, strict=True))
    layout.notice(f"{path} has no header: reading {' and '.join(chosen)}.")
    return sides, None


def _holds_labels(rows: list[list[str]], column: int, has_spare: bool) -> bool:
    """Whether a column holds numbers or ids. Single words count only beside a spare column."""
    cells = [cells[column].strip() for cells in rows[len(rows) > 1 :] if column < len(cells)]
    if all(re.fullmatch(r"[!-~]*\d[!-~]*", cell) for cell in cells):
        return True
    return has_spare and all(re.fullmatch(r"[\w-]*", cell, re.ASCII) for cell in cells)


def _index(column: str, names: list[str], where: str) -> int:
    if column in names:
        return names.index(column)
    if column.isdecimal() and int(column) > 0:
        return int(column) - 1
    raise UserError(
        f"{where}: no column {column}. Give dataset.columns by the header's names, or by "
        "numbers from 1."
    )
