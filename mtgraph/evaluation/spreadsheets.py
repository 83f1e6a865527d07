"""CSV in which a user's text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any


def as_sheet(records: Sequence[Mapping[str, Any]]) -> str:
    """A column for each key that has a value somewhere."""
    names = list({name: None for r in records for name, value in r.items() if value is not None})
    sheet = io.StringIO()
    lines: list[list[Any]] = [names, *([r.get(name) for name in names] for r in records)]
    for line in lines:
        csv.writer(sheet, lineterminator="\n").writerow(map(_not_a_formula, line))
    return sheet.getvalue().removesuffix("\n")


def _not_a_formula(value: Any) -> Any:
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{value}" if is_risky else value
