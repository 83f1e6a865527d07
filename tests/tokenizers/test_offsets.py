from annotated_text import assert_words_have_their_tokens
from small_models import subwords

from mtgraph.translation.characters import familiarity, in_known_characters, original_offsets


def test_our_tokens_are_placed_through_bytes_and_literal_space_marks():
    tokenizer = subwords().source
    assert_words_have_their_tokens(tokenizer, lambda x: tokenizer.encode([x])[0], tokenizer.offsets)
    assert tokenizer.offsets("", []).shape == (0, 2)


def test_tokens_are_placed_in_the_line_as_it_was_before_its_characters_were_replaced():
    tokenizer = subwords().source
    knows = familiarity(tokenizer)

    def offsets(line, ids):
        return original_offsets(
            tokenizer.offsets(in_known_characters(line, knows), ids), line, knows
        )

    assert_words_have_their_tokens(
        tokenizer, lambda x: tokenizer.encode([in_known_characters(x, knows)])[0], offsets
    )
