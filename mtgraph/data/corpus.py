"""One parallel corpus: its files, and the aligned pairs in them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from mtgraph.data.lines import read_lines
from mtgraph.errors import UserError

Pair = tuple[str, str, bool]  # source, target, and whether it opens a document


@dataclass
class Corpus:
    files: list[Path]

    @property
    def paths(self) -> list[Path]:
        return self.files

    def identity(self, checksums: dict[Path, str]) -> object:
        return [checksums[path] for path in self.paths]


def read_pairs(corpus: Corpus) -> Iterator[Pair]:
    for line, (source, target) in enumerate(zip_longest(*map(read_lines, corpus.files)), 1):
        if source is None or target is None:
            raise UserError(f"{corpus.files[target is None]} has no line {line}.")
        yield source, target, True
