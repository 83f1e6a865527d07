import numpy as np
import pytest
from small_models import subwords

from mtgraph.graphs.words import Lexicon
from mtgraph.tokenizers.huggingface import JsonTokenizer, MappedSentencePiece
from mtgraph.tokenizers.sentencepiece import with_leading_space

LINE = "The café “old” house, 12 दिन 你好 naïve."
WORDS = "the café “ old ” house , 12 दिन 你 好 naïve ."


def byte_level():
    """As BART's, with merges that cut through characters."""
    # Without the library, the bare name would find the folder tests/tokenizers.
    library = pytest.importorskip("tokenizers.implementations")
    tokenizer = library.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([LINE], 275, 1, False, ["<unk>", "</s>"])
    return JsonTokenizer(tokenizer.to_str().encode(), tokenizer.get_vocab_size(), ["</s>"], [])


def alphabetical():
    """As some Marian models': sentencepiece's pieces, with ids in the order of the alphabet."""
    ours = subwords().source
    table = sorted(ours.pieces(range(len(ours))))
    return MappedSentencePiece(with_leading_space(ours.model), table, ["</s>"], [], [])


@pytest.mark.parametrize("make", [lambda: subwords().source, byte_level, alphabetical])
def test_words_and_pieces_are_the_same_text_under_every_tokenizer(make):
    tokenizer = make()
    lexicon = Lexicon.of(tokenizer)
    end = tokenizer.pieces(range(len(tokenizer))).index("</s>")
    ids = np.array([*tokenizer.encode([LINE])[0], end])
    borders = np.flatnonzero([True, *lexicon.begins_word(ids)[1:], True])
    assert lexicon.words(ids, borders) == [*WORDS.split(), ""]

    *pieces, last = lexicon.pieces(ids)
    head, *rest = "".join(pieces).replace("▁", " ").split("<0x")
    spelt = head.encode() + b"".join(bytes.fromhex(x[:2]) + x[3:].encode() for x in rest)
    assert (spelt.decode().strip(), last) == (LINE, "</s>")


def test_common_words_follow_frequency_and_not_the_ids():
    ours, other = Lexicon.of(subwords().source), Lexicon.of(alphabetical())
    assert ours.common_words(0.3) == other.common_words(0.3)
    assert set() == ours.common_words(0) < ours.common_words(0.3) < ours.common_words(1)
    assert "the" in ours.common_words(0.3)
