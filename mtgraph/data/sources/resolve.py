"""From a dataset's config to the files of its corpora."""

import logging
import posixpath
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

from mtgraph import storage
from mtgraph.config.dataset import SPLITS, DatasetConfig, split_entries
from mtgraph.data import cache
from mtgraph.data.corpus import Corpus
from mtgraph.data.formats import archives
from mtgraph.data.formats.lines import without_compression
from mtgraph.data.formats.readers import annotations_beside
from mtgraph.data.formats.rows import Layout
from mtgraph.data.sources.discover import Group, choose, group_files
from mtgraph.data.sources.locate import Locator, download_folder, is_published
from mtgraph.data.synthetic import toy, toy_documents
from mtgraph.errors import UserError

_GENERATORS = {"toy": toy.generate, "toy_documents": toy_documents.generate}

log = logging.getLogger(__name__)


@dataclass
class Sources:
    """The files of one direction: each split's corpora, and any contrastive test set."""

    config: DatasetConfig
    corpora: dict[str, list[Corpus]]
    contrastive: Path | None


def find_sources(config: DatasetConfig, cache_dir: Path) -> Sources:
    """Of a config with one direction."""
    root, only_file = _root(config, cache_dir)
    locator = Locator(config, root, cache_dir)
    entries = {split: split_entries(config, split) for split in SPLITS}
    if config.train is None and locator.may_download:
        locator.download_all()
    if config.train is None or (config.path is not None and not locator.is_published):
        entries |= _discover(locator, only_file)
    corpora = {
        split: [
            _corpus(one, locator, split, number)
            for number, entry in enumerate(entries[split])
            for one in _expand(entry, locator)
        ]
        for split in SPLITS
    }
    if not corpora["train"]:
        raise UserError("dataset.train names no files. Name at least one corpus.")
    trained_on = [corpus.files for corpus in corpora["train"]]
    for split in ("dev", "test"):
        if getattr(config, split) is None:  # a name alone does not make training data held out
            corpora[split] = [c for c in corpora[split] if c.files not in trained_on]
    if config.name == "custom":
        for split in SPLITS:
            log.info("%s: %s", split, "; ".join(map(str, corpora[split])) or "no files")
    for split in SPLITS:
        if paths := [str(path) for corpus in corpora[split] for path in corpus.annotations]:
            log.info("%s is annotated by %s", split, " and ".join(paths))
    contrastive = root / f"contrastive.{config.source_lang}-{config.target_lang}.json"
    return Sources(config, corpora, contrastive if contrastive.is_file() else None)


def _root(config: DatasetConfig, cache_dir: Path) -> tuple[Path, str | None]:
    """The folder that names are relative to, and the file if `dataset.path` is one."""
    if config.name in _GENERATORS:
        if config.path is not None:
            raise UserError(
                f"dataset={config.name} is generated, and reads no dataset.path. For your own "
                "files, add dataset=custom."
            )
        return _generated(_GENERATORS[config.name](), cache_dir), None
    if config.path is not None:
        path = Path(config.path).expanduser()
        if not path.exists():
            advice = config.instructions or "Give the corpus's folder."
            raise UserError(f"dataset.path={config.path} does not exist. {advice}")
        return (path, None) if path.is_dir() else (path.parent, path.name)
    if is_published(config):
        return download_folder(config, cache_dir), None
    if config.train is None:
        advice = "Set dataset.path to the folder of your corpus, or name dataset.train."
        raise UserError(f"{config.instructions or ''} {advice}".strip())
    return Path(), None


def _generated(files: dict[str, str], cache_dir: Path) -> Path:
    folder = cache_dir / "generated" / cache.digest(files)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != text.encode():
            storage.write_text(folder / name, text)
    return folder


def _discover(locator: Locator, only_file: str | None) -> dict[str, list[dict[str, Any]]]:
    """Entries for the splits that the config leaves open, by the usual file names."""
    config = locator.config
    splits = [split for split in SPLITS if getattr(config, split) is None]
    if not splits or (only_file and not archives.is_archive(only_file)):
        return {"train": [{"file": only_file}]} if "train" in splits else {}
    langs = (config.source_lang, config.target_lang)
    names = [only_file] if only_file else locator.names_in("", depth=3)
    packed = [name for name in names if archives.is_archive(name)]
    groups = group_files([name for name in names if name not in packed], langs)
    loose = {group.split for group in groups}
    for archive in packed:
        # An archive beside its own unpacked files must not count twice.
        if "train" not in loose or Group(archive).split not in {None, *loose}:
            inside = group_files(locator.names_in(archive, depth=0), langs)
            groups += [group for group in inside if group.split not in loose - {None}]
    found = {split: [group.entry(langs) for group in choose(groups, split)] for split in splits}
    if "train" in found and not found["train"]:
        raise UserError(
            f"Found no training data for {langs[0]} and {langs[1]} in "
            f"{config.path or locator.root}, which holds {', '.join(names[:8]) or 'no files'}. "
            f"Usual names are train.{langs[0]} with train.{langs[1]}, or train.tsv. Check the "
            f"languages, or name dataset.train. {config.instructions or ''}".strip()
        )
    return found


def _expand(entry: dict[str, Any], locator: Locator) -> list[dict[str, Any]]:
    """Resolve a `file` that stands for several: by {lang}, a stem, a wildcard or a folder."""
    config = locator.config
    langs = (config.source_lang, config.target_lang)
    options = {key: value for key, value in entry.items() if key != "file"}
    if "file" not in entry:
        return [entry]
    if "{lang}" in entry["file"]:
        source, target = (entry["file"].replace("{lang}", lang) for lang in langs)
        return [{"source": source, "target": target, **options}]
    if locator.is_published:
        return [entry]
    name = entry["file"].rstrip("/")
    if archives.is_archive(name) or (locator.root / Path(name).expanduser()).is_dir():
        names = locator.names_in(name, depth=1)
    else:
        names = locator.names_in(posixpath.dirname(name), depth=1)
        if posixpath.normpath(name) in names:
            return [entry]
        names = _matching(names, posixpath.normpath(name), langs)
    groups = [group.entry(langs) | options for group in group_files(names, langs)]
    if len(groups) > 1 and "*" not in name:
        raise UserError(f"{name} fits several corpora. Be more exact, or use * to take them all.")
    return groups or [entry]


def _matching(names: list[str], pattern: str, langs: tuple[str, str]) -> list[str]:
    def like(ending: str) -> list[str]:
        wildcard = escape(without_compression(pattern)).replace("[*]", "*") + ending
        return [name for name in names if fnmatchcase(without_compression(name), wildcard)]

    if "*" in pattern:
        return like("*")
    exact = [n for end in (*langs, "ids", "docids", "starts") for n in like(f".{end}")]
    return exact if any(like(f".{lang}") for lang in langs) else like("[._-]*")


def _corpus(entry: dict[str, Any], locator: Locator, split: str, number: int) -> Corpus:
    config = locator.config
    langs = (config.source_lang, config.target_lang)

    def locate(name: str) -> Path:
        foreign = langs[langs[0] == "en"]
        prefix = "" if name.startswith(("/", "~")) else config.prefix
        return locator.locate((prefix + name).replace("{xx}", foreign))

    if "file" in entry:
        names = [entry["file"]]
    else:
        source, target = (
            entry.get(langs[0]) or entry["source"],
            entry.get(langs[1]) or entry["target"],
        )
        names = [source, *(target if isinstance(target, list) else [target])]
    columns = entry.get("columns", config.columns) or ()
    starts = entry.get("starts") or {}
    starts = {0: starts} if isinstance(starts, str) else starts
    layout = Layout(
        langs,
        roles=("source", "target"),
        columns=tuple(tuple(map(str, c)) if isinstance(c, list) else str(c) for c in columns),
        documents=entry.get("documents", config.documents),
        marker=entry.get("document_marker", config.document_marker),
        translator=entry.get("translator", config.translator),
        is_training=split == "train",
    )
    files, annotations = [locate(name) for name in names], entry.get("annotations")
    annotations = [annotations] if isinstance(annotations, str) else annotations
    return Corpus(
        files=files,
        layout=layout,
        ids=locate(entry["ids"]) if entry.get("ids") else None,
        starts={int(offset): locate(name) for offset, name in starts.items()},
        annotations=annotations_beside(files[0], langs[0])
        if annotations is None
        else list(map(locate, annotations)),
        given_name=str(entry["name"]) if "name" in entry else None,
        entry=number,
        weight=entry.get("weight"),
        tag=entry.get("tag"),
    )
