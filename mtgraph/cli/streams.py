"""Reads input in groups of documents, and writes output files that are never left half done."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from mtgraph import storage
from mtgraph.data.formats.lines import stream_lines
from mtgraph.data.formats.readers import SideFile
from mtgraph.data.windows import blank_separated
from mtgraph.errors import UserError

Document = list[str]
# The first answer comes quickly. Later groups are larger, and so sort into better batches.
FIRST_GROUP, LARGEST_GROUP = 8, 4096


def as_documents(file: SideFile, use_context: bool) -> Iterator[Document]:
    if not use_context or file.documents is None:
        yield from split_documents((line for line, _ in file), use_context)
        return
    document: Document = []
    for line, opens in file:
        if opens and document:
            yield document
            document = []
        document.append(line)
    yield document


def split_documents(lines: Iterable[str], use_context: bool) -> Iterator[Document]:
    """Each line alone, or else the lines up to and including each blank one."""
    return blank_separated(lines) if use_context else ([line] for line in lines)


def standard_input() -> Iterator[str]:
    # Unbuffered, since Python cannot exit while a thread waits on a buffered stream.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stream:
        yield from stream_lines(stream, "standard input")


def file_groups(documents: Iterator[Document]) -> Iterator[list[Document]]:
    size = FIRST_GROUP
    while group := list(islice(documents, size)):
        yield group
        size = LARGEST_GROUP


def arriving_groups(documents: Iterator[Document]) -> Iterator[list[Document]]:
    """Whatever has arrived so far, without waiting for more."""
    arrived: queue.Queue[Document | Exception | None] = queue.Queue(LARGEST_GROUP)

    def read() -> None:
        try:
            for document in documents:
                arrived.put(document)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    group: list[Document] = []
    size = FIRST_GROUP
    while isinstance(item := arrived.get(), list):
        group.append(item)
        if arrived.empty() or len(group) == size:
            yield group
            group, size = [], LARGEST_GROUP
    if group:
        yield group
    if item is not None:
        raise item


@contextmanager
def output_lines(
    path: Path | None, inputs: Iterable[Path | None] = ()
) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that writes lines as UTF-8. A file appears only once it is complete."""
    path = None if str(path) == "-" else path
    check_output(path, inputs)
    with _destination(path) as place, open(place, "wb", closefd=path is not None) as stream:

        def write(lines: Iterable[str]) -> None:
            stream.write("".join(f"{line}\n" for line in lines).encode())
            stream.flush()

        yield write


def check_output(path: Path | None, inputs: Iterable[Path | None]) -> None:
    if str(path) == "-":
        return
    if path and path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if path and path.is_file() and any(p and p.exists() and path.samefile(p) for p in inputs):
        raise UserError(f"{path} is an input, and would be replaced. Name another output file.")


def is_stream(path: Path | None) -> bool:
    """Whether this names standard input or output, a device or a pipe, and so no file."""
    if path is None or str(path) == "-":
        return True
    is_device = path.is_relative_to("/dev") and not path.is_relative_to("/dev/shm")
    return is_device or (path.exists() and not path.is_file())


@contextmanager
def _destination(path: Path | None) -> Iterator[Path | int]:
    if path is None or is_stream(path):
        yield path or sys.stdout.fileno()  # These cannot be replaced.
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.atomic_file(path.resolve()) as partial:
            yield partial
