"""The files that a command writes, and the one check that none of them is a file that it reads.

The parser hands over every path of the command line. What else a command reads, such as a file
beside the source or a user's module, is seen as Python opens it. So no command lists its inputs.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from stat import S_ISREG
from typing import Any

from mtgraph import storage
from mtgraph.errors import UserError
from mtgraph.model import folder as stored

Place = Path | str | int  # A path or a file descriptor.
STDIN, STDOUT = 0, 1
# Of a model or checkpoint, and of a run. Any other file in their folders is the user's own.
MODEL_FILES = (
    *(stored.CONFIG, stored.TRAINING_RECORD, "*.safetensors", "*.spm", "*.model"),
    *("subwords.json", "tokenizer*.json", "*_tokens*.json", "*vocab.json", "merges.txt"),
)
RUN_FILES = (
    *(stored.RUN_CONFIG, stored.PROVENANCE, stored.METRICS, stored.RESULTS, stored.FROZEN),
    *(stored.ERROR, stored.LOCK, "frozen-*.safetensors"),
    *(
        stored.test_file(name, direction)
        for name in (stored.TEST_SOURCES, stored.TEST_HYPOTHESES, f"{stored.TEST_REFERENCES}*")
        for direction in ("", "*-*")
    ),
)


@dataclass
class _Files:
    inputs: list[Place] = field(default_factory=list)
    outputs: list[Place] = field(default_factory=list)


_watched: list[_Files] = []  # Those of the running command, if there is one.


@contextmanager
def watched() -> Iterator[None]:
    """Within this, no output is opened for reading, and no input is written or replaced."""
    # An empty one has nothing to lose, and may be a log in a corpus's folder.
    is_appended = _identity(STDOUT) and os.fstat(STDOUT).st_size
    _watched.append(_Files(outputs=[STDOUT] if is_appended else []))
    try:
        yield
    finally:
        _watched.pop()


def check(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse what the names already show. An input may be a model, a run or a sweep."""
    named = [path for path in outputs if not _is_standard_output(path)]
    for path in named:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file to write.")
        if _is_stored(Path(os.path.realpath(path))):
            raise UserError(f"{path} is an input: a file of a run or model. Name another output.")
    written: list[Place] = [STDOUT, *named]
    read: list[Place] = [STDIN, *(file for path in inputs for file in _files_of(path))]
    if existing := [place for place in written if _identity(place)]:
        modules = [getattr(module, "__dict__", {}) for module in sys.modules.copy().values()]
        for file in [*read, *(module.get("__file__") or "" for module in modules)]:
            _refuse_any(existing, file)
    taken: set[object] = {_identity(STDOUT)}
    for path in filterfalse(is_stream, named):
        if (place := _identity(path) or os.path.realpath(path)) in taken:
            raise UserError(f"Two outputs go to {path}. Name a file for each.")
        taken.add(place)
    for files in _watched:
        files.inputs += read
        files.outputs += named


@contextmanager
def output_lines(path: Path | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that writes lines as UTF-8. A file appears only once it is complete."""
    with ExitStack() as stack:
        if path is None or _is_standard_output(path):
            stream = stack.enter_context(open(sys.stdout.fileno(), "wb", closefd=False))
        elif is_stream(path):
            stream = stack.enter_context(path.open("ab"))
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(storage.atomic_file(path.resolve()))
            stream = stack.enter_context(partial.open("wb"))

        def write(lines: Iterable[str]) -> None:
            stream.write("".join(f"{line}\n" for line in lines).encode())
            stream.flush()

        yield write


def is_stream(path: Path | None) -> bool:
    """Whether this names standard input or output, a device or a pipe, and so no file."""
    if path is None or str(path) == "-":
        return True
    is_device = path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm")
    return is_device or (path.exists() and not path.is_file())


def _is_standard_output(path: Path) -> bool:
    return str(path) in ("-", "/dev/stdout", "/dev/fd/1")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watched:
        return
    files = _watched[-1]
    if event == "open" and not isinstance(arguments[0], int):
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _refuse_any(files.inputs, arguments[0], is_written=True)
        else:
            _refuse_any(files.outputs, arguments[0])
    elif event == "exec":  # An import may open only the compiled file.
        _refuse_any(files.outputs, getattr(arguments[0], "co_filename", ""))
    elif event == "os.rename":
        _refuse_any(files.inputs, arguments[1], is_written=True)


def _refuse_any(others: Sequence[Place], file: Place, is_written: bool = False) -> None:
    if not others or not (identity := _identity(file)):
        return
    for other in others:
        if _identity(other) == identity:
            output, read = (file, other) if is_written else (other, file)
            read = "standard input" if read == STDIN else read
            if output == STDOUT:
                raise UserError(f"Standard output goes into an input, {read}. Send it elsewhere.")
            alias = f" ({read})" * (str(read) != str(output))
            raise UserError(
                f"{output} is an input{alias}, and would be replaced. Name another output file."
            )


def _identity(place: Place) -> tuple[int, int] | None:
    """What all names of a regular file share."""
    with suppress(OSError, ValueError):
        if S_ISREG((status := os.stat(place)).st_mode):  # noqa: PTH116
            return status.st_dev, status.st_ino
    return None


def _files_of(path: Path) -> list[Path]:
    path = Path(os.path.expanduser(path))  # noqa: PTH111  # Path's raises for an unknown user.
    path = path.parent if path.name == stored.WEIGHTS else path
    if not os.path.isdir(path):  # noqa: PTH112
        return [path, *path.parents]  # One of them may be an archive.
    patterns = "*", "model/*", "checkpoints/*/*", f"{stored.CODE}/**/*"
    return [file for pattern in patterns for file in path.glob(pattern) if _is_stored(file)]


def _is_stored(path: Path) -> bool:
    """Whether it has the name and the place of a file that mtgraph stores."""
    if any(map(path.match, MODEL_FILES)) and path.with_name("subwords.json").exists():
        return True
    copied = (own.parent for own in path.parents if own.name == stored.CODE)
    runs = [*copied, *[path.parent] * any(map(path.match, RUN_FILES))]
    return any(
        (run / stored.RUN_CONFIG).exists() and (run / name).exists()
        for run in runs
        for name in (stored.PROVENANCE, stored.METRICS)
    )


sys.addaudithook(_audit)
