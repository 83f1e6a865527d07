"""The command line. Each command is a module with a `main(arguments)`, imported when called."""

import io
import logging
import os
import signal
import sys
from contextlib import nullcontext
from importlib import import_module

from mtgraph import __version__
from mtgraph.cli import outputs
from mtgraph.errors import UserError, explain, suggest
from mtgraph.redaction import in_messages

COMMANDS = (
    "prepare",
    "translate",
    "prefer",
    "serve",
    "evaluate",
    "compare",
    "inspect",
    "average",
    "import",
    "export",
    "graph",
    "doctor",
)


def main() -> int:
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        print(f"mtgraph {__version__}")
        return 0
    # As under `python -m`, so that the console script finds a user's own graph too.
    if "" not in sys.path:
        sys.path.append("")
    # A table or a translation is UTF-8 in any locale, like the files that we write.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    show_messages()
    try:
        command = _take_command(arguments)
        # Training guards its own folder, and rewrites the files there that it has read.
        with in_messages(), nullcontext() if command == "train" else outputs.watched():
            import_module(f"mtgraph.cli.{command}").main(arguments)
        sys.stdout.flush()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def show_messages() -> None:
    """Send the package's notices and warnings to standard error."""
    logger = logging.getLogger("mtgraph")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno == logging.WARNING else "") + super().format(record)


def _take_command(arguments: list[str]) -> str:
    if not arguments or "=" in arguments[0] or arguments[0].startswith(("-", "~")):
        return "train"
    command = arguments.pop(0)
    if command not in (*COMMANDS, "train"):
        raise UserError(f"{command} is not a command or a KEY=VALUE. {suggest(command, COMMANDS)}")
    return command
