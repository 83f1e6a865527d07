import logging
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
from command_line import call

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import cache, encode
from mtgraph.data.prepare import _key, prepare
from mtgraph.data.sources.resolve import find_sources
from mtgraph.data.store import Part
from mtgraph.errors import UserError


def numbered(count, name="train"):
    rng = random.Random(count)
    lengths = [rng.randrange(1, 20) for _ in range(count)]
    return {
        f"{name}.{lang}": "".join(f"{name} {i}{word * n}\n" for i, n in enumerate(lengths))
        for lang, word in (("en", " word"), ("de", " Wort"))
    }


def text(data, split):
    source, target = data.subwords.source, data.subwords.target
    return list(zip(source.decode(split.source), target.decode(split.target), strict=True))


def numbers(pairs):
    assert all(source.replace("word", "Wort") == target for source, target in pairs)
    return [int(source.split()[1]) for source, _ in pairs]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, caplog):
    monkeypatch.setattr(encode, "_CHUNK", 16)
    caplog.set_level(logging.INFO)


def test_cleaning_drops_and_counts_training_pairs_but_no_others(folder):
    pairs = [("a b", "c d"), (" ", "x"), ("x", ""), ("a " * 40, "b " * 40), ("a", "b " * 25)]
    pairs.append((" e\tf ", "g\rh <s>"))
    for side, lang in enumerate(("en", "de")):
        content = "".join(pair[side] + "\n" for pair in pairs)
        folder.write({f"{split}.{lang}": content for split in ("train", "dev", "test")})
    data = folder.prepare(max_length=30, exclude_held_out=False)
    assert text(data, data.train) == [pairs[0], pairs[-1]]
    for split in (data.dev, data.test):
        assert text(data, split) == pairs
        assert list(zip(split.source_text(), split.reference_text(), strict=True)) == pairs
    table = {line[:24].strip(): line[24:].split() for line in data.table().splitlines()}
    assert (table["pairs read"], table["pairs"]) == (["6", "6", "6"], ["2", "6", "6"])
    assert [table[f"dropped: {why}"][0] for why in ("empty", "too long", "length ratio")] == [
        *"211"
    ]


def test_a_document_keeps_its_start_when_its_first_pair_is_dropped(folder):
    folder.write({"train.csv": "doc,en,de\n1,a,A\n1,b,B\n2,c,\n2,d,D\n3,,E\n4,f,F\n"})
    assert folder.write(numbered(3, "dev")).prepare().train.document_starts.tolist() == [0, 2, 3]


def test_a_missing_dev_set_is_split_off_by_whole_documents(folder):
    ids = "".join(f"{line // 7}\n" for line in range(280))
    data = folder.write(numbered(280) | {"train.ids": ids}).prepare()
    train, dev = numbers(text(data, data.train)), numbers(text(data, data.dev))
    assert sorted(train + dev) == list(range(280))
    assert {n // 7 for n in train}.isdisjoint(n // 7 for n in dev)
    assert data.dev.document_starts.tolist() == [0, 7, 14, 21]
    assert data.test is None


def test_every_nth_pair_can_be_the_dev_set(folder):
    data = folder.write(numbered(100) | {"train.starts": "0"}).prepare(
        dev_every=23, vocab_sample=30
    )
    assert not data.dev.has_documents  # its sentences are not neighbours
    assert numbers(text(data, data.dev)) == [22, 45, 68, 91]
    assert len(data.train) == 96


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"train.en": "", "train.de": ""}, {}, "holds no sentences"),
        ({"train.en": "\n\n", "train.de": "a\nb\n"}, {}, "text on both sides"),
        ({"train.csv": "doc,en,de\n1,a,b\n1,c,d\n"}, {}, "Cannot split a dev set"),
        (numbered(9), {"max_length": 1}, "Every training pair was dropped"),
    ],
)
def test_a_corpus_that_leaves_nothing_to_train_on_is_refused(folder, files, settings, message):
    with pytest.raises(UserError, match=message):
        folder.write(files).prepare(**settings)


def test_notices_are_repeated_when_the_cache_is_used(folder, caplog):
    leaked = numbered(50)["train.en"].splitlines()[3]
    folder.write(numbered(50) | numbered(5, "dev") | {"test.tsv": f"{leaked}\tx\nnew\tneu\n"})
    for _ in range(2):
        caplog.clear()
        data = folder.prepare(vocab_size=50_000)
        assert f"shrinks to {len(data.subwords.source)}" in caplog.text
        assert "1 of 2 test sentences are also in the training data" in caplog.text


def test_a_shift_that_leaves_line_counts_equal_is_reported(folder, caplog):
    files = numbered(500)
    folder.write(files).prepare()
    assert "alignment" not in caplog.text
    german = files["train.de"].splitlines(keepends=True)
    folder.write({"train.de": "".join([*german[:200], *german[201:], "Ende\n"])}).prepare()
    assert "near pair 204" in caplog.text


def test_the_cache_follows_content_and_settings_but_not_paths(folder, tmp_path):
    first = folder.write(numbered(50)).prepare()
    moved = shutil.copytree(folder.path, tmp_path / "moved", copy_function=shutil.copy)
    assert folder.prepare(path=str(moved), overlap=0.5).train.folder == first.train.folder
    assert prepare(folder.config(), tmp_path / "new cache").fingerprint == first.fingerprint
    changes = [{"vocab_size": 310}, {"joint_vocab": False}, {"max_length": 20}, {"dev_size": 2}]
    changes.append({"source_lang": "de", "target_lang": "en"})
    fingerprints = {folder.prepare(**change).fingerprint for change in changes}
    assert len(fingerprints - {first.fingerprint}) == len(changes)


def test_a_large_file_is_hashed_again_only_when_it_changes(folder, monkeypatch):
    hashed, hash_file = [], cache.hash_file
    monkeypatch.setattr(cache, "REMEMBER_ABOVE", 0)
    monkeypatch.setattr(cache, "hash_file", lambda *a: hashed.append(a[0].name) or hash_file(*a))
    first = folder.write(numbered(50)).prepare()
    assert hashed.count("train.en") == 1
    folder.prepare()  # The first check of what it wrote.
    hashed.clear()
    assert folder.prepare().fingerprint == first.fingerprint
    assert not hashed
    path = folder.path / "train.de"
    before = path.stat()
    path.write_text(path.read_text().replace("Wort", "Satz"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert folder.prepare().checksums["train.de"] != first.checksums["train.de"]


def test_given_subwords_are_used_instead_of_new_ones(folder):
    parent = prepare(DatasetConfig(name="toy", vocab_size=400), folder.cache).subwords
    data = folder.write(numbered(50)).prepare(parent)
    assert data.subwords.fingerprint == parent.fingerprint
    assert len(numbers(text(data, data.train))) == 45


@pytest.mark.parametrize("name", ["train/target.ids", "dev/split.json", "summary.json"])
def test_data_that_is_damaged_at_the_same_size_is_made_again(folder, caplog, monkeypatch, name):
    monkeypatch.setattr(cache, "REMEMBER_ABOVE", 1000)
    path = folder.write(numbered(50)).prepare().train.folder.parent / name
    whole = path.read_bytes()
    path.write_bytes(
        whole.replace(b"\1" if "ids" in name else b"word", b"\0" if "ids" in name else b"ward", 1)
    )
    folder.prepare()
    assert path.read_bytes() == whole
    assert f"damaged, and is made again: {path}" in caplog.text


def test_data_without_checksums_is_made_again(folder, caplog):
    (folder.write(numbered(50)).prepare().train.folder.parents[1] / cache.SEAL).unlink()
    folder.prepare()
    assert "damaged, and is made again" in caplog.text


def test_the_key_that_checkpoints_hold_keeps_its_form(folder):
    """The keys are those of commit 30cee49, whose stopped runs must resume."""
    folder.write({"train.de-en.tsv": "a b\tc d\ne f\tg h\n", "x.en": "a\n", "x.de": "b\n"})
    for train, expected in [
        ("train.de-en.tsv", "a2b2d0ea50ba7b80fbab4b9a2d24708c"),
        ("x", "e4aaaaf95bc507667682f64787038ab2"),
    ]:
        config = folder.config(train=train, vocab_size=8000)
        assert _key(find_sources(config, folder.cache), folder.cache, None)[:32] == expected


def test_a_new_reader_renews_the_cache_but_not_the_fingerprint(folder, monkeypatch):
    first = folder.write(numbered(20)).prepare()
    monkeypatch.setattr("mtgraph.data.prepare.CACHE_VERSION", 99)
    second = folder.prepare()
    assert (second.fingerprint == first.fingerprint) and second.train.folder != first.train.folder


def test_a_test_set_keeps_its_parts_and_their_references(folder):
    files = {"a.en": "a\nb\n", "a.1": "A\nB\n", "a.2": "K\nL\n", "b.tsv": "M\tc\tC\n"}
    test = [{"source": "a.en", "target": ["a.1", "a.2"]}, {"file": "b.tsv", "columns": [2, [3]]}]
    split = folder.write(numbered(50) | files).prepare(test=test).test
    assert split.reference_texts() == [[*"ABC"], [*"KLC"]]
    assert split.parts == [Part("a", range(2), ["a.1", "a.2"]), Part("b.tsv", range(2, 3), [""])]
    with pytest.raises(UserError, match=r"a\.en has 2 lines.*a\.2 has 1"):
        folder.write({"a.2": "K\n"}).prepare(test=test)


def test_an_overlong_line_stops_a_given_dev_set_and_leaves_one_split_off(folder):
    long = "word " * 5000
    folder.write(numbered(50) | {"long.tsv": f"a\tb\n{long}\tc\nd\te\nf\tg\n"})
    with pytest.raises(UserError, match=r"long.tsv: sentence 2 has .* tokens.* may have 4,096"):
        folder.prepare(train="train", dev="long.tsv")
    data = folder.prepare(train="long.tsv", dev_every=2)
    assert data.dev.source_text() == ["f"]
    assert data.summary["splits"]["dev"]["dropped: too long"] == 1


def test_the_command_ends_with_pairs_under_their_languages(folder, capfd):
    folder.write(numbered(50) | {"test.de-en.csv": "source,target\nHund\x1b[0m,dog\n"})
    for _ in range(2):  # the second time from the cache
        printed = call(capfd, "prepare", "dataset=custom", f"dataset.path={folder.path}")
        assert printed.out.endswith("test:\n  en  dog\n  de  Hund\\x1b[0m\n")
        assert printed.out.count("train:\n  en  train ") == 2
        assert printed.err.count("going by the name of the file") == 1


JOB = """
import logging, os, sys
from pathlib import Path
from mtgraph.config.dataset import DatasetConfig
from mtgraph.data import prepare
from mtgraph.data import store
logging.basicConfig(level="INFO", stream=sys.stdout)
if sys.argv[3] == "die":
    store.SplitWriter.finish = lambda *_: os.kill(os.getpid(), 9)
print("ready", flush=True)
sys.stdin.read()
print(prepare.prepare(DatasetConfig(path=sys.argv[1]), Path(sys.argv[2])).fingerprint)
"""


def test_jobs_that_start_together_after_a_killed_one_prepare_once(folder):
    def run(*fates):
        command = [sys.executable, "-c", JOB, folder.path, folder.cache]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        jobs = [subprocess.Popen([*command, fate], **pipes) for fate in fates]
        assert all(job.stdout.readline() == "ready\n" for job in jobs)
        for job in jobs:
            job.stdin.close()
        return [job.wait(60) for job in jobs], [job.stdout.read() for job in jobs]

    folder.write(numbered(3000))
    assert run("die")[0] == [-signal.SIGKILL]
    assert list(folder.cache.rglob("*.partial"))
    codes, outputs = run("live", "live", "live")
    assert codes == [0, 0, 0]
    assert sum("Preparing" in output for output in outputs) == 1
    assert len({output.split()[-1] for output in outputs}) == 1
    assert not list(folder.cache.rglob("*.partial"))
