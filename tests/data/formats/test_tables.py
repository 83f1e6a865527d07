import pytest

from mtgraph.data.formats.readers import read_side
from mtgraph.errors import UserError

PAIRS = [("It snows.", "Es schneit."), ("We ski a lot.", "Wir fahren viel Ski.")]


def each(row):
    return "".join(row.format(*pair) + "\n" for pair in PAIRS)


FORMS = {
    "regions.csv": "German (Austria),English (United Kingdom)\n" + each("{1},{0}"),
    "french.csv": "Allemand;Anglais\n" + each("{1};{0}"),
    "tagged.tsv": "German (de-DE)\tEnglish (en-US)\n" + each("{1}\t{0}"),
    "semicolons.tsv": "de;en\n" + each("{1};{0}"),
    "bare.tsv": each("{};{}"),
    "metadata.csv": "Exported:,May\nLanguages:,English,German\nde,en\n" + each("{1},{0}"),
    "apart.csv": "Client,Acme\n,\nde,en\n" + each("{1},{0}"),
    "comments.tsv": "# Exported in May\n# By hand\n" + each("{}\t{}"),
    "title.csv": "Winter,\n,\n" + each("{},{}"),
    "spacers.tsv": each("\t{}\t\t{}\t"),
    "unused.csv": "en,,de,fr,\n" + each("{},,{},,"),
}


@pytest.mark.parametrize("name", FORMS)
def test_titles_regions_and_empty_columns_change_nothing(folder, name):
    path = folder.write({name: FORMS[name]}).path / name
    assert folder.pairs("test", train=name, test=name) == PAIRS
    assert read_side(path, "en", "source").lines == [en for en, _ in PAIRS]


def test_a_region_or_script_in_words_chooses_among_columns(folder):
    folder.write({"train.csv": "English,Chinese (Traditional),Chinese (Simplified)\ncar,車,车\n"})
    assert folder.pairs(target_lang="zh-CN") == [("car", "车")]
    assert folder.pairs(target_lang="zh-TW") == [("car", "車")]


@pytest.mark.parametrize("content", [each("{},"), each("{}"), "source\n" + each("{}")])
def test_a_table_that_is_not_yet_translated_gives_its_source(folder, content):
    path = folder.write({"a.csv": content}).path / "a.csv"
    assert read_side(path, "en", "source").lines == [en for en, _ in PAIRS]


def test_a_pair_of_language_names_below_other_pairs_is_no_header(folder):
    pairs = [*PAIRS, ("English", "German")]
    assert folder.write({"train.tsv": each("{}\t{}") + "English\tGerman\n"}).pairs() == pairs


def test_only_a_corpus_is_advised_to_set_keys(folder):
    path = folder.write({"train.csv": "fr,es\na,b\n"}).path / "train.csv"
    with pytest.raises(UserError, match=r"dataset\.columns"):
        folder.pairs()
    with pytest.raises(UserError, match=r"name the columns after them\.$"):
        read_side(path, "en", "source")
