"""Which pairs are trained on, which are held out, and where blank lines mark documents."""

import logging
import unicodedata

import pytest

from mtgraph.cli.hydra.compose import compose
from mtgraph.data.summary import LEFT_OUT
from mtgraph.errors import UserError

BLANK = ("", "")


def numbered(numbers):
    return [(f"the shop {n} closes", f"der Laden {n} schließt") for n in numbers]


def files(stem, pairs, langs=("en", "de")):
    sides = enumerate(langs)
    return {f"{stem}.{lang}": "".join(f"{pair[i]}\n" for pair in pairs) for i, lang in sides}


def documents(count, size):
    return [p for n in range(count) for p in [*numbered(range(n * size, (n + 1) * size)), BLANK]]


def text(data, split):
    source, target = data.subwords.source, data.subwords.target
    return list(zip(source.decode(split.source), target.decode(split.target), strict=True))


def left_out(data):
    return data.summary["splits"]["train"][LEFT_OUT]


def test_a_repeated_corpus_does_not_train_on_its_own_dev_set(folder):
    data = folder.write(files("a", numbered(range(100)))).prepare(train=["a", "a"])
    dev = text(data, data.dev)
    assert text(data, data.train) == [pair for pair in numbered(range(100)) if pair not in dev] * 2
    assert left_out(data) == 2 * len(set(dev)) - len(dev) > 0
    assert f"{LEFT_OUT} {left_out(data)} -" in " ".join(data.table().split())


def test_every_form_of_a_dev_or_test_pair_is_left_out_and_counted(folder, caplog):
    caplog.set_level(logging.INFO)
    kept = [*numbered(range(30)), ("Good morning.", "Moin.")]
    copies = [("Good morning.", "Guten Morgen."), ("Good morning.", "Morgen!")]
    copies += [("Tür zu.", "Shut the door."), (" Shut the  door .", "Tür zu .")]
    copies += [("Shut the door.", unicodedata.normalize("NFD", "Tür zu."))]
    folder.write(files("train", copies + kept) | files("dev", [("Shut the door.", "Tür zu.")]))
    folder.write({"test.csv": "source,ref1,ref2\nGood morning.,Guten Morgen.,Morgen!\n"})
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        data = folder.prepare()
        assert (text(data, data.train), len(data.dev), len(data.test)) == (kept, 1, 1)
        assert "5 training pairs are also in dev or test, and are left out" in caplog.text
        assert "Cleaning" not in caplog.text
    assert len(folder.prepare(exclude_held_out=False).train) == 36
    assert "5 training pairs are also in dev or test. dataset.exclude_held_out" in caplog.text


@pytest.mark.parametrize("dev", [[], {"file": "held", "pairs": ["en-de"]}])
def test_what_one_direction_holds_out_is_trained_on_in_no_other(folder, dev):
    folder.write(files("a", numbered(range(60))) | files("b", numbered(range(90, 20, -1))))
    folder.write(files("held", numbered(range(18, 24))))
    train = [{"file": "a", "pairs": ["en-de"]}, {"file": "b", "pairs": ["de-en"]}]
    data = folder.prepare(pairs=["en-de", "de-en"], train=train, dev=dev)
    held = {frozenset(pair) for pair in text(data, data.dev)}
    trained = {frozenset(pair) for pair in text(data, data.train)}
    assert trained == set(map(frozenset, numbered(range(91)))) - held
    assert all(map(left_out, data.by_direction.values()))


def test_the_vocabulary_is_not_learnt_from_held_out_pairs(folder):
    rare = [("Xyzzyq", "Xyzzyq")]
    folder.write(files("train", numbered(range(20)) + rare * 50) | files("dev", rare))
    lengths = [folder.prepare(exclude_held_out=on).dev.source.lengths[0] for on in (True, False)]
    assert lengths[0] > 5 > lengths[1]


def test_a_document_goes_on_without_a_pair_that_is_left_out(folder, caplog):
    folder.write(files("train", documents(4, 3)) | files("dev", numbered([1, 3, 6, 7, 8])))
    data = folder.prepare(context=64)
    assert text(data, data.train) == numbered([0, 2, 4, 5, 9, 10, 11])
    assert data.train.document_starts.tolist() == [0, 2, 4]
    assert "The dev set marks no documents" in caplog.text


def test_training_on_nothing_but_the_dev_set_is_refused(folder):
    folder.write(files("train", numbered(range(20))))
    given = folder.prepare().subwords
    for subwords in (None, given):
        with pytest.raises(UserError, match=r"set dataset\.exclude_held_out=false"):
            folder.prepare(subwords, dev="train")


@pytest.mark.parametrize("key", ["exclude_held_out", "blank_line_documents"])
def test_a_rule_changes_the_fingerprint_only_where_it_changes_the_data(folder, key):
    folder.write(files("clean", numbered(range(40))) | files("dev", numbered([50])))
    folder.write(files("affected", documents(12, 5)))
    for train, count in ("clean", 1), ("affected", 2):
        found = [folder.prepare(train=train, **{key: on}) for on in (True, False)]
        assert len({data.fingerprint for data in found}) == count


@pytest.mark.parametrize(
    "name",
    [
        "vaswani_base",
        "vaswani_big",
        "bpt_wmt14",
        "bpt_iwslt15",
        "bpt_multi30k",
        "wu_tiny",
        "iwslt14",
    ],
)
def test_a_papers_recipe_trains_on_all_of_its_data(folder, name):
    keeps = compose([f"experiment={name}"]).dataset.exclude_held_out
    folder.write(files("train", numbered(range(20))) | files("dev", numbered([3])))
    assert len(folder.prepare(exclude_held_out=keeps).train) == 20


@pytest.mark.parametrize("suffix", ["text", "crlf", "tsv", "csv"])
def test_blank_lines_on_both_sides_mark_documents(folder, suffix):
    rows = [BLANK, *documents(2, 4), (" ", "\t"), *documents(20, 4)[10:]]
    if suffix in ("tsv", "csv"):
        mark = "\t" if suffix == "tsv" else ","
        lines = [mark.join(row).strip() for row in [("en", "de"), *rows]]
        folder.write({f"train.{suffix}": "\n".join(lines)})
    else:
        end = "\r\n" if suffix == "crlf" else "\n"
        folder.write({name: t.replace("\n", end) for name, t in files("train", rows).items()})
    data = folder.write(files("test", documents(2, 1)[:2] + numbered([98, 99]))).prepare(context=64)
    explicit = folder.prepare(documents="blank")
    assert data.dev.document_starts.tolist() == [0, 4]
    assert data.test.document_starts.tolist() == [0, 1]
    assert text(data, data.train) == text(explicit, explicit.train)
    assert data.train.document_starts.tolist() == explicit.train.document_starts.tolist()
    assert not folder.prepare(blank_line_documents=False).train.has_documents


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (numbered(range(20)), {}),
        ([BLANK, *numbered(range(20)), BLANK, BLANK], {}),
        ([*numbered(range(9)), ("", "nur hier"), *numbered(range(9, 20))], {}),
        (documents(5, 4), {"documents": "none"}),
    ],
    ids=["no blank line", "only at the ends", "on one side", "ignored"],
)
def test_context_without_documents_is_refused(folder, caplog, rows, settings):
    folder.write(files("train", rows))
    with pytest.raises(UserError, match=r"marks no documents.*dataset\.context=0"):
        folder.prepare(context=64, **settings)
    assert len(folder.prepare(context=64, blank_line_documents=False, **settings).train) >= 18
    assert "dataset.context=64 has no effect" in caplog.text


def test_blank_lines_do_not_cut_documents_that_are_marked_otherwise(folder):
    folder.write(
        files("marked", [("<d>", "<d>"), *documents(2, 3)]) | files("ids", documents(2, 3))
    )
    folder.write({"ids.ids": "talk\n" * 8} | files("dev", numbered([9])))
    assert folder.prepare(train=["marked", "ids"]).train.document_starts.tolist() == [0, 6]


@pytest.mark.parametrize("line", [2, 250])
def test_a_stray_blank_line_does_not_decide_the_size_of_the_dev_set(folder, line):
    rows = numbered(range(500))
    data = folder.write(files("train", [*rows[:line], BLANK, *rows[line:]])).prepare()
    assert (len(data.train), len(data.dev)) == (450, 50)
