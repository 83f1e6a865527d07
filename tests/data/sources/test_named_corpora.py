"""The named corpora, from a loopback server with archives in the published layouts."""

import gzip
import hashlib
import json
import subprocess
import sys

import pytest

from mtgraph.cli.hydra.compose import compose
from mtgraph.data.prepare import prepare
from mtgraph.data.synthetic import toy
from mtgraph.errors import UserError

TEXT = toy.generate()
SENTENCES = {lang: TEXT[f"train.{lang}"].splitlines() for lang in ("en", "de")}
SENTENCES["zh"] = ["".join(chr(0x4E00 + len(w) * 9) for w in s.split()) for s in SENTENCES["en"]]


def plain(lang, start):
    return "".join(line + "\n" for line in SENTENCES[lang][start : start + 46])


def segments(lang, start):
    """Two documents of two sentences."""
    first, second, third, fourth = SENTENCES[lang][start : start + 4]
    document = '<doc docid="{}">\n<seg id="1"> {} </seg>\n<seg id="2">{} & Co</seg>\n</doc>\n'
    return f"<srcset>\n{document.format(1, first, second)}{document.format(2, third, fourth)}"


def wit3(release, pair, sets):
    files = {}
    for lang in pair.split("-"):
        talks = [f"<url>u</url>\n<talkid>{n}</talkid>\n{plain(lang, 46 * n)}" for n in range(2)]
        files[f"{pair}/train.tags.{pair}.{lang}"] = "".join(talks)
        for number, name in enumerate(sets):
            files[f"{pair}/{release}.{name}.{pair}.{lang}.xml"] = segments(lang, 500 + 4 * number)
    return files


@pytest.fixture
def published(pack):
    def both(pattern, make, start):
        return {pattern.format(lang): make(lang, start) for lang in ("en", "de")}

    def years(last):
        return ["TED.dev2010", *(f"TED.tst{year}" for year in range(2010, last + 1))]

    news = both("training/news-commentary-v9.de-en.{}", plain, 92)
    news = {name: text.replace(" ", "\r", 1) for name, text in news.items()}
    test = {
        "test-full/newstest2014-deen-src.en.sgm": segments("en", 600),
        "test-full/newstest2014-deen-ref.de.sgm": segments("de", 600),
    }
    europarl = both("training/europarl-v7.de-en.{}", plain, 0) | {"training/x.fr-en.fr": "x"}
    inner = pack(wit3("IWSLT15", "zh-en", years(2013)))
    multi30k = {"train": 0, "val": 50, "test_2016_flickr": 100}
    return {
        "wmt": {
            "training-parallel-europarl-v7.tgz": pack(europarl),
            "training-parallel-commoncrawl.tgz": pack(both("commoncrawl.de-en.{}", plain, 46)),
            "training-parallel-nc-v9.tgz": pack(news),
            "test.tgz": pack(both("test/newstest2013-src.{}.sgm", segments, 500)),
            "test-full.tgz": pack(test),
        },
        "iwslt": {"zh-en.tgz": inner},
        "iwslt release": {"2015-01.tgz": pack({"2015-01/texts/zh/en/zh-en.tgz": inner})},
        "iwslt17": {
            f"{pair}.tgz": pack(wit3("IWSLT17", pair, years(2015))) for pair in ("zh-en", "de-en")
        },
        "iwslt14": {"de-en.tgz": pack(wit3("IWSLT14", "de-en", [*years(2012), "TEDX.dev2012"]))},
        "multi30k": {
            f"{split}.{lang}.gz": gzip.compress(plain(lang, start).encode())
            for split, start in multi30k.items()
            for lang in ("en", "de")
        },
    }


def mirrored(server, files):
    server.files = files
    sums = ",".join(f"{name}:'{hashlib.sha256(data).hexdigest()}'" for name, data in files.items())
    return [f"dataset.mirror='{server.url}'", f"dataset.checksums={{{sums}}}"]


@pytest.mark.parametrize(
    ("name", "source", "target", "counts", "test_documents"),
    [
        ("multi30k", "de", "en", [46, 46, 46], 46),
        ("wmt", "en", "de", [138, 4, 4], 2),
        ("wmt", "de", "en", [138, 4, 4], 2),
        ("iwslt", "zh", "en", [92, 4, 16], 8),
        ("iwslt release", "en", "zh", [92, 4, 16], 8),
        ("iwslt17", "zh", "en", [92, 4, 24], 12),
        ("iwslt17", "en", "de", [92, 4, 24], 12),
        ("iwslt14", "de", "en", [88, 4, 20], 10),
    ],
)
def test_a_named_corpus_is_downloaded_once(
    server, published, tmp_path, name, source, target, counts, test_documents
):
    overrides = [f"dataset={name.split()[0]}", *mirrored(server, published[name])]
    overrides += [f"dataset.source_lang={source}", f"dataset.target_lang={target}"]
    config = compose(overrides).dataset
    data = prepare(config, tmp_path)
    assert [len(data.train), len(data.dev), len(data.test)] == counts
    assert len(data.test.document_starts) == test_documents
    assert data.subwords.source.decode([data.train.source[0]]) == SENTENCES[source][:1]
    assert data.subwords.target.decode([data.train.target[0]]) == SENTENCES[target][:1]
    server.requests.clear()
    assert prepare(config, tmp_path).fingerprint == data.fingerprint
    assert not server.requests


@pytest.mark.parametrize("form", ["iwslt", "iwslt release", "unpacked"])
def test_a_local_copy_may_be_packed_or_not(folder, published, form):
    with pytest.raises(UserError, match=r"needs 2015-01.tgz.*wit3.fbk.eu.*Put it in .*downloads"):
        prepare(compose(["dataset=iwslt"]).dataset, folder.cache)
    sets = ["TED.dev2010", *(f"TED.tst{year}" for year in range(2010, 2014))]
    files = published.get(form) or wit3("IWSLT15", "zh-en", sets)
    folder.write({f"some/folder/{name}": content for name, content in files.items()})
    config = compose(["dataset=iwslt", f"dataset.path='{folder.path}'"]).dataset
    assert prepare(config, folder.cache).train.document_starts.tolist() == [0, 46]


def test_a_local_copy_is_checked_but_never_completed_by_download(server, published, folder, caplog):
    server.files = published["wmt"]
    overrides = ["dataset=wmt", f"dataset.mirror='{server.url}'"]
    local = compose([*overrides, f"dataset.path='{folder.path}'"]).dataset
    with pytest.raises(UserError, match="needs training-parallel-europarl"):
        prepare(local, folder.cache)
    assert not server.requests
    folder.write(published["wmt"])
    assert len(prepare(local, folder.cache).train) == 138
    assert "test.tgz does not have the checksum" in caplog.text
    with pytest.raises(UserError, match="its checksum is"):
        prepare(compose(overrides).dataset, folder.cache)
    unchecked = compose([*overrides, "dataset.checksums=null"]).dataset
    assert len(prepare(unchecked, folder.cache).train) == 138


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "test_lines"), [("wmt", ["model=big"], 4), ("iwslt", [], 16)]
)
def test_a_named_corpus_goes_from_the_server_to_a_score(
    server, published, tmp_path, name, model, test_lines
):
    command = [sys.executable, "-m", "mtgraph", f"dataset={name}", *model]
    command += ["model.encoder_layers=1", "model.decoder_layers=1", "trainer.max_steps=2"]
    command += ["trainer.batch_tokens=128", "wandb.mode=disabled", "decoding.beam=2"]
    command += [f"run_dir={tmp_path / 'run'}", f"cache_dir={tmp_path / 'cache'}"]
    subprocess.run([*command, *mirrored(server, published[name])], check=True, timeout=600)
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert results["steps"] == 2
    assert "nrefs:1" in results["test"]["signature"]
    assert (tmp_path / "run" / "test.hyp").read_bytes().count(b"\n") == test_lines
