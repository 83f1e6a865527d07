import io
import re
from collections import Counter
from html import escape
from pathlib import Path
from random import Random

import lxml.html
import pytest
import webvtt
from command_line import call
from markdown_it import MarkdownIt
from rewriting import Rewriting

from mtgraph.errors import UserError
from mtgraph.formatted import document

WORDS = "the dog runs über house Two cats. It sleeps, now! Mr. 3 snake_case 家 (old) a&b".split()  # noqa: SIM905
# What a model might write.
MARKUP = [
    *"* ** _ __ ` ``` ~~ # ## > - + 1. 2) = === --- | \\ ! [ ] [x](y) ![x](y) [ref] [^1]".split(),  # noqa: SIM905
    *"<b> </i> <script> <!-- --> &amp; &lt; $x$ {\\an8} <http://x.org> (y) : word 字".split(),  # noqa: SIM905
]
SPANS = {
    "markdown": ["*{}*", "**{}**", "_{}_", "~~{}~~", '[{}](a_b.md "T")', "[{}][ref]", "<u>{}</u>"],
    "html": ["<b>{}</b>", "<em class=x>{}</em>", '<a href="a?b&amp;c">{}</a>'],
    "srt": ["<i>{}</i>", '<font color="red">{}</font>'],
    "vtt": ["<i>{}</i>", "<c.loud>{}</c>"],
    "prose": [],
}
ATOMS = {
    "markdown": ["`a * b`", "![An image](i.png)", "<http://x.org>", "[ref]", "\\*", "&lt;b&gt;"],
    "html": ["<code>a <b>b</b></code>", "<img alt='A dog'>", "<br>", "&lt;b&gt;", "<!-- A dog -->"],
}
BLOCKS = {
    "markdown": [
        "{}\n{}",
        "## {}",
        "> {}\n> {}",
        "- {}\n  {}\n  1. {}\n- {}",
        "{}\\\n{}",
        "| {} | {} |\n|--|:-:|\n| {} | 12 |",
        "```py\nprint('The dog')\n```",
        '<div align="center">\nThe dog &amp; <b>a cat</b>.\n</div>',
    ],
    "html": [
        "<p title='A dog'>{}\n   {}</p>",
        "<ul><li>{}<li>{}</ul>",
        "<table><tr><td>{}</td><td>12</td></tr></table>",
        "<pre>The  dog\n runs</pre><script>if (a < b) alert('The dog')</script>",
    ],
    "prose": ["{}\n{}\n{}", "  - {}\n    {}\n  - {}"],
    "srt": ["{}", "{}\n{}", "- {}\n- {}", "{{\\an8}}<b>{}\n{}</b>"],
    "vtt": ["{}", "<v Ann>{}\n{}</v>", "{}\n\nNOTE The dog"],
}
RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def generated(format, random):
    def phrase(spans):
        parts = [random.choice(WORDS[:5])]
        for _ in range(random.randrange(5)):
            if spans and random.random() < 0.25:
                span = random.choice(spans)
                inner = [own for own in spans if own[0] not in "*_[" and own != span]
                parts.append(span.format(phrase(inner) + " dog"))
            else:
                parts.append(random.choice(WORDS + ATOMS.get(format, [])))
        return " ".join(parts).replace("[ref]", "[ref]" if spans == SPANS[format] else "dog")

    blocks = [
        block.format(*(phrase(SPANS[format]) for _ in range(4)))
        for block in random.choices(BLOCKS[format], k=4)
    ]
    if format in ("srt", "vtt"):
        times = "{0}\n00:00:0{0}{1}000 --> 00:00:0{0}{1}900{2}\n"
        more = (",", "") if format == "srt" else (".", " line:0")
        blocks = [times.format(n, *more) + block for n, block in enumerate(blocks, 1)]
    ends = {"markdown": ([], ["[ref]: /there"]), "vtt": (["WEBVTT"], [])}.get(format, ([], []))
    return "\n\n".join([*ends[0], *blocks, *ends[1]]) + "\n"


def as_html(text, format):
    """By other parsers than ours."""
    if format in ("srt", "vtt"):
        cues = webvtt.from_buffer(io.StringIO(text), format=format).captions
        text = "".join(f"<p title='{c.start} {c.end} {c.settings}'>{c.raw_text}</p>" for c in cues)
    elif format == "prose":
        text = "".join(f"<p>{own}</p>" for own in escape(text).split("\n\n"))
    html = RENDERER.render(text) if format == "markdown" else text
    return lxml.html.fromstring(f"<main>{html}</main>")


def structure(text, format):
    """Each element with its attributes, and with its text if that is code."""
    is_code = {"code", "pre", "script"}.__contains__
    return Counter(
        (str(e.tag), *e.attrib.items(), e.text_content() if is_code(e.tag) else "")
        for e in as_html(text, format).iter()
    )


def translated(text, format, translator):
    source = document.read(text, format, translator.model.source_lang, "text")
    return document.translate(translator, [source])[0].text


@pytest.mark.parametrize("format", document.READERS)
def test_a_copying_model_changes_nothing(format):
    copying = Rewriting()
    for seed in range(40):
        text = generated(format, Random(seed)).replace("\n", "\r\n" if seed % 2 else "\n")
        named = re.sub(r"(?<![^\s|>])\[ref\](?!:)", "[ref][ref]", text)
        assert translated(text, format, copying) == named


def test_the_manual_comes_back_from_a_copying_model():
    root, copying = Path(__file__).parents[2], Rewriting()
    for path in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        text = path.read_text("utf-8")
        assert translated(text, "markdown", copying) == text
    assert sum(len(call[0]) for call in copying.calls) > 1000


@pytest.mark.parametrize("format", document.READERS)
def test_what_a_model_writes_stays_text_and_the_structure_stays(format, seeds=range(8)):
    for seed in seeds:
        random, written = Random(seed), []

        def rewrite(line, random=random, written=written):
            words = re.findall(r"\{\d+\}", line) + random.choices(MARKUP, k=random.randrange(1, 12))
            random.shuffle(words)
            written.append(text := "".join(w + random.choice([" ", " ", ""]) for w in words))
            return text

        text = generated(format, random)
        found = translated(text, format, Rewriting(rewrite, target_lang=("de", "zh")[seed % 2]))
        before, after = structure(text, format), structure(found, format)
        if format in ("srt", "vtt"):  # Emphasis that crosses into the next cue is opened again.
            before, after = set(before), set(after)
        assert before == after, (text, found)
        shown = iter(as_html(found, format).text_content())
        own = re.sub(r"\{\d+\}|\s", "", "".join(written))
        assert all(sign in shown for sign in own) or format == "srt", (text, found)


@pytest.mark.parametrize(
    ("format", "text", "read"),
    [
        ("markdown", "Run `a`\nand [read](x). It *works*.", ["Run {0} and read.", "It works."]),
        ("markdown", "---\nkey: A dog\n---\n- [x] Use {0} or `b`", ["Use {0} or {1}"]),
        ("markdown", "[![CI](a)](b) A dog.[^1] Yes\n\n[^1]: A cat", ["A dog.", "Yes", "A cat"]),
        ("srt", "\n1 \n00:00:01,000 --> 00:00:02,000 \n♪ A dog \nruns ♪ \n", ["A dog runs"]),
        ("html", "<a>Home</a> | <a>News</a> <a>Help</a>", ["Home", "News", "Help"]),
        ("html", "<p>A dog<br>runs<br>Main Street", ["A dog runs", "Main Street"]),
        ("html", "<p translate=no>A<p>By <i class=notranslate>B</i><p><kbd>C<p>D", ["By {0}", "D"]),
        ("markdown", "Intro.\n\n---\n## Install\nRun.\n\n---\n", ["Intro.", "Install", "Run."]),
        ("markdown", "Use <style> so.\n\n# Next\n\n<style>a</style>", ["Use", "Next"]),
        ("markdown", "Pay US$5 here and US$10 for $x$.", ["Pay US$5 here and US$10 for {0}."]),
        ("markdown", "See http://a.de/Köln?b=1&amp;c=my\\_page now", ["See {0} now"]),
        (
            "html",
            "Of 10<sup>6</sup> cells.<sup>[1]</sup> <sub>A note",
            ["Of 10{0} cells.", "A note"],
        ),
        ("html", "<span>Home</span><span>About</span>", ["Home", "About"]),
        ("html", "<p translate=no>A<h1>B</h1><code><div>import os</div></code>", ["B"]),
        ("html", "<ul><li translate=no><p>A</p><li>B<li translate=no>C</ul>D", ["B", "D"]),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n \nthe dog runs\n", ["the dog runs"]),
        ("srt", "1\n00:00:01,000 --> 00:00:02,000\n - Are you\n - Yes\n", ["Are you", "Yes"]),
        ("prose", "> A dog\n> runs\nI agree\n\n> No", ["A dog runs", "I agree", "No"]),
        (
            "prose",
            "Title\n=====\nA dog\nruns.\n- One\n- Two",
            ["Title", "A dog runs.", "One", "Two"],
        ),
    ],
)
def test_the_model_reads_whole_sentences_without_markup(format, text, read):
    assert document.read(text, format, "en", "text").lines == read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Read <b>this. </b>Next", r"</b>.* NEXT"),
        ("Some <b>bold<br></b>Next", r"</b>.*<br>NEXT"),
        ("<b><br>Note:</b> read this", r"^<br>[^<]*<b>"),
    ],
)
def test_a_gap_inside_a_sentences_outer_tags_stays_at_its_edge(text, expected):
    assert re.search(expected, translated(text, "html", Rewriting(str.upper)))


def test_a_word_does_not_join_a_bare_address():
    found = translated("The http://a.de page", "markdown", Rewriting(lambda _: "Die {0}-Seite"))
    assert found == "Die http://a.de -Seite"


def test_sentences_from_chinese_get_a_space_between_their_tags():
    translator = Rewriting(lambda _: "Hi.", source_lang="zh")
    assert (
        translated("<b>你好。</b><i>世界。</i>好。", "html", translator)
        == "<b>Hi.</b> <i>Hi.</i> Hi."
    )


def cues(*texts):
    rows = (f"{n}\n00:00:0{n},000 --> 00:00:0{n},900\n{own}\n\n" for n, own in enumerate(texts, 1))
    return "".join(rows)


def test_a_sentence_is_shared_out_among_its_cues():
    german = {
        "I know that Ann bought a lamp.": "Ich weiß, dass Anna eine Lampe gekauft hat.",
        "No.": "Nein.",
        "Oh yes, it is.": "Doch.",
    }
    source = cues("<i>I know</i>", "<i>that Ann\nbought a lamp.</i>", "- No.\n- Oh yes,", "it is.")
    assert translated(source, "srt", Rewriting(german.get)) == cues(
        "<i>Ich weiß,</i>", "<i>dass Anna\neine Lampe gekauft hat.</i>", "- Nein.\n- Doch.", "…"
    )


def test_a_damaged_cue_is_named():
    with pytest.raises(UserError, match=r"a\.srt: the cue on line 6 "):
        document.read(cues("A", "B").replace("02,000", "2"), "srt", "en", "a.srt")


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ('<meta charset="iso-8859-1">', '<meta charset="iso-8859-1">T&#252;r'),
        ("<html>", "<html>T&#252;r"),
        ("<html><meta charset=UTF-8>", "<html><meta charset=UTF-8>Tür"),
        ("<?xml encoding='latin1'?><p id=é>", "<?xml encoding='utf-8'?><p id=é>Tür"),
        ("<p>", "<p>Tür"),
    ],
)
def test_a_page_shows_right_in_the_encoding_that_it_declares(head, expected):
    assert translated(head + "Door", "html", Rewriting(lambda _: "Tür")) == expected


def test_emphasis_and_links_land_on_their_words_with_a_real_model(toy_run, tmp_path, capfd):
    source, terms = tmp_path / "in.md", tmp_path / "terms.tsv"
    source.write_text("*The dog* finds\na [lamp](b).\n\n    The dog\n")
    found = call(capfd, "translate", toy_run, "-i", source).out
    assert found == "*Der Hund* findet\neine [Lampe](b).\n\n    The dog\n"
    terms.write_text("dog\tKönig\n", "utf-8")
    assert "*Der König*" in call(capfd, "translate", toy_run, "-i", source, "--glossary", terms).out


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("a.PDF", [], "is PDF"),
        ("a.docx", [], "is Word"),
        ("a.md", ["--align"], "works on lines"),
        ("a.srt", ["--retrieved"], "works on lines"),
    ],
)
def test_what_cannot_be_kept_is_refused(tmp_path, capfd, name, flags, message):
    (tmp_path / name).write_text("A dog.")
    assert message in call(capfd, "translate", "run", "-i", tmp_path / name, *flags, expect=1).err
