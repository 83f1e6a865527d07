"""Arcs all the way from files to the graph function, in training and in translation."""

import json
from importlib.util import find_spec

import pytest
from annotated_text import chain_tree, edge, spelt, tree
from command_line import call
from small_runs import arguments, trainer_for

import mtgraph
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology
from mtgraph.model.stored import save_model

ANIMALS = ["dog", "cat", "horse", "sheep", "goat", "mouse"]
LINES = [f"The {a} sees the {b} there." for a in ANIMALS for b in ANIMALS]


def write_corpus(folder, trees=True):
    folder.mkdir()
    for name, lines in ("train", LINES), ("dev", LINES[:2]), ("test", LINES[2:4]):
        (folder / f"{name}.en").write_text("\n".join(lines))
        (folder / f"{name}.de").write_text("\n".join(lines).upper())
        if trees:
            (folder / f"{name}.en.conllu").write_text("".join(map(chain_tree, lines)))
    return folder


@pytest.fixture(scope="module")
def trainer(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("trees")
    settings = {"dataset__path": str(write_corpus(folder / "corpus")), "subword_sampling": 0.5}
    settings["dataset__exclude_held_out"] = False
    return trainer_for(folder, cache, "graph=dependency", **settings)


@pytest.fixture(scope="module")
def model(trainer, tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), trainer.validator.model)
    return folder


@pytest.fixture
def seen(monkeypatch, trainer):
    """The arcs that graphs are given, as words."""
    arcs, read = [], Topology.read

    def spy(self, *arguments):
        text = read(self, *arguments)
        arcs.extend(spelt(text.arcs, text.ids.tolist(), trainer.validator.model.subwords.source))
        return text

    monkeypatch.setattr(Topology, "read", spy)
    return arcs


def chain_of(line):
    words = line.split()
    labels = ["root", *["dep"] * len(words)]
    return list(zip([words[0], *words], words, labels, strict=False))


def test_arcs_follow_their_words_when_subwords_are_sampled(trainer, seen):
    shard = next(trainer.loader.shards(0, 0))
    tokens = sum(len(part.batch.source.ids) for part in shard.micro_batches)
    rows = [row for part in shard.micro_batches for row in part.bounds[:, 0]]
    assert tokens > sum(trainer.data.train.source.lengths[rows] + 1)
    assert seen == [arc for row in rows for arc in chain_of(LINES[row])]


def test_dev_loss_and_dev_translations_get_the_trees(trainer, seen):
    trainer.validator.evaluate(trainer.data.dev)
    assert sorted(seen) == sorted(2 * (chain_of(LINES[0]) + chain_of(LINES[1])))


def test_a_line_keeps_its_arcs_through_replaced_characters_and_cuts(model, seen, tmp_path):
    line = " The\u00a0do\u200bg  sees 猫! The cat sees the goat there."
    (tmp_path / "a.conllu").write_text(chain_tree(line), "utf-8")
    (tmp_path / "a").write_text(f"\n{line}\n", "utf-8")
    translator = mtgraph.load(model)
    lines = translator.read(tmp_path / "a").lines
    arcs = chain_of("The dog sees 猫! The cat sees the goat there.")
    assert len(translator.translate(lines, sentence_tokens=99, repair=False)) == 2
    translator.score(lines, ["", "x"])
    assert seen == 2 * arcs
    seen.clear()
    translator.translate(lines)  # Sentence by sentence, so one arc has no window.
    assert sorted(seen) == sorted(arcs[:4] + arcs[5:])
    seen.clear()
    translator.model.context = 100
    translator.translate(lines, max_source_tokens=7)  # In several pieces of one window.
    assert seen == arcs


def test_edges_join_the_sentences_of_a_window(model, seen, tmp_path):
    (tmp_path / "a").write_text("The dog\n...\nThe cat\nThe goat\n")
    edges = edge((1, 4, "dog"), (3, 4, "cat")) + edge((3, 4, "cat"), (4, 0, "The goat"))
    (tmp_path / "a.edges").write_text(edges)
    translator = mtgraph.load(model)
    translator.annotator.kinds = frozenset(["edges"])
    lines = translator.read(tmp_path / "a").lines
    translator.model.context = 100
    translator.translate_documents([lines])
    assert seen == [("dog", "cat", "coref"), ("cat", "The goat", "coref")]
    translator.translate_documents([lines[:2], lines[2:]])
    assert seen[2:] == [("cat", "The goat", "coref")]


def test_the_commands_read_trees_as_the_source_beside_it_or_by_flag(model, seen, tmp_path, capfd):
    corpus = write_corpus(tmp_path / "corpus")
    (corpus / "plain").write_text((corpus / "test.en").read_text())
    trees, reference = corpus / "test.en.conllu", ("--reference", corpus / "test.de")
    for source in [trees], [corpus / "test.en"], [corpus / "plain", "--annotations", trees]:
        assert len(call(capfd, "translate", model, "-i", *source).out.splitlines()) == 2
        assert "BLEU" in call(capfd, "evaluate", model, *reference, "--source", *source).out
        assert sorted(seen) == sorted(2 * (chain_of(LINES[2]) + chain_of(LINES[3])))
        seen.clear()


def test_a_model_that_reads_trees_refuses_plain_text(model, tmp_path, capfd):
    (tmp_path / "a").write_text("The dog\n")
    for source in ["-i", tmp_path / "a"], []:
        refusal = call(capfd, "translate", model, *source, "-o", tmp_path / "out", expect=1).err
        assert "reads trees, and the source has none" in refusal and "--parser" in refusal
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="reads trees"):
        mtgraph.load(model).score(["The dog"], ["x"])
    with pytest.raises(UserError, match="'this' is not installed"):
        mtgraph.load(model, parser="this").translate(["The dog"])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("en_core_web_sm"), reason="needs en_core_web_sm")
def test_a_model_remembers_its_parser(tmp_path, cache, capfd):
    corpus, run = write_corpus(tmp_path / "corpus", trees=False), tmp_path / "run"
    settings = ["graph=dependency", f"dataset.path={corpus}", "dataset.parser=en_core_web_sm"]
    call(capfd, *arguments(run, cache, *settings, "trainer.max_steps=1")[2:])
    assert json.loads((run / "model/config.json").read_text())["parser"] == "en_core_web_sm"
    translated = call(capfd, "translate", run, "-i", corpus / "test.en").out
    assert translated == (run / "test.hyp").read_text()
    items = tmp_path / "items.json"
    item = {"src": "The dog _eos It sees", "dst": ["A _eos B", "A _eos C"], "true_ind": 0}
    items.write_text(json.dumps([item]))
    assert "1 item" in call(capfd, "evaluate", run, "--contrastive", items).out
    (annotation,) = mtgraph.load(run).source_annotations(["The dog barks"])
    assert annotation.labels == ["det", "nsubj", "root"]


def test_a_model_of_trees_refuses_a_taggers_conllu_by_its_sentence(model, tmp_path):
    (tmp_path / "a.conllu").write_text(chain_tree(LINES[0]) + tree("Birds/_/_ sing/_/_"))
    translator = mtgraph.load(model)
    with pytest.raises(UserError, match="has none in sentence 2"):
        translator.translate(translator.read(tmp_path / "a.conllu").lines)
