import pytest

from mtgraph.data.formats.glossaries import read_glossary
from mtgraph.errors import UserError

TERMS = [("valve", ["Ventil"]), ("ball bearing", ["Kugellager"])]
TBX = """<?xml version="1.0"?><martif type="TBX"><text><body><termEntry>
<langSet xml:lang="de"><tig><term>Ventil</term></tig><tig><term>Hahn</term>
<termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote></tig></langSet>
<langSet xml:lang="en-GB"><tig><term>valve</term></tig></langSet></termEntry><termEntry>
<langSet xml:lang="en"><tig><term>ball bearing</term></tig></langSet>
<langSet xml:lang="de"><ntig><termGrp><term>Kugellager</term></termGrp></ntig></langSet>
</termEntry></body></text></martif>"""


def each(row):
    return "".join(row.format(term, found) + "\n" for term, (found,) in TERMS)


FORMS = {
    "deepl.csv": '"valve","soupape","EN","FR"\n' + each('"{}","{}","EN","DE"'),
    "deepl.tsv": each("{}\t{}\ten\tde") + "Klappe\tvalve\tde\ten\n",
    "deepl-mixed.csv": "valve,Ventil\nball bearing,Kugellager,EN-GB,DE\npump,pompe,EN,FR\n",
    "deepl-opposite.csv": each("{1},{0},DE,EN"),
    "deepl-header.csv": "Source,Target,SL,TL\npump,pompe,EN,FR\n" + each("{},{},EN,DE"),
    "deepl-names.csv": "pump,pompe,English,French\n" + each("{},{},English,German"),
    "deepl-typo.csv": each("{},{},EN,DE") + "pump,pompe,E.N,FR\n",
    "codes-first.csv": "EN,FR,pump,pompe\n" + each("EN,DE,{},{}"),
    "fields.csv": "source,target,tgt_lang,src_lang\npump,pompe,fr,en\n" + each("{},{},de,en"),
    "omegat.txt": "# -*- coding: utf-8 -*-\nvalve\tVentil\n# parts\n"
    'ball bearing\tKugellager\tnot 5" ones\tsee p. 3\n',
    "omegat.tab": each("{}\t{}\tnoun").encode("utf-16"),
    "commas.txt": each("{}, {}"),
    "notes.csv": "Term,Translation,Notes\nvalve,Ventil,pipes\nball bearing,Kugellager\n",
    "cited.csv": "Source;Term;Definition;Preferred translation;Reference\n" + each("ISO;{};a;{};b"),
    "sides.csv": "Target term,Source term\n" + each("{1},{0}"),
    "crowdin.csv": "Term [de],Description [de],Term [en],Description [en]\n" + each("{1},a,{0},b"),
    "regions.csv": "Deutsch (Schweiz),Englisch (Vereinigtes Königreich)\n" + each("{1},{0}"),
    "grouped.csv": "Source,Target\nGerman,English\n" + each("{1},{0}"),
    "title.tsv": "Pump parts\t\n\t\n" + each("{}\t{}"),
    "metadata.csv": "Client,Acme\nSource,English\nTarget,German\nde,en\n" + each("{1},{0}"),
    "numbered.csv": each("7,{},{},noun"),
    "spacers.csv": each(",{},,{},"),
    "base.tbx": TBX,
}


def read(folder, name, content):
    path = folder.write({name: content}).path / name
    return [entry[1:] for entry in read_glossary(path, "en", "de")]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_terms_and_no_warning(folder, caplog, name):
    assert read(folder, name, FORMS[name]) == TERMS
    assert not [r for r in caplog.records if r.levelname == "WARNING"]


def test_one_row_of_deepl_is_no_header(folder):
    assert read(folder, "a.csv", "valve,Ventil,EN,DE\n") == TERMS[:1]


@pytest.mark.parametrize(
    "row", ["input\tEingabe", "term\tFrist", "English\tEnglisch", "original\tOriginal", "#1\tNr. 1"]
)
def test_a_first_row_is_a_term_unless_both_cells_name_columns(folder, row):
    term, translation = row.split("\t")
    assert read(folder, "a.tsv", f"{row}\n" + each("{}\t{}")) == [(term, [translation]), *TERMS]


def test_untranslated_rows_are_left_out_and_counted(folder, caplog):
    assert read(folder, "a.csv", "en,de\npump,\n" + each("{},{}") + "seal\n,Rohr\n") == TERMS
    assert "leaving out 3 row(s)" in caplog.text and "first at line 2" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Term,Definition\nvalve,a tap\n", "cannot tell which of Term, Definition holds de"),
        ("valve\npump\n", "one column only"),
        ("valve,soupape,EN,FR\n", "no row in en and de"),
        ("en,de\nvalve,\n", "has no terms"),
    ],
)
def test_a_refusal_names_no_key_of_training(folder, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(folder, "a.csv", content)
    assert "dataset." not in str(refusal.value)
