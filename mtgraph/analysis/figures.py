"""What all pictures share: a style, and how they are saved."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mtgraph import storage
from mtgraph.errors import UserError

log = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")


@contextmanager
def styled() -> Iterator[list[warnings.WarningMessage]]:
    """Draw in our style. Yields matplotlib's warnings, which are collected and not printed.

    Users' text is never read as mathematics. An SVG's text is set in the viewer's fonts, so there
    it does not matter that matplotlib's own font lacks a script.
    """
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def format_of(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise UserError(f"{path} names no picture format. End it with .png, .svg or .pdf.")
    return kind


@contextmanager
def picture(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this many inches, then save it in the format that `path` names."""
    kind = format_of(path)
    with styled() as caught:
        figure = Figure((width, height), layout="constrained")
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.atomic_file(path.resolve()) as partial:
            figure.savefig(partial, format=kind, dpi=130)
    if kind != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning(f"The font lacks some characters in {path}. Draw to an .svg file instead.")
