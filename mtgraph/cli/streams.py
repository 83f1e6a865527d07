"""Reads input in groups of documents."""

import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import islice

from mtgraph.data.formats.lines import stream_lines
from mtgraph.data.formats.readers import SideFile
from mtgraph.data.windows import blank_separated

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
