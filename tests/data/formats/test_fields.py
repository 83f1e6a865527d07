"""Direction, references and odd rows in tables and records."""

import json

import pytest

from mtgraph.data.formats.readers import read_references, read_side
from mtgraph.errors import UserError

PAIRS = [("Good day.", "Guten Tag."), ("Thank you.", "Danke sehr."), ("See you.", "Bis bald.")]
(E1, D1), (E2, D2), (E3, D3) = PAIRS


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def each(template, pairs=PAIRS):
    return "".join(template.format(*pair) for pair in pairs)


DIRECTED = {
    "mixed.csv": "source_language,target_language,source,reference\n"
    f"en,de,{E1},{D1}\nde,en,{D2},{E2}\nEnglish,German,{E3},{D3}\n",
    "flores.tsv": "src\ttgt\tsrc_lang\ttgt_lang\n" + each("{1}\t{0}\tdeu_Latn\teng_Latn\n"),
    "camel.csv": "sourceLang,sourceString,targetString\n" + each("deu,{1},{0}\n"),
    "coded.tsv": f"deu\teng\t{D1}\t{E1}\ndeu\teng\t{D2}\t{E2}\neng\tdeu\t{E3}\t{D3}\n",
    "pair.jsonl": jsonl(*({"lp": "de_DE-en_US", "source": de, "target": en} for en, de in PAIRS)),
    "fields.de-en.csv": "lp,source,target\n" + each("en-de_DE,{0},{1}\n"),
    "name.de-en.jsonl": jsonl(*({"source": de, "target": en} for en, de in PAIRS)),
    "name.deu_Latn-eng_Latn.csv": "source,target\n" + each("{1},{0}\n"),
    "name_deen.tsv": each("{1}\t{0}\n"),
    "name.de_DE-en_US.tsv": each("{1}\t{0}\n"),
    "titles.de-en.csv": "src_lang,en,de\n" + each("de,{0},{1}\n"),
    "unrelated.csv": "direction,source,target\n" + each("ltr,{0},{1}\n"),
    "urls.tsv": each("https://a.org/en\thttps://a.org/de\t{0}\t{1}\n"),
    "domains.tsv": each("shop.example.com\texample.org\t0.7\t{0}\t{1}\n"),
    "mac.csv": "en,de\r" + each("{0},{1}\r"),
}


@pytest.mark.parametrize("name", DIRECTED)
def test_sides_follow_the_rows_language_fields_and_then_the_files_name(folder, name):
    path = folder.write({name: DIRECTED[name]}).path / name
    assert folder.pairs(train=name) == PAIRS
    backwards = folder.pairs(train=name, source_lang="de", target_lang="en")
    if name not in ("unrelated.csv", "urls.tsv", "domains.tsv"):  # these name no direction
        assert backwards == [(de, en) for en, de in PAIRS]
    assert read_side(path, "en", "source").lines == [E1, E2, E3]
    assert read_references(path, "de").streams == [[D1, D2, D3]]


def test_named_columns_overrule_the_files_name_but_not_a_rows_fields(folder):
    folder.write(DIRECTED | {"a.de-en.csv": "source,target\n" + each("{0},{1}\n")})
    assert folder.pairs(train="a.de-en.csv", columns=["source", "target"]) == PAIRS
    assert folder.pairs(train="mixed.csv", columns=["source", "reference"]) == PAIRS


@pytest.mark.parametrize("header", ["", "source\ttarget\n"])
@pytest.mark.parametrize(
    ("name", "doubt"),
    [("de-en/a.tsv", "folder is named de-en"), ("a.en-fr.tsv", "name says en-fr")],
)
def test_a_name_that_disagrees_but_cannot_decide_gets_a_warning(
    folder, caplog, header, name, doubt
):
    assert folder.write({name: header + each("{0}\t{1}\n")}).pairs(train=name) == PAIRS
    assert f"read with en as the source, though its {doubt}" in caplog.text


def test_the_summary_counts_turned_rows_and_other_languages(folder):
    rows = DIRECTED["mixed.csv"]
    data = folder.write({"train.csv": rows + "en,fr,Yes.,Oui.\n", "dev.csv": rows}).prepare(
        exclude_held_out=False
    )
    train, dev = data.summary["splits"].values()
    assert (data.turned, train["dropped: other language"], train["pairs"]) == (1, 1, 3)
    assert (train["pairs read"], dev["turned"]) == (4, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lp,source,target\nde-en,a,b\n,c,d\n", "line 3: the row names no languages"),
        ("lp,source,target\nen-de,a,b\nen-fr,c,d\n", "line 3: the row is marked en-fr"),
        ("deu,eng,a\ndeu,eng,b\neng,deu,c,d\neng,deu,e,f\n", "cannot tell which columns|4 column"),
        ("source,target,reference\na,b,c\n", "cannot tell which"),
        ("en,de-AT,de-CH\na,b,c\n", "cannot tell which"),
        ("en,de\n" + "a,b\n" * 20 + "a,b,c\n", "line 22: 3 column"),
    ],
)
def test_doubt_in_a_test_set_stops_with_its_cause(folder, content, message):
    with pytest.raises(UserError, match=message):
        folder.write({"a.csv": content}).pairs("test", train="a.csv", test="a.csv")


@pytest.mark.parametrize("at", [0, 7])
def test_an_odd_training_row_is_dropped_and_its_ids_stay_in_step(folder, caplog, at):
    rows = [f"cat {n}\tKatze {n}\n" for n in range(12)]
    rows[at] = "a stray\ttab\tin here\n"
    folder.write({"train.tsv": "".join(rows), "train.ids": "x\n" * 9 + "y\n" * 3})
    assert folder.pairs() == [(f"cat {n}", f"Katze {n}") for n in range(12) if n != at]
    assert folder.starts() == [0, 8]
    assert f"line {at + 1}: 3 column(s)" in caplog.text
    assert folder.prepare().summary["splits"]["train"]["dropped: odd row"] == 1
    with pytest.raises(UserError, match="3 of 14 rows are odd, and only 10% may be"):
        folder.write({"a.tsv": "".join(rows) + "one cell\n" * 2}).pairs(train="a.tsv")


@pytest.mark.parametrize(
    ("name", "content", "names"),
    [
        ("a.csv", "source,ref1,ref2\na,b,c\nd,e,\n", ["ref1", "ref2"]),
        ("a.csv", "src,reference,ref2\na,b,c\nd,e,\n", ["reference", "ref2"]),
        ("a.tsv", "src\trefA\trefB\na\tb\tc\nd\te\t\n", ["refA", "refB"]),
        ("a.tsv", "en\tde_1\tde_2\na\tb\tc\nd\te\t\n", ["de_1", "de_2"]),
        ("a.jsonl", jsonl({"en": "a", "refs": ["b", "c"]}, {"en": "d", "refs": ["e"]}), ["1", "2"]),
    ],
)
def test_every_reference_column_is_read(folder, name, content, names):
    found = read_references(folder.write({name: content}).path / name, "de")
    assert (found.streams, found.names) == ([["b", "e"], ["c", ""]], names)
    test = folder.prepare(train=name, dev=name, test=name, exclude_held_out=False).test
    assert (test.reference_texts(), test.parts[0].references) == (found.streams, names)


def test_one_reference_column_can_be_chosen(folder):
    path = folder.write({"a.csv": "src,refA,refB\na,b,c\n"}).path / "a.csv"
    assert read_references(path, "de", "B").streams == [["c"]]
    with pytest.raises(UserError, match=r"no reference C\. Choose from refA, refB"):
        read_references(path, "de", "C")
