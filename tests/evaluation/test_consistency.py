import random

import pytest

from mtgraph.data.formats.readers import read_side
from mtgraph.errors import UserError
from mtgraph.evaluation.consistency import term_consistency

# Of 12 words, the 60% that are too common to be terms are the six of "the".
SOURCES = ["The Lamp.", "the lamp", "the lamp, 2 lamp", "the dog", "the dog", "the lamp"]


@pytest.mark.parametrize(
    ("nouns", "agreeing"),
    [
        ("Lampe lampe! Lampe Hund Hund Leuchte", 4),
        ("Lampe Leuchte Lampe Hund Hund Lampe", 2),
        ("Lampe Leuchte Licht Hund Köter Fackel", 0),
    ],
)
def test_pairs_within_a_document_count_if_their_term_has_one_translation(nouns, agreeing):
    """The lamps of the first document make three pairs, and the dogs of the second one."""
    lines = [f"das {noun}" for noun in nouns.split()]
    # Lines that make "das" too common to pass for a noun's translation.
    found = term_consistency(SOURCES + [""] * 20, lines + ["das"] * 20, [0, 3], "en", "de")
    assert found == {"ltcr": 25 * agreeing, "pairs": 4}


def test_an_empty_translation_agrees_with_nothing_and_no_repeats_give_no_score():
    sources = ["的的灯", "的灯", "的", "的"]
    assert term_consistency(sources, ["", "", "", ""], [0], "zh", "en")["ltcr"] == 0
    assert term_consistency(sources, sources, [0, 1, 2, 3], "zh", "zh") == {
        "ltcr": None,
        "pairs": 0,
    }
    with pytest.raises(UserError, match="4 source lines have 1"):
        term_consistency(sources, ["a"], [0], "zh", "en")


def test_real_references_lose_their_consistency_when_documents_are_mixed(corpora):
    folder = corpora / "maruf-en-de/IWSLT2017"
    en, de = (read_side(folder / f"concatenated_en2de_test_{x}.txt", x) for x in ("en", "de"))
    pairs = list(zip(en.lines, de.lines, strict=True))
    whole, mixed = (
        term_consistency(*zip(*own, strict=True), en.document_starts, "en", "de")["ltcr"]
        for own in (pairs, random.Random(0).sample(pairs, len(pairs)))
    )
    assert (round(whole, 1), round(mixed, 1)) == (53.7, 29.2)
