"""The references in WMT's XML, and the files of translation tools."""

import io

import pytest
from sacrebleu.dataset.wmt_xml import WMTXMLDataset

from mtgraph.data.formats.lines import stream_lines
from mtgraph.data.formats.readers import Text, read_references, read_side
from mtgraph.errors import UserError


def version(tag, texts, translator=None):
    segments = "".join(f'<seg id="{i}">{text}</seg>' for i, text in enumerate(texts, 1) if text)
    attributes = f'lang="de" translator="{translator}"' if translator else 'lang="en"'
    return f"<{tag} {attributes}><p>{segments}</p></{tag}>\n"


def document(name, *versions, extra=""):
    return f'<doc id="{name}" origlang="en"{extra}>\n{"".join(versions)}</doc>\n'


WMT = "<?xml version='1.0'?>\n<dataset>\n{}{}{}</dataset>".format(
    document("x", version("src", "ab"), version("ref", "kl", "B"), version("ref", "AB", "A")),
    document("suite", version("src", "st"), extra=' testsuite="idioms"'),
    document("y", version("src", "cde"), version("ref", ["C", "", "E"], "A")),
)


@pytest.fixture
def wmt(folder):
    return folder.write({"wmt.xml": WMT}).path / "wmt.xml"


def test_references_equal_sacrebleus(wmt):
    expected = WMTXMLDataset._unwrap_wmt21_or_later(wmt)
    found = read_references(wmt, "de", "all")
    assert found.streams == [expected["ref:A"], expected["ref:B"]]
    assert found.matching(read_side(wmt, "en", "source")) == Text(expected["src"], [0, 2])


def test_one_translator_is_read_throughout_and_named(wmt, caplog):
    caplog.set_level("INFO")
    found = read_references(wmt, "de")
    assert (found.streams, found.names, found.left_out) == ([[*"ABCE"]], ["A"], [2, 3, 5])
    assert "translator A. It also has B" in caplog.text
    assert "leaving out 3 of 7 sentences" in caplog.text
    assert read_references(wmt, "de", "B").streams == [[*"kl"]]
    assert read_side(wmt, "en", "source").lines == [*"abstcde"]
    with pytest.raises(UserError, match=r"no reference by translator Z\. Choose from A, B"):
        read_references(wmt, "de", "Z")


def test_a_corpus_of_wmt_xml_is_read_in_both_directions(folder, wmt):
    assert folder.pairs(train="wmt.xml") == list(zip("abce", "ABCE", strict=True))
    backwards = folder.pairs(train="wmt.xml", source_lang="de", target_lang="en", translator="B")
    assert backwards == [("k", "a"), ("l", "b")]


def test_nists_reference_sets_are_several_references(folder):
    doc = '<doc docid="{}" sysid="{}"><seg id="1">{}</seg></doc>\n'.format
    sets = doc("x", "r1", "a") + doc("y", "r1", "b") + doc("x", "r2", "c") + doc("y", "r2", "d")
    path = folder.write({"ref.sgm": f"<refset>\n{sets}</refset>"}).path / "ref.sgm"
    assert read_references(path, "de").streams == [["a", "b"], ["c", "d"]]


def tmx(*versions):
    unit = "".join(f'<tuv xml:lang="{lang}"><seg>{text}</seg></tuv>' for lang, text in versions)
    return f'<?xml version="1.0"?>\n<tmx><body>\n<tu>{unit}</tu></body></tmx>'


@pytest.mark.parametrize(
    ("lang", "segment", "expected"),
    [
        ("de", "eins<ph>&lt;br/></ph>zwei.<ph/><ph/>Drei", "eins zwei. Drei"),
        ("de", "<ph/>eins<ph/>, (<ph/>zwei) <ph/>drei<ph/>", "eins, (zwei) drei"),
        ("de", "<bpt>&lt;b></bpt>S<ept>&lt;/b></ept>tart", "Start"),
        ("de", "eins<ept>&lt;/p></ept><bpt>&lt;p></bpt>zwei", "eins zwei"),
        ("zh", "一<ph/>二 A<ph/>B", "一二 A B"),
    ],
)
def test_a_code_that_is_left_out_joins_no_words(folder, lang, segment, expected):
    folder.write({"train.tmx": tmx(("en", "x"), (lang, segment))})
    assert folder.pairs(target_lang=lang) == [("x", expected)]


@pytest.mark.parametrize("character", ["\x0b", "&#11;", "&#xB;"])
def test_a_control_character_is_named(folder, character):
    with pytest.raises(UserError, match=r"line 3: .*U\+000B"):
        folder.write({"train.tmx": tmx(("en", f"a{character}b"))}).pairs()


def test_the_advice_on_two_regions_works(folder):
    folder.write({"train.tmx": tmx(("en", "a"), ("zh-CN", "简"), ("zh-TW", "簡"))})
    with pytest.raises(UserError, match=r"dataset\.target_lang=zh-CN"):
        folder.pairs(target_lang="zh")
    assert folder.pairs(target_lang="zh-CN") == [("a", "简")]
    assert folder.pairs(target_lang="zho_Hant") == [("a", "簡")]


XLIFF = {
    "one.xlf": """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="de"><body><group><trans-unit id="1">
<source>a <g id="1">b</g><x id="2"/>c</source><target>A</target><note>no</note>
<alt-trans><source>no</source><target>nein</target></alt-trans></trans-unit></group></body></file>
<file source-language="de" target-language="en"><body>
<trans-unit id="2"><source>D</source><target>d</target></trans-unit></body></file></xliff>""",
    "two.xml": """<?xml version="1.0"?><!-- a > b -->
<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="de" trgLang="en">
<file id="f"><unit id="1"><segment><source>A</source><target>a <pc id="1">b</pc><ph id="2"/>c\
</target></segment><ignorable><source> </source></ignorable>
<segment><source>D</source><target>d</target></segment></unit></file></xliff>""",
}


@pytest.mark.parametrize("name", XLIFF)
def test_xliff_gives_its_units_in_the_wanted_direction(folder, name):
    assert folder.write(XLIFF).pairs(train=name) == [("a b c", "A"), ("d", "D")]
    assert read_side(folder.path / name, "en", "source").lines == ["a b c", "d"]


@pytest.mark.parametrize("name", ["strings.xml", "strings.resx", "strings.en"])
def test_other_xml_is_never_read_as_text(folder, name):
    content = '<?xml version="1.0"?>\n<resources>\n<string>a</string>\n</resources>\n'
    with pytest.raises(UserError, match=r"XML of another kind \(<resources>\)"):
        read_side(folder.write({name: content}).path / name, "en", "source")
    with pytest.raises(UserError, match="standard input is XML"):
        next(stream_lines(io.BytesIO(content.encode()), "standard input"))


def marks(*texts):
    return " ".join(f'<mrk mtype="seg" mid="{n}">{text}</mrk>' for n, text in texts)


UNFINISHED = {
    "one.sdlxliff": f"""<xliff><file source-language="en" target-language="de"><body>
<trans-unit><source>a</source><target state="needs-review-translation">A</target></trans-unit>
<trans-unit><source>b</source><target state="needs-translation">b</target></trans-unit>
<group translate="no"><trans-unit><source>c</source><target>c</target></trans-unit></group>
<trans-unit><source>d e f</source><seg-source><g>{marks("1d", "2e", "3f")}</g></seg-source>
<target><g>{marks("3F", "1D")}</g></target></trans-unit></body></file></xliff>""",
    "two.xlf": """<xliff version="2.0" srcLang="en" trgLang="de"><file>
<unit><segment><source>a</source><target>A</target></segment>
<segment state="initial"><source>b</source><target>b</target></segment></unit>
<group translate="no"><unit><segment><source>c</source><target>c</target></segment></unit>
<unit translate="yes"><segment state="final"><source>d</source><target>D</target></segment></unit>
</group><unit><segment><source>e</source></segment>
<segment state="reviewed"><source>f</source><target>F</target></segment></unit></file></xliff>""",
}


@pytest.mark.parametrize("name", UNFINISHED)
def test_only_finished_segments_of_xliff_are_translations(folder, name):
    path, finished = folder.write(UNFINISHED).path / name, [("a", "A"), ("d", "D"), ("f", "F")]
    assert [pair for pair in folder.pairs(train=name) if pair[1]] == finished
    assert folder.pairs("test", train=name, test=name) == finished
    sources, references = read_side(path, "en", "source"), read_references(path, "de")
    assert sources.lines == [*"abcdef"]
    assert (references.matching(sources).lines, references.streams) == ([*"adf"], [[*"ADF"]])


def test_a_fault_far_into_a_memory_is_named_by_its_line(folder):
    content = tmx(("en", "a"), ("de-AT", "b"), ("de-CH", "c")).replace(
        "<tu>", "\n" * 70_000 + "<tu>"
    )
    with pytest.raises(UserError, match="line 70003: both de-AT and de-CH"):
        folder.write({"train.tmx": content}).pairs()
