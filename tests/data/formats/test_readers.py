import csv
import gzip
import io
import json
from xml.sax.saxutils import escape

import pytest

from mtgraph.data.formats import lines
from mtgraph.data.formats.readers import Text, is_plain_text, read_side
from mtgraph.errors import UserError

PAIRS = [
    ('"Hi," he said; R&D.', "„Hallo“, sagte er; F&E."),
    ("NA", "null"),
    ("a\u2028b <s> 007", "c\x85d </s> 1,0"),
]


def table(header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *PAIRS] if header else PAIRS)
    return text.getvalue()


def each(template, convert=str):
    return "".join(template.format(*map(convert, pair)) for pair in PAIRS)


def tmx(body):
    return f'<?xml version="1.0"?>\n<tmx version="1.4"><header/><body>\n{body}</body></tmx>'


def sgml(*documents):
    def document(name, segments):
        body = "".join(f'<seg id="{i}"> {text} </seg>\n' for i, text in enumerate(segments, 1))
        return f'<DOC docid="{name}">\n<title>A & B</title>\n<p>\n{body}</p>\n</DOC>\n'

    return f"<srcset>\n{''.join(document(*entry) for entry in documents)}</srcset>\n"


UNIT = '<tu><tuv xml:lang="DE-de"><seg>{1}</seg></tuv><tuv lang="en"><seg>{0}</seg></tuv></tu>\n'
RECORDS = [{"id": 1, "de": de, "en": en} for en, de in PAIRS]
FORMS = {
    "bare.tsv": each("{}\t{}\n"),
    "tatoeba.txt": "\ufeff" + each("{}\t{}\tCC-BY 2.0\n") + "\n",
    "header.tsv": "id\tGerman\tEnglish sentence\n" + each("7\t{1}\t{0}\r\n"),
    "spreadsheet.tsv": table(["src", "tgt"], delimiter="\t").encode("utf-16"),
    "backwards.de-en.tsv": each("{1}\t{0}\n"),
    "bare.csv": table(),
    "excel.csv": "sep=,\n" + table(),
    "quoted.csv": table(["source_text", "target_text"], quoting=csv.QUOTE_ALL),
    "title.csv": "sep=;\nMy corpus;\n;\n" + table(["EN", "DE"], delimiter=";") + ";\n",
    "packed.csv.gz": gzip.compress(table(["en", "de"]).encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "lines.json": "\n\n".join(json.dumps({"translation": r}, ensure_ascii=False) for r in RECORDS),
    "roles.jsonl": "".join(json.dumps({"target": de, "source": en}) + "\r\n" for en, de in PAIRS),
    "memory.tmx": tmx(each(UNIT, escape)),
    "memory.xml": tmx(each(UNIT, escape)).encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_text(folder, name):
    path = folder.write({name: FORMS[name]}).path / name
    assert folder.pairs(train=name) == PAIRS
    if not name.endswith(".txt"):
        assert read_side(path, "de", "target") == Text([de for _, de in PAIRS], None)
        assert not is_plain_text(path)


@pytest.mark.parametrize("name", ["array.json", "lines.json", "memory.tmx"])
def test_records_may_straddle_blocks(folder, name, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 5)
    assert folder.write({name: FORMS[name]}).pairs(train=name) == PAIRS


def test_quotation_marks_in_a_corpus_tsv_are_text(folder):
    pairs = [('"Go."', '"Geh."'), ('"Then', "Dann\rnoch"), ('he left."', "ging er."), ("", "leer")]
    text = "".join(f"{en}\t{de}\n" for en, de in pairs)
    assert folder.write({"train.tsv": text}).pairs() == pairs


def test_a_lone_return_stays_in_csv_and_a_line_break_is_reported(folder, caplog):
    folder.write({"train.csv": 'en,de\na\rb,c\n"two\r\nlines",d\n'})
    assert folder.pairs() == [("a\rb", "c"), ("two lines", "d")]
    assert "1 sentence(s) became spaces, first at line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\nc\td\te\n", "line 2: 3 column"),
        ("a.tsv", "a\tb\nc d\n", "line 2: 1 column"),
        ("a.tsv", "1\ta b\tc d\tx y\n2\te f\tg h\tz z\n", "line 1: cannot tell which columns"),
        ("a.tsv", "en\tfr\na\tb\n", "line 1: cannot tell which of en, fr holds de"),
        ("a.csv", "doc_id,de\nx,b\n", "line 1: cannot tell which of doc_id, de holds en"),
        ("a.csv", "1,a b\n2,c d\n", "line 1: cannot tell which columns"),
        ("a.csv", 'en,de\na,b\n"c,d\ne,f\n', "line 3: not valid CSV"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "a"}\n', "line 2: cannot tell"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n\n{"en": "a", "de', "line 3: not valid JSON"),
        ("a.jsonl", '{"en": "a", "de": [7]}', "line 1: the field de is not text"),
        ("a.jsonl", r'{"en": "\ud83d", "de": "b"}', "line 1: .* surrogate"),
        ("a.json", '[{"en": "a", "de": "b"},\n', "line 2: not valid JSON"),
        ("a.tmx", tmx(UNIT.format("a & b", "c")), "line 3: not valid XML"),
        ("a.tmx", tmx(UNIT.format("a", "b").replace("DE-de", "fr")), "no text in de"),
        ("a.tmx", '<!DOCTYPE tmx [<!ENTITY a "aa">]><tmx>&a;</tmx>', "custom entities"),
        ("a.xml", '<!DOCTYPE doc [<!ENTITY a "aa">]><doc><seg>&a;</seg></doc>', "custom entities"),
        ("a.sgm", "<doc>\n<seg>a\n<seg>b</seg></doc>", "line 2: <seg> and </seg> do not match"),
        ("a.sgm", "<doc>\n<seg>a</seg>\n", "cut short"),
        ("a.sgm", sgml(("x", "ab")), "one side only"),
    ],
)
def test_a_broken_or_ambiguous_file_stops_with_its_name(folder, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        folder.write({name: content}).pairs(train=name)


def test_a_possible_title_without_a_header_is_kept_with_a_warning(folder, caplog):
    assert folder.write({"train.csv": "Title,\na,b\n"}).pairs() == [("Title", ""), ("a", "b")]
    assert "If it is a title" in caplog.text


def test_columns_are_chosen_by_number_or_name(folder):
    folder.write({"a.tsv": "x\tb\ta\nx\td\tc\ny\tf\te\n", "b.csv": "eins,zwei\nb,a\n"})
    expected = [("a", "b", True), ("c", "d", False), ("e", "f", True)]
    assert folder.rows(train="a.tsv", columns=[3, 2, 1]) == expected
    assert folder.pairs(train="b.csv", columns=["zwei", "eins"]) == [("a", "b")]


def test_tmx_drops_formatting_codes_and_keeps_incomplete_units(folder):
    body = UNIT.format("<bpt>&lt;b></bpt>a <hi>b</hi><ept>&lt;/b></ept>", "c")
    body += '<tu><tuv xml:lang="de"><note>no</note><seg>ä</seg></tuv></tu>'
    content = tmx(body).replace("?>", ' encoding="ISO-8859-1"?>').encode("latin-1")
    assert folder.write({"train.tmx": content}).pairs() == [("a b", "c"), ("", "ä")]


def test_sgml_keeps_bare_ampersands_and_empty_segments(folder):
    texts = ["R&D &copy=1 &amp;lt; &#228;", "", "<s> 1 < 2 <![CDATA[&amp;]]>"]
    folder.write({"a.sgm": sgml(("x", texts[:2]), ("y", texts[2:])) + "<!-- <seg>no</seg> -->"})
    expected = ["R&D &copy=1 &lt; ä", "", "<s> 1 < 2 &amp;"]
    assert read_side(folder.path / "a.sgm", "en") == Text(expected, [0, 2])


def test_newer_wmt_xml_gives_the_source_and_the_first_reference(folder):
    side = '<{0} lang="{1}"><p><seg id="1">{2}</seg></p></{0}>'.format
    sides = side("src", "en", "a") + side("hyp", "de", "x") + side("ref", "de", "b")
    folder.write({"train.xml": f'<dataset><doc id="1">{sides}{side("ref", "de", "y")}</doc>'})
    assert folder.pairs() == [("a", "b")]


DOCUMENTS = {
    "marker": ({"train.en": "<d>\na\nb\n<d>\nc\n", "train.de": "<d>\r\nA\nB\n<d> \nC"}, {}),
    "own marker": ({"train.tsv": "a\tA\nb\tB\n##\t##\nc\tC\n"}, {"document_marker": "##"}),
    "blank": ({"train.en": "a\nb\n\n\nc\n\n", "train.de": "A\nB\n\n\nC\n"}, {"documents": "blank"}),
    "blank rows": ({"train.tsv": "a\tA\nb\tB\n\nc\tC\n"}, {"documents": "blank"}),
    "ids": ({"train.en": "a\nb\nc\n", "train.de": "A\nB\nC\n", "train.ids": "x\nx\ny\n"}, {}),
    "starts": ({"train.tsv": "a\tA\nb\tB\nc\tC\n", "train.starts": "0\n2\n"}, {}),
    "starts from 1": ({"train.tsv": "a\tA\nb\tB\nc\tC\n", "train.starts": "1\n3\n"}, {}),
    "column": ({"train.csv": "doc_id,en,de\n1,a,A\n,b,B\n2,c,C\n"}, {}),
    "sgml": (
        {
            "train-src.en.sgm": sgml(("x", "ab"), ("y", "c")),
            "train-ref.de.sgm": sgml(("x", "AB"), ("y", "C")),
        },
        {},
    ),
    "tags": (
        {
            "train.tags.de-en.en": "<url>u</url>\n<title>t</title>\na \nb\n<url>v</url>\nc\n",
            "train.tags.de-en.de": '<doc id="1">\n<url>u</url>\nA\nB\n<reviewer a="b">r</reviewer>'
            "\n</doc>\n<doc>\n<talkid>2</talkid>\n C\n</doc>\n",
        },
        {},
    ),
}


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_every_way_of_marking_documents_gives_the_same_ones(folder, kind):
    files, settings = DOCUMENTS[kind]
    expected = [("a", "A", True), ("b", "B", False), ("c", "C", True)]
    assert folder.write(files).rows(**settings) == expected


def test_documents_can_be_ignored(folder):
    assert folder.write(DOCUMENTS["marker"][0]).starts(documents="none") == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "target", "extra", "message"),
    [
        ("a\nb\nc\n", "A\nB\n", {}, r"train.en has 3 lines.*train.de has 2: line 3"),
        ("a\n", "A\n\nC\n", {}, r"train.de has 3 lines.*train.en has 1: line 3"),
        ("<d>\na\n<d>\nb\n", "<d>\nA\nB\n<d>\n", {}, "line 3: <d> on one side only"),
        (sgml(("x", "ab"), ("y", "c")), sgml(("x", "A"), ("y", "BC")), {}, "line 6 is in doc"),
        (sgml(("x", "a"), ("y", "b")), sgml(("y", "B"), ("x", "A")), {}, r"document 1 \(y\)"),
        ("a\nb\n", "A\nB\n", {"train.ids": "x\n"}, "train.ids ends after line 1"),
        ("a\nb\n", "A\nB\n", {"train.ids": "x\nx\nx\n"}, "train.ids has 3 lines"),
        ("a\nb\n", "A\nB\n", {"train.starts": "0\n2\n"}, "train.starts starts a document after"),
    ],
)
def test_sides_that_are_out_of_step_are_refused(folder, source, target, extra, message):
    with pytest.raises(UserError, match=message):
        folder.write({"train.en": source, "train.de": target, **extra}).pairs()


def test_plain_text_is_read_line_for_line_also_in_an_archive(folder, pack):
    text = "a\tb\n\n<s>c\n<d>\n"
    folder.write({"a.en": text, "a.zip": pack({"x/a.en": text}, "zip")})
    assert is_plain_text(folder.path / "a.en")
    for name in ("a.en", "a.zip/x/a.en"):
        assert read_side(folder.path / name, "en") == Text(["a\tb", "", "<s>c", "<d>"], None)
