import gzip

import pytest
from annotated_text import chain_tree, linked, tree

from mtgraph.data.annotations import TREES, kinds_of
from mtgraph.data.formats.readers import annotation_kinds, read_side
from mtgraph.errors import UserError

DOGS = tree("Dogs/2/nsubj bark~/0/root ./2/punct", "Dogs bark.", ["newdoc id = a", "sent_id = 1"])
CATS = tree("Cats/2/nsubj sleep/0/root", comments=["sent_id = 2"])
DOG_ARCS = [("bark", "Dogs", "nsubj"), ("bark", "bark", "root"), ("bark", ".", "punct")]
CAT_ARCS = [("sleep", "Cats", "nsubj"), ("sleep", "sleep", "root")]
GERMAN = "Hunde bellen.\nKatzen schlafen\n"


def source_of(folder, content, name="a.conllu"):
    return read_side(folder.write({name: content}).path / name, "en", "source")


@pytest.mark.parametrize(
    "save",
    [
        str,
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n\n", "\n \n\n"),
        lambda text: text.replace("\t", "   "),
        lambda text: text.replace("# text = Dogs bark.\n", ""),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
@pytest.mark.parametrize("name", ["a.conllu", "parsed.txt"])
def test_conllu_gives_text_and_arcs_however_it_was_saved(folder, save, name):
    lines = source_of(folder, save(DOGS + CATS), name).lines
    assert lines == ["Dogs bark.", "Cats sleep"]
    assert list(map(linked, lines)) == [DOG_ARCS, CAT_ARCS]


def test_multiword_tokens_are_divided_where_their_words_spell_them(folder):
    words = (
        "don't/1-2/_ do/3/aux n't/3/neg go/0/root went/3.1/_ zum~/4-5/_ zu/5/case dem/3/obl !/3/p"
    )
    (line,) = source_of(folder, tree(words)).lines
    assert line == "don't go zum!"
    assert linked(line) == [
        *[("go", "do", "aux"), ("go", "n't", "neg"), ("go", "go", "root")],
        *[("zum", "zum", "case"), ("go", "zum", "obl"), ("go", "!", "p")],
    ]


def test_newdoc_starts_a_document_also_without_an_id_or_a_sentence(folder):
    text = source_of(folder, DOGS + CATS + "# newdoc\n\n" + CATS + DOGS)
    assert (len(text.lines), text.document_starts) == (4, [0, 2, 3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            DOGS.replace("Dogs bark.", "Dogs bite."),
            "line 1: the words do not spell.*'bark.'.*'bite.'",
        ),
        (DOGS.replace("\t2\tnsubj", "\t4\tnsubj"), "line 4: the head must be 0 or .* up to 3"),
        (DOGS.replace("\t2\tpunct", "\tx\tpunct"), "line 6: not CoNLL-U"),
        (DOGS.replace("\tpunct\t_\t_", ""), "line 6: expected a word's number and nine more"),
        (DOGS[:-1] + CATS, "line 8: expected word 4.*blank line"),
        (tree("ab/1-3/_ a/0/root b/1/dep"), "line 1: expected word 1"),
    ],
)
def test_a_broken_tree_is_refused_by_its_line(folder, content, message):
    with pytest.raises(UserError, match=f"a.conllu, {message}"):
        source_of(folder, content)


@pytest.mark.parametrize(
    "files",
    [
        {"train.en.conllu": DOGS + CATS, "train.de": GERMAN},
        {
            "en_x-ud-train.conllu": DOGS + CATS,
            "de_x-ud-train.conllu": "".join(map(chain_tree, GERMAN.splitlines())),
            "fr_x-ud-train.conllu": CATS,
        },
        {
            "train.en": "Dogs bark.\nCats sleep\n",
            "train.en.conllu": DOGS + CATS,
            "train.de": GERMAN,
        },
        {
            "train.tsv": "Dogs bark.\tHunde bellen.\nCats sleep\tKatzen schlafen\n",
            "train.en.conllu.gz": gzip.compress((DOGS + CATS).encode()),
            "train.de.conllu": CATS,
        },
    ],
)
def test_trees_are_found_as_the_source_or_beside_it(folder, files):
    pairs = folder.write(files).pairs()
    assert pairs == [("Dogs bark.", "Hunde bellen."), ("Cats sleep", "Katzen schlafen")]
    assert [linked(source) for source, _ in pairs] == [DOG_ARCS, CAT_ARCS]


def test_trees_beside_text_follow_its_spaces_markers_and_lines(folder):
    files = {"a.en": "<d>\n Dogs  bark . Cats sleep\n\nCats sleep\n", "a.de": "<d>\nx\n\ny\n"}
    folder.write(files | {"trees": DOGS + CATS + CATS})
    pairs = folder.pairs(train={"file": "a", "annotations": "trees"})
    assert [linked(source) for source, _ in pairs] == [DOG_ARCS + CAT_ARCS, [], CAT_ARCS]
    assert pairs[0][0] == " Dogs  bark . Cats sleep"


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        (
            CATS + DOGS,
            r"conllu, line 1 does not match .*train.en, line 1\. .*'Cats sleep'.*'Dogs b",
        ),
        (DOGS, r"conllu ends, and .*train.en, line 2 has no tree"),
        (DOGS + CATS + CATS, "conllu, line 12: a tree after the end"),
    ],
)
def test_trees_of_another_text_are_refused_by_both_lines(folder, trees, message):
    files = {"train.en": "Dogs bark.\nCats sleep\n", "train.de": GERMAN, "train.en.conllu": trees}
    with pytest.raises(UserError, match=message):
        folder.write(files).pairs()
    assert len(folder.pairs(train={"file": "train", "annotations": []})) == 2


def test_accents_match_whether_composed_or_not(folder):
    files = {"train.en": "Zoe\u0308 caf\u00e9", "train.de": "x"}
    ((line, _),) = folder.write(
        files | {"train.en.conllu": chain_tree("Zo\u00eb cafe\u0301")}
    ).pairs()
    assert linked(line)[1] == ("Zoe\u0308", "caf\u00e9", "dep")


def test_two_treebanks_in_different_orders_are_refused(folder):
    folder.write({"train.en.conllu": DOGS + CATS, "train.de.conllu": CATS + DOGS})
    with pytest.raises(UserError, match=r"line 8 is sentence 2, but .* line 5, is 1"):
        folder.pairs(documents="none")


def test_a_taggers_conllu_gives_its_text_and_claims_no_trees(folder):
    tagged = tree("Birds/_/_ sing/_/_")
    lines = source_of(folder, DOGS + tagged).lines
    assert [(line, kinds_of(line)) for line in lines] == [
        ("Dogs bark.", {TREES}),
        ("Birds sing", set()),
    ]
    text = folder.write({"a.en": "Dogs bark.\nBirds sing\n", "b.conllu": DOGS}).path / "a.en"
    mixed, parsed = folder.path / "a.conllu", folder.path / "b.conllu"
    assert list(map(kinds_of, read_side(text, "en", "source", "de", [mixed]).lines)) == [
        {TREES},
        set(),
    ]
    assert annotation_kinds(mixed, []) == annotation_kinds(text, [mixed]) == set()
    assert annotation_kinds(parsed, []) == annotation_kinds(text, [parsed]) == {TREES}
