"""What a sentence retrieves, from a memory and from its document."""

import gzip
import json
import os

import numpy as np
import pytest

from mtgraph.data.recall import Recall, RecalledSplit, similarity
from mtgraph.data.store import SplitWriter
from mtgraph.data.translation_memory import bigrams, indexed, read_memory
from mtgraph.errors import UserError

PAIRS = [("我喜欢喝茶", "I like tea"), ("他在北京工作", "He works in Beijing"), ("好", "Good")]


def ids(text):
    return list(map(ord, text))


def encode(lines):
    return list(map(ids, lines))


def split_of(folder, sources, targets, documents=None):
    writer = SplitWriter(folder / "pairs")
    writer.add(sources, targets, np.array(documents or [0] * len(sources)))
    return writer.finish()


def memory_of(folder, *pairs):
    return indexed(split_of(folder, *map(encode, zip(*pairs, strict=True))), "pairs", folder)


def read(recall, *lines, reach=None):
    """For each line, the numbers of what it reads. Those in the memory are strings."""
    found = recall.of_document(encode(lines), reach)
    return [[str(m.number) if m.is_remembered else m.number for m in own] for own in found]


def test_the_index_finds_the_match_that_a_search_of_all_pairs_does(tmp_path):
    random = np.random.default_rng(0)
    sources = [random.zipf(1.3, random.integers(8, 40)).clip(max=999).tolist() for _ in range(1500)]
    recall = Recall(1, 0, 0, indexed(split_of(tmp_path, sources, sources), "zipf", tmp_path))
    grams = list(map(bigrams, sources))
    for source in sources[:50]:
        edited = [token if random.random() < 0.85 else 1000 for token in source]
        ((match,),) = recall.of_document([edited])
        assert match.similarity == max(similarity(bigrams(edited), other) for other in grams)


def test_a_second_match_adds_what_the_first_lacks(tmp_path):
    pairs = [(source, "x") for source in ("abcdefg", "abcdef", "ghij", "jk unlike the rest")]
    recall = Recall(3, 0.2, 0, memory_of(tmp_path, *pairs))
    assert read(recall, "abcdefghijk") == [["2", "0"]]
    assert read(recall, "abcdefg") == [["0"]] and read(recall, "zyx") == [[]]


def test_the_latest_of_equal_matches_wins_and_a_held_out_one_never_does(tmp_path):
    memory = memory_of(tmp_path, *[("abc", "old"), ("abc", "new")] * 40, ("abc", ""))
    assert read(Recall(memory=memory), "abc") == [["79"]]
    assert read(Recall(memory=memory.without([ids("new")])), "abc") == [["78"]]


def test_a_sentence_reads_the_one_before_and_earlier_matches_but_no_later_one():
    lines = ["abcd", "efgh", "ijkl", "abcX", "ijkl"]
    assert read(Recall(), *lines) == [[], [0], [1], [2, 0], [3, 2]]
    assert read(Recall(), *lines[:4]) == [[], [0], [1], [2, 0]]
    assert read(Recall(), *lines, reach=2) == [[], [0], [1], [2], [3, 2]]
    assert read(Recall(), *lines, reach=0) == [[]] * 5


def test_in_training_a_pair_retrieves_neither_itself_nor_its_duplicate(tmp_path):
    sources, targets = ["abcd", "xyz", "abcd", "abcd", "abce"], ["1", "2", "1", "3", "4"]
    split = split_of(tmp_path, encode(sources), encode(targets), [0, 0, 0, 1, 1])
    recalled = RecalledSplit(split, Recall(memory=indexed(split, "own", tmp_path)))
    windows = recalled.windows(np.array([[n, n, n + 1] for n in range(4)]))
    assert ["".join(chr(own[0]) for own in w.target) for w in windows] == ["41", "12", "41", "43"]
    assert [window.context for window in windows] == [1] * 4


def write_sides(folder):
    for side, lang in enumerate(["zh", "en"]):
        (folder / f"tm.{lang}").write_text("".join(f"{p[side]}\n" for p in PAIRS), "utf-8")


@pytest.mark.parametrize("name", ["a.tsv.gz", "a.jsonl", "a.tmx", "tm", "tm.zh", "tm.en"])
def test_a_memory_may_have_any_format_and_script(name, tmp_path):
    table = "\ufeffen\tzh\r\n" + "".join(f"{en}\t{zh}\r\n" for zh, en in PAIRS)
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(table.encode()))
    records = (json.dumps({"translation": {"zh": zh, "en": en}}) for zh, en in PAIRS)
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    unit = '<tu><tuv xml:lang="zh"><seg>{}</seg></tuv><tuv xml:lang="en"><seg>{}</seg></tuv></tu>'
    units = "".join(unit.format(*pair) for pair in PAIRS)
    (tmp_path / "a.tmx").write_text(f"<tmx><body>{units}</body></tmx>", "utf-8")
    write_sides(tmp_path)
    memory = read_memory(tmp_path / name, ("zh", "en"), [encode] * 2, "characters")
    assert read(Recall(before=0, memory=memory), "她在北京工作", "好") == [["1"], ["2"]]
    assert memory.pairs.target[1].tolist() == ids("He works in Beijing")


@pytest.mark.parametrize("name", ["a.tsv", "a.tmx", os.devnull])
def test_a_memory_may_be_empty(name, tmp_path):
    (tmp_path / "a.tsv").write_text("en\tde\n")
    (tmp_path / "a.tmx").write_text("<tmx><header/><body/></tmx>")
    assert not read_memory(tmp_path / name, ("en", "de"), [encode] * 2, "any").search(ids("abc"))


def test_the_index_is_kept_until_a_file_changes_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MTGRAPH_CACHE", str(tmp_path / "cache"))
    write_sides(tmp_path)

    def load(encoder=encode):
        return read_memory(tmp_path / "tm.zh", ("zh", "en"), [encoder] * 2, "characters")

    key = load().key
    assert load(encoder=None).key == key
    next(tmp_path.glob("cache/memories/*/index*/*.idx")).unlink()
    assert list(load(encoder=None).search(ids("好"))) == [2]
    (tmp_path / "tm.en").write_text("a\nb\nc\n")
    assert load().key != key and load().pairs.target[2].tolist() == ids("c")
    (tmp_path / "tm.en").write_text("a\nb\n")
    with pytest.raises(UserError, match="line 3 has no partner"):
        load()
