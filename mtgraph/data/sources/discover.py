"""Recognising splits and sides by the usual file names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from mtgraph.data.formats.lines import without_compression
from mtgraph.data.formats.names import is_language, language_match, language_pair, role_of, words
from mtgraph.data.formats.readers import SUFFIXES
from mtgraph.errors import UserError

_SPLIT_WORDS = {
    "train": r"train(ing)?",
    "dev": r"(news)?dev(el|elopment)?|val(id|idation)?",
    "test": r"(news)?test(ing)?|tst",
}
_ROLES = ("source", "target")
_SIDECARS = {".ids": "ids", ".docids": "ids", ".starts": "starts"}
_TEXT_SUFFIXES = {".txt", *SUFFIXES}


@dataclass
class Group:
    """The files of one corpus by the keys of a config entry: file, source, target, ids, starts."""

    stem: str
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __str__(self) -> str:
        return " + ".join(name for names in self.files.values() for name in names)

    @property
    def split(self) -> str | None:
        """The file's name decides, or else the nearest folder's."""
        for part in reversed(self.stem.split("/")):
            for word in reversed(re.findall(r"[a-z]+", part.lower())):
                for split, pattern in _SPLIT_WORDS.items():
                    if re.fullmatch(pattern, word.removesuffix("set")):
                        return split
        return None

    @property
    def is_whole(self) -> bool:
        return "file" in self.files or all(role in self.files for role in _ROLES)

    def entry(self, langs: Sequence[str]) -> dict[str, str]:
        if not self.is_whole:
            lang = langs["source" in self.files]
            raise UserError(f"{self} has no partner in {lang}. Add it, or name the files to use.")
        entry = {}
        for key, names in self.files.items():
            # WMT gives both languages both as src and as ref.
            fitting = [name for name in names if key in map(role_of, words(name))] or names
            if len({without_compression(name) for name in fitting}) > 1:
                raise UserError(f"Both {fitting[0]} and {fitting[1]} fit. Name the files to use.")
            entry[key] = min(fitting, key=len)
        return entry


def group_files(names: Sequence[str], langs: Sequence[str]) -> list[Group]:
    """The corpora in these languages among `names`. Other files are left out."""
    groups: dict[tuple[str, bool], Group] = {}
    for name in names:
        if found := _classify(name, langs):
            stem, key = found
            group = groups.setdefault((name if key == "file" else stem, key == "file"), Group(stem))
            group.files[key].append(name)
    for name in names:
        path = PurePosixPath(without_compression(name))
        for group in groups.values() if path.suffix in _SIDECARS else ():
            if group.stem == _stem(path.parent, path.stem):
                group.files[_SIDECARS[path.suffix]].append(name)
    return list(groups.values())


def choose(groups: list[Group], split: str) -> list[Group]:
    """The corpus for a split. Several are taken only as numbered shards of the training data."""
    named = [group for group in groups if group.split == split]
    if not named and split == "train":
        named = [group for group in groups if group.split is None and group.is_whole]
    named = [group for group in named if group.is_whole] or named
    # Notes and the like end in .txt too, so such a file counts only if nothing else does.
    named = [g for g in named if not g.files.get("file", [""])[0].endswith(".txt")] or named
    shapes = {re.sub(r"\d+", "0", str(group)) for group in named}
    if len(named) > 1 and (split != "train" or len(shapes) > 1):
        raise UserError(
            f"Several corpora could be the {split} set: {'; '.join(map(str, named[:6]))}. "
            f"Choose with dataset.{split}=NAME, or take several with dataset.{split}=[A,B]."
        )
    return named


def _classify(name: str, langs: Sequence[str]) -> tuple[str, str] | None:
    """A file's name without its side, and the side: source, target, or file for both."""
    path = PurePosixPath(without_compression(name))
    has_suffix = path.suffix.lower() in _TEXT_SUFFIXES
    base = path.stem if has_suffix else path.name
    if base.lower().startswith(("readme", "license", "licence")) or path.suffix in _SIDECARS:
        return None
    masked = base
    if pair := language_pair(base, langs):
        if not all(any(language_match(pair[i], lang) for i in (1, 2)) for lang in langs):
            return None
        masked = base[: pair.start()] + "#" * len(pair[0]) + base[pair.end() :]
    # A word may carry a region, as in zh-CN or pt_BR.
    found = list(re.finditer(r"[^\W_]+(?:[-_](?:[A-Z]{2}|Han[st]|Latn|Cyrl)(?![^\W_]))?", masked))
    if not has_suffix and "." in base:
        found = [word for word in found if word.start() > base.rindex(".")]
    if side := _side(base, found, langs):
        return _stem(path.parent, side[0]), side[1]
    for index, folder in enumerate(path.parent.parts):  # en/train.txt beside de/train.txt
        for lang, role in zip(langs, _ROLES, strict=True):
            if language_match(folder, lang) == 2 or role_of(folder) == role:
                others = path.parent.parts[:index] + path.parent.parts[index + 1 :]
                return _stem(PurePosixPath(*others), base), role
    is_foreign = found and is_language(found[-1][0].lower()) and path.suffix.lower() == ".txt"
    return (_stem(path.parent, base), "file") if has_suffix and not is_foreign else None


def _side(base: str, found: list[re.Match[str]], langs: Sequence[str]) -> tuple[str, str] | None:
    for lang, role in zip(langs, _ROLES, strict=True):
        if base.lower().endswith("." + lang.lower()):
            return base[: -len(lang)], role
    for word in reversed(found):
        scores = [language_match(word[0], lang) for lang in langs]
        if any(scores):
            return base[: word.start()] + base[word.end() :], _ROLES[scores[1] > scores[0]]
    if not any(is_language(word[0].lower()) for word in found):
        for word in reversed(found):
            if role := role_of(word[0].lower()) or "":
                return base, role
    return None


def _stem(folder: PurePosixPath, base: str) -> str:
    return str(folder / ".".join(word for word in words(base) if not role_of(word)))
