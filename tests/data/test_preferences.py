import csv
import json

import pytest

from mtgraph.config.dataset import DatasetConfig
from mtgraph.data.formats.preferences import preference_of
from mtgraph.data.formats.readers import read_references, read_rows
from mtgraph.data.formats.rows import Layout
from mtgraph.data.preferences import stored_preferences
from mtgraph.data.prepare import prepare
from mtgraph.errors import UserError

SOURCE, GOOD, BAD, HUMAN = "A dog, barking.", "Ein Hund bellt.", "Eine Katze.", "Da bellt einer."
PLAIN = {"prompt": SOURCE, "chosen": GOOD, "rejected": BAD}
ALMA = {"en": SOURCE, "de": HUMAN, "gpt4_de": GOOD, "alma_de": BAD, "language_pair": "de-en"}
ALMA |= {"ref_de_kiwi": 0.8, "gpt4_de_kiwi": 0.7, "alma_de_kiwi": 0.6, "Delta": 0.0}
ALMA |= {"ref_de_xcomet": 0.7, "gpt4_de_xcomet": 0.9, "alma_de_xcomet": 0.6}


def turn(role, text):
    return [{"role": role, "content": text}]


USER = turn("system", "Translate.") + turn("user", SOURCE)
ANSWERS = {"chosen": turn("assistant", GOOD), "rejected": turn("assistant", BAD)}


def read(path):
    layout = Layout(("en", "de"), ("source", "target"), is_training=True)
    return [(*texts, *preference_of(texts[1])) for _, texts, _ in read_rows(path, layout)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (PLAIN, (GOOD, GOOD, BAD)),
        (PLAIN | {"chosen": " Ein Hund\nbellt.\n"}, (GOOD, GOOD, BAD)),
        (
            PLAIN | {"prompt": "Translate!", "source": SOURCE, "reference": HUMAN},
            (HUMAN, GOOD, BAD),
        ),
        ({"prompt": USER, **ANSWERS}, (GOOD, GOOD, BAD)),
        ({key: USER + answer for key, answer in ANSWERS.items()}, (GOOD, GOOD, BAD)),
        (
            {"source": SOURCE, "chosen": GOOD, "reject": BAD, "directions": "en-de"},
            (GOOD, GOOD, BAD),
        ),
        (
            {"source": GOOD, "chosen": SOURCE, "reject": "Cat", "directions": "de-en"},
            (GOOD, "", ""),
        ),
        ({"translation": ALMA}, (HUMAN, GOOD, BAD)),
        (
            {"translation": ALMA | {"Delta": -2.0, "required_directions": "en-de"}},
            (HUMAN, BAD, GOOD),
        ),
        ({"translation": ALMA | {"required_directions": "de-en"}}, (HUMAN, "", "")),
    ],
)
def test_each_layout_gives_source_reference_chosen_and_rejected(tmp_path, record, expected):
    (path := tmp_path / "train.jsonl").write_text(json.dumps(record))
    assert read(path) == [(SOURCE, *expected)]
    assert read_references(path, "de", other="en").streams == [[expected[0]]]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("title", ["", "Our preferences\n\n"])
def test_a_table_reads_like_json(tmp_path, name, delimiter, title):
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([map(str.title, PLAIN), PLAIN.values(), []])
    assert read(tmp_path / name) == [(SOURCE, GOOD, GOOD, BAD)]


def test_a_side_that_is_no_text_is_named(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f"\n{json.dumps(PLAIN | {'rejected': 3})}")
    with pytest.raises(UserError, match="line 2: rejected must be text"):
        read(path)


def test_preferences_stay_with_their_pairs_through_cleaning(tmp_path, monkeypatch):
    monkeypatch.setattr("mtgraph.data.encode._CHUNK", 2)
    records = [{"en": f"Dog {n}.", "de": f"Hund {n}."} for n in range(3)]
    records += [PLAIN | {"prompt": ""}, PLAIN | {"rejected": "x " * 999}, PLAIN]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "dev.tsv").write_text("en\tde\nCat.\tKatze.\n")
    data = prepare(DatasetConfig(path=str(tmp_path), vocab_size=300), tmp_path / "cache")
    stored, decode = stored_preferences(data.train), data.subwords.target.decode
    for side, text in (stored.source, GOOD), (stored.target, BAD):
        assert decode([side[n].tolist() for n in range(len(stored))]) == [""] * 4 + [text]
