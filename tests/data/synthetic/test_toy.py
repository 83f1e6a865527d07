import json
from collections import Counter

import pytest

from mtgraph.cli.hydra.compose import compose
from mtgraph.data.prepare import prepare
from mtgraph.data.synthetic import toy, toy_documents
from mtgraph.data.windows import window_ranges

EVIDENCE = {
    "register": [("Du ",), ("Sie sing", "Sie lach", "Sie spiel", "Sie komm")],
    "synonym": [("Arzt", "Metzger", "Tischler"), ("Doktor", "Fleischer", "Schreiner")],
}


@pytest.fixture(scope="module")
def files():
    return toy_documents.generate()


@pytest.fixture(scope="module")
def items(files):
    return json.loads(files["contrastive.en-de.json"])


def choice(phenomenon, sentence):
    """Which alternative a German sentence shows, if any."""
    if phenomenon == "pronoun":
        named = [gender for _, noun, gender in toy.THINGS if f" {noun}." in sentence]
        return (
            named[0]
            if named
            else {"Er i": "m", "Sie i": "f", "Es i": "n"}.get(sentence.partition("st ")[0])
        )
    options = enumerate(EVIDENCE[phenomenon])
    return next((i for i, signs in options if any(sign in sentence for sign in signs)), None)


def test_toy_dev_and_test_are_unseen():
    files = toy.generate()
    for lang in ("en", "de"):
        lines = [x for s in ("train", "dev", "test") for x in files[f"{s}.{lang}"].splitlines()]
        assert len(set(lines)) == len(lines) > 10_000


def test_training_documents_are_consistent(files):
    for document in files["train.de"].split("<d>\n")[1:500]:
        sentences = document.splitlines()
        for phenomenon in EVIDENCE:
            assert len({choice(phenomenon, s) for s in sentences} - {None}) <= 1
        gender = None
        for sentence in sentences:
            if sentence.startswith(("Er ist", "Sie ist", "Es ist")):
                assert choice("pronoun", sentence) == gender
            gender = choice("pronoun", sentence) or gender


def test_the_right_candidate_agrees_with_the_sentence_at_the_stated_distance(items):
    for item in items:
        candidates = [text.split(" _eos ") for text in item["dst"]]
        shown = [choice(item["phenomenon"], s) for s in candidates[0][-1 - item["ctx_dist"] : -1]]
        assert shown[0] is not None
        assert shown[1:] == [None] * (item["ctx_dist"] - 1)
        agrees = [choice(item["phenomenon"], text[-1]) == shown[0] for text in candidates]
        assert agrees == [index == item["true_ind"] for index in range(2)]


def test_a_model_without_context_gets_exactly_half(items):
    def balance(item, source):
        endings = tuple(text.split(" _eos ")[-1] for text in item["dst"])
        return (item["phenomenon"], item["ctx_dist"], source, endings)

    views = [
        # Without the target's context, the whole source does not help with the target-side kinds.
        balance(i, i["src"].split(" _eos ")[-1] if i["phenomenon"] == "pronoun" else i["src"])
        for i in items
    ]
    right = [
        Counter(view for view, item in zip(views, items, strict=True) if item["true_ind"] == index)
        for index in range(2)
    ]
    assert right[0] == right[1]
    assert right[0].total() == 300


def test_each_toy_document_fits_one_window(tmp_path):
    config = compose(["dataset=toy_documents"]).dataset
    data = prepare(config, tmp_path)
    spans = window_ranges(data.train.source.lengths, data.train.document_starts, config.context)
    assert len(spans) == len(data.train.document_starts) == 8000
    assert len(json.loads(data.contrastive.read_bytes())) == 600
