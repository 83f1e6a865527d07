"""The one rule for what is stored, logged or sent about a run.

A text that the config took from the environment stands as the reference that gave it, such as
${oc.env:TOKEN}. An address loses its login and its query, unless they are such references.
"""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from mtgraph.errors import UserError

# Lists the hidden variables by name. In the environment, it reaches every process of a run.
HIDDEN = "MTGRAPH_HIDDEN"
# A shorter value is hidden only where it is a whole word, as it may be part of others by chance.
DISTINCT_LENGTH = 8
REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
# It ends before a space, a quote, the next address of a list, or closing punctuation.
ADDRESS = re.compile(
    r"(?P<scheme>://)(?P<login>[^\s/]*@)?(?P<place>(?:(?!://)[^\s?'\"])*)(?=[\s?'\"]|,\w+://|$)"
    r"(?P<query>\?(?:\$\{[^\s}]*\}|[^\s'\"])*?(?=[.,:;)\]}]*(?:[\s'\"]|$)|,\w+://))?"
)


def hide(variable: str) -> None:
    """From now on, `redact` removes the value of this environment variable."""
    os.environ[HIDDEN] = " ".join(sorted({*os.environ.get(HIDDEN, "").split(), variable}))


def redact(text: str) -> str:
    names = {
        form: name
        for name in os.environ.get(HIDDEN, "").split()
        # A path has lost its last slash by now, and an address may have been escaped.
        if (value := os.environ.get(name, "").strip().rstrip("/")).strip("./~")
        for form in (value, quote(value), quote(value, safe=""))
    }
    values = [
        re.escape(form) if len(form) >= DISTINCT_LENGTH else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(names, key=len, reverse=True)
    ]
    text = re.sub(
        "|".join([REFERENCE.pattern, *values]),
        lambda found: f"${{oc.env:{found[1] or names[found[0]]}}}",
        text,
    )
    return ADDRESS.sub(_public_address, text)


def redacted(content: Any) -> Any:
    """A copy of nested lists and dictionaries, with each text in their values redacted."""
    return _map_texts(redact, content)


def restored(content: Any) -> Any:
    """`content` with its references filled in from the environment, and hidden from now on."""

    def value(reference: re.Match[str]) -> str:
        if (name := reference[1]) not in os.environ:
            raise UserError(f"A stored setting comes from the environment. Set {name} again.")
        hide(name)
        return os.environ[name]

    return _map_texts(lambda text: REFERENCE.sub(value, text), content)


def _map_texts(function: Callable[[str], str], content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _map_texts(function, value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_map_texts(function, value) for value in content]
    return function(content) if isinstance(content, str) else content


def _public_address(address: re.Match[str]) -> str:
    login, query = address["login"] or "", (address["query"] or "?")[1:]
    if not re.fullmatch(rf"([^:]*:)?{REFERENCE.pattern}@", login):
        login = ""
    kept = [p for p in query.split("&") if re.fullmatch(rf"([\w.-]+=)?{REFERENCE.pattern}", p)]
    return f"://{login}{address['place']}{'?' * bool(kept)}{'&'.join(kept)}"
