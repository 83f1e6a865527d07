"""`translate` and `evaluate` on files as people publish them."""

import json
import re

import pytest
import sacrebleu
from command_line import call
from small_models import LINES, saved_model

from mtgraph.model.stored import save_model


@pytest.fixture(scope="module")
def texts(toy_run):
    """Six sources, the run's translations, and two references that each have half of them."""
    sources, outputs = (
        (toy_run / name).read_text("utf-8").splitlines()[:6] for name in ("test.src", "test.hyp")
    )
    spoilt = [f"Ach {line[4:]}" for line in outputs]
    return sources, outputs, outputs[:4] + spoilt[4:], spoilt[:4] + outputs[4:]


@pytest.fixture
def scored(toy_run, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def evaluate(line):
        return json.loads(call(capfd, "evaluate", toy_run, "--json", *line.split()).out)

    return evaluate


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")


def wmt_document(name, rows, sources, references, attributes=""):
    def segments(lines):
        return "".join(f'<seg id="{n}">{lines[row]}</seg>' for n, row in enumerate(rows, 1))

    sides = [f'<src lang="en"><p>{segments(sources)}</p></src>']
    for translator, lines in references.items():
        sides.append(f'<ref lang="de" translator="{translator}"><p>{segments(lines)}</p></ref>')
    return f'<doc id="{name}" origlang="en" {attributes}>{"".join(sides)}</doc>'


def test_several_references_score_alike_as_files_columns_and_wmt_xml(
    texts, scored, tmp_path, toy_run, capfd
):
    sources, outputs, a, b = texts
    for name, lines in [("src", sources), ("a", a), ("b", b)]:
        write(tmp_path / name, lines)
    rows = map("\t".join, zip(sources, a, b, strict=True))
    write(tmp_path / "t.tsv", ["source\tref1\tref2", *rows])
    documents = [
        wmt_document("one", [0, 1, 2], sources, {"B": b, "A": a}),
        wmt_document("suite", [0, 5], sources, {}, 'testsuite="x"'),
        wmt_document("two", [3, 4, 5], sources, {"A": a, "B": b}),
    ]
    write(
        tmp_path / "w.xml", ['<dataset id="w"><collection>', *documents, "</collection></dataset>"]
    )

    xml = "--source w.xml --reference w.xml"
    for line, references in [
        ("--source src --reference a --reference b", [a, b]),
        ("--source t.tsv --reference t.tsv", [a, b]),
        (f"{xml} --translator all", [a, b]),
        (f"{xml} --translator B", [b]),
        (xml, [a]),
    ]:
        found = scored(line)
        assert found["bleu"] == sacrebleu.corpus_bleu(outputs, references).score, line
        assert found["chrf"] == sacrebleu.corpus_chrf(outputs, references).score, line
        assert found["signature"].startswith(f"nrefs:{len(references)}|")
    assert "References: A\n" in call(capfd, "evaluate", toy_run, *xml.split()).out


def test_turned_rows_and_xliff_give_the_sentences_of_the_models_language(
    texts, scored, tmp_path, toy_run, capfd
):
    sources, outputs, *_ = texts
    pairs = list(zip(sources, outputs, strict=True))
    rows = [
        f'en,de,"{s}","{t}"' if n % 2 else f'de,en,"{t}","{s}"' for n, (s, t) in enumerate(pairs)
    ]
    write(tmp_path / "chat.csv", ["source_language,target_language,source,reference", *rows])
    units = [
        f'<trans-unit id="{n}"><source>{s}</source><target>{t}</target></trans-unit>'
        for n, (s, t) in enumerate(pairs)
    ]
    opening = '<xliff version="1.2"><file source-language="en" target-language="de"><body>'
    write(tmp_path / "units.xlf", [opening, *units, "</body></file></xliff>"])
    for name in ("chat.csv", "units.xlf"):
        assert call(capfd, "translate", toy_run, "-i", name).out.splitlines() == outputs
        assert scored(f"--source {name} --reference {name}")["bleu"] == pytest.approx(100)
    write(tmp_path / "page.xml", ['<?xml version="1.0"?>', "<page>A dog.</page>"])
    assert "XML" in call(capfd, "translate", toy_run, "-i", "page.xml", expect=1).err


@pytest.mark.parametrize("name", ["chats.csv", "chats.txt"])
def test_both_commands_use_context_unless_told_not_to_and_say_so(tmp_path, capfd, name):
    save_model(tmp_path, saved_model(context=99))
    write(tmp_path / "chats.csv", ["doc_id,en,de", *(f'{n // 3},"{LINES[n]}",x' for n in range(5))])
    for side in ("chats.txt", "chats.de"):
        write(tmp_path / side, [*LINES[:3], "", *LINES[3:]])
    source, reference = tmp_path / name, tmp_path / name.replace("txt", "de")
    outputs = []
    for flags, notice in [(["--no-context"], "Context is not in use"), ([], "Context is in use")]:
        for command in (
            ["translate", "-i", source],
            ["evaluate", "--source", source, "--reference", reference],
        ):
            printed = call(capfd, *command, tmp_path, *flags, "-o", tmp_path / "out").err
            assert printed.count("Context") == printed.count(notice) == 1
            outputs.append((tmp_path / "out").read_bytes())
    assert outputs[0] == outputs[1] != outputs[2] == outputs[3]


def test_compare_gives_each_system_of_wmt_xml_a_row_and_points_out_tokenised_text(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    references = ["Der Zug kommt heute später an.", "Wir warten auf dem Bahnsteig."]
    systems = {
        "near": ["Der Zug kommt heute zu spät.", "Wir warten auf dem Gleis."],
        "split": ["Der Zug kommt heute spä@@ ter an.", "Wir warten auf dem Bahn@@ steig."],
    }
    document = wmt_document("x", [0, 1], ["A train.", "We wait."], {"A": references, **systems})
    document = re.sub(
        r'<ref lang="de" translator=("\w\w+">.*?)</ref>', r"<hyp system=\1</hyp>", document
    )
    write(tmp_path / "all.xml", [f"<dataset>{document}</dataset>"])
    line = "compare all.xml --source all.xml --reference all.xml --source-lang en --target-lang de"
    printed = call(capfd, *line.split())
    for name, lines in systems.items():
        (row,) = [row for row in printed.out.splitlines() if row.startswith(f"all.xml:{name} ")]
        assert f"{sacrebleu.corpus_bleu(lines, [references]).score:.2f}" in row
    assert "all.xml:split holds subword marks" in printed.err and "near" not in printed.err
