"""A random corpus, written in every format, separator, line end and encoding, reads back whole."""

import csv
import gzip
import io
import json
import random
import sys
from itertools import product
from xml.sax.saxutils import escape

import pytest

from mtgraph.data.corpus import Corpus, read_pairs
from mtgraph.data.formats.readers import read_references, read_side
from mtgraph.data.formats.rows import Layout
from mtgraph.errors import UserError

WORDS = ["dog", "Straße", "中文", "ไทย", "🙂", "R&D", "<s>", "&amp;", "a,b", "c;d", "e|f", "it's"]
WORDS += ["NA", "007", "\\n", "]]>", "=1+1"]
WORDS += ['"quoted"', '5"', "a\u2028b", "c\x85d", "no\xa0break", "two  spaces"]


def random_pairs(rng):
    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 6))) + "."

    return [(sentence(), sentence()) for _ in range(rng.randint(3, 12))]


def table(delimiter, header, quoting=csv.QUOTE_MINIMAL):
    def write(pairs):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerows([header, *pairs])
        return text.getvalue()

    return write


def markup(outer, unit):
    return lambda pairs: outer.format("".join(unit.format(*map(escape, p)) + "\n" for p in pairs))


def records(pairs):
    return [{"id": n, "translation": {"de": de, "en": en}} for n, (en, de) in enumerate(pairs)]


SIDES = "<source>{}</source><target>{}</target>"
WRITERS = {
    "bare.tsv": lambda pairs: "".join(f"{en}\t{de}\n" for en, de in pairs),
    "quoted.tsv": table("\t", ["en", "de"], csv.QUOTE_ALL),
    "comma.csv": table(",", ["source", "target"]),
    "semicolon.csv": table(";", ["English", "German"]),
    "bar.csv": table("|", ["eng_Latn", "deu_Latn"]),
    "array.json": lambda pairs: json.dumps(records(pairs), indent=1),
    "lines.jsonl": lambda pairs: "\n".join(
        json.dumps(r, ensure_ascii=False) for r in records(pairs)
    ),
    "memory.tmx": markup(
        "<tmx><body>\n{}</body></tmx>",
        '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="de"><seg>{}</seg></tuv></tu>',
    ),
    "one.xlf": markup(
        '<xliff><file source-language="en" target-language="de">\n{}</file></xliff>',
        f"<trans-unit>{SIDES}</trans-unit>",
    ),
    "two.xliff": markup(
        '<xliff srcLang="en" trgLang="de"><file>\n{}</file></xliff>',
        f"<unit><segment>{SIDES}</segment></unit>",
    ),
    "wmt.xml": markup(
        "<dataset>\n{}</dataset>",
        '<doc><src lang="en"><seg>{}</seg></src><ref lang="de"><seg>{}</seg></ref></doc>',
    ),
}
WAYS = list(product(["\n", "\r\n", "\r"], ["utf-8", "utf-8-sig", "utf-16"], [bytes, gzip.compress]))


def save(path, text, way):
    line_end, encoding, pack = way
    path.write_bytes(pack(text.replace("\n", line_end).encode(encoding)))
    return path


def assert_reads_back(paths, pairs):
    corpus = Corpus(paths, Layout(("en", "de"), ("source", "target")))
    assert [pair[:2] for pair in read_pairs(corpus)] == pairs
    assert read_side(paths[0], "en", "source").lines == [en for en, _ in pairs]
    assert read_references(paths[-1], "de").streams == [[de for _, de in pairs]]


@pytest.mark.parametrize("name", WRITERS)
def test_one_file(tmp_path, name):
    rng = random.Random(name)
    for way in WAYS:
        pairs = random_pairs(rng)
        assert_reads_back([save(tmp_path / name, WRITERS[name](pairs), way)], pairs)


@pytest.mark.parametrize("form", ["{}\n", "<doc><seg>{}</seg></doc>\n"])
def test_a_file_for_each_side(tmp_path, form):
    rng, convert = random.Random(form), escape if "seg" in form else str
    for way in WAYS:
        pairs = random_pairs(rng)
        texts = ["".join(form.format(convert(pair[side])) for pair in pairs) for side in (0, 1)]
        paths = [save(tmp_path / "a.en", texts[0], way)]
        assert_reads_back([*paths, save(tmp_path / "a.de", texts[1], rng.choice(WAYS))], pairs)


@pytest.mark.parametrize(
    "record",
    [
        lambda en, de: {"translation": {"de": de, "en": en}, "sound": b"\xff"},
        lambda en, de: {"sentence_deu_Latn": de, "sentence_eng_Latn": en},
        lambda en, de: {"lp": "de-en", "source": de, "target": en},
        lambda en, de: {"translation": {"language": ["de", "en"], "translation": [de, en]}},
    ],
    ids=["struct", "flores", "turned", "lists"],
)
def test_parquet_in_hugging_faces_layouts(tmp_path, record):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pairs, path = random_pairs(random.Random(0)), tmp_path / "a.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([record(*p) for p in pairs]), path, 2)
    assert_reads_back([path], pairs)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"Cannot read .* as Parquet"):
        read_side(path, "en", "source")


def test_parquet_without_pyarrow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"mtgraph\[parquet\]"):
        read_side(tmp_path / "a.parquet", "en", "source")


def test_a_damaged_file_is_read_or_refused_but_raises_nothing_else(tmp_path):
    rng, refused = random.Random(0), 0
    for name in list(WRITERS) * 10:
        content = bytearray(WRITERS[name](random_pairs(rng)).encode())
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 9, 999])] = rng.choices(b'\t\n\r",<>&[{\xff\0', k=2)
        (tmp_path / name).write_bytes(content)
        try:
            read_references(tmp_path / name, "de")
        except UserError as error:
            assert name in str(error)
            refused += 1
    assert refused > 25
