import pytest
from annotated_text import assert_words_have_their_tokens

from mtgraph.convert.importing import import_model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "marian", "nllb", "bart"])
def test_imported_tokens_are_placed_through_normalisation_and_unknowns(pretrained, family):
    tokenizer = import_model(str(pretrained(family)[0]), "en", "de").subwords.source
    assert_words_have_their_tokens(tokenizer, lambda x: tokenizer.encode([x])[0], tokenizer.offsets)
    assert tokenizer.offsets("", []).shape == (0, 2)
