import hashlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from small_models import TAGGED, subwords
from small_texts import CATS, DOG, edges_of, encoded, same_id, source_side, topology

from mtgraph.graphs.text import made_up_text
from mtgraph.model.batch import make_side


@pytest.fixture
def own(monkeypatch):
    def make(function, name="mine.function", **settings):
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(function=function))
        return topology(name, **settings)

    return make


def loops(length):
    return range(length), range(length), [0] * length, 1


@pytest.mark.parametrize("running_text", [False, True])
def test_a_function_gets_each_sequence_as_the_encoder_reads_it(own, running_text):
    calls = []

    def function(length, causal, tokens, pieces, word_starts, annotations):
        calls.append((tokens, pieces, word_starts, annotations))
        return loops(length)

    graph, windows = own(function), [[CATS], [DOG, CATS]]
    side = source_side(graph, windows, running_text=running_text)
    tokens, pieces, starts, (heads, dependents, labels) = calls[-1]
    assert tokens.tolist() == side.ids[-len(tokens) :].tolist()

    def spelt(spans):
        return ["".join(pieces[first:stop]).strip("▁") for first, stop in spans]

    borders = zip(starts, [*starts[1:], len(tokens)], strict=True)
    between = [] if running_text else ["</s>"]
    assert spelt(borders) == ["A", "dog", "barks", ".", *between, *CATS.split(), "</s>"]
    assert list(zip(spelt(heads), labels, spelt(dependents), strict=True))[::2] == [
        *[("dog", "det", "A"), ("barks", "root", "barks")],
        *[("likes", "nsubjpass", "Oslo"), ("likes", "obj:dir", "Oslo")],
    ]
    make_side([encoded([DOG])[0]], graph, True)
    assert calls[-1] == (None,) * 4


def test_a_function_that_changes_its_arguments_harms_nothing(own):
    def function(length, causal, tokens, word_starts, annotations):
        if not causal:
            tokens[:], word_starts[:], annotations.heads[:], annotations.labels[:] = 0, [], 0, []
        return loops(length)

    windows = [[DOG, CATS], [CATS]]
    changed = source_side(own(function, "mine.function+dependency+repeats"), windows, TAGGED)
    plain = own(lambda length, causal: loops(length), "mine.function+dependency+repeats")
    plain = source_side(plain, windows, TAGGED)
    assert (changed.ids.tolist(), edges_of(changed)) == (plain.ids.tolist(), edges_of(plain))


@pytest.mark.parametrize("name", ["mine.function", "window+mine.function"])
def test_sentences_of_one_length_get_their_own_graphs_and_fill_no_cache(own, name):
    graph = own(same_id, name)
    graph.check()
    first, second = ([[np.array(ids)]] for ids in ([5, 6, 5], [5, 6, 7]))
    sides = [make_side(windows, graph, False) for windows in (first, second, first)]
    assert edges_of(sides[0]) == edges_of(sides[2])
    extra = {edge[:2] for edge in set(edges_of(sides[0])) - set(edges_of(sides[1]))}
    assert extra == {(0, 2), (2, 0)}
    assert not graph._cache


def test_undeclared_types_are_counted_on_a_text_with_repeats_and_with_room_to_spare(own):
    def spread(length, causal, tokens):
        sources, readers, types = same_id(length, causal, tokens)
        return sources, readers, 50 * types

    assert (own(spread).type_count, own(same_id).type_count) == (101, 32)


def test_the_made_up_text_stays_as_stored_models_know_it():
    text = made_up_text(1024, range(0, 1024, 7))
    heads, dependents, labels = text.arcs
    given = [text.argument(name, 0) for name in ("pieces", "word_starts")]
    content = repr([text.ids.tolist(), *given, heads.tolist(), dependents.tolist(), labels])
    assert hashlib.sha256(content.encode()).hexdigest()[:12] == "fc85c7da8b1d"


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (lambda length, causal, tokens=3: (*loops(length)[:3], tokens), {}),
        (lambda length, causal, pieces: (*loops(length)[:3], pieces), {"pieces": 3}),
    ],
)
def test_a_setting_may_be_named_like_an_argument(own, function, settings):
    graph = own(function, **settings)
    assert (graph.type_count, graph.reads_text) == (3, False)


def test_a_graph_that_reads_no_words_asks_nothing_of_the_tokenizer(own, monkeypatch):
    monkeypatch.setattr(type(subwords().source), "pieces", None)
    for graph in own(same_id), topology("bpt"), topology("dependency"):
        assert graph.lexicon is None
