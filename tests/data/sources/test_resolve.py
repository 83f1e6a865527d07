import gzip
import re

import pytest

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.formats import lines
from mtgraph.errors import UserError


def corpus(*names):
    """Files that hold their own name, so that a pair shows where it came from."""
    return {name: name + "\n" for name in names}


@pytest.mark.parametrize(
    ("source", "target", "split"),
    [
        ("train.en", "train.de", "train"),
        ("corpus.en", "corpus.de", "train"),
        ("train.de-en.en", "train.de-en.de", "train"),
        ("Training_English.txt", "Training_German.txt", "train"),
        ("src-train.txt", "tgt-train.txt", "train"),
        ("train.source", "train.target", "train"),
        ("en/train.txt", "de/train.txt", "train"),
        ("valid.en", "valid.de", "dev"),
        ("x_en2de_val_en.txt", "x_en2de_val_de.txt", "dev"),
        ("dev/a.en-US", "dev/a.de-DE", "dev"),
        ("newstest2019-src.eng.txt", "newstest2019-ref.deu.txt", "test"),
        ("tst2012.en", "tst2012.de", "test"),
    ],
)
def test_splits_and_sides_are_found_by_their_usual_names(folder, source, target, split):
    clutter = ["README.txt", "notes.txt", "._train.en", "train.fr", "train.en-fr.en", "vocab.en"]
    folder.write(corpus(source, target, *clutter))
    if split != "train":
        folder.write(corpus("train.en", "train.de"))
    assert folder.pairs(split) == [(source, target)]


def test_the_direction_follows_the_languages(folder):
    folder.write(corpus("train.en", "train.no"))
    assert folder.pairs(source_lang=False, target_lang="en") == [("train.no", "train.en")]


def test_explicit_names_may_be_stems_patterns_or_mappings(folder):
    folder.write(corpus("a.en", "a.de", "a.tok.en", "a.tok.de", "x/b1.en", "x/b1.de", "one", "two"))
    folder.write(corpus("x/b2.en", "x/b2.de", "test.en", "test.de"))
    train = ["a", "a.tok.{lang}", "x/b*", {"source": "one", "target": "two"}]
    train.append({"de": "one", "en": "two"})
    sources = [source for source, _ in folder.pairs(train=train)]
    assert sources == ["a.en", "a.tok.en", "x/b1.en", "x/b2.en", "one", "two"]
    assert folder.pairs("test", train="a") == [("test.en", "test.de")]
    assert folder.pairs("test", train="a", test=[]) == []


def test_files_named_for_training_are_not_also_found_as_dev(folder):
    folder.write(corpus("train.en", "train.de", "val.en", "val.de"))
    assert folder.pairs("dev", train=["train", "val"]) == []


def test_numbered_shards_are_one_training_set(folder):
    folder.write(corpus("train1.en", "train1.de", "train2.en", "train2.de"))
    assert [source for source, _ in folder.pairs()] == ["train1.en", "train2.en"]


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["train.en", "train.de", "train.tok.en", "train.tok.de"], {}, "Several corpora"),
        (["train.en", "train.de", "test1.tsv", "test2.tsv"], {}, "Several .* the test set"),
        (["train.en", "train.de", "test.en"], {}, "test.en has no partner in de"),
        (["train.fr", "train.es"], {}, "Found no training data for en and de"),
        (["train.tsv"], {"train": "trian.tsv"}, "Did you mean train.tsv"),
        ([], {"path": "/no/such/folder"}, "does not exist"),
        ([], {"path": None}, "Set dataset.path"),
        ([], {"name": "toy"}, "add dataset=custom"),
    ],
)
def test_doubt_about_the_files_is_an_error(folder, names, settings, message):
    with pytest.raises(UserError, match=message):
        folder.write(corpus(*names)).pairs(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"sorce": "a", "target": "b"}}, "Did you mean source?"),
        ({"dev": {"source": "a"}}, "a source and a target"),
        ({"train": [["a", "b"]]}, "dataset.train="),
        ({"target_lang": "en"}, "must differ"),
        ({"languages": ["en", "fr"]}, "dataset.target_lang=de"),
        ({"vocab_size": 100}, "Use 300 or more"),
        ({"checksums": {"a.tgz": "xyz"}}, "SHA-256 or MD5"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        DatasetConfig(**settings)


@pytest.mark.parametrize("kind", ["zip", "", "gz", "bz2", "xz"])
def test_a_corpus_is_found_inside_an_archive(folder, pack, kind):
    name = "data.zip" if kind == "zip" else f"data.tar.{kind}".rstrip(".")
    files = corpus("./x/train.en", "x/test.en", "x/test.de", "__MACOSX/x/._train.de")
    folder.write({name: pack(files | {"x/train.de.gz": gzip.compress(b"Satz")}, kind)})
    for settings in ({}, {"path": str(folder.path / name)}, {"train": f"{name}/x/train"}):
        assert folder.pairs(**settings) == [("./x/train.en", "Satz")]
    assert folder.pairs("test") == [("x/test.en", "x/test.de")]


def test_only_needed_members_are_unpacked_and_only_into_the_cache(folder, pack, tmp_path):
    folder.write({"a.tgz": pack(corpus("../../../../train.en", "train.de", "other.fr"))})
    train = {"en": "a.tgz/../../../../train.en", "de": "a.tgz/train.de"}
    assert folder.pairs(train=train, dev=[], test=[]) == [("../../../../train.en", "train.de")]
    unpacked = [path for path in tmp_path.rglob("*") if path.suffix in (".en", ".de", ".fr")]
    assert sorted(path.name for path in unpacked) == ["train.de", "train.en"]
    assert all(folder.cache in path.parents for path in unpacked)


@pytest.mark.parametrize("kind", ["zip", "gz"])
def test_damaged_and_absurd_archives_are_refused(folder, pack, kind, monkeypatch):
    name = "a.zip" if kind == "zip" else "a.tgz"
    with pytest.raises(UserError, match=f"Cannot unpack .*{name}"):
        folder.write({name: pack(corpus("train.en", "train.de"), kind)[:-6]}).pairs()
    monkeypatch.setattr(lines, "FREE_EXPANSION", 2**16)
    with pytest.raises(UserError, match="unpacks to over"):
        folder.write({name: pack({"train.en": bytes(2**22)}, kind)}).pairs()
