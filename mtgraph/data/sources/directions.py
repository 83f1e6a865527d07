"""From a config with several directions to the files of each."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from mtgraph.config.dataset import SPLITS, DatasetConfig, entry_directions, split_entries
from mtgraph.config.directions import Direction
from mtgraph.data.corpus import read_pairs
from mtgraph.data.formats.names import language_match, language_pair
from mtgraph.data.sources.resolve import Sources, find_sources
from mtgraph.errors import UserError

_COMPARED = 100  # pairs


def sources_by_direction(config: DatasetConfig, cache_dir: Path) -> dict[Direction, Sources]:
    if len(config.directions) == 1:
        return {config.directions[0]: find_sources(config, cache_dir)}
    entries = {
        split: [(entry, _served(entry, config, split)) for entry in split_entries(config, split)]
        for split in SPLITS
        if getattr(config, split) is not None
    }
    found = {}
    for direction in config.directions:
        unused = {"pairs", *_languages(config)} - {*direction}
        own: dict[str, Any] = {
            split: [
                {key: value for key, value in entry.items() if key not in unused}
                for entry, served in entries[split]
                if direction in served
            ]
            for split in entries
        }
        if own.get("train") == []:
            raise UserError(f"dataset.train has no corpus for {direction}. Name one.")
        found[direction] = find_sources(replace(config, pairs=[str(direction)], **own), cache_dir)
    _refuse_one_text_for_two(found)
    return found


def _languages(config: DatasetConfig) -> tuple[str, ...]:
    return tuple(dict.fromkeys(lang for direction in config.directions for lang in direction))


def _served(entry: dict[str, Any], config: DatasetConfig, split: str) -> list[Direction]:
    """A name such as europarl.de-en stands for those two languages, in either direction."""
    served = entry_directions(entry, config)
    names = reversed(entry["file"].split("/")) if "file" in entry and "pairs" not in entry else ()
    pair = next(filter(None, (language_pair(name, _languages(config)) for name in names)), None)
    if pair is None:
        return served
    named = [
        direction
        for direction in served
        if all(any(language_match(code, lang) for code in pair[:2]) for lang in direction)
    ]
    if not named:
        raise UserError(
            f"dataset.{split} has {entry['file']}, whose name says {pair.first}-{pair.second}, and "
            f"dataset.pairs has no such pair. Leave it out, or write {{file:{entry['file']},"
            f"pairs:[{served[0]}]}}."
        )
    return named


def _refuse_one_text_for_two(found: dict[Direction, Sources]) -> None:
    """A table that names no languages would be read alike for every direction."""
    for split in SPLITS:
        readers: dict[tuple[Path, ...], list[Any]] = {}
        for direction, sources in found.items():
            for corpus in sources.corpora[split]:
                readers.setdefault(tuple(corpus.files), []).append((direction, corpus))
        for shared in (own for own in readers.values() if len(own) > 1):
            first: dict[tuple, Direction] = {}
            for direction, corpus in shared:
                text = tuple(islice(read_pairs(corpus), _COMPARED))
                if text and (other := first.setdefault(text, direction)) != direction:
                    raise UserError(
                        f"{corpus} would be read as both {other} and {direction}. Name its columns "
                        f"after their languages, or add pairs:[{other}] to it in dataset.{split}."
                    )
