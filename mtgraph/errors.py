"""The error that users see as a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(Exception):
    """A fault the user can mend. The message names the file, line or key, and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or else all of them."""
    known = sorted(choices)
    nearest = get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def explain(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror or error}."


def require(module: str, extra: str) -> Any:
    """Import a library that only an extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}. Run: pip install 'mtgraph[{extra}]'") from error
