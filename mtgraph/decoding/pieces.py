"""Cuts an over-long line into pieces that a model can translate."""

from mtgraph.tokenizers.protocol import Tokenizer

WORD_START = "▁"
SENTENCE_ENDS = (".", "!", "?", "…")
# These end a sentence with no space after them.
WIDE_SENTENCE_ENDS = ("。", "！", "？")


def cut(ids: list[int], limit: int, vocabulary: Tokenizer) -> list[list[int]]:
    """Pieces of at most `limit` tokens: whole sentences where possible, else whole words."""
    if len(ids) <= limit:
        return [ids]
    names = vocabulary.pieces(ids)

    def quality(stop: int) -> int:
        starts_word = names[stop].startswith(WORD_START)
        before = names[stop - 1]
        if before.endswith(WIDE_SENTENCE_ENDS) or (starts_word and before.endswith(SENTENCE_ENDS)):
            return 3
        # The bytes that spell one unseen character stay together.
        is_inside_character = "<0x80>" <= names[stop] <= "<0xBF>"
        return 2 if starts_word else 0 if is_inside_character else 1

    pieces, start = [], 0
    while len(ids) - start > limit:
        stop = max(range(start + limit, start, -1), key=quality)
        pieces.append(ids[start:stop])
        start = stop
    return [*pieces, ids[start:]]
