"""From a dataset's config to the files of its corpora."""

from dataclasses import dataclass
from pathlib import Path

from mtgraph import storage
from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache, toy
from mtgraph.data.corpus import Corpus


@dataclass
class Sources:
    corpora: dict[str, list[Corpus]]
    contrastive: Path | None = None


def find_sources(config: DatasetConfig, cache_dir: Path) -> Sources:
    root = _generated(toy.generate(), cache_dir) if config.name == "toy" else Path(config.path or "")
    langs = (config.source_lang, config.target_lang)
    names = {split: getattr(config, split) or split + ".{lang}" for split in ("train", "dev", "test")}
    return Sources(
        {
            split: [Corpus([root / name.replace("{lang}", lang) for lang in langs])]
            for split, name in names.items()
        }
    )


def _generated(files: dict[str, str], cache_dir: Path) -> Path:
    folder = cache_dir / "generated" / cache.digest(files)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (folder / name).exists():
            storage.write_text(folder / name, text)
    return folder
