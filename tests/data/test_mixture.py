"""Several corpora and several directions: their files, tags and shares."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest

from mtgraph.config.dataset import DatasetConfig
from mtgraph.config.directions import parse_direction
from mtgraph.data.sampler import BatchPlan
from mtgraph.errors import UserError
from mtgraph.tokenizers.subwords import Subwords


def corpus(stem, count, langs=("en", "de"), document=None):
    """Each line says its language, its corpus and its number."""
    return {
        f"{stem}.{lang}": "".join(
            f"{lang} {stem} {n}\n" + "\n" * (bool(document) and (n + 1) % document == 0)
            for n in range(count)
        )
        for lang in langs
    }


def drawn(data, epochs, context=0, **settings):
    """For each epoch its sentences, as (tags, source, target)."""
    plan = BatchPlan(data.train, context, 500, 200, 3, **settings)
    side = data.subwords.source
    for epoch in range(epochs):
        spans = np.concatenate([part for step in plan.epoch(epoch) for part in step.micro_batches])
        yield [
            ("".join(side.pieces(window.framing.source_prefix)), *side.decode(pair))
            for window in data.train.windows(spans)
            for pair in list(zip(window.source, window.target, strict=True))[window.context :]
        ]


def shares(epochs, key):
    counts = Counter(map(key, chain(*epochs)))
    return {name: count / counts.total() for name, count in counts.items()}


@pytest.mark.parametrize(
    "windows", [{}, {"context": 40, "overlap": 0.2, "min_context": 10, "sentence_share": 0.2}]
)
def test_corpora_are_drawn_in_the_proportions_asked_for(folder, windows):
    for stem, count in {"real": 30, "web1": 100, "web2": 50, "bt": 400, "off": 9, "dev": 3}.items():
        folder.write(corpus(stem, count, document=7))
    train = [{"file": "real", "weight": 5}, {"file": "web*", "weight": 4}]
    train += [{"file": "bt", "tag": "bt"}, {"file": "off", "weight": 0}]
    data = folder.prepare(train=train, documents="blank")
    found = shares(drawn(data, 12, **windows), lambda row: row[0] + row[1].split()[1])
    expected = {"real": 0.5, "web1": 0.4 * 2 / 3, "web2": 0.4 / 3, "<tag:bt>bt": 0.1}
    assert found == pytest.approx(expected, abs=0.01 if windows else 0.001)
    assert data.table().splitlines()[-2].split() == ["bt", "400", "10.0%", "0.15"]


def test_no_pair_comes_again_before_all_of_its_corpus_has_come(folder):
    folder.write(corpus("small", 20) | corpus("large", 100) | corpus("dev", 3))
    data = folder.prepare(train=[{"file": "small", "weight": 3}, "large"])
    seen = Counter()
    for epoch in drawn(data, 8):
        seen.update(source for _, source, _ in epoch)
        for stem, size in ("small", 20), ("large", 100):
            counts = [seen[f"en {stem} {n}"] for n in range(size)]
            assert max(counts) - min(counts) <= 1
    assert seen.total() == 8 * 120
    assert list(drawn(data, 2)) == list(drawn(data, 2))


@pytest.mark.parametrize(("temperature", "french"), [(1, 1 / 17), (2, 1 / 5), (4, 1 / 3)])
def test_the_temperature_evens_out_the_directions(folder, temperature, french):
    folder.write(corpus("train.de-en", 320) | corpus("train.en-fr", 20, ("en", "fr")))
    folder.write(corpus("dev", 3, ("en", "de", "fr")))
    data = folder.prepare(pairs=["en-de", "en-fr"], temperature=temperature)
    found = shares(drawn(data, 5), lambda row: row[0] + row[2][:2])
    assert found == pytest.approx({">>de<<de": 1 - french, ">>fr<<fr": french}, abs=0.001)


def test_each_entry_serves_the_directions_that_it_can(folder):
    folder.write(corpus("all", 4, ("en", "de", "fr")) | corpus("news.de-en", 4))
    folder.write(corpus("bt", 4) | corpus("ted", 4, ("en", "fr")) | corpus("held", 2, ("en", "fr")))
    train = ["all", "news.de-en", {"en": "ted.en", "fr": "ted.fr"}]
    train.append({"source": "bt.en", "target": "bt.de", "pairs": "en-de", "tag": "bt"})
    test = {"file": "held", "pairs": ["en-fr"], "name": 2016}
    folder.write(corpus("dev", 2, ("en", "de", "fr")))
    data = folder.prepare(pairs=["en-de", "de-en", "en-fr"], train=train, test=test)
    found = {(tags, source[:-2], target[:2]) for tags, source, target in next(drawn(data, 1))}
    assert found == {
        *((">>de<<", f"en {stem}", "de") for stem in ("all", "news.de-en")),
        *((">>en<<", f"de {stem}", "en") for stem in ("all", "news.de-en")),
        *((">>fr<<", f"en {stem}", "fr") for stem in ("all", "ted")),
        (">>de<<<tag:bt>", "en bt", "de"),
    }
    assert [part.name for part in data.test.parts] == ["en-fr 2016"]
    assert data.dev.by_direction["de", "en"].reference_text()[0] == "en dev 0"


def test_a_dev_set_is_split_off_real_text_and_is_trained_on_in_no_direction(folder):
    folder.write(corpus("real", 50) | corpus("bt", 200))
    train = ["real", {"file": "bt", "tag": "bt", "pairs": ["en-de"]}]
    data = folder.prepare(pairs=["en-de", "de-en"], train=train)
    dev = {line for split in data.dev.by_direction.values() for line in split.source_text()}
    assert len(dev) == 10 and all("real" in line for line in dev)
    assert not dev & {line for row in chain(*drawn(data, 3)) for line in row}


def test_a_tag_is_never_read_from_text_nor_written(folder, tmp_path):
    folder.write(corpus("train", 30, ("en", "de", "fr")))
    train = ["train", {"file": "train", "tag": "bt"}]
    folder.prepare(pairs=["en-fr", "en-de"], train=train).subwords.save(tmp_path)
    subwords, text = Subwords.load(tmp_path).with_tokens(["<br>"])[0], ">>de<< <tag:bt> <br>"
    tags, (ids,) = subwords.source.tags, subwords.source.encode([text])
    assert [*tags] == [">>fr<<", ">>de<<", "<tag:bt>"]
    assert subwords.framing.source_prefix == (tags[">>fr<<"],)
    assert not {*ids} & {*tags.values()} and subwords.source.decode([ids]) == [text]
    assert {*tags.values()} <= {*subwords.target.forbidden}


def test_weights_and_tags_are_part_of_the_fingerprint_but_prepare_nothing_again(folder):
    folder.write(corpus("a", 20) | corpus("b", 30) | corpus("dev", 3))
    options = [{"weight": 1}, {"weight": 2}, {"tag": "x"}, {"tag": "y"}, {"weight": 1.0}]
    found = [folder.prepare(train=["a", {"file": "b", **own}]) for own in options]
    assert len({data.train.folder for data in found}) == 1
    assert len({data.fingerprint for data in [*found, folder.prepare(train=["a", "b"])]}) == 5


@pytest.mark.parametrize(
    ("text", "languages"),
    [
        ("en-pt-BR", ("en", "pt-BR")),
        ("zh-Hant-TW-es-419", ("zh-Hant-TW", "es-419")),
        ("eng_Latn-no", ("eng_Latn", "no")),
        *((text, None) for text in ("en", "en-en", "en-de-fr", "en-../de", "en de")),
    ],
)
def test_a_direction_is_read_with_its_regions_and_scripts(text, languages):
    assert parse_direction(text) == languages


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pairs": ["ende"]}, "as in en-de"),
        ({"pairs": ["en-de", "en-de"]}, "once"),
        ({"pairs": ["en-es"], "languages": ["en", "de"]}, "has no es. Choose from: en, de"),
        ({"pairs": ["en-de", "de-en"], "parser": "any"}, "parses one language"),
        ({"pairs": ["en-de", "en-fr"], "train": {"source": "a", "target": "b"}}, "Which language"),
        ({"train": {"file": "a", "pairs": ["en-fr"]}}, "those of the run: en-de"),
        *(({"train": {"file": "a", "weight": w}}, "A weight") for w in (-1, "2", True, np.nan)),
        ({"train": {"file": "a", "tag": "<b t>"}}, "one short word"),
        ({"test": {"file": "a", "tag": "bt"}}, "Only a training corpus"),
        ({"train": {"file": "a", "weight": 2}, "temperature": 2}, "one of the two"),
    ],
)
def test_an_impossible_mixture_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        DatasetConfig(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "plain.tsv", "pairs": ["en-de", "de-en"]}, "read as both en-de and de-en"),
        ({"train": "a.en-de", "pairs": ["en-de", "en-fr"]}, "no corpus for en-fr"),
        ({"train": "a.en-de", "pairs": ["en-cs", "en-fr"]}, "whose name says en-de"),
        ({"train": {"file": "a.en-de", "weight": 0}}, "the weight 0"),
        ({"train": ["a.en-de", {"file": "blank", "weight": 1}]}, "No training pair of .*blank"),
        ({"train": "a.en-de", "vocab_from": "nowhere"}, "holds no vocabulary"),
    ],
)
def test_files_that_cannot_give_the_mixture_are_refused(folder, settings, message):
    folder.write(corpus("a.en-de", 20) | {"plain.tsv": "A dog.\tEin Hund.\n" * 20})
    folder.write({"blank.en": "A dog.\n", "blank.de": " \n"})
    with pytest.raises(UserError, match=message):
        folder.prepare(**settings)
