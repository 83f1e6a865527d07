from itertools import pairwise

import numpy as np
import pytest
from annotated_text import chain_tree, edge, linked, spelt

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.annotations import Annotation, token_arcs
from mtgraph.data.prepare import prepare
from mtgraph.errors import UserError

# Line 3 is too long to train on. Each line's first word points at that of the line before.
LINES = [f"w{n} Zoë {'really ' * (60 if n == 3 else n % 3)}sees 猫{n}" for n in range(1, 41)]
FILES = {
    "train.en": "\n".join(LINES),
    "train.de": "\n".join(LINES).upper(),
    "train.ids": "\n".join(str(n // 4) for n in range(40)),
}
TREES = "".join(map(chain_tree, LINES))
EDGES = "".join(edge((n, 0, f"w{n}"), (n + 1, 0, f"w{n + 1}")) for n in range(1, 40))


def annotated(folder, **settings):
    return prepare(folder.config(max_length=40, **settings), folder.cache, annotated=True)


def arcs_of(split, windows, tokenizer):
    """As words, from one sequence in which a stray token precedes each sentence."""
    order = [index for window in windows for index in window]
    ids = [token for index in order for token in [5, *split.source[index].tolist()]]
    starts = np.cumsum([1, *(split.source.lengths[order] + 1)])[:-1]
    arcs = token_arcs([[split.annotations[index] for index in w] for w in windows], starts)
    return spelt(arcs, ids, tokenizer)


def test_stored_arcs_name_their_words_and_stay_within_a_window(folder):
    data = annotated(folder.write(FILES | {"train.en.conllu": TREES, "train.en.edges": EDGES}))
    assert (len(data.train), len(data.dev)) == (35, 4)
    tokenizer = data.subwords.source
    for split in data.train, data.dev:
        lines = tokenizer.decode([split.source[index] for index in range(len(split))])
        # They overlap, and the first lacks its dropped line.
        windows = [range(first, min(first + 3, len(split))) for first in range(len(split))]
        expected = []
        for window in windows:
            for words in (lines[index].split() for index in window):
                expected += [(words[0], words[0], "root"), *((*p, "dep") for p in pairwise(words))]
                before = f"w{int(words[0][1:]) - 1}"
                if any(lines[index].split()[0] == before for index in window):
                    expected.append((before, words[0], "coref"))
        assert arcs_of(split, windows, tokenizer) == expected
    line = data.dev.source_text()[0]
    assert linked(line)[1] == (*line.split()[:2], "dep")
    assert (line.kinds, line.number) == ({"trees", "edges"}, LINES.index(line) + 1)


def test_annotations_change_the_fingerprint_only_for_a_graph_that_reads_them(folder):
    plain = folder.write(FILES).prepare(max_length=40)
    with pytest.raises(UserError, match=r"train.en has no trees.*dataset.parser=.*train.en.conllu"):
        annotated(folder)
    unread = folder.write({"train.en.conllu": TREES}).prepare(max_length=40)
    assert (unread.fingerprint, unread.checksums) == (plain.fingerprint, plain.checksums)
    assert unread.train.annotations is None
    first = annotated(folder)
    second = annotated(folder.write({"train.en.conllu": TREES.replace("dep", "obj")}))
    assert len({plain.fingerprint, first.fingerprint, second.fingerprint}) == 3
    assert second.train.annotations[0].labels[1] == "obj"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.en.conllu": TREES}, "dev.en has no trees"),
        ({"train.en.edges": EDGES}, "has edges, and .*dev.en has none"),
        ({"train.en.edges": "", "dev.en.edges": "", "dev.en.conllu": ""}, "dev.en has trees, and"),
    ],
)
def test_splits_that_are_annotated_differently_are_refused(folder, files, message):
    with pytest.raises(UserError, match=message):
        annotated(folder.write(FILES | {"dev.en": "a", "dev.de": "b"} | files))
    assert not (folder.cache / "prepared").exists()


def test_an_empty_file_of_edges_gives_windows_without_arcs(folder):
    data = annotated(folder.write(FILES | {"train.en.edges": ""}))
    assert arcs_of(data.train, [range(3)], data.subwords.source) == []


def test_the_pieces_of_a_cut_line_share_its_arcs_only_within_a_window():
    offsets, arcs = np.array([[0, 1], [1, 2], [3, 5]]), np.array([[0, 3, 5, 0, 2], [0, 0, 2, 3, 5]])
    first, second = Annotation(1, offsets, arcs, ["left", "right"]).cut([2, 1])
    together = token_arcs([[first, second]], [0, 3])
    assert together.heads.tolist() == together.dependents.tolist()[::-1] == [[3, 4], [0, 2]]
    assert token_arcs([[first], [second]], [0, 3]).labels == []


@pytest.mark.slow
def test_every_arc_of_a_real_treebank_reaches_its_subwords(corpora, tmp_path):
    names = {"source": "de_pud-ud-test.conllu", "target": "en_pud-ud-test.conllu"}
    config = DatasetConfig(path=str(corpora / "ud-pud"), source_lang="de", target_lang="en")
    config.train, config.vocab_size = names, 1000
    data = prepare(config, tmp_path, annotated=True)
    found = arcs_of(data.dev, [[index] for index in range(len(data.dev))], data.subwords.source)
    wanted = [arc for line in data.dev.source_text() for arc in linked(line)]
    assert len(wanted) > 1500 and data.dev.has_documents
    assert all(w[0] in f[0] and w[1] in f[1] for f, w in zip(found, wanted, strict=True))
    assert np.mean([f == w for f, w in zip(found, wanted, strict=True)]) > 0.97
