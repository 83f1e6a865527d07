"""Layouts in which a title or a name could be taken for something else."""

import json

import pytest

from mtgraph.data.formats.readers import read_side
from mtgraph.errors import UserError
from mtgraph.evaluation.test_sets import read_test_set

PAIRS = [("A dog runs.", "Ein Hund rennt."), ("It rains today.", "Heute regnet es.")]


def table(header, before=("", ""), after=("", "")):
    rows = (
        f"{a}{source},{target}{z}"
        for a, (source, target), z in zip(before, PAIRS, after, strict=True)
    )
    return "\n".join([header, *rows]) + "\n"


def flores(side):
    rows = ({"id": n, "iso_639_3": "x", "text": pair[side]} for n, pair in enumerate(PAIRS))
    return "\n".join(map(json.dumps, rows))


PLAIN = table("source,target")


@pytest.mark.parametrize(
    ("target_lang", "files"),
    [
        ("id", {"train.csv": table("id,source,target", ("1,", "2,"))}),
        ("no", {"train.csv": table("No.,source,target", ("1,", "2,"))}),
        ("is", {"train.csv": table("is_bad_source,source,target", ("false,", "false,"))}),
        (
            "pt-BR",
            {
                "train.csv": table(
                    "source,target,target_language", after=[",Portuguese (Brazil)"] * 2
                )
            },
        ),
        ("pt", {"pt-br/train.csv": PLAIN}),
        ("de", {"train.csv": PLAIN, "train.parquet": "PAR1"}),
        (
            "ind_Latn",
            {
                "train/eng_Latn.jsonl": flores(0),
                "train/ind_Latn.jsonl": flores(1),
                "train/apc_Arab_nort3139.jsonl": flores(1),
                "metadata_train.tsv": "URL\tdomain\n",
            },
        ),
    ],
)
def test_the_sentences_are_found(folder, target_lang, files):
    assert folder.write(files).pairs(target_lang=target_lang) == PAIRS


def test_wmts_newer_names_are_test_sets(folder):
    assert folder.write({"train.csv": PLAIN, "wmttest2022.csv": PLAIN}).pairs("test") == PAIRS


@pytest.mark.parametrize("title", ["", "#", "Nr."])
def test_an_unknown_header_over_an_index_is_not_read_as_a_pair(folder, title):
    with pytest.raises(UserError, match=r"dataset\.columns"):
        folder.write({"train.csv": table(f"{title},Ausgangstext,Zieltext", ("1,", "2,"))}).pairs()


def test_a_row_of_a_third_language_is_not_turned_into_a_reference(tmp_path):
    path = tmp_path / "test.csv"
    path.write_text(table("source,target,target_language", after=(",de", ",fr")))
    with pytest.raises(UserError, match="line 3: the row is marked fr"):
        read_test_set(path, [path], ("en", "de"))


def test_empty_references_are_reported(tmp_path, messages):
    source, reference = tmp_path / "source", tmp_path / "reference"
    source.write_text("One.\nTwo.\n")
    reference.write_text("\nZwei.\n")
    read_test_set(source, [reference], ("en", "de"))
    assert "1 sentence(s) have an empty reference" in messages.text
    reference.write_text("\n\n")
    with pytest.raises(UserError, match="holds no translations"):
        read_test_set(source, [reference], ("en", "de"))


def test_text_deleted_under_tracked_changes_is_left_out(tmp_path):
    marks = '<mrk mtype="x-sdl-deleted">alt</mrk><mrk mtype="x-sdl-added">neu</mrk>'
    unit = f'<trans-unit id="1"><source>new</source><target>{marks}</target></trans-unit>'
    file = f'<file source-language="en" target-language="de"><body>{unit}</body></file>'
    (tmp_path / "a.sdlxliff").write_text(f'<xliff version="1.2">{file}</xliff>')
    assert read_side(tmp_path / "a.sdlxliff", "de", "target").lines == ["neu"]
