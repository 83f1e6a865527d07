"""Annotated sentences, and the encoder's edges for them."""

import re

import numpy as np
from small_models import subwords

from mtgraph.config.model import ModelConfig
from mtgraph.data.annotations import AnnotatedLine, Annotation, Arc
from mtgraph.graphs.parts import BUILT_IN, UNION
from mtgraph.graphs.topology import Topology
from mtgraph.model.batch import make_side
from mtgraph.tokenizers.protocol import Framing


def topology(name, **settings):
    names = name.split("+")
    config = (
        {"_target_": UNION, "of": names} if names[1:] else {"_target_": BUILT_IN.get(name, name)}
    )
    return Topology(config | settings, subwords().source)


def tree(text, *arcs, number=1):
    """Each arc is (head, label), for the words in order. A head is a word's index."""
    words = [match.span() for match in re.finditer(r"\w+|\S", text)]
    listed = [Arc(0, *words[head], *words[n], label) for n, (head, label) in enumerate(arcs)]
    return AnnotatedLine(text, listed, number)


def encoded(lines):
    tokenizer = subwords().source
    ids = tokenizer.encode(lines)
    offsets = map(tokenizer.offsets, lines, ids)
    return list(map(np.array, ids)), list(map(Annotation.of, lines, offsets))


def source_side(graph, windows, framing=Framing(), **model):  # noqa: B008
    ids, annotations = zip(*map(encoded, windows), strict=True)
    return make_side(ids, graph, False, framing, ModelConfig(**model), annotations)


def edges_of(side):
    edges = side.graph.edges
    return sorted(
        zip(*(x.tolist() for x in (edges.sources, edges.destinations(), edges.types)), strict=True)
    )


DOG = tree("A dog barks.", (1, "det"), (2, "nsubj"), (2, "root"), (2, "punct"))
CATS = tree("Oslo likes Oslo", (1, "nsubjpass"), (1, "root"), (1, "obj:dir"), number=2)


def same_id(length, causal, tokens):
    """A user's graph with no type_count: a token reads those that have its id."""
    ids = np.arange(length) if tokens is None else tokens
    readers, sources = np.nonzero(ids[:, None] == ids)
    return sources, readers, np.sign(readers - sources) % 3
