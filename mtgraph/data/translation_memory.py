"""A translation memory: pairs of token ids, and a BM25 index of their sources' bigrams."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import tantivy

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache
from mtgraph.data.corpus import Corpus, read_pairs
from mtgraph.data.sources.discover import group_files
from mtgraph.data.sources.resolve import find_sources
from mtgraph.data.store import Split, SplitWriter
from mtgraph.data.survey import progress
from mtgraph.errors import UserError

VERSION = 1  # Raise this when the same pairs give another index.
CANDIDATES = 24
QUERY_BIGRAMS = 24  # The rarest of a sentence. The others cost most of the time, and add nothing.
MAX_TOKENS = 1024  # A pair with a longer side is never retrieved.
CHUNK = 10_000  # pairs
INDEXING_BYTES = 10**9

Ids = Sequence[int] | np.ndarray
Encoder = Callable[[list[str]], list[list[int]]]

log = logging.getLogger(__name__)


def bigrams(ids: Ids) -> set[str]:
    """Of subwords, so that a script needs no spaces. A single token stands for itself."""
    names = list(map(str, np.asarray(ids).tolist()))
    return set(map("_".join, pairwise(names))) or set(names)


def as_key(ids: Ids) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


@dataclass(frozen=True)
class Memory:
    """key: stands for its content. held_out: the `as_key` of targets that are never retrieved."""

    pairs: Split
    index: tantivy.Index
    key: str
    held_out: frozenset[bytes] = field(default=frozenset())

    def without(self, references: Iterable[Ids]) -> "Memory":
        return replace(self, held_out=self.held_out.union(map(as_key, references)))

    def search(self, source: Ids) -> dict[int, np.ndarray]:
        """The sources that share most with this one, by their place in `pairs`."""
        searcher, schema = self.index.searcher(), self.index.schema
        counted = sorted((searcher.doc_freq("bigrams", own), own) for own in bigrams(source))
        terms = [
            (tantivy.Occur.Should, tantivy.Query.term_query(schema, "bigrams", own, "freq"))
            for own in [own for count, own in counted if count][:QUERY_BIGRAMS]
        ]
        hits = searcher.search(tantivy.Query.boolean_query(terms), CANDIDATES, count=False).hits
        found: list = searcher.fast_field_values("pair", [address for _, address in hits])
        allowed = (n for n in found if as_key(self.pairs.target[n]) not in self.held_out)
        return {n: self.pairs.source[n] for n in allowed}


def read_memory(
    path: Path, langs: tuple[str, str], encoders: Sequence[Encoder], vocabulary: str
) -> Memory:
    """A corpus in any format. encoders: of its two sides. vocabulary: stands for them."""
    cache_dir = cache.default_folder()
    corpora = _corpora(path, langs, cache_dir)

    def key() -> str:
        sums = {file: cache.checksum(file, cache_dir) for own in corpora for file in own.paths}
        turned = [own.layout.is_backwards(file) for own in corpora for file in own.files]
        return cache.digest([VERSION, vocabulary, [c.identity(sums) for c in corpora], turned])[:32]

    def write(partial: Path) -> None:
        log.info("Indexing %s in %s", path, folder.parent)
        writer = SplitWriter(partial / "pairs")
        pairs = iter(progress(chain.from_iterable(map(read_pairs, corpora)), "Encoding", None))
        while chunk := list(islice(pairs, CHUNK)):
            sides = ([pair[side].strip() for pair in chunk] for side in (0, 1))
            source, target = (encode(own) for encode, own in zip(encoders, sides, strict=True))
            writer.add(source, target, np.zeros(len(chunk), int))
        writer.finish()
        if key() != folder.parent.name:
            raise UserError(f"{path} changed while it was read. Run again.")

    folder = cache_dir / "memories" / key() / "data"
    cache.fill(folder, cache_dir, write)
    return indexed(Split(folder / "pairs"), folder.parent.name, cache_dir)


def _corpora(path: Path, langs: tuple[str, str], cache_dir: Path) -> list[Corpus]:
    """What `dataset.train` would mean by this name. One side's file stands for both."""
    if str(path) == os.devnull:
        return []
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise UserError(f"The memory {path} is a pipe or a device. Save it as a file.")
    entry: str | dict[str, str] = str(path)
    names = [own.name for own in path.parent.iterdir()] if path.is_file() else []
    for group in group_files(names, langs):
        has_sides = group.is_whole and "file" not in group.files
        if has_sides and path.name in chain(*group.files.values()):
            entry = {role: str(path.with_name(name)) for role, name in group.entry(langs).items()}
    config = DatasetConfig("memory", None, *langs, train=entry, dev=[], test=[])
    return find_sources(config, cache_dir).corpora["train"]


def indexed(pairs: Split, fingerprint: str, cache_dir: Path) -> Memory:
    """`fingerprint` stands for the pairs. Their index is kept in the cache."""
    key = cache.digest([VERSION, metadata.version("tantivy"), fingerprint])[:32]
    folder = cache_dir / "memories" / fingerprint[:32] / f"index-{key}"
    cache.fill(folder, cache_dir, lambda partial: _write_index(pairs, partial))
    index = tantivy.Index.open(str(folder))
    index.config_reader("manual")  # Else a thread watches the folder.
    return Memory(pairs, index, key)


def _write_index(pairs: Split, folder: Path) -> None:
    """Each distinct pair once, the last first: of equal scores, the first one's is the best."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("bigrams", tokenizer_name="whitespace", index_option="freq")
    schema.add_unsigned_field("pair", fast=True)
    # Several threads would order the pairs by chance.
    writer, seen = tantivy.Index(schema.build(), str(folder)).writer(INDEXING_BYTES, 1), set()
    lengths = np.stack([pairs.source.lengths, pairs.target.lengths])
    for number in np.flatnonzero(((lengths > 0) & (lengths <= MAX_TOKENS)).all(0)).tolist()[::-1]:
        source = pairs.source[number]
        if (key := (as_key(source), as_key(pairs.target[number]))) not in seen:
            seen.add(key)
            entry = tantivy.Document(bigrams=" ".join(bigrams(source)))
            entry.add_unsigned("pair", number)
            writer.add_document(entry)
    writer.commit()
    writer.wait_merging_threads()
