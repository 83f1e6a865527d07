"""LTCR (Lyu et al. 2021): how often a term that a document repeats is translated the same way."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from math import comb
from typing import Any

from mtgraph.data.languages import is_unspaced
from mtgraph.errors import UserError
from mtgraph.metrics.tokenization import bleu_metric

# The commonest words, which together make up this share of the source, are not terms. They are
# mostly function words, in any language and for any size of text.
COMMON_SHARE = 0.6


def term_consistency(
    sources: Sequence[str],
    translations: Sequence[str],
    document_starts: Sequence[int],
    source_lang: str,
    target_lang: str,
) -> dict[str, Any]:
    """Of the `pairs` of sentences in one document that share a term, `ltcr` percent agree on it.

    The pairs depend on the source alone, so all translations of it answer the same questions.
    `ltcr` is None if there are no pairs.
    """
    if len(sources) != len(translations):
        raise UserError(
            f"{len(sources)} source lines have {len(translations)} translations. Align them."
        )
    target_words = _words(translations, target_lang)
    target_counts = Counter(chain(*target_words))
    pairs = agreeing = 0
    for lines in _terms(_words(sources, source_lang)):
        documents = [bisect_right(document_starts, line) for line in lines]
        if repeats := _equal_pairs(documents):
            links = _links([target_words[line] for line in lines], target_counts)
            pairs += repeats
            agreeing += _equal_pairs([p for p in zip(documents, links, strict=True) if p[1]])
    return {"ltcr": 100 * agreeing / pairs if pairs else None, "pairs": pairs}


def _words(lines: Sequence[str], lang: str) -> list[set[str]]:
    """Each line's distinct words that have a letter, or its letters in a script without spaces."""
    tokenize = bleu_metric("char" if is_unspaced(lang) else "intl").tokenizer
    split = (tokenize(line.casefold()).split() for line in lines)
    return [{word for word in words if any(map(str.isalpha, word))} for words in split]


def _terms(sentences: list[set[str]]) -> list[list[int]]:
    """For each term, the lines that have it."""
    lines_of = defaultdict(list)
    for line, words in enumerate(sentences):
        for word in words:
            lines_of[word].append(line)
    common, terms = COMMON_SHARE * sum(map(len, sentences)), []
    for word in sorted(lines_of, key=lambda word: (-len(lines_of[word]), word)):
        common -= len(lines_of[word])
        if common < 0:
            terms.append(lines_of[word])
    return terms


def _links(translations: list[set[str]], target_counts: Counter[str]) -> list[str]:
    """In each translation of a term's lines, the word with the highest Dice coefficient, or ""."""
    together = Counter(chain(*translations))
    dice = {w: 2 * n / (len(translations) + target_counts[w]) for w, n in together.items()}
    return [min(words, key=lambda word: (-dice[word], word), default="") for words in translations]


def _equal_pairs(values: Sequence[object]) -> int:
    return sum(comb(count, 2) for count in Counter(values).values())
