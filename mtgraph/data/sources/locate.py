"""From a file's name in the config to a file on disk: found, unpacked or downloaded."""

import logging
import os
from functools import cached_property
from pathlib import Path, PurePosixPath

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache
from mtgraph.data.formats import archives
from mtgraph.data.formats.lines import without_compression
from mtgraph.data.sources.download import algorithm_of, download, remove_unfinished
from mtgraph.errors import UserError, suggest

log = logging.getLogger(__name__)


class Locator:
    """A dataset's files by their names under `root`, such as `corpus.tgz/train.en`."""

    def __init__(self, config: DatasetConfig, root: Path, cache_dir: Path) -> None:
        self.config = config
        self.root = root
        self.cache_dir = cache_dir
        self.is_published = is_published(config)
        self.may_download = self.is_published and config.path is None
        self._warned: set[Path] = set()

    def locate(self, name: str) -> Path:
        if found := self._on_disk(name):
            if self.may_download:
                remove_unfinished(found)
            return self._verified(found)
        archive, member = archives.split_name(name)
        if archive is None:
            return self._download(name)
        is_mirrored = self.may_download and self.config.mirror
        if is_mirrored and archives.is_archive(member) and not self._on_disk(archive):
            try:
                return self._download(name)  # a mirror may serve the inner archive by itself
            except UserError as error:
                log.info("%s Trying %s instead.", error, PurePosixPath(archive).name)
        return archives.extract(self.locate(archive), member, self.cache_dir)

    def download_all(self) -> None:
        """Fetch every file that `dataset.urls` names."""
        for url in self.config.urls:
            if not url.endswith("/"):
                self.locate(url.rpartition("/")[2])

    def names_in(self, folder: str, depth: int) -> list[str]:
        """The files in a folder or an archive, named as `locate` takes them."""
        path = self.root / Path(folder).expanduser()
        archive, inner = archives.split_name(folder + "/.")
        if archive and not path.is_dir():
            start = inner.removesuffix(".")
            listing = archives.members(self.locate(archive), self.cache_dir)
            names = [name.removeprefix(start) for name in listing if name.startswith(start)]
        else:
            names = _walk(path, depth, self.cache_dir)
        visible = (name for name in names if not any(map(_is_hidden, name.split("/"))))
        return sorted(str(PurePosixPath(folder, name)) for name in visible)

    @cached_property
    def _everything(self) -> list[str]:
        return self.names_in("", depth=6)

    def _on_disk(self, name: str) -> Path | None:
        """A published corpus may be packed or unpacked, with or without its folders."""
        parts = PurePosixPath(name).parts
        for skip in range(len(parts) if self.is_published else 1):
            path = self.root / Path(*parts[skip:]).expanduser()
            bare = without_compression(str(path))
            for candidate in (path, *(Path(bare + end) for end in ("", ".gz", ".bz2", ".xz"))):
                if candidate.is_file():
                    return candidate
        if not self.is_published or self.may_download:
            return None
        base = without_compression(parts[-1])
        found = [n for n in self._everything if without_compression(Path(n).name) == base]
        if len(found) > 1:
            raise UserError(f"{self.root} has both {found[0]} and {found[1]}. Narrow dataset.path.")
        return self.root / found[0] if found else None

    def _verified(self, path: Path) -> Path:
        expected = (self.config.checksums or {}).get(path.name)
        if not expected:
            return path
        if cache.checksum(path, self.cache_dir, algorithm_of(expected)) != expected.lower():
            problem = f"{path} does not have the checksum in dataset.checksums."
            if self.may_download:
                raise UserError(f"{problem} Delete it, and it is fetched again.")
            if path not in self._warned:
                log.warning("%s Scores may not be comparable with published ones.", problem)
            self._warned.add(path)
        return path

    def _download(self, name: str) -> Path:
        base = PurePosixPath(name).name
        url = self._url(base)
        if url and self.may_download:
            download(url, self.root / base, (self.config.checksums or {}).get(base))
            return self.root / base
        if self.is_published:
            how = f"Fetch it from {url}." if url else self.config.instructions or ""
            raise UserError(
                f"{self.config.name} needs {base}. {how} Put it in {self.root}, or set "
                "dataset.path to the folder that holds it."
            )
        path = self.root / Path(name).expanduser()
        neighbours = _walk(path.parent, 1, self.cache_dir)[:50]
        hint = suggest(base, neighbours) if neighbours else "Check dataset.path."
        raise UserError(f"There is no file {path}. {self.config.instructions or hint}")

    def _url(self, base: str) -> str | None:
        if self.config.mirror:
            return f"{self.config.mirror.rstrip('/')}/{base}"
        urls = (url + base if url.endswith("/") else url for url in self.config.urls)
        return next((url for url in urls if url.endswith("/" + base)), None)


def is_published(config: DatasetConfig) -> bool:
    """Whether the config names the files of a release, which may lie packed or unpacked."""
    is_own = config.name == "custom" and (config.path is not None or config.train is None)
    return bool(config.urls or config.mirror or (config.instructions and not is_own))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$"))


def _walk(root: Path, depth: int, cache_dir: Path) -> list[str]:
    names = []
    for folder, children, files in os.walk(root, followlinks=True):
        relative = Path(folder).relative_to(root)
        names += [(relative / name).as_posix() for name in files]
        children[:] = [
            child
            for child in children
            if len(relative.parts) + 1 < depth
            and not _is_hidden(child)
            and Path(folder, child).resolve() != cache_dir.resolve()
        ]
    return names
