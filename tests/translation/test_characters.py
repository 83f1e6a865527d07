import pytest

from mtgraph.tokenizers.subwords import train_subwords
from mtgraph.translation.characters import familiarity, in_known_characters


@pytest.mark.parametrize(
    ("line", "also_known", "expected"),
    [
        ("a\u00a0b\u202fc\td\u3000e", "", "a b c d e"),
        ("\ufeffa \u200b b\u00adc\u200e", "", "a bc"),
        ("cafe\u0301", "é", "café"),
        ("café ☃", "\u0301", "cafe\u0301 ☃"),
        ("\u1112\u1161\u11ab", "한", "한"),
        ("“it’s” – ﬁne… Ａ", "", '"it\'s" - fine... A'),
        ("  a  b  ", "", "a  b"),
        ("a\u00a0b\u200cc’ ☃", "\u00a0\u200c’", "a\u00a0b\u200cc’ ☃"),
        ("10² 2½ ø é 狗", "", "10² 2½ ø é 狗"),
    ],
)
def test_only_unknown_characters_change_and_only_into_known_ones(line, also_known, expected):
    assert in_known_characters(line, lambda c: " " <= c <= "~" or c in also_known) == expected


@pytest.mark.parametrize(("lines_with_it", "is_read"), [(1, False), (50, True)])
def test_an_odd_space_counts_as_known_only_where_the_corpus_uses_it(lines_with_it, is_read):
    lines = ["the dog runs on the beach !"] * 50 + ["viens\u00a0!"] * lines_with_it
    tokenizer = train_subwords(lines, lines, 294 if is_read else 284, joint=True).source
    assert tokenizer.knows("\u00a0")
    assert familiarity(tokenizer)("\u00a0") == is_read
