"""The one rule for what is stored, logged or sent about a run.

A text that the config took from the environment stands as the reference that gave it, such as
${oc.env:TOKEN}. An address loses its login and its query, unless they are such references.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from mtgraph.errors import UserError

# Lists the hidden variables by name. In the environment, it reaches every process of a run.
HIDDEN = "MTGRAPH_HIDDEN"
# A language or a job's number is too short to be a secret. Below the second length, a value is
# hidden only where it is a whole word, as it may be part of others by chance.
SECRET_LENGTH, DISTINCT_LENGTH = 4, 8
# These keys name a choice, a language or code. A stored model and a table need their values.
PUBLIC_KEY = re.compile(
    r".*\._target_|graph\.of|(model|trainer)\.\w+|(optimizer|cluster)\.name|wandb\.mode"
    r"|dataset\.(name|documents|languages|pairs|\w+_lang)"
)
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
        if len(value := os.environ.get(name, "").strip().rstrip("/")) >= SECRET_LENGTH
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
    """A copy of nested lists and dictionaries, such as a config, with its texts redacted."""
    return _map_texts(redact, content)


def restored(content: Any) -> Any:
    """`content` with its references filled in from the environment, and hidden from now on."""

    def value(reference: re.Match[str]) -> str:
        if (name := reference[1]) not in os.environ:
            raise UserError(f"A stored setting comes from the environment. Set {name} again.")
        hide(name)
        return os.environ[name]

    return _map_texts(lambda text: REFERENCE.sub(value, text), content)


@contextmanager
def in_messages() -> Iterator[None]:
    """Redact what mtgraph and Hydra log in this context, and an error that leaves it."""
    make_record = logging.getLogRecordFactory()

    def shown(text: str) -> str:
        return REFERENCE.sub(r"${\1}", redact(text))  # As a shell would fill it in.

    def make_redacted(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make_record(*arguments, **named)
        if str(record.name).lower().startswith(("mtgraph", "hydra")):
            record.msg, record.args = shown(record.getMessage()), None
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            cause.args = tuple(shown(a) if isinstance(a, str) else a for a in cause.args)
            if isinstance(cause, OSError) and cause.filename:
                cause.filename = shown(str(cause.filename))
            cause = cause.__context__
        raise
    finally:
        logging.setLogRecordFactory(make_record)


def _map_texts(function: Callable[[str], str], content: Any, key: str = "") -> Any:
    if isinstance(content, dict):
        return {k: _map_texts(function, v, f"{key}.{k}".lstrip(".")) for k, v in content.items()}
    if isinstance(content, list | tuple):
        return [_map_texts(function, value, key) for value in content]
    is_private = isinstance(content, str) and not PUBLIC_KEY.fullmatch(key)
    return function(content) if is_private else content


def _public_address(address: re.Match[str]) -> str:
    login, query = address["login"] or "", (address["query"] or "?")[1:]
    if not re.fullmatch(rf"([^:]*:)?{REFERENCE.pattern}@", login):
        login = ""
    kept = [p for p in query.split("&") if re.fullmatch(rf"([\w.-]+=)?{REFERENCE.pattern}", p)]
    return f"://{login}{address['place']}{'?' * bool(kept)}{'&'.join(kept)}"
