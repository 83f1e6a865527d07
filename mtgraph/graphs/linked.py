"""The built-in graphs that read the text. Each is a window, and links between the source's words.

Without `text` they give the window alone, which is cached. For a batch, the function that LINKS
names then finds the links of all its sequences at once.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mtgraph.errors import UserError
from mtgraph.graphs.builtin import by_distance
from mtgraph.graphs.edge_list import EdgeList
from mtgraph.graphs.edges import ranges
from mtgraph.graphs.limits import MAX_LABELS, check_batch_edges, check_settings
from mtgraph.graphs.text import SourceText
from mtgraph.graphs.words import can_be_rare

# The window has the types of `dense` with this max_distance. The links' types come after them.
MAX_DISTANCE = 16
WINDOW_TYPES = 2 * MAX_DISTANCE + 1

# Stored models depend on the order. First are the 37 relations of Universal Dependencies, then
# those of spaCy's English trees that UD does not have. Any other label counts as "dep".
LABELS = (  # noqa: SIM905
    "acl advcl advmod amod appos aux case cc ccomp clf compound conj cop csubj dep det discourse "
    "dislocated expl fixed flat goeswith iobj list mark nmod nsubj nummod obj obl orphan parataxis "
    "punct reparandum root vocative xcomp acomp agent attr pcomp pobj prep coref"
).split()
SPACY_IN_UD = {
    "dobj": "obj",
    "dative": "iobj",
    "oprd": "xcomp",
    "npadvmod": "obl",
    "poss": "nmod",
    "nsubjpass": "nsubj",
    "csubjpass": "csubj",
    "auxpass": "aux",
    "relcl": "acl",
    "neg": "advmod",
    "quantmod": "advmod",
    "prt": "compound",
    "predet": "det",
    "preconj": "cc",
    "intj": "discourse",
}
TO_FIRST_PIECE, TO_LATER_PIECE, FIRST_ARC_TYPE = range(WINDOW_TYPES, WINDOW_TYPES + 3)
TO_FIRST_MENTION, FIRST_REPEAT_TYPE = range(WINDOW_TYPES, WINDOW_TYPES + 2)


def dependency(
    length: int,
    causal: bool,
    text: SourceText | None,
    window: int = 4,
    decoder_window: int = 32,
    local: bool = True,
    labels: Sequence[str] = (),
) -> EdgeList:
    """A word reads a window, its head and its dependents. The types tell label and direction."""
    is_list = isinstance(labels, list | tuple) and all(isinstance(x, str) for x in labels)
    if not is_list or len(labels) > MAX_LABELS:
        raise UserError(
            f"graph.labels={labels} is not possible. Give a list of up to {MAX_LABELS:,} words, "
            "such as [bridging,apposition]."
        )
    type_count = FIRST_ARC_TYPE + 2 * (len(LABELS) + len(labels))
    graph = _window(length, causal, window, decoder_window, local, type_count)
    return _with_links(graph, arc_links(text, labels)) if text else graph


def arc_links(text: SourceText, labels: Sequence[str], **_: Any) -> np.ndarray:
    """Each piece of a word reads the first piece of the word at the other end of an arc."""
    assert text.arcs
    heads, dependents, names = text.arcs
    numbers = {name: label_number(name, tuple(labels)) for name in set(names)}
    upwards = FIRST_ARC_TYPE + 2 * np.fromiter(map(numbers.__getitem__, names), int, len(names))
    has_two_ends = (heads != dependents).any(axis=1)
    # Each word once, however many arcs it has.
    ends, rows = np.concatenate([heads, dependents]), len(text.ids) + 1
    first, stop = np.divmod(np.unique(ends[:, 0] * rows + ends[:, 1]), rows)
    within = _read_by_all(np.stack([first + 1, stop], axis=1), first, TO_FIRST_PIECE)
    links = [
        _read_by_all(dependents, heads[:, 0], upwards),
        _read_by_all(heads[has_two_ends], dependents[has_two_ends, 0], upwards[has_two_ends] + 1),
        within,
        np.stack([within[1], within[0], np.full(within.shape[1], TO_LATER_PIECE)]),
    ]
    return np.concatenate(links, axis=1)


def repeats(
    length: int,
    causal: bool,
    text: SourceText | None,
    window: int = 16,
    decoder_window: int = 32,
    local: bool = True,
    common: float = 0.1,
    reach: int = 2,
) -> EdgeList:
    """A word reads a window and, unless it is common, its other mentions."""
    check_settings(reach=reach)
    if type(common) not in (int, float) or not 0 <= common <= 1:
        raise UserError(f"graph.common={common} is not possible. Use a share from 0 to 1.")
    graph = _window(length, causal, window, decoder_window, local, FIRST_REPEAT_TYPE + 2 * reach)
    return _with_links(graph, repeat_links(text, common, reach)) if text else graph


def repeat_links(text: SourceText, common: float, reach: int, **_: Any) -> np.ndarray:
    """Each piece of a rare word reads `reach` mentions on each side, and the first mention."""
    assert text.lexicon
    words = text.lexicon.words(text.ids, text.word_bounds)
    rare = sorted(filter(can_be_rare, set(words) - text.lexicon.common_words(common)))
    numbers = dict.fromkeys(words, -1) | {word: number for number, word in enumerate(rare)}
    word = np.fromiter(map(numbers.__getitem__, words), int, len(words))
    mentions = np.stack([text.word_bounds[:-1], text.word_bounds[1:]], axis=1)
    is_rare = (word >= 0) & text.is_own[mentions[:, 0]]
    mentions, word = mentions[is_rare], word[is_rare]

    # A chain is the mentions of one word in one sequence, in the order of the text.
    chain = text.sequence_bounds.searchsorted(mentions[:, 0], "right") * len(rare) + word
    order = chain.argsort(kind="stable")
    mentions, chain = mentions[order], chain[order]
    first = chain.searchsorted(chain)
    earlier = np.arange(len(chain)) - first
    far = earlier > reach
    links = [_read_by_all(mentions[far], mentions[first[far], 0], TO_FIRST_MENTION)]
    for step in range(1, reach + 1):
        later = np.flatnonzero(earlier >= step)
        left, right, backwards = mentions[later - step], mentions[later], 2 * (step - 1)
        links.append(_read_by_all(right, left[:, 0], FIRST_REPEAT_TYPE + backwards))
        links.append(_read_by_all(left, right[:, 0], FIRST_REPEAT_TYPE + backwards + 1))
    return np.concatenate(links, axis=1)


class Linker(NamedTuple):
    """A finder of links as [3, links], and which of TEXT_ARGUMENTS it needs."""

    find: Callable[..., np.ndarray]
    reads: str


LINKS: dict[Callable, Linker] = {
    dependency: Linker(arc_links, "annotations"),
    repeats: Linker(repeat_links, "word_starts"),
}


def _window(
    length: int, causal: bool, window: int, decoder_window: int, local: bool, type_count: int
) -> EdgeList:
    check_settings(window=window, decoder_window=decoder_window)
    if not isinstance(local, bool):
        raise UserError(f"graph.local={local} is not possible. Use true or false.")
    size = (decoder_window if causal else window) if local else -1
    graph = by_distance(length, causal, MAX_DISTANCE, lambda distance: distance <= size)
    graph.type_count = type_count
    return graph


def _with_links(graph: EdgeList, links: np.ndarray) -> EdgeList:
    sources, destinations, types = np.concatenate([graph.as_array(), links], axis=1, dtype="i4")
    return EdgeList(sources, destinations, types, graph.num_nodes(), graph.type_count)


def _read_by_all(words: np.ndarray, sources: np.ndarray, types: np.ndarray | int) -> np.ndarray:
    """[3, edges], from each source to every token of its word. words: [sources, 2]."""
    sizes = words[:, 1] - words[:, 0]
    check_batch_edges(int(sizes.sum()))
    types = np.broadcast_to(types, len(sizes))
    return np.stack([sources.repeat(sizes), ranges(words[:, 0], sizes), types.repeat(sizes)])


@lru_cache(4096)
def label_number(label: str, own_labels: tuple[str, ...]) -> int:
    """A subtype, as in nsubj:pass, counts as its relation unless `own_labels` has it."""
    relation = label.partition(":")[0]
    for name in label, relation:
        if name in own_labels:
            return len(LABELS) + own_labels.index(name)
    relation = SPACY_IN_UD.get(relation.lower(), relation.lower())
    return LABELS.index(relation if relation in LABELS else "dep")
