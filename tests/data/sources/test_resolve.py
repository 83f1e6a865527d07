import gzip
import re
from itertools import product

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
        ("eu_source.txt", "eu_target.txt", "train"),
        ("train_ml_en.txt", "train_ml_de.txt", "train"),
        ("train.de-en.tgt", "train.de-en.src", "train"),
        ("train.source", "train.target", "train"),
        ("en/train.txt", "de/train.txt", "train"),
        ("valid.en", "valid.de", "dev"),
        ("x_en2de_val_en.txt", "x_en2de_val_de.txt", "dev"),
        ("dev/a.en-US", "dev/a.de-DE", "dev"),
        ("newstest2019-src.eng.txt", "newstest2019-ref.deu.txt", "test"),
        ("train.eng_Latn", "train.deu_Latn", "train"),
        ("flores/dev/eng_Latn.dev", "flores/dev/deu_Latn.dev", "dev"),
        ("flores/devtest/eng_Latn.devtest", "flores/devtest/deu_Latn.devtest", "test"),
        ("devtest/devtest.eng_Latn", "devtest/devtest.deu_Latn", "test"),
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


@pytest.mark.parametrize(
    ("code", "lang"),
    [
        ("tha_Thai", "tha_Thai"),
        ("tha_Thai", "th"),
        ("mya", "my"),
        ("pt_br", "pt-BR"),
        ("ace", "ace"),
    ],
)
def test_any_form_of_language_code_names_a_side(folder, code, lang):
    folder.write(corpus("train.eng_Latn", f"train.{code}", "train.fra_Latn"))
    assert folder.pairs(target_lang=lang) == [("train.eng_Latn", f"train.{code}")]


@pytest.mark.parametrize(("code", "lang"), [("de", "de"), ("pt_br", "pt_BR")])
def test_the_alignment_file_in_an_opus_archive_is_no_corpus(folder, pack, code, lang):
    names = [f"Talks.en-{code}.{ending}" for ending in ("en", code, "xml")]
    folder.write({f"en-{code}.txt.zip": pack(corpus(*names, "README"), "zip")})
    assert folder.pairs(target_lang=lang) == [tuple(names[:2])]


def test_hugging_faces_shards_are_joined_and_other_pairs_passed_over(folder):
    for pair, split, shard in product(["de-en", "en-fr"], ["train", "test"], "01"):
        record = f'{{"en": "{pair} {split} {shard}", "de": "x"}}'
        folder.write({f"{pair}/{split}-0000{shard}-of-00002-{'af'[int(shard)]}3.jsonl": record})
    assert [en for en, _ in folder.pairs("test")] == ["de-en test 0", "de-en test 1"]


def test_flores_plus_has_a_file_of_records_for_each_language(folder):
    langs = ("eng_Latn", "deu_Latn", "fra_Latn")
    folder.write({f"dev/{lang}.jsonl": f'{{"id": 1, "text": "{lang}"}}' for lang in langs})
    assert folder.write(corpus("train.en", "train.de")).pairs("dev") == [langs[:2]]


def test_instructions_are_shown_only_when_files_are_missing(folder):
    with pytest.raises(UserError, match=r"Found no training data.*Ask Kim"):
        folder.pairs(instructions="Ask Kim.")
    folder.write(corpus("train.en", "train.de"))
    assert folder.pairs(instructions="Ask Kim.") == [("train.en", "train.de")]


def test_a_damaged_unpacked_file_is_unpacked_again(folder, pack, caplog):
    expected = folder.write({"a.tgz": pack(corpus("train.en", "train.de"))}).pairs()
    next(folder.cache.rglob("train.en")).write_text("TRAIN.EN\n")
    assert folder.pairs() == expected
    assert "is damaged, and is unpacked again" in caplog.text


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
        ({"vocab_size": 10**10}, "The limit is 1,000,000."),
        ({"context": 10**20}, "The limit is 1,000,000,000,000,000."),
        ({"columns": [[1, 2], 3]}, "TARGET may be a list"),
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
