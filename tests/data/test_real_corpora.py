"""Public corpora as published, from the folder that MTGRAPH_TEST_DATA names."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mtgraph.cli.hydra.compose import compose
from mtgraph.cli.hydra.overrides import split_arguments
from mtgraph.data.corpus import read_pairs
from mtgraph.data.prepare import prepare
from mtgraph.data.sources.resolve import find_sources

DATA = os.environ.get("MTGRAPH_TEST_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="MTGRAPH_TEST_DATA is not set")

ZH_EN, EN_ZH = "source_lang=zh target_lang=en", "target_lang=zh"
HAN_YEARS = {0: 2010, 1570: 2011, 2815: 2012, 4212: 2013}
HAN_STARTS = ",".join(f"{at}:IWSLT15.TED.tst{year}.zh-en.doc" for at, year in HAN_YEARS.items())
MARUF = "train=concatenated_en2de_dev"
NTREX = "train={{source:newstest2019-src.eng.txt,target:{},ids:DOCUMENT_IDS.tsv}} test=[]".format

# The folder, its `dataset.` keys, and for each split its pairs, or its pairs and documents.
CORPORA = [
    ("multi30k", "", {"train": 29_000, "dev": 1014, "test": 1000}),
    (
        "ted-zh-en",
        f"{ZH_EN} train=*tst2010* test=*tst2013*",
        {"train": (1570, 11), "dev": (887, 8), "test": (1261, 19)},
    ),
    (
        "ted-zh-en",
        f"{ZH_EN} train=*tst2011* test=*tst2012*",
        {"train": (1245, 14), "test": (1397, 12)},
    ),
    ("ted-de-en", "train=IWSLT14* dev=[] test=[]", {"train": (6750, 57)}),
    (
        "ted-zh-en-han",
        f"{ZH_EN} train={{file:IWSLT15.TED.tst.tc,starts:{{{HAN_STARTS}}}}} test=[]",
        {"train": (5473, 56)},
    ),
    ("maruf-en-de/IWSLT2017", MARUF, {"train": (8967, 93), "test": (2271, 23)}),
    ("maruf-en-de/NC-2016", MARUF, {"train": (2169, 81), "test": (2999, 155)}),
    ("maruf-en-de/Europarl7", MARUF, {"train": (3587, 240), "test": (5134, 360)}),
    ("ntrex", NTREX("newstest2019-ref.deu.txt"), {"train": (1997, 123)}),
    ("ntrex", "target_lang=fr " + NTREX("newstest2019-ref.fra.txt"), {"train": (1997, 123)}),
    ("ntrex", f"{EN_ZH} " + NTREX("newstest2019-ref.zho-CN.txt"), {"train": (1997, 123)}),
    ("wmt14", "", {"train": 10_000, "dev": 3000, "test": (3003, 164)}),
    ("tatoeba", f"{EN_ZH} train=cmn.txt", {"train": 29_155}),
    ("tmx", EN_ZH, {"train": 3071}),
    ("jsonl", "target_lang=ro", {"train": 11, "dev": 16, "test": 20}),
]


def configure(path, keys):
    arguments = ["dataset=custom", *(f"dataset.{key}" for key in [f"path={path}", *keys.split()])]
    return compose(split_arguments(arguments)[1]).dataset


def counts(config, cache_dir):
    found = {}
    for split, corpora in find_sources(config, cache_dir).corpora.items():
        opens = [pair[2] for corpus in corpora for pair in read_pairs(corpus)]
        found[split] = len(opens) if all(opens) else (len(opens), sum(opens))
    return found


@pytest.mark.parametrize(("name", "keys", "expected"), CORPORA, ids=[row[0] for row in CORPORA])
def test_a_corpus_loads_by_config_alone(tmp_path, name, keys, expected):
    found = counts(configure(Path(DATA, name), keys), tmp_path)
    assert {split: found[split] for split in expected} == expected


@pytest.mark.slow
def test_every_corpus_prepares_without_a_false_alarm(tmp_path):
    for name, keys, _ in CORPORA:
        config = configure(Path(DATA, name), f"{keys} vocab_size=4000 vocab_sample=1000")
        data = prepare(config, tmp_path)
        train = data.summary["splits"]["train"]
        assert train["pairs"] > 0.9 * train["pairs read"], name
        assert not [text for text in data.summary["warnings"] if "alignment" in text]


def test_every_source_of_the_wmt24_chats_is_english(tmp_path):
    (corpus,) = find_sources(configure(Path(DATA, "chat24-en-de"), ""), tmp_path).corpora["train"]
    with corpus.files[0].open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    english = [row["source" if row["source_language"] == "en" else "reference"] for row in rows]
    assert [pair[0].split() for pair in read_pairs(corpus)] == [text.split() for text in english]
    assert corpus.layout.findings.counts == {"turned": 9249}


def test_bcontrast_loads_after_conversion(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "convert_bcontrast.py"
    command = [sys.executable, script, Path(DATA, "bcontrast-en-de"), tmp_path / "chats"]
    subprocess.run(command, check=True, timeout=60)
    config = configure(tmp_path / "chats", "")
    expected = {"train": (13_845, 550), "dev": (1902, 78), "test": (2100, 78)}
    assert counts(config, tmp_path) == expected
    customer, agent, *_ = read_pairs(find_sources(config, tmp_path).corpora["dev"][0])
    assert [text[:2] for text in (*customer[:2], *agent[:2])] == ["He", "Ha", "Hi", "Ha"]
