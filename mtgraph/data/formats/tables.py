"""TSV and CSV, with or without a header."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from mtgraph.data.formats.fields import Directions, Fields
from mtgraph.data.formats.lines import read_lines
from mtgraph.data.formats.names import best_matches, names_a_side
from mtgraph.data.formats.rows import ODD_ROW, Layout, Row
from mtgraph.data.languages import is_code
from mtgraph.errors import UserError

Record = tuple[int, list[str]]  # the line it starts on, and its cells

MAX_ODD_SHARE = 0.1  # of a training file's rows, which may have another width than the rest

_WIDTH_SAMPLE = 1000  # rows that decide the usual width
_ADDRESS = re.compile(
    r"\w+://\S*|www\.\S+|[\w-]+(\.[\w-]+)*\.[a-z]{2,}(/\S*)?|(/[\w.-]+)+/?", re.ASCII
)
_SAMPLE = 50  # rows that decide the delimiter and the columns
_QUOTE_IT = "A field with a delimiter in it needs quotation marks."
_HIDDEN_CR = "\ud800"  # csv ends a row at a lone CR; no decoded text holds a surrogate


def csv_rows(path: Path, layout: Layout) -> Iterator[Row]:
    sample = list(islice(read_lines(path, is_table=True), _SAMPLE))
    delimiter = max("\t,;|", key=lambda candidate: _regularity(sample, candidate))
    if delimiter == "\t":
        return tsv_rows(path, layout)
    is_padded = all(delimiter + " " in line for line in sample if line.strip())
    return _rows(
        _quoted_records(read_lines(path, is_table=True), delimiter, is_padded, path), path, layout
    )


def tsv_rows(path: Path, layout: Layout) -> Iterator[Row]:
    if _is_quoted_tsv(path):
        return _rows(
            _quoted_records(read_lines(path, is_table=True), "\t", False, path), path, layout
        )
    return _rows(
        enumerate((line.split("\t") for line in read_lines(path, is_table=True)), 1), path, layout
    )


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
    lines = read_lines(path, is_table=True)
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
    sample = list(islice(records, _WIDTH_SAMPLE))
    if sample and sample[0][1][:1] == ["sep="]:  # Excel's note of the delimiter
        del sample[0]
    sample += islice(((n, cells) for n, cells in records if _filled(cells)), 1)
    if not any(_filled(cells) for _, cells in sample):
        return
    header, body = _split_header(sample, path, layout)
    usual = header or _usual_row(body)
    fields = _fields(header, usual, body, path, layout)
    width = len(usual[1])
    needed = max(_used_width(usual[1]), fields.width)
    label, total, odd, first_odd = None, 0, 0, ""
    for line, cells in chain(body, records):
        if not _filled(cells):
            if layout.documents == "blank":
                yield line, ("",) * len(layout.langs), label
            continue
        total += 1
        if header and cells == header[1]:
            layout.notice(f"{path}: skipping repeats of the header.")
        elif len(cells) < needed or any(cells[width:]):
            odd += 1
            first_odd = first_odd or (
                f"{path}, line {line}: {len(cells)} column(s), where line {usual[0]} has {width}."
            )
            if not layout.is_training:
                raise UserError(f"{first_odd} Mend the line. {_QUOTE_IT}")
            yield line, (), label
        else:
            if fields.document is not None:  # merged cells give the id on the first row only
                label = cells[fields.document].strip() or label or ""
            yield line, tuple([cells[place] for place in fields.in_row(cells, line)]), label
    if odd > MAX_ODD_SHARE * total:
        raise UserError(
            f"{first_odd} In all {odd:,} of {total:,} rows are odd, and only {MAX_ODD_SHARE:.0%} "
            f"may be. Mend them, or cut the file down to the columns with text. {_QUOTE_IT}"
        )
    if odd:
        layout.count(ODD_ROW, odd)
        layout.notice(f"{first_odd} Dropping {odd:,} such row(s).", logging.WARNING)
    fields.directions.report()


def _used_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _usual_row(body: list[Record]) -> Record:
    """The row that the others are held to: the first, unless most do not fit it."""
    rows = [record for record in body if _filled(record[1]) > 1]
    first = rows[0][1]
    needed = _used_width(first)
    fitting = sum(len(cells) >= needed and not any(cells[len(first) :]) for _, cells in rows)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    return rows[0] if 2 * fitting >= len(rows) else next(r for r in rows if len(r[1]) == width)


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
        given = chain.from_iterable([c] if isinstance(c, str) else c for c in layout.columns)
        return named > 1 or not all(column.isdecimal() for column in given)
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
    if _opens_with_languages(sample) or not _is_header(sample[start][1], layout):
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


def _opens_with_languages(sample: list[Record]) -> bool:
    """Whether each row is two language codes and two sentences, as in the Tatoeba Challenge."""
    rows = [cells for _, cells in sample[:_SAMPLE] if len(cells) > 3]
    codes = [cell for cells in rows for cell in cells[:2]]
    is_coded = all(re.fullmatch(r"[a-z]{2,3}([-_]\w+)*", code) and is_code(code) for code in codes)
    return len(rows) > 1 and is_coded and len(set(codes)) < len(codes)


def _fields(
    header: Record | None, usual: Record, body: list[Record], path: Path, layout: Layout
) -> Fields:
    names = [cell.strip() if header else "" for cell in usual[1]]
    if not header and len(names) > 3 and _opens_with_languages(body):
        names[:4] = "source_language", "target_language", "source", "target"
    elif not header and not layout.columns:
        rows = [cells for _, cells in body if _filled(cells) > 1 and len(cells) <= len(names)]
        columns = _text_columns(rows[:_SAMPLE])
        if len(columns) != 2 or None in layout.roles:
            raise UserError(
                f"{path}, line {usual[0]}: cannot tell which columns hold the text. Add a header "
                "that names the languages, or set dataset.columns=[SOURCE,TARGET], counting from 1."
            )
        is_backwards = layout.is_backwards(path)
        sides = [str(columns[(role == "target") != is_backwards] + 1) for role in layout.roles]
        chosen = (f"column {n} as {lang}" for n, lang in zip(sides, layout.langs, strict=True))
        layout.notice(f"{path} has no header: reading {' and '.join(chosen)}.")
        layout.warn_of_doubtful_name(path)
        layout = replace(layout, columns=tuple(sides))
    return Fields(names, usual[0], Directions(path, layout))


def _text_columns(rows: list[list[str]]) -> list[int]:
    """The first two columns if they hold text, and otherwise all that surely do."""
    used = sorted({i for cells in rows for i, cell in enumerate(cells) if cell.strip()})
    body = rows[len(rows) > 1 :]  # the first row may be a header that we do not know
    columns = {i: [cells[i].strip() for cells in body if i < len(cells)] for i in used}
    texts = [i for i in used if not _holds_labels(columns[i], has_spare=len(used) > 2)]
    if texts[:2] == used[:2]:
        return texts[:2]
    # A header that we do not know would be read as a pair, and a category as a sentence.
    labels = [[rows[0][i].strip()] for i in used if i not in texts and i < len(rows[0])]
    has_header = any(not _holds_labels(cell, has_spare=False) for cell in labels)
    is_varied = all(2 * len(set(columns[i])) > len(columns[i]) for i in texts)
    return texts if is_varied and not has_header else []


def _holds_labels(cells: list[str], has_spare: bool) -> bool:
    """Whether a column holds numbers, ids or addresses. Single words count beside a spare one."""
    is_label = [
        bool(_ADDRESS.fullmatch(cell[:2000]))
        or (bool(re.fullmatch(r"[!-~]+", cell)) and bool(re.search(r"\d", cell)))
        for cell in cells
    ]
    if not has_spare:
        return all(is_label)
    is_word = all(re.fullmatch(r"[\w-]*", cell, re.ASCII) for cell in cells)
    return is_word or 2 * sum(is_label) > len(cells)
