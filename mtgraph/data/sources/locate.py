"""From a file's name in the config to a file on disk: found, unpacked or downloaded."""

import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache
from mtgraph.data.formats import archives
from mtgraph.data.formats.lines import without_compression
from mtgraph.data.formats.names import named_direction
from mtgraph.data.sources.discover import group_files
from mtgraph.data.sources.download import address_key, algorithm_of, download, public_address
from mtgraph.errors import UserError, suggest
from mtgraph.redaction import REFERENCE, redact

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
        for name in self._addresses:
            self.locate(name)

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
        if expected and not self._has_checksum(path, expected):
            problem = f"{path} does not have the checksum in dataset.checksums."
            if self.may_download:
                raise UserError(f"{problem} Delete {path.resolve()}, and it is fetched again.")
            if path not in self._warned:
                log.warning("%s Scores may not be comparable with published ones.", problem)
            self._warned.add(path)
        return path

    def _has_checksum(self, path: Path, expected: str) -> bool:
        return cache.checksum(path, self.cache_dir, algorithm_of(expected)) == expected.lower()

    def _download(self, name: str) -> Path:
        base = name if name in self._addresses else PurePosixPath(name).name
        url = self._url(base)
        if url and self.may_download:
            link = self.root / self._public_name(base)
            if not link.exists():
                kept = self._fetched(url, link.name, (self.config.checksums or {}).get(base))
                with cache.sole_writer(link.parent):
                    if not link.exists():
                        link.unlink(missing_ok=True)  # Its file was deleted.
                        link.symlink_to(os.path.relpath(kept.resolve(), link.parent.resolve()))
            return self._verified(link)
        if self.is_published:
            how = f"Fetch it from {public_address(url)}." if url else self.config.instructions or ""
            raise UserError(
                f"{self.config.name} needs {redact(base)}. {how} Put it in {self.root}, or set "
                "dataset.path to the folder that holds it."
            )
        path = self.root / Path(name).expanduser()
        neighbours = _walk(path.parent, 1, self.cache_dir)[:50]
        remedy = "Check dataset.path." if self.config.path else "Check its folder."
        hint = suggest(base, neighbours) if neighbours else remedy
        raise UserError(f"There is no file {path}. {self.config.instructions or hint}")

    def _fetched(self, url: str, name: str, checksum: str | None) -> Path:
        """A download is kept by its checksum, or else by its address, for any dataset to use."""
        downloads = self.cache_dir / "downloads"
        placed = downloads / self.config.name / name  # by hand, for a machine that is offline
        if checksum and placed.is_file() and self._has_checksum(placed, checksum):
            return placed
        path = downloads / "files" / (checksum.lower() if checksum else address_key(url)) / name
        download(url, path, checksum)
        return path

    def _url(self, name: str) -> str | None:
        if name in self._addresses and not self.config.mirror:
            return self._addresses[name]
        folders = (url for url in self.config.urls if urlsplit(url).path.endswith("/"))
        if folder := self.config.mirror or next(folders, None):
            parts = urlsplit(folder)
            return parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()
        return None

    @cached_property
    def _addresses(self) -> dict[str, str]:
        """Those in `dataset.urls` by their file's name, with a folder if that alone is shared."""
        namesakes = defaultdict(list)
        for url in dict.fromkeys(self.config.urls):
            if base := posixpath.basename(urlsplit(url).path):
                namesakes[base].append(url)
        found = {
            posixpath.join(folder, base): url
            for base, urls in namesakes.items()
            for folder, url in zip(_telling_folders(urls), urls, strict=True)
        }
        if len({*map(self._public_name, found)}) < sum(map(len, namesakes.values())):
            raise UserError(
                "dataset.urls has two addresses that give the same file name, and a query is no "
                "part of a name. Fetch them under names of their own, and set dataset.path."
            )
        return found

    def _public_name(self, name: str) -> str:
        """Without values from the environment, unless they say how the file is to be read."""
        langs = (self.config.source_lang, self.config.target_lang)

        def meaning(name: str) -> object:
            roles = [(group.split, *group.files) for group in group_files([name], langs)]
            endings = [PurePosixPath(form).suffix for form in (name, without_compression(name))]
            return roles, named_direction(name, langs), endings

        public = REFERENCE.sub("hidden", redact(name))
        return public if public != name and meaning(public) == meaning(name) else name


def download_folder(config: DatasetConfig, cache_dir: Path) -> Path:
    """The root of a published dataset: its files by name, as links to what was downloaded."""
    folder = cache_dir / "downloads" / config.name
    addresses = [address_key(url) for url in filter(None, [config.mirror, *config.urls])]
    return folder / cache.digest([addresses, config.checksums])[:32] if addresses else folder


def is_published(config: DatasetConfig) -> bool:
    """Whether the config names the files of a release, which may lie packed or unpacked."""
    is_own = config.name == "custom" and (config.path is not None or config.train is None)
    return bool(config.urls or config.mirror or (config.instructions and not is_own))


def _telling_folders(urls: list[str]) -> Sequence[str]:
    """The last folder in which the addresses all differ, as in train/0.tsv and test/0.tsv."""
    paths = [posixpath.normpath(urlsplit(url).path).split("/")[-2:0:-1] for url in urls]
    differing = (own for own in zip(*paths, strict=False) if len({*own}) == len(urls) > 1)
    return next(differing, [""] * len(urls))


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
