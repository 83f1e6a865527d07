"""Results kept on disk, under a key made of all that decides them.

Every key covers mtgraph's code and its libraries. A model's also covers the user's own code.
"""

import json
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache as remembered
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from mtgraph import storage, user_code
from mtgraph.data import cache
from mtgraph.data.annotations import AnnotatedLine
from mtgraph.data.parser import parser_version
from mtgraph.errors import UserError
from mtgraph.model.folder import CONFIG, CONSTANTS, WEIGHTS, find_model, read_description
from mtgraph.tokenizers.subwords import DESCRIPTION

T = TypeVar("T")
FORMAT_VERSION = 2
LIBRARIES = ("torch", "sentencepiece", "tokenizers", "transformers", "spacy", "sacrebleu")


class Kept:
    """The results in `folder` that were made under these `settings`, each with a key of its own.

    In both, a path stands for its file's content, and a line for its annotations too.
    """

    def __init__(self, folder: Path, *settings: Any) -> None:
        self.folder, self.name = folder, _digest([settings, _CODE, _versions()])

    def path(self, key: Any) -> Path:
        return self.folder / f"{self.name}-{_digest(key)}.json"

    def get(self, key: Any, make: Callable[[], T]) -> T:
        if (result := read(path := self.path(key))) is None:
            result = make()
            with suppress(OSError):  # A cache that a colleague filled may be read-only.
                write(path, result)
        return result


def read(path: Path) -> Any:
    """None if it is missing or damaged."""
    with suppress(storage.DamagedError, OSError):
        stored = storage.read_json(path, FORMAT_VERSION)
        if "crc32" in stored and storage.is_intact(stored):
            return stored["result"]
    return None


def write(path: Path, result: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_json(path, {"result": result}, FORMAT_VERSION, checked=True)


class ModelFiles:
    """The stored models of an ensemble. Make this before they are loaded. It needs no torch."""

    def __init__(self, runs: Sequence[Path], trust: Collection[str], parser: str | None) -> None:
        self.runs, self.trust, self.parser = runs, trust, parser
        self._stamps = self._files()

    def key(self, cache_dir: Path | None = None) -> Any:
        """Their content, their code and their parser. `cache_dir` remembers large checksums."""
        key: list[Any] = []
        for path in self._stamps:
            key.append(cache.checksum(path, cache_dir) if cache_dir else path)
            if path.name == CONFIG:
                text = json.dumps(description := read_description(path.parent), ensure_ascii=False)
                # A model is loaded only if all of its outside code is trusted.
                key.append(user_code.checksum(name for name in self.trust if f'"{name}"' in text))
                if parser := self.parser or description["parser"]:
                    with suppress(UserError):  # It is missed only where it is needed.
                        key.append([parser, parser_version(parser)])
        digest = _digest(key)
        # A run that is still training may have replaced them, and then what is loaded is unknown.
        return digest if self._files() == self._stamps else uuid.uuid4().hex

    def _files(self) -> dict[Path, tuple[int, int]]:
        """The descriptions hold the checksums of the tokenizer and of any frozen weights."""
        folders = [find_model(run.expanduser()) for run in self.runs]
        names = CONFIG, DESCRIPTION, WEIGHTS, CONSTANTS
        paths = [folder / name for folder in folders for name in names]
        return {p: (s.st_ino, s.st_ctime_ns) for p in paths if p.is_file() for s in [p.stat()]}


def _digest(value: Any) -> str:
    return cache.digest(_content(value))[:32]


def _content(value: Any) -> Any:
    if isinstance(value, AnnotatedLine):
        return [str(value), value.arcs, sorted(value.kinds)]
    if isinstance(value, list | tuple):
        return list(map(_content, value))
    if isinstance(value, dict):
        return {name: _content(own) for name, own in value.items()}
    if isinstance(value, Path):
        file = next(path for path in (value, *value.parents) if path.exists())  # Or its archive.
        if not file.is_file():
            return uuid.uuid4().hex  # What a pipe held is unknown.
        return [cache.hash_file(file), str(value.relative_to(file))]
    return value


@remembered
def _versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


# Read at import, to be the code that runs even if a checkout is updated meanwhile.
_CODE = [cache.hash_file(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
