"""What all pictures share: a style, and how they are saved."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from mtgraph import storage
from mtgraph.errors import UserError

log = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")


@contextmanager
def styled() -> Iterator[None]:
    """Users' text is never read as mathematics, and an SVG's is set in the viewer's fonts."""
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        yield


@contextmanager
def picture(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this many inches, then save it in the format that `path` names."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"{path} names no picture format. End it with .png, .svg or .pdf.")
    with styled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = Figure((width, height), layout="constrained")
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.atomic_file(path) as partial:
            figure.savefig(partial, format=kind, dpi=130)
    if kind != "svg" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning(f"The font lacks some characters in {path}. Draw to an .svg file instead.")
