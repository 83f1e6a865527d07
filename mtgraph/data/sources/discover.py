"""Recognising splits and sides by the usual file names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from mtgraph.data.formats.lines import without_compression
from mtgraph.data.formats.names import (
    ROLES,
    language_match,
    language_pair,
    named_direction,
    role_of,
    words,
)
from mtgraph.data.formats.readers import SUFFIXES
from mtgraph.data.languages import SUBTAG, code_of, is_code, is_language
from mtgraph.errors import UserError

_SPLIT_WORDS = {
    "train": r"train(ing)?",
    "dev": r"(news)?dev(el|elopment)?|val(id|idation)?",
    "test": r"(news|wmt|general)?test(ing)?|tst",
    "devtest": r"devtest",  # FLORES' test set
}
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")  # as Hugging Face numbers them
_LOCALES = ("pt-br", "de-ch", "fr-ch", "fr-be", "nl-be")  # that look like pairs of languages
_SIDECARS = {".ids": "ids", ".docids": "ids", ".starts": "starts"}
_TEXT_SUFFIXES = {".txt", *SUFFIXES}


@dataclass
class Group:
    """The files of one corpus, by the keys of a config entry: file, source, target, ids, starts."""

    stem: str
    files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def __str__(self) -> str:
        return " + ".join(name for names in self.files.values() for name in names)

    @property
    def split(self) -> str | None:
        """The file's name decides, or else the nearest folder's."""
        for part in reversed(self.stem.split("/")):
            for word in reversed(re.findall(r"[a-z]+", _SHARD.sub("", part.lower()))):
                if split := _split_of(word):
                    return split
        return None

    @property
    def is_whole(self) -> bool:
        return "file" in self.files or all(role in self.files for role in ROLES)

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
    for group in groups.values():
        for key, sides in group.files.items():  # Beside its text, CoNLL-U is no side of its own.
            group.files[key] = [name for name in sides if not _is_conllu(name)] or sides
    for name in names:
        path = PurePosixPath(without_compression(name))
        for group in groups.values() if path.suffix in _SIDECARS else ():
            if group.stem == _stem(path.parent, path.stem):
                group.files[_SIDECARS[path.suffix]].append(name)
    # OPUS puts its sentence alignment beside the two sides, under the same name.
    texts = {
        group.stem for group in groups.values() if "file" not in group.files and group.is_whole
    }
    corpora = [
        g
        for g in groups.values()
        if not (g.stem in texts and "file" in g.files and _suffix(g) == ".xml")
    ]
    # Only beside its partner is a file such as en.test taken for a side.
    return [group for group in corpora if group.is_whole or not _split_of(_suffix(group)[1:])]


def choose(groups: list[Group], split: str) -> list[Group]:
    """The corpus for a split. Several are taken only as numbered shards."""
    named = [group for group in groups if group.split == split]
    if not named and split == "test":
        named = [group for group in groups if group.split == "devtest" and group.is_whole]
    if not named and split == "train":
        named = [group for group in groups if group.split is None and group.is_whole]
    named = [group for group in named if group.is_whole] or named
    # Notes and the like end in .txt too, so such a file counts only if nothing else does.
    named = [g for g in named if not g.files.get("file", [""])[0].endswith(".txt")] or named
    # A corpus that also comes as Parquet, XLIFF or CoNLL-U is read from its other file.
    plain = [g for g in named if SUFFIXES.get(_suffix(g)) not in ("parquet", "xliff", "conllu")]
    named = [g for g in named if g in plain or g.stem not in {other.stem for other in plain}]
    shapes = {_SHARD.sub("", str(group)) for group in named}
    if split == "train":
        shapes = {re.sub(r"\d+", "0", shape) for shape in shapes}
    if len(shapes) > 1:
        are_references = split != "train" and not any(group.is_whole for group in named)
        raise UserError(
            f"Several corpora could be the {split} set: {'; '.join(map(str, named[:6]))}. "
            f"Choose with dataset.{split}=NAME, or take several with dataset.{split}=[A,B]."
            + are_references
            * f" For several references: dataset.{split}={{source:A,target:[B,C]}}."
        )
    return named


def _split_of(word: str) -> str | None:
    word = word.lower().removesuffix("set")
    return next((name for name, form in _SPLIT_WORDS.items() if re.fullmatch(form, word)), None)


def _suffix(group: Group) -> str:
    return PurePosixPath(without_compression(next(iter(group.files.values()))[0])).suffix.lower()


def _is_conllu(name: str) -> bool:
    return without_compression(name).lower().endswith(".conllu")


def _lack_one(codes: Sequence[str], langs: Sequence[str]) -> bool:
    return not all(any(language_match(code, lang) for code in codes) for lang in langs)


def _classify(name: str, langs: Sequence[str]) -> tuple[str, str] | None:
    """A file's name without its side, and the side: source, target, or file for both."""
    path = PurePosixPath(without_compression(name))
    has_suffix = path.suffix.lower() in _TEXT_SUFFIXES
    base = path.stem if has_suffix else path.name
    if (
        base.lower().startswith(("readme", "license", "licence", "metadata_"))
        or path.suffix in _SIDECARS
    ):
        return None
    masked = base
    if pair := language_pair(base, tuple(langs)):
        if _lack_one(pair[:2], langs):
            return None
        masked = base[: pair.start] + "#" * (pair.stop - pair.start) + base[pair.stop :]
    # A word may carry a script or a region, as in tha_Thai or zh-CN, and an ending also pt_br.
    own = "|".join(re.escape(code_of(lang)) for lang in langs)
    found = list(re.finditer(rf"(?<=\.)(?:{own})[-_][a-z]{{2}}$|[^\W_]+(?:{SUBTAG})*", masked))
    if not has_suffix and "." in base and not _split_of(path.suffix[1:]):  # as in eng_Latn.dev
        found = [word for word in found if word.start() > base.rindex(".")]
    if side := _side(base, found, langs):
        return _stem(path.parent, side[0]), side[1]
    for index, folder in enumerate(path.parent.parts):  # en/train.txt beside de/train.txt
        for lang, role in zip(langs, ROLES, strict=True):
            if language_match(folder, lang) == 2 or role_of(folder) == role:
                others = path.parent.parts[:index] + path.parent.parts[index + 1 :]
                return _stem(PurePosixPath(*others), base), role
    if _is_conllu(name):  # It never holds both sides.
        return None
    last = found[-1][0] if found else ""
    if path.suffix.lower() == ".txt":
        is_foreign = is_language(last)
    else:  # one of FLORES' files, or in Hugging Face's folder of another pair
        code = re.sub(r"_[a-z]{4}\d{4}$", "", base)  # FLORES+ adds a dialect's Glottocode
        is_flores = bool(found) and found[0][0] == code and "_" in code and is_language(code)
        codes = re.fullmatch("([a-z]{2})-([a-z]{2})", path.parent.name)
        is_locale = codes and (codes[1] == codes[2] or codes[0] in _LOCALES)
        is_pair = codes and not pair and not is_locale and all(map(is_code, codes.groups()))
        is_foreign = is_flores or bool(codes and is_pair and _lack_one(codes.groups(), langs))
    return (_stem(path.parent, base), "file") if has_suffix and not is_foreign else None


def _side(base: str, found: list[re.Match[str]], langs: Sequence[str]) -> tuple[str, str] | None:
    for lang, role in zip(langs, ROLES, strict=True):
        if base.lower().endswith("." + lang.lower()):
            return base[: -len(lang)], role
    for word in reversed(found):
        scores = [language_match(word[0], lang) for lang in langs]
        if any(scores):
            return base[: word.start()] + base[word.end() :], ROLES[scores[1] > scores[0]]
    if not any(is_language(word[0]) for word in found):
        for word in reversed(found):
            if role := role_of(word[0].lower()) or "":
                # The .src of train.de-en.src is German, whichever way we translate.
                pair = named_direction(base, tuple(langs))
                is_backwards = bool(
                    pair and language_match(pair[1], langs[0]) and language_match(pair[0], langs[1])
                )
                return base, ROLES[(role == "target") != is_backwards]
    return None


def _stem(folder: PurePosixPath, base: str) -> str:
    return str(folder / ".".join(word for word in words(base) if not role_of(word)))
