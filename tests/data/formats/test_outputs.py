"""Files of a system's translations."""

import pytest

from mtgraph.data.formats.readers import read_outputs, read_references, warn_if_tokenised
from mtgraph.errors import UserError

OURS = ["Es regnet, leider.", "Wir bleiben hier."]


def each(row):
    return "".join(row.format(line) + "\n" for line in OURS)


def segments(tag, attributes, lines):
    inner = "".join(f'<seg id="{n}">{line}</seg>' for n, line in enumerate(lines, 1))
    return f"<{tag} {attributes}>{inner}</{tag}>"


def wmt(*hypotheses):
    sides = segments("src", 'lang="en"', "ab") + segments("ref", 'lang="de"', "AB")
    return f'<dataset><doc id="x">{sides}{"".join(hypotheses)}</doc></dataset>'


FORMS = {
    "language.xml": wmt(segments("hyp", 'system="S" language="de"', OURS)),
    "lang.xml": wmt(segments("hyp", 'lang="fr"', "xy"), segments("hyp", 'lang="de"', OURS)),
    "wrapped.sgm": f'<tstset trglang="de">{segments("doc", "docid=x sysid=S", OURS)}</tstset>',
    "comet.tsv": "src\tref\tmt\n" + each("a\tA\t{}"),
    "trainer.csv": "source,target,prediction\n" + each('a,A,"{}"'),
    "languages.csv": "en,de,System output\n" + each('a,A,"{}"'),
    "beside.jsonl": each('{{"source": "a", "reference": "A", "translation": "{}"}}'),
    "named.de-en.csv": "source,target\n" + each('a,"{}"'),
    "column.csv": "hypothesis\n" + each('"{}"'),
    "pandas.csv": ",translation\n" + each('0,"{}"'),
    "bare.tsv": each("{}"),
    "draft.xlf": '<xliff><file source-language="en" target-language="de">'
    + each('<trans-unit><source>a</source><target state="new">{}</target></trans-unit>')
    + "</file></xliff>",
}


def read(folder, name, content):
    found = read_outputs(folder.write({name: content}).path / name, "de", "en")
    return {system: text.lines for system, text in found.items()}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_systems_lines(folder, name):
    assert list(read(folder, name, FORMS[name]).values()) == [OURS]


def test_several_systems_are_told_apart(folder):
    expected = {"hyp1": OURS, "hyp2": ["x", "y"]}
    assert read(folder, "a.tsv", f"hyp1\thyp2\n{OURS[0]}\tx\n{OURS[1]}\ty\n") == expected
    hypotheses = (segments("hyp", f"system={name}", lines) for name, lines in expected.items())
    assert read(folder, "a.xml", wmt(*hypotheses)) == expected
    sets = (segments("doc", f"docid=x sysid={name}", lines) for name, lines in expected.items())
    assert read(folder, "a.sgm", f"<tstset>{''.join(sets)}</tstset>") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", wmt()),
        ("a.sgm", f"<refset>{segments('doc', 'docid=x', OURS)}</refset>"),
        ("a.csv", "source,reference\na,A\n"),
        ("a.csv", "en,de_ref\na,A\n"),
        ("a.csv", "lp,source,target\nde-en,A,a\n"),
        ("a.tsv", each("It rains.\tEs gießt.\t{}") + "Go on.\tNur zu.\tGeh an.\n"),
    ],
)
def test_a_reference_is_never_taken_for_an_output(folder, name, content):
    with pytest.raises(UserError, match=name) as refusal:
        read(folder, name, content)
    assert "dataset." not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("Es regnet , leider .", "looks tokenised"),
        ("下雨 了 。", "looks tokenised"),
        ("Es reg@@ net.", "holds subword marks"),
        ("▁Es ▁reg net .", "holds subword marks"),
        ("Es reg ##net.", "holds subword marks"),
    ],
)
def test_tokenised_references_are_pointed_out(folder, caplog, line, fault):
    read_references(folder.write({"a.de": f"Ja.\n{line}\n"}).path / "a.de", "de")
    assert f"a.de {fault}: 1 of 2 sentences, first number 2" in caplog.text


def test_ordinary_punctuation_is_not(caplog):
    warn_if_tokenised("a", ["Quoi ? Non !", "Well ...", "So . . . yes.", "A .txt file, a@b.org"])
    assert not caplog.text


def test_a_document_that_a_system_left_out_is_pointed_out(folder, caplog):
    both = wmt(segments("hyp", "system=S", OURS), segments("hyp", "system=T", "xy"))
    found = read(folder, "a.xml", both + wmt(segments("hyp", "system=S", OURS)))
    assert found == {"S": OURS * 2, "T": ["x", "y", "", ""]}
    assert caplog.text.count("T has not translated every document") == 1
