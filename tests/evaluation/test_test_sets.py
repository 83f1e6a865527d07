import pytest

from mtgraph.errors import UserError
from mtgraph.evaluation.documents import (
    ALWAYS,
    IF_PARTED,
    LINES,
    ONE,
    documents_in_context,
    mark_documents,
    translate_in_context,
)
from mtgraph.evaluation.test_sets import read_test_set
from mtgraph.translation.translator import Candidate

EN_DE = ("en", "de")


@pytest.fixture
def write(tmp_path):
    def written(name, text):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return written


@pytest.mark.parametrize(
    ("source", "reference", "expected"),
    [
        ("_ab__c", "_AB__C", [None, [0, 5], [0, 5], [0]]),
        ("_abc__", "_ABC__", [None, None, [0], [0]]),
        ("a_b_c", "AXB_C", [None, [0, 4], "line 2: a document ends here", [0]]),
    ],
)
def test_blank_lines_part_documents_where_every_file_has_them(write, source, reference, expected):
    files = [
        write(name, "".join(f"{c.strip('_')}\n" for c in text))
        for name, text in {"source": source, "reference": reference}.items()
    ]
    for rule, starts in zip((LINES, IF_PARTED, ALWAYS, ONE), expected, strict=True):
        test = read_test_set(files[0], files[1:], EN_DE)
        if isinstance(starts, str):
            with pytest.raises(UserError, match=starts):
                mark_documents(test, rule, files[0], [])
        else:
            mark_documents(test, rule, files[0], [])
            assert test.document_starts == starts


def test_references_from_files_and_columns_add_up(write):
    table = write("t.tsv", "source\treference1\treference2\na\tA1\tA2\nb\tB1\tB2\n")
    found = read_test_set(table, [table, write("third", "A3\nB3\n")], EN_DE)
    assert found.sources == ["a", "b"]
    assert found.references == [["A1", "B1"], ["A2", "B2"], ["A3", "B3"]]
    assert read_test_set(table, [table], EN_DE, "reference2").references == [["A2", "B2"]]
    with pytest.raises(UserError, match="third names no translators"):
        read_test_set(table, [table.with_name("third")], EN_DE, "B")
    with pytest.raises(UserError, match="short has 1"):
        read_test_set(table, [table, write("short", "A3\n")], EN_DE)


def test_marked_documents_come_from_either_side_and_must_agree(write):
    plain, marked = write("plain", "a\nb\nc\n"), write("marked", "<d>\na\nb\n<d>\nc\n")
    assert read_test_set(plain, [marked], EN_DE).document_starts == [0, 2]
    with pytest.raises(UserError, match="different documents"):
        read_test_set(plain, [marked, write("other", "<d>\na\n<d>\nb\nc\n")], EN_DE)


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ("own", ["a1", "a1a2", "a1a2a3", "b1", "b1b2"]),
        ("none", ["a1", "a2", "a3", "b1", "b2"]),
        ("other", ["b1a1", "b2a2", "b1a3", "a1b1", "a2b2"]),
    ],
)
def test_each_sentence_gets_the_context_asked_for(context, expected):
    class Echo:
        def translate(self, lines):
            return lines

        def candidates(self, documents, line_numbers):
            return [[[Candidate("".join(d[: n + 1]), 0)] for n in range(len(d))] for d in documents]

    assert translate_in_context(Echo(), ["a1", "a2", "a3", "b1", "b2"], [0, 3], context) == expected


@pytest.mark.parametrize("texts", [["aaaaa ", "b"], [" a ", "bbb  ", "cc ", "dddd"]])
def test_other_context_is_never_missing_and_never_of_the_own_document(texts):
    lines, starts = list("".join(texts)), [len("".join(texts[:n])) for n in range(len(texts))]
    documents = documents_in_context(lines, starts, "other")
    assert sorted(n for d in documents for n in d.lines[d.borrowed :]) == list(range(len(lines)))
    for indices, borrowed in documents:
        letters = [lines[index] for index in indices]
        assert letters == [" "] or (borrowed and len(set(letters) - {" "}) == len(letters) > 1)
    with pytest.raises(UserError, match="two or more documents"):
        documents_in_context(["a", "", ""], [0, 2], "other")
