"""TSV and CSV, with or without a header: the one reader for corpora, glossaries and outputs."""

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
from mtgraph.data.formats.names import is_header, named_sides, title_role, titles_for
from mtgraph.data.formats.preferences import has_preference, table_records
from mtgraph.data.formats.records import record_rows
from mtgraph.data.formats.rows import ODD_ROW, Layout, Row
from mtgraph.data.languages import SUBTAG, is_code, is_language, similarity
from mtgraph.errors import UserError

Record = tuple[int, list[str]]  # the line it starts on, and its cells

MAX_ODD_SHARE = 0.1  # of a training file's rows, which may have another width than the rest

_SAMPLE = 50  # rows that decide the delimiter and the columns
_MAX_PREAMBLE = 20  # rows of several cells above a header
_WIDTH_SAMPLE = 1000  # rows that decide the usual width
_LABEL = re.compile(  # a web address, a path, or an id with a digit
    r"\w+://\S*|www\.\S+|[\w-]+(\.[\w-]+)*\.[a-z]{2,}(/\S*)?|(/[\w.-]+)+/?|(?=.*\d)[!-~]+", re.ASCII
)
_CODE = re.compile(rf"[a-z]{{2,3}}({SUBTAG})*", re.IGNORECASE)
_QUOTE_IT = "A field with a delimiter in it needs quotation marks."
_HIDDEN_CR = "\ud800"  # csv ends a row at a lone CR; no decoded text holds a surrogate


def table_rows(path: Path, layout: Layout, is_csv: bool) -> Iterator[Row]:
    records = _records(path, layout, is_csv)
    sample = list(islice(records, _WIDTH_SAMPLE))
    sample += islice(((line, cells) for line, cells in records if _filled(cells)), 1)
    for n, (_, cells) in enumerate(sample[: _MAX_PREAMBLE + 1]):
        if has_preference(cells):
            yield from record_rows(table_records(chain(sample[n:], records), path), path, layout)
            return
    header, body = _split_header(sample, path, layout)
    rows = [record for record in body if _filled(record[1])]
    rows = [record for record in rows if len(record[1]) > 1] or rows
    if not header and not rows:
        return
    widths = Counter(len(cells) for _, cells in rows)
    first, usual = header or max(rows, key=lambda row: widths[len(row[1])])
    names = [cell.strip() if header else "" for cell in usual]
    fields = _fields(names, [cells for _, cells in rows[:_SAMPLE]], first, path, layout)
    width = len(usual)
    needed = max(fields.width, *(index + 1 for index, cell in enumerate(usual) if cell))
    label, total, odd, first_odd = None, 0, 0, ""
    for line, cells in chain(body, records):
        if not _filled(cells):
            if layout.documents == "blank":
                yield line, ("",) * len(layout.langs), label
            continue
        total += 1
        if header and cells == usual:
            layout.notice(f"{path}: skipping repeats of the header.")
        elif layout.purpose == "glossary":  # whose rows may have a note, or no translation yet
            cells += [""] * fields.width
            yield line, tuple([cells[place] for place in fields.in_row(cells, line)]), None
        elif len(cells) < needed or any(cells[width:]):
            odd += 1
            first_odd = first_odd or (
                f"{path}, line {line}: {len(cells)} column(s), where line {first} has {width}."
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


def _records(path: Path, layout: Layout, is_csv: bool) -> Iterator[Record]:
    sample = list(islice(read_lines(path), _SAMPLE))
    fits = {mark: _regularity(sample, mark) for mark in "\t,;|"}
    delimiter = max(fits, key=fits.__getitem__)
    has_header, rows = fits[delimiter]
    lines = [line for line in sample if line.strip()]
    is_padded = all(f"{delimiter} " in line for line in lines if delimiter in line)
    is_regular = rows == len(lines) > 1 and not is_padded
    if is_csv:
        delimiter = delimiter if rows else ","
    elif "\t" in "".join(sample) or not (has_header or is_regular or layout.purpose == "glossary"):
        delimiter = "\t"  # Any other may be the punctuation of plain text.
    if delimiter == "\t" and not _is_quoted_tsv(path):
        return enumerate((line.split("\t") for line in read_lines(path)), 1)
    return _quoted_records(read_lines(path), delimiter, is_padded and delimiter != "\t", path)


def _regularity(sample: list[str], delimiter: str) -> tuple[bool, int]:
    """Whether the delimiter reveals a header, and how many rows it cuts to the same width."""
    rows: list[list[str]] = []
    with suppress(UserError):
        rows += (cells for _, cells in _quoted_records(sample, delimiter, True, Path()))
    rows = [cells for cells in rows if _filled(cells) > 1]
    widths = Counter(map(len, rows))
    return bool(rows) and is_header(rows[0]), max(widths.values(), default=0)


def _is_quoted_tsv(path: Path) -> bool:
    """Whether quotation marks are a spreadsheet's escapes. In a corpus they are usually text."""
    cell = r'(?:"(?:[^"]|"")*"|[^"\t\n]*)'
    well_formed = re.compile(rf"{cell}(?:\t{cell})*")
    has_escapes, all_quoted = False, True
    for row in (lines := read_lines(path)):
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


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _split_header(
    sample: list[Record], path: Path, layout: Layout
) -> tuple[Record | None, list[Record]]:
    """The header, and the records after it. A title or metadata may stand above either."""
    rows = [cells for _, cells in sample]
    filled = [at for at, cells in enumerate(rows) if _filled(cells)]
    wide = [at for at in filled if _filled(rows[at][1:])]
    if not filled:
        return None, []
    start, header = (wide or filled)[0], _header(rows, wide or filled[:1], layout)
    if header is None:
        # One cell alone may be a sentence that lacks its translation.
        is_title = not any(re.search(r"[.!?。]$", "".join(cells)) for cells in rows[:start])
        is_over = [
            re.fullmatch(r"#[^\t]*|sep=.*", "\t".join(cells)) or (is_title and not _filled(cells))
            for cells in rows[:start]
        ]
        top = max((at + 1 for at in range(start) if is_over[at]), default=0)
        if any(map(_filled, rows[top:start])) and layout.purpose != "glossary":
            layout.notice(
                f"{path}: text above line {sample[start][0]} has one column, and is read as "
                "sentences. If it is a title, remove it.",
                logging.WARNING,
            )
    else:
        top = header
    if filled[0] < top:
        layout.notice(f"{path}: skipping the title above line {sample[top][0]}.")
    return (None, sample[top:]) if header is None else (sample[top], sample[top + 1 :])


def _header(rows: list[list[str]], candidates: list[int], layout: Layout) -> int | None:
    """The first row that names every side and follows no data, or else one that names some."""
    first, sides = candidates[0], list(zip(layout.langs, layout.roles, strict=True))
    if any(not "".join(column).isdecimal() for column in layout.columns):
        return first
    is_glossary, found = layout.purpose == "glossary", None
    for at in candidates[:_MAX_PREAMBLE]:
        cells, named = rows[at], named_sides(titles_for(rows[at], layout.purpose), sides)
        codes = _language_codes(rows[at : at + _SAMPLE], layout)
        if codes is not None and all(map(_is_code, cells[codes : codes + 2] or [""])):
            break
        if named == len(sides) and (named > 1 or is_header(cells)) and not _is_metadata(cells):
            above = (row for row in rows[:at] if _filled(row) and not _is_metadata(row))
            has_data = any(_filled(row) >= _filled(cells) for row in above)
            if is_glossary or not has_data or not _filled(rows[at - 1]):
                # Source and Target may stand over German and English.
                below = next(iter(rows[at + 1 :]), [])
                has_langs = named_sides(below, [(lang, None) for lang in layout.langs]) == named
                return at + (has_langs and _filled(below) == 2 and is_header(below))
        elif at == first and not layout.columns:
            # In a corpus, one known title among single words is a header that lacks a side.
            is_terse = not is_glossary and all(len(cell.split()) < 2 for cell in cells)
            found = at if is_header(cells) or (named and is_terse) else None
    return found


def _is_metadata(cells: list[str]) -> bool:
    return cells[0].rstrip().endswith(":")


def _fields(
    names: list[str], rows: list[list[str]], line: int, path: Path, layout: Layout
) -> Fields:
    """`names` are all empty if there is no header."""
    has_header, is_glossary = any(names), layout.purpose == "glossary"
    if is_glossary:
        names = names + [""] * (max(map(len, rows), default=0) - len(names))
    rows = [cells for cells in rows if len(cells) <= len(names)]
    at = _language_codes(rows, layout)
    if at is not None and (not has_header or (is_glossary and "lang" not in names[at].lower())):
        names[at : at + 2] = "source_language", "target_language"
        if not has_header:
            names[2 - at : 4 - at] = "source", "target"
    elif not has_header and not layout.columns:
        layout = replace(layout, columns=_unnamed_columns(rows, len(names), line, path, layout))
    return Fields(names, line, Directions(path, layout))


def _language_codes(rows: list[list[str]], layout: Layout) -> int | None:
    """Where the rows have two codes: before their text (Tatoeba Challenge), or after it (DeepL)."""
    for at in (0, 2):
        pairs = [cells[at : at + 2] for cells in rows if _filled(cells[2:4]) == 2]
        coded = [pair for pair in pairs if all(map(_is_code, pair))]
        ours = sum(
            any(similarity(c, lang) for c in pair for lang in layout.langs) for pair in coded
        )
        # One row alone might be a header.
        is_enough = len(coded) > 1 or (at == 2 and layout.purpose == "glossary")
        is_repeated = len(set(map(tuple, coded))) < len(coded)
        if is_enough and (2 * ours > len(pairs) or (coded == pairs and (ours or is_repeated))):
            return at
    return None


def _is_code(cell: str) -> bool:
    is_tag = _CODE.fullmatch(cell.strip()) and is_code(cell) and not title_role(cell)
    return bool(is_tag) or (cell.strip().isalpha() and is_language(cell))


def _unnamed_columns(
    rows: list[list[str]], width: int, line: int, path: Path, layout: Layout
) -> tuple[str, ...]:
    """The number of each side's column, in a table without a header."""
    if width == 1:
        if layout.roles == ("source",) or layout.purpose == "output":
            return ("1",)
        raise UserError(
            f"{path}, line {line}: one column only. Separate source and target by a tab, or by a "
            "comma in a .csv file."
            + ("" if layout.purpose == "glossary" else " End a plain text file's name with .txt.")
        )
    columns = _text_columns(rows, layout)
    if len(columns) != 2 or None in layout.roles:
        raise UserError(
            f"{path}, line {line}: cannot tell which columns hold the text. Add a header that "
            f"names the languages{layout.or_else('set dataset.columns=[SOURCE,TARGET], from 1')}."
        )
    is_backwards = layout.is_backwards(path)
    sides = [str(columns[(role == "target") != is_backwards] + 1) for role in layout.roles]
    chosen = (f"column {n} as {lang}" for n, lang in zip(sides, layout.langs, strict=True))
    layout.notice(f"{path} has no header: reading {' and '.join(chosen)}.")
    layout.warn_of_doubtful_name(path)
    return tuple(sides)


def _text_columns(rows: list[list[str]], layout: Layout) -> list[int]:
    """The first two columns if they hold text, and otherwise all that surely do."""
    used = sorted({at for cells in rows for at, cell in enumerate(cells) if cell.strip()})
    if len(used) == 1:  # The other side is still empty.
        return [0, 1] if used[0] < 2 else []
    body = rows[len(rows) > 1 :]  # the first row may be a header that we do not know
    columns = {at: [cells[at].strip() for cells in body if at < len(cells)] for at in used}
    is_glossary = layout.purpose == "glossary"
    texts = [at for at in used if not _are_labels(columns[at], len(used) > 2 and not is_glossary)]
    if is_glossary:  # Terms such as MP3 look like ids, and what follows them is a note.
        return (texts if len(texts) > 1 else used)[:2]
    if layout.purpose == "output" and len(texts) > 2:  # One of them is the reference.
        return []
    if texts[:2] == used[:2]:
        return texts[:2]
    # A header that we do not know would be read as a pair, and a category as a sentence.
    labels = [rows[0][at].strip() for at in used if at not in texts and at < len(rows[0])]
    is_varied = all(2 * len(set(columns[at])) > len(columns[at]) for at in texts)
    return texts if is_varied and _are_labels(labels, has_spare=False) else []


def _are_labels(cells: list[str], has_spare: bool) -> bool:
    """Whether a column holds numbers, ids or addresses. Single words count beside a spare one."""
    labels = sum(bool(_LABEL.fullmatch(cell[:2000])) for cell in cells)
    if not has_spare:
        return labels == len(cells)
    return 2 * labels > len(cells) or all(re.fullmatch(r"[\w-]*", c, re.ASCII) for c in cells)
