import numpy as np
import pytest
import torch
from small_models import LIKE_T5, shaken, subwords
from small_texts import CATS, DOG, edges_of, encoded, source_side, topology, tree

from mtgraph.config.model import ModelConfig
from mtgraph.data.annotations import AnnotatedLine, Arc
from mtgraph.data.windows import Window
from mtgraph.errors import UserError
from mtgraph.graphs import linked
from mtgraph.graphs.dgl_import import REFERENCE
from mtgraph.model.batch import make_side
from mtgraph.model.transformer import Transformer
from mtgraph.tokenizers.protocol import Framing
from mtgraph.tokenizers.sampling import SubwordSampler


def links(side):
    return [edge for edge in edges_of(side) if edge[2] >= linked.WINDOW_TYPES]


def rows_of_words(lines, prefix=0):
    """The rows of each run of letters, and of each full stop."""
    words, row = [], 0
    for ids in subwords().source.encode(lines):
        row += prefix
        for piece in subwords().source.pieces(ids):
            words += [[]] if piece[0] in "▁." else []
            words[-1].append(row)
            row += 1
        row += 1
    return words


def arc_type(label):
    return linked.FIRST_ARC_TYPE + 2 * linked.LABELS.index(label)


def test_a_word_reads_its_head_its_dependents_and_its_own_pieces():
    side = source_side(topology("dependency"), [[DOG, CATS]])
    words = rows_of_words([DOG, CATS])
    assert max(map(len, words)) > 2
    heads = [1, 2, 2, 2, 5, 5, 5]
    labels = ["det", "nsubj", "root", "punct", "nsubj", "root", "obj"]
    expected = []
    for word, head, label in zip(words, heads, labels, strict=True):
        expected += [(words[head][0], row, arc_type(label)) for row in word]
        if label != "root":
            expected += [(word[0], row, arc_type(label) + 1) for row in words[head]]
        expected += [(word[0], row, linked.TO_FIRST_PIECE) for row in word[1:]]
        expected += [(row, word[0], linked.TO_LATER_PIECE) for row in word[1:]]
    assert links(side) == sorted(expected)
    window = edges_of(source_side(topology("window", size=4), [[DOG, CATS]]))
    assert sorted(window + expected) == edges_of(side)


@pytest.mark.parametrize(
    ("label", "number"),
    [
        *[("acl", 0), ("xcomp", 36), ("coref", 43)],  # Stored models depend on these.
        *[("acl:relcl", 0), ("relcl", 0), ("ROOT", 34), ("dobj", 28), ("prep", 42), ("?", 14)],
        *[("bridge", 44), ("bridge:part", 44), ("nmod:poss", 45), ("nmod:of", 25)],
    ],
)
def test_a_label_has_a_fixed_number(label, number):
    assert linked.label_number(label, ("bridge", "nmod:poss")) == number


def test_an_edge_between_sentences_is_linked_where_both_are_in_the_window():
    it = AnnotatedLine("It rains", [Arc(-1, 2, 5, 0, 2, "coref")], number=2)
    dog = tree("A dog")
    side = source_side(topology("dependency"), [[dog, it], [it]])
    upwards = [edge[:2] for edge in links(side) if edge[2] == arc_type("coref")]
    pieces = subwords().source.pieces(side.ids.tolist())
    assert "".join(pieces[reader] for _, reader in upwards).strip("▁") == "It"
    assert {source for source, _ in upwards} == {rows_of_words([dog])[1][0]}


def test_a_graph_that_needs_annotations_refuses_text_without():
    for name in "dependency", "bpt+dependency":
        with pytest.raises(UserError, match=r"reads annotations, and this text has none. Give"):
            make_side([encoded([DOG])[0]], topology(name), False)


def test_a_rare_word_reads_its_nearest_mentions_and_its_first():
    lines = ["Oslo the river.", "the oslo. 77 77", "OSLO the", "Oslo Oslov"]
    framing = Framing(source_prefix=tuple(subwords().source.encode(["Oslo"])[0]))
    side = source_side(topology("repeats", reach=1, common=1), [lines], framing)
    words = rows_of_words(lines, len(framing.source_prefix))
    mentions = [words[n] for n in (0, 5, 9, 11)]
    expected = []
    for n, word in enumerate(mentions):
        read = {linked.FIRST_REPEAT_TYPE: n - 1, linked.FIRST_REPEAT_TYPE + 1: n + 1}
        read |= {linked.TO_FIRST_MENTION: 0} if n > 1 else {}
        for kind, other in read.items():
            expected += [(mentions[other][0], row, kind) for row in word if 0 <= other < 4]
    assert links(side) == sorted(expected)


def test_repeats_are_found_however_the_words_are_cut():
    graph, tokenizer = topology("repeats", common=1), subwords().source
    (ids,) = encoded(["the Oslo the Oslo"])[0]
    half = len(ids) // 2
    cut = SubwordSampler(tokenizer, 1.0).sample(ids[half:], np.random.default_rng(0))
    assert len(cut) > half
    side = make_side([[np.append(ids[:half], cut)]], graph, False)
    readers = sorted(reader for _, reader, _ in links(side))
    assert tokenizer.decode([side.ids[readers].tolist()]) == ["Oslo Oslo"]


def test_the_links_of_repeats_grow_linearly():
    graph = topology("repeats")
    counts = [len(links(source_side(graph, [["Oslo"] * n]))) for n in (10, 20, 30)]
    assert 0 < counts[1] - counts[0] == counts[2] - counts[1]


@pytest.mark.parametrize("name", ["dependency", "repeats", "bpt+repeats+dependency"])
def test_a_batch_has_the_edges_that_each_sequence_has_alone(name):
    graph, windows = topology(name), [[CATS], [DOG, CATS], [CATS, CATS]]
    side = source_side(graph, windows)
    expected, tokens, spans = [], 0, len(side.ids)
    for window in windows:
        alone = source_side(graph, [window])
        length = len(alone.ids)
        text = graph.read(
            alone.ids.numpy(), np.array([0, length]), alone.words, [encoded(window)[1]]
        )
        plain = graph.graph(length, False, text=text)
        rows = np.append(tokens + np.arange(length), spans + np.arange(plain.nodes - length))
        expected += zip(rows[plain.sources], rows[plain.destinations], plain.types, strict=True)
        tokens, spans = tokens + length, spans + plain.nodes - length
    assert edges_of(side) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("dependency", {"labels": "coref"}),
        ("dependency", {"window": -1}),
        ("repeats", {"common": 500}),
        ("repeats", {"local": "no"}),
        ("repeats", {"reach": 0}),
    ],
)
def test_a_wrong_setting_is_named(name, setting):
    with pytest.raises(UserError, match=rf"graph\.{next(iter(setting))}=.* is not possible"):
        topology(name, **setting).check()


@pytest.mark.parametrize("model", [{}, {**LIKE_T5, "spans": "pooled", "running_text": True}])
def test_the_fused_kernel_equals_the_reference_on_two_edges_between_two_tokens(model):
    graph, results = topology("bpt+dependency+repeats", bpt={"k": 1}), []
    sources, annotations = encoded([DOG, CATS])
    window = Window(sources, sources, annotations=annotations)
    for backend in "numba", REFERENCE:
        torch.manual_seed(0)
        config, size = ModelConfig(2, 1, 32, 48, 2, **model), len(subwords().source)
        network = shaken(Transformer(config, graph, size, size, backend).eval())
        loss = network(network.batch([window])).sum()
        results.append((loss, torch.autograd.grad(loss, [*network.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
